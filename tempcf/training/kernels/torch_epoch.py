"""The SGD epoch in torch, on any device. It is the only one that can train a network.

It applies the update rule of `codegen` to mini-batches, with gradients from autograd. The workers' deltas are summed
after every batch, and a rating's batch depends only on its user, so the result is independent of the worker count.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tempcf.models.forward import Array, LookupIndices, gather_rows, lookup_embeddings, predict
from tempcf.models.spec import ModelSpec
from tempcf.training.backends.torch_backend import TorchBackend
from tempcf.training.blocks import SAMPLE_WEIGHT_COLUMN, BlockLoader, RatingBlock, get_lookup_indices
from tempcf.training.distributed.process_group import ProcessGroup
from tempcf.training.parameters import Parameters
from tempcf.training.schedule import RESIDUAL_EPOCH, EpochConfig

Tensors = dict[str, Tensor]
BATCH_SIZES = {"cpu": 1 << 12, "cuda": 1 << 20}
MIN_BATCH_COUNT = 64  # per epoch, so that one batch applies only a small fraction of a row's update
NETWORK_LEARNING_RATE = 0.003
INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2
MIN_OUTPUT_GRADIENT = 1e-6  # in magnitude: gradients are divided by it


class TorchEpochRunner:
    """Runs epochs in mini-batches with autograd.

    Args:
        parameters: The parameters to update in place.
        blocks: This worker's ratings.
        process_group: The workers, and this worker's device.
    """

    def __init__(self, parameters: Parameters, blocks: BlockLoader, process_group: ProcessGroup) -> None:
        self.parameters = parameters
        self.blocks = blocks
        self.process_group = process_group
        self.backend = TorchBackend(process_group)
        self.apply_batch_update = apply_batch_update  # an attribute, so that a benchmark can wrap it in torch.compile
        torch.set_num_threads(process_group.thread_pool.thread_count)
        self.max_block_ratings = int(process_group.all_gather(max(block.rating_count for block in blocks.blocks)).max())
        self.interleaves_ratings = any(table.key.has_variable_rows_per_user for table in parameters.spec.tables)

    def run(self, config: EpochConfig, random: np.random.Generator) -> None:
        """Run one epoch.

        Args:
            config: Determines whether the network is trained, and the sampling interval of the ratings.
            random: Selects the first rating of each block's sample.
        """
        parameters = self.parameters
        is_distributed = self.process_group.world_size > 1
        shared = self.backend.to_device(parameters.shared)
        shared_delta = torch.zeros_like(shared) if is_distributed else shared
        batch_count = self._count_batches_per_block(config)
        uses_network = config.network_progress or config is RESIDUAL_EPOCH
        layers = self._to_tensors(parameters.layers) if uses_network else {}
        optimizer = None
        if config.network_progress:
            optimizer = DistributedAdam(layers, len(self.blocks.blocks) * batch_count, *config.network_progress)
        coefficients = self._to_tensors({state.table.name: state.step_size_coefficients for state in parameters})

        for block_index, columns in enumerate(map(self._to_tensors, self.blocks.iter_device())):
            block = self.blocks.blocks[block_index]
            block_tensors = self._prepare_block_tensors(block_index)
            tables = block_tensors | parameters.get_shared_views(shared)
            outputs = block_tensors | parameters.get_shared_views(shared_delta)
            weighted_counts = self._to_tensors(
                {state.table.name: state.get_partition(block_index).weighted_counts for state in parameters}
            )
            user_weights = self.backend.to_device(parameters.user_weights[block_index])
            block_arguments = (user_weights, tables, weighted_counts, coefficients, layers, outputs)
            sample = slice(random.integers(config.sampling_interval), None, config.sampling_interval)
            sampled_ratings = torch.arange(block.rating_count, device=shared.device)[sample].contiguous()
            for ratings, users in self._split_batches(block, columns["item"], sampled_ratings, batch_count):
                layer_gradients = self.apply_batch_update(parameters.spec, columns, ratings, users, *block_arguments)
                if is_distributed:
                    shared += self.process_group.all_reduce_sum(shared_delta)
                    shared_delta.zero_()
                if optimizer:
                    optimizer.step(layer_gradients, self.process_group)

    def _count_batches_per_block(self, config: EpochConfig) -> int:
        """Return a count that is the same on every worker, because each batch ends with an all-reduce."""
        min_count = MIN_BATCH_COUNT
        if config.sampling_interval != 1:
            min_count = -(-MIN_BATCH_COUNT // len(self.blocks.blocks))
        batch_size = BATCH_SIZES[self.backend.device.type]
        return max(min_count, self.max_block_ratings // config.sampling_interval // batch_size)

    def _prepare_block_tensors(self, block_index: int) -> Tensors:
        """Return the block's per-user tables, its squared errors reset to zero, and its residuals, if recorded."""
        parameters = self.parameters
        per_user_states = [state for state in parameters if state.table.key.per_user]
        tensors = self._to_tensors(
            {state.table.name: state.get_partition(block_index).values for state in per_user_states}
        )
        tensors["squared_errors"] = self.backend.to_device(parameters.squared_errors[block_index]).zero_()
        if parameters.residuals:
            tensors["residuals"] = self.backend.to_device(parameters.residuals[block_index])
        return tensors

    def _split_batches(
        self, block: RatingBlock, items: Tensor, ratings: Tensor, batch_count: int
    ) -> list[tuple[Tensor, Tensor]]:
        """Return the rating indices and the user indices of each batch.

        A user's ratings are spread evenly over the batches, oldest first. If ratings that are close in time share a
        row, they are interleaved instead, so that they do not all update that row in the same batch.
        """
        offsets = self.backend.to_device(block.offsets)
        users = torch.searchsorted(offsets[1:], ratings, right=True)
        first_ratings = offsets[users]
        positions = (ratings - first_ratings).double()
        rating_counts = (offsets[users + 1] - first_ratings).double()
        phases = compute_user_phases(items[first_ratings], rating_counts)
        if self.interleaves_ratings:
            epoch_fractions = (positions * INVERSE_GOLDEN_RATIO + phases) % 1
        else:
            epoch_fractions = (positions + phases) / rating_counts
        batch_indices = (epoch_fractions * batch_count).int().clip(max=batch_count - 1)
        order = batch_indices.argsort(stable=True)
        batch_sizes = batch_indices.bincount(minlength=batch_count).tolist()
        return list(zip(ratings[order].split(batch_sizes), users[order].split(batch_sizes), strict=True))

    def _to_tensors(self, arrays: Mapping[str, Array]) -> Tensors:
        """On CPU, the tensors share their memory with the numpy `arrays`."""
        return {name: self.backend.to_device(array) for name, array in arrays.items()}


