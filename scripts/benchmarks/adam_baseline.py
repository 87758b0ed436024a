"""The baseline: the same model as nn.Embedding tables, trained by dense Adam on tensors already on the device."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from tempcf.models.forward import LookupIndices, get_layer_shapes, predict
from tempcf.models.spec import ModelSpec
from tempcf.models.trained import TrainedModel
from tempcf.prediction.id_resolver import IdResolver
from tempcf.prediction.scorer import Scorer
from tempcf.training.blocks import get_lookup_indices
from tempcf.training.trainer import Trainer

BATCH_SIZES = {"cpu": 1 << 16, "cuda": 1 << 18}
LEARNING_RATE = 0.01
LEARNING_RATE_DECAY = 0.7  # per epoch
PENALTY = 0.02  # per rating, on the looked-up factors
TIME_DEVIATION_SCALE = 8  # brings dev_u(t) to about 1

Tensors = dict[str, torch.Tensor]


class _RatingChunk(NamedTuple):
    """Ratings whose per-user indices count from the user `user_offset`."""

    indices: dict[str, LookupIndices]
    user_offset: int
    targets: np.ndarray


def iter_adam_epochs(
    trainer: Trainer, model: TrainedModel, test: pa.Table, device: str, epoch_count: int
) -> Iterator[tuple[float, float]]:
    """Train the baseline from a random initialization.

    Args:
        trainer: Supplies the model's terms and the lookup indices of the training ratings.
        model: The result of `trainer`. It supplies the lookup indices of `test`, and no parameter.
        test: The ratings to evaluate on.
        device: "cpu" or "cuda".
        epoch_count: The number of epochs.

    Yields:
        After each epoch, the training seconds so far and the test RMSE.
    """
    spec = trainer.spec
    manifest = model.manifest
    user_offsets = np.cumsum([0, *(block.user_count for block in trainer.blocks.blocks)])
    embeddings = []
    for table in spec.tables:
        row_count = user_offsets[-1] if table.key.per_user else table.key.get_table_size(trainer.metadata)
        embedding = nn.Embedding(int(row_count) + 1, table.width, device=device)
        nn.init.normal_(embedding.weight, std=0.05 if table.width > 1 and not table.lookup.drifts else 0.0)
        embeddings.append(embedding)
    layers = {
        name: (torch.randn(shape, device=device) * 0.1).requires_grad_()
        for name, shape in get_layer_shapes(spec).items()
    }
    parameters = [*(embedding.weight for embedding in embeddings), *layers.values()]
    optimizer = torch.optim.Adam(parameters, LEARNING_RATE, fused=True)

    def forward(columns: Tensors) -> tuple[torch.Tensor, Tensors]:
        values = {}
        for table, embedding in zip(spec.tables, embeddings, strict=True):
            vectors = embedding(columns[table.lookup.name] % embedding.num_embeddings)
            values[table.name] = vectors * columns["dev"][:, None] if table.lookup.drifts else vectors
        return predict(spec, values, layers), values

    training_columns = _concatenate_chunks(spec, _list_training_chunks(trainer, user_offsets), device)
    test_columns = _concatenate_chunks(spec, _list_test_chunks(trainer, model, test, user_offsets), device)

    seconds = 0.0
    for epoch in range(epoch_count):
        start_time = time.perf_counter()
        for rows in torch.randperm(len(training_columns["target"]), device=device).split(BATCH_SIZES[device]):
            batch = {name: column[rows] for name, column in training_columns.items()}
            predictions, values = forward(batch)
            squared_norm = sum(value.square().sum() for value in values.values() if value.shape[1] > 1)
            loss = (predictions - batch["target"]).square().mean() + PENALTY * squared_norm / len(rows)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * LEARNING_RATE_DECAY ** (epoch + 1)
        if device == "cuda":
            torch.cuda.synchronize()
        seconds += time.perf_counter() - start_time
        with torch.no_grad():
            predictions, _ = forward(test_columns)
            ratings = (predictions * manifest.rating_std + manifest.mean).clip(*manifest.scale)
            rmse = float((ratings - test_columns["target"]).square().mean().sqrt())
        yield seconds, rmse


def _list_training_chunks(trainer: Trainer, user_offsets: np.ndarray) -> list[_RatingChunk]:
    chunks = []
    for columns, user_offset in zip(trainer.blocks.iter_numpy(), user_offsets, strict=False):
        indices = {name: get_lookup_indices(columns, name) for name in trainer.spec.lookups}
        chunks.append(_RatingChunk(indices, user_offset, columns["target"]))
    return chunks


def _list_test_chunks(
    trainer: Trainer, model: TrainedModel, test: pa.Table, user_offsets: np.ndarray
) -> list[_RatingChunk]:
    id_resolver = IdResolver(model, range(model.shard_count))
    items = id_resolver.item_index(test["item"])
    times = test["time"].to_numpy()
    chunks = []
    for user_shard, rows, users in id_resolver.group_by_shard(test["user"]):
        shard = next(index for index in range(model.shard_count) if id_resolver.get_shard(index) is user_shard)
        block_index, start, _ = trainer.shard_ranges[shard]
        days = model.metadata.calendar.to_days(times[rows])
        pairs = {"user": users, "item": items[rows], "time": times[rows], "day": days}
        indices = Scorer(model, user_shard, pairs).indexes
        chunks.append(_RatingChunk(indices, user_offsets[block_index] + start, test["rating"].to_numpy()[rows]))
    return chunks


def _concatenate_chunks(spec: ModelSpec, chunks: list[_RatingChunk], device: str) -> Tensors:
    """Return the targets and each lookup's rows, where the users of all chunks index one table."""
    arrays = {"target": [chunk.targets for chunk in chunks]}
    for name, lookup in spec.lookups.items():
        arrays[name] = []
        for chunk in chunks:
            rows = chunk.indices[name].rows
            row_offset = np.int32(chunk.user_offset if lookup.key.per_user else 0)
            arrays[name].append(np.where(rows < 0, -1, rows + row_offset))
        if lookup.drifts:
            arrays["dev"] = [chunk.indices[name].weights / TIME_DEVIATION_SCALE for chunk in chunks]
    return {name: torch.from_numpy(np.concatenate(column)).to(device) for name, column in arrays.items()}
