"""Compares the training data with those of the previous model, which stores its ratings and side features."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numba import njit

from tempcf.data.arrays import gather_csr_rows
from tempcf.data.histories import SparseFeatureMatrix, UserHistories
from tempcf.data.ids import IdIndex
from tempcf.models.trained import TrainedModel, UserShard
from tempcf.prediction.id_resolver import IdResolver
from tempcf.training.data_loader import FeatureSource
from tempcf.training.distributed.process_group import ProcessGroup
from tempcf.training.kernels.simd import JIT_OPTIONS


class ShardChanges(NamedTuple):
    """The changes to one shard's users.

    Attributes:
        user_groups: Where the users are in the previous model, as `IdResolver.group_by_shard` yields it.
        user_fractions: Each user's changed fraction of ratings.
    """

    user_groups: list[tuple[UserShard, np.ndarray, np.ndarray]]
    user_fractions: np.ndarray


@dataclass(frozen=True)
class DataChanges:
    """The differences from the previous model's data. All fields but `shards` are the same on every worker.

    A changed fraction is 1 - |intersection| / |union|, so it counts added, removed and modified ratings.

    Attributes:
        rating_fraction: The changed fraction of all ratings.
        feature_fraction: The squared change of the side features of common users or items, relative to their norm.
        item_fractions: Each item's changed fraction of ratings.
        item_map: Each item's index in the previous model, or -1.
        feature_maps: The same for the `user` and the `item` side features.
        shards: The changes to each of this worker's shards.
    """

    rating_fraction: float
    feature_fraction: float
    item_fractions: np.ndarray
    item_map: np.ndarray
    feature_maps: dict[str, np.ndarray]
    shards: dict[int, ShardChanges]


def compare_data(
    previous_model: TrainedModel, source: FeatureSource, shards: Collection[int], process_group: ProcessGroup
) -> DataChanges:
    """Compare every rating and side feature with those of the previous model. Every worker must call it.

    Args:
        previous_model: The candidate for a warm start.
        source: The current training features.
        shards: This worker's shards of `source`.
        process_group: The workers.

    Returns:
        The changes.
    """
    id_resolver = IdResolver(previous_model, range(previous_model.shard_count))
    item_map = id_resolver.item_index(source.item_ids)
    feature_maps = {}
    for entity_type, names in source.manifest.feature_names.items():
        previous_names = pa.array(previous_model.manifest.feature_names[entity_type], pa.string())
        feature_maps[entity_type] = IdIndex(previous_names)(pa.array(names, pa.string()))
    columns = ["day"] if "day" in id_resolver.get_template_shard().history.columns else []

    def compare_shard(shard: int) -> tuple[ShardChanges, np.ndarray, np.ndarray]:
        user_ids, histories = source.read_shard(shard, columns)
        user_groups = list(id_resolver.group_by_shard(user_ids))
        common_by_user = np.zeros(histories.user_count, np.int64)
        common_by_item = np.zeros(len(item_map), np.int64)
        previous_counts = np.zeros(histories.user_count, np.int64)
        feature_sums = np.zeros(2)
        pair_checksums = np.zeros(previous_model.metadata.item_count, np.int64)
        for previous_shard, users, previous_users in user_groups:
            previous_histories = previous_shard.history
            previous_counts[users] = previous_histories.counts[previous_users]
            is_known = previous_users >= 0
            _count_common_ratings(
                _get_rating_arrays(histories),
                _get_rating_arrays(previous_histories),
                users[is_known],
                previous_users[is_known],
                item_map,
                pair_checksums,
                common_by_user,
                common_by_item,
            )
            feature_sums += _compare_features(
                histories.features,
                previous_histories.features,
                users[is_known],
                previous_users[is_known],
                feature_maps["user"],
            )
        user_fractions = _compute_changed_fraction(common_by_user, histories.counts[:-1], previous_counts)
        return ShardChanges(user_groups, user_fractions), common_by_item, feature_sums

    changes_by_shard = {}
    common_by_item = np.zeros(len(item_map))
    user_feature_sums = np.zeros(2)
    for shard, result in zip(shards, process_group.thread_pool.map(compare_shard, shards), strict=True):
        changes_by_shard[shard], shard_common_by_item, shard_feature_sums = result
        common_by_item += shard_common_by_item
        user_feature_sums += shard_feature_sums
    common_by_item = process_group.all_reduce_scalar(common_by_item)
    user_feature_sums = process_group.all_reduce_scalar(user_feature_sums)

    known_items = np.flatnonzero(item_map >= 0)
    item_feature_sums = _compare_features(
        source.metadata.item_features,
        previous_model.metadata.item_features,
        known_items,
        item_map[known_items],
        feature_maps["item"],
    )
    counts = source.metadata.item_counts
    previous_counts = previous_model.metadata.item_counts
    return DataChanges(
        rating_fraction=float(_compute_changed_fraction(common_by_item.sum(), counts.sum(), previous_counts.sum())),
        feature_fraction=max(
            float(change / max(norm, 1e-9)) for change, norm in (user_feature_sums, item_feature_sums)
        ),
        item_fractions=_compute_changed_fraction(common_by_item, counts, np.append(previous_counts, 0)[item_map]),
        item_map=item_map,
        feature_maps=feature_maps,
        shards=changes_by_shard,
    )


def _compute_changed_fraction(common_counts: np.ndarray, counts: np.ndarray, previous_counts: np.ndarray) -> np.ndarray:
    return np.asarray(1 - common_counts / np.maximum(counts + previous_counts - common_counts, 1))


def _get_rating_arrays(histories: UserHistories) -> tuple[np.ndarray, ...]:
    """Return read-only views, so that memory-mapped and loaded arrays share one compiled kernel."""
    columns = histories.columns
    days = columns.get("day", np.zeros(0, np.int32))
    views = (histories.offsets.view(), columns["item"].view(), columns["rating"].view(np.int32), days.view())
    for view in views:
        view.flags.writeable = False
    return views


@njit(**JIT_OPTIONS)
def _count_common_ratings(
    ratings: tuple,
    previous_ratings: tuple,
    users: np.ndarray,
    previous_users: np.ndarray,
    item_map: np.ndarray,
    pair_checksums: np.ndarray,
    common_by_user: np.ndarray,
    common_by_item: np.ndarray,
) -> None:
    """Count the ratings of the pairs whose values and days are the same in both data sets."""
    offsets, items, rating_bits, days = ratings
    previous_offsets, previous_items, previous_bits, previous_days = previous_ratings
    for index in range(len(users)):
        rows = range(offsets[users[index]], offsets[users[index] + 1])
        previous_rows = range(previous_offsets[previous_users[index]], previous_offsets[previous_users[index] + 1])
        for row in previous_rows:
            pair_checksums[previous_items[row]] += _compute_checksum(previous_bits, previous_days, row)
        for row in rows:
            if item_map[items[row]] >= 0:
                pair_checksums[item_map[items[row]]] -= _compute_checksum(rating_bits, days, row)
        for row in rows:
            if item_map[items[row]] >= 0 and pair_checksums[item_map[items[row]]] == 0:
                common_by_user[users[index]] += 1
                common_by_item[items[row]] += 1
        for row in previous_rows:
            pair_checksums[previous_items[row]] = 0
        for row in rows:
            pair_checksums[max(item_map[items[row]], 0)] = 0


@njit(**JIT_OPTIONS)
def _compute_checksum(rating_bits: np.ndarray, days: np.ndarray, row: int) -> np.int64:
    """The leading bit counts the pair's rows, so that a rating of 0 on day 0 is not lost."""
    return (1 << 53) + (np.int64(rating_bits[row]) << 20) + (days[row] if len(days) else 0)


def _compare_features(
    features: SparseFeatureMatrix,
    previous_features: SparseFeatureMatrix,
    rows: np.ndarray,
    previous_rows: np.ndarray,
    column_map: np.ndarray,
) -> np.ndarray:
    """Return the sum of squared differences between corresponding rows, and the sum of squares of both versions."""
    positions, entries = gather_csr_rows(features.offsets, rows)
    previous_positions, previous_entries = gather_csr_rows(previous_features.offsets, previous_rows)
    values = features.values[entries].astype(float)
    previous_values = previous_features.values[previous_entries].astype(float)
    keys = positions.astype(np.int64) << 32 | column_map[features.columns[entries]]  # -1 for a new feature
    previous_keys = previous_positions.astype(np.int64) << 32 | previous_features.columns[previous_entries]
    _, common, previous_common = np.intersect1d(keys, previous_keys, return_indices=True)
    squared_norm = values @ values + previous_values @ previous_values
    return np.array([squared_norm - 2 * values[common] @ previous_values[previous_common], squared_norm])