def compute_user_phases(first_items: Tensor, rating_counts: Tensor) -> Tensor:
    """Compute a pseudo-random value per user that does not depend on which worker has the user.

    Args:
        first_items: The item index of each user's first rating.
        rating_counts: Each user's number of ratings.

    Returns:
        float64 values in [0, 1), which stagger the users' ratings over the batches or rounds of an epoch.
    """
    return (first_items.double() * 2**0.5 + rating_counts.double() * 3**0.5) % 1


def apply_batch_update(
    spec: ModelSpec,
    columns: Tensors,
    ratings: Tensor,
    users: Tensor,
    user_weights: Tensor,
    tables: Tensors,
    weighted_counts: Tensors,
    step_size_coefficients: Tensors,
    layers: Tensors,
    outputs: Tensors,
) -> Tensors:
    """Compute the table updates of one batch, and add them to `outputs`.

    Args:
        spec: The model.
        columns: The block's rating columns.
        ratings: The indices of the batch's ratings in `columns`.
        users: The user index of each of those ratings.
        user_weights: The loss weight of each user of the block.
        tables: The values of each table, by name.
        weighted_counts: The weighted count of each row of each table.
        step_size_coefficients: The curvature and regularization coefficients of each table, shape (2, width).
        layers: The network's weights. If empty, the network is left out of the prediction.
        outputs: The tensor to which each table's updates are added, which may be the table itself. It also has
            `squared_errors`, by user, and `residuals`, by rating, if the model records them.

    Returns:
        The negative gradient of the loss with respect to each of `layers`.
    """
    indices = {table.name: get_lookup_indices(columns, table.lookup.name).take(ratings) for table in spec.tables}
    values = {name: lookup_embeddings(tables[name], lookup_indices) for name, lookup_indices in indices.items()}
    prediction, backward = torch.func.vjp(lambda values, layers: predict(spec, values, layers), values, layers)[:2]
    error = gather_rows(columns["target"], ratings) - prediction
    if SAMPLE_WEIGHT_COLUMN in columns:
        sample_weight = gather_rows(columns[SAMPLE_WEIGHT_COLUMN], ratings)
    else:
        sample_weight = torch.ones_like(error)
    loss_weight = gather_rows(user_weights, users) * sample_weight
    # One backward pass is enough for both the layers and the tables: a rating's gradient, divided by its
    # `output_gradient`, is the gradient of its prediction.
    weighted_error = loss_weight * error
    output_gradient = torch.where(weighted_error.abs() < MIN_OUTPUT_GRADIENT, MIN_OUTPUT_GRADIENT, weighted_error)
    value_gradients, layer_gradients = backward(output_gradient)

    updates = {}
    step_sensitivity = torch.zeros_like(error)  # times output_gradient ** 2
    for name, lookup_indices in indices.items():
        rows, gradient = _expand_row_gradients(lookup_indices, value_gradients[name])
        coefficients = step_size_coefficients[name]
        row_counts = gather_rows(weighted_counts[name], rows)[:, :, None]
        update = gradient / torch.addcmul(coefficients[1], row_counts, coefficients[0])
        updates[name] = rows, update
        step_sensitivity = step_sensitivity + (update * gradient).sum((1, 2))
    update_scale = weighted_error / output_gradient / (1 + 0.5 * loss_weight * step_sensitivity / output_gradient**2)
    for name, (rows, update) in updates.items():
        outputs[name].index_add_(0, rows.flatten().long(), (update * update_scale[:, None, None]).flatten(0, 1))
    outputs["squared_errors"].index_add_(0, users, (sample_weight * error * error).double())
    if spec.records_epoch_residuals:
        outputs["residuals"][ratings] = sample_weight * error
    return dict(layer_gradients)


def _expand_row_gradients(indices: LookupIndices, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return the looked-up rows, shape (ratings, bag size), and their gradients, shape (ratings, bag size, width)."""
    if indices.bag_index is not None and indices.weights is not None:
        weights = gather_rows(indices.weights, indices.bag_index)
        return gather_rows(indices.rows, indices.bag_index), gradient[:, None] * weights[:, :, None]
    if indices.weights is not None:
        gradient = gradient * indices.weights[:, None]
    return indices.rows[:, None], gradient[:, None]


class DistributedAdam:
    """Adam for the network, on gradients that are summed over the workers.

    Each epoch creates a new instance, so checkpoints need no optimizer state. The learning rate decays linearly to zero
    over the network's training.

    Args:
        layers: The tensors to update in place.
        step_count: The number of steps in this epoch.
        start_progress: The fraction of the network's training that is complete before this epoch.
        end_progress: The fraction that is complete after it.
    """

    def __init__(self, layers: Tensors, step_count: int, start_progress: float, end_progress: float) -> None:
        self.layers = layers
        self.optimizer = torch.optim.Adam(layers.values(), NETWORK_LEARNING_RATE, maximize=True, fused=True)
        self.scheduler = torch.optim.lr_scheduler.LinearLR(
            self.optimizer, 1 - start_progress, 1 - end_progress, step_count
        )

    def step(self, gradients: Tensors, process_group: ProcessGroup) -> None:
        """Sum the layers' negative loss `gradients` over `process_group`, and take one step along them."""
        flat_gradients = process_group.all_reduce_sum(torch.cat([gradients[name].flatten() for name in self.layers]))
        sizes = [layer.numel() for layer in self.layers.values()]
        for layer, gradient in zip(self.layers.values(), flat_gradients.split(sizes), strict=True):
            layer.grad = gradient.view_as(layer)
        self.optimizer.step()
        self.scheduler.step()
