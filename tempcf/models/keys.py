"""The keys by which an embedding table can be indexed. To add a key, add one entry to `_KEYS`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tempcf.data.calendar import PERIODS
from tempcf.data.histories import Columns, UserHistories
from tempcf.data.metadata import DatasetMetadata
from tempcf.data.model_constants import ModelConstants
from tempcf.models.forward import LookupIndices

DAYS_PER_WEEK = 7


class IndexInputs(NamedTuple):
    """The argument of a key's `index_builder`.

    Attributes:
        rows: The columns `user`, `item` and the key's `required_columns`. An unknown user or item is -1.
        history: The training ratings of the users that `rows["user"]` indexes.
        metadata: The items, the calendar and the model's constants.
    """

    rows: Columns
    history: UserHistories
    metadata: DatasetMetadata

    def compute_calendar_column(self, name: str) -> np.ndarray:
        """Return the column `name` of `Calendar.compute_columns` for the day of each row."""
        return self.metadata.calendar.compute_column(name, self.rows["day"])


class WarmStartMapping(NamedTuple):
    """The argument of a key's `warm_start_rows`: how the current items and bins map to the warm-start model's.

    Attributes:
        item_map: For each current item, its index in the warm-start model, or -1.
        bin_map: For each current time bin, its index in the warm-start model.
        item_count: The number of items in the warm-start model.
        table_size: The number of rows of the warm-start model's table, without the row for an unknown key.
    """

    item_map: np.ndarray
    bin_map: np.ndarray
    item_count: int
    table_size: int


@dataclass(frozen=True, eq=False)
class KeySpec:
    """What an embedding table is indexed by.

    A per-user table is partitioned over the workers with its users. Every other table is shared by all workers.

    Attributes:
        name: The key's name in `terms`. It must be an identifier.
        symbol: Its index in a formula.
        effect: The `term_` column of an explanation that a bias on this key is added to.
        entity: The entity whose rows the table holds, if any. It must be "item" if the row depends on the rated item:
            ranking looks up every other key once per user.
        required_columns: The feature columns that its indices are computed from, besides `user` and `item`.
        index_builder: Computes each rating's rows. The default reads the column `name`, or finds the time bucket.
        table_size: Computes the number of rows of a shared table.
        rows_per_user: The number of rows that each user has in a per-user table, or a function that counts them.
        seconds: For a per-user table with a row per time bucket that has a rating: the bucket's length.
        days: The same, in calendar days.
        warm_start_rows: For each row of a shared table, computes its row in the warm-start model, or -1. Without it
            the table is not transferred.
        user_level: For an item table whose column depends on the user: computes each row's column, or -1. Ranking
            assumes that it is -1 after the last training day.
        is_id: Whether the key is the entity's id alone.
        is_side_feature: Whether the rows are the entity's side features, which only a network embeds.
        is_time_only: Whether the row of a shared table depends only on the user and the time, and not on the item. The
            Triton kernel then caches the row across a user's consecutive ratings.
        ragged: Whether a rating looks up several weighted rows.
        fades_in_future: Whether lookups after the last training date are scaled by `ModelConstants.future_weight`.
    """

    name: str
    symbol: str
    effect: str
    entity: Literal["user", "item"] | None = None
    required_columns: tuple[str, ...] = ()
    index_builder: Callable[[IndexInputs], LookupIndices] | None = None
    table_size: Callable[[DatasetMetadata], int] | None = None
    rows_per_user: int | Callable[[UserHistories, ModelConstants], np.ndarray] = 1
    seconds: int = 0
    days: int = 0
    warm_start_rows: Callable[[WarmStartMapping], np.ndarray] | None = None
    user_level: Callable[[Columns, ModelConstants], np.ndarray] | None = None
    is_id: bool = False
    is_side_feature: bool = False
    is_time_only: bool = False
    ragged: bool = False
    fades_in_future: bool = False

    def __post_init__(self) -> None:
        if self.per_user == (self.table_size is not None):
            raise ValueError(f"Key {self.name!r}: table_size is required for a shared table, and only for one.")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by name: the fields hold lambdas, and keys compare by identity."""
        return _get_key, (self.name,)

    def __repr__(self) -> str:
        return f"KEYS[{self.name!r}]"

    @property
    def per_user(self) -> bool:
        """Whether each row belongs to one user."""
        return self.entity == "user" and not self.is_side_feature

    @property
    def is_user_id(self) -> bool:
        """Whether the table has exactly one row per user."""
        return self.is_id and self.entity == "user"

    @property
    def is_item_id(self) -> bool:
        """Whether the table has exactly one row per item."""
        return self.is_id and self.entity == "item"

    @property
    def is_time_bucket(self) -> bool:
        """Whether the table has a row per user and time bucket."""
        return bool(self.seconds or self.days)

    @property
    def requires_time_of_day(self) -> bool:
        """Whether the key is meaningless for ratings that have only dates."""
        return bool(self.seconds)

    @property
    def has_variable_rows_per_user(self) -> bool:
        """Whether a user's number of rows depends on the user's ratings."""
        return self.is_time_bucket or callable(self.rows_per_user)

    @property
    def is_row_cacheable(self) -> bool:
        """Whether the row depends only on the user and the time, so that consecutive ratings often share it."""
        return self.is_time_bucket or self.is_time_only

    def is_fading(self, constants: ModelConstants) -> bool:
        """Return whether the key fades after the last training date in a model with these `constants`."""
        return self.fades_in_future if constants.fading_keys is None else self.name in constants.fading_keys

    def get_table_size(self, metadata: DatasetMetadata) -> int:
        """Return the number of rows of a shared table for `metadata`, without the row for an unknown key."""
        assert self.table_size is not None, f"{self.name} is a per-user key: use compute_row_offsets"
        return self.table_size(metadata)

    def compute_row_offsets(self, history: UserHistories, constants: ModelConstants) -> np.ndarray:
        """Return the CSR offsets of the users of `history` in a per-user table of a model with these `constants`."""
        if self.is_time_bucket:
            return history.compute_time_bucket_offsets(self)
        if callable(self.rows_per_user):
            return np.append(0, self.rows_per_user(history, constants).cumsum())
        return np.arange(history.user_count + 1) * self.rows_per_user

    def build_indices(self, inputs: IndexInputs) -> LookupIndices:
        """Return the table rows that each row of `inputs` looks up."""
        if self.index_builder is not None:
            return self.index_builder(inputs)
        if self.is_time_bucket:
            return LookupIndices(inputs.history.find_time_bucket_rows(self, inputs.rows))
        return LookupIndices(inputs.rows[self.name])


def compute_frequency_level(day_ratings: np.ndarray, constants: ModelConstants) -> np.ndarray:
    """Return floor(log(day_ratings) / log(constants.frequency_base)), or -1 where `day_ratings` is 0."""
    level_edges = constants.frequency_base ** np.arange(constants.frequency_level_count)
    return np.searchsorted(level_edges, day_ratings, side="right") - 1


def record_fading_keys(constants: ModelConstants) -> ModelConstants:
    """Return `constants` with an explicit list of `fading_keys`, for the manifest of a new model."""
    fading_keys = tuple(key.name for key in KEYS.values() if key.is_fading(constants))
    return constants.model_copy(update={"fading_keys": fading_keys})


def _get_key(name: str) -> KeySpec:
    return KEYS[name]


def _build_grid_indices(entity_index: np.ndarray, column: np.ndarray, column_count: int) -> LookupIndices:
    """Index a table that has `column_count` consecutive rows per entity."""
    rows = np.where((entity_index < 0) | (column < 0), -1, entity_index * column_count + column)
    return LookupIndices(rows.astype(np.int32, copy=False))


def _build_tenure_indices(inputs: IndexInputs) -> LookupIndices:
    user = inputs.rows["user"]
    first_day, _ = inputs.history.day_range
    edges = np.array(inputs.metadata.constants.tenure_edges)
    tenure_bin = np.searchsorted(edges, inputs.rows["day"] - first_day[user], side="right")
    return LookupIndices(np.where(inputs.history.counts[user] > 0, tenure_bin, 0).astype(np.int32))


def _build_frequency_indices(inputs: IndexInputs) -> LookupIndices:
    constants = inputs.metadata.constants
    level = compute_frequency_level(inputs.rows["day_ratings"], constants)
    return _build_grid_indices(inputs.rows["item"], level, constants.frequency_level_count)


def _build_spline_indices(inputs: IndexInputs) -> LookupIndices:
    """Weight each user's control points by a softmax of their distance. Adjacent rows of one day share one bag."""
    rows, history, metadata = inputs
    is_bag_start = (np.diff(rows["user"], prepend=-2) != 0) | (np.diff(rows["day"], prepend=0) != 0)
    user = rows["user"][is_bag_start]
    day = rows["day"][is_bag_start]
    first_day, last_day = (days[user, None] for days in history.day_range)
    all_point_counts, offsets = history.get_control_points(metadata.constants.max_control_points)
    point_counts = all_point_counts[user, None]
    point_index = np.arange(point_counts.max(initial=1))
    point_days = first_day + (last_day - first_day) * point_index / np.maximum(point_counts - 1, 1)
    distance = np.abs(day[:, None] - point_days)
    distance[point_index >= np.maximum(point_counts, 1)] = np.inf
    weights = np.exp(-metadata.constants.spline_decay * (distance - distance.min(1, keepdims=True)))
    weights /= weights.sum(1, keepdims=True)
    table_rows = np.where(point_counts > 0, offsets[user, None] + np.minimum(point_index, point_counts - 1), -1)
    bag_index = is_bag_start.cumsum(dtype=np.int32) - 1
    return LookupIndices(table_rows.astype(np.int32), weights.astype(np.float32), bag_index)


def _map_item_rows(mapping: WarmStartMapping, column_map: np.ndarray | None = None) -> np.ndarray:
    """Map a table with consecutive rows per item. Without `column_map`, each column maps to itself."""
    column_count = mapping.table_size // mapping.item_count
    if column_map is None:
        column_map = np.arange(column_count)
    item = mapping.item_map[:, None]
    return np.where(item < 0, -1, item * column_count + column_map).ravel()


_KEYS = (
    KeySpec("user", "u", "user", entity="user", is_id=True),
    KeySpec(
        "item",
        "i",
        "item",
        entity="item",
        table_size=lambda metadata: metadata.item_count,
        warm_start_rows=_map_item_rows,
        is_id=True,
    ),
    KeySpec(
        "previous_item",
        "j",
        "previous_item",
        required_columns=("previous_item",),
        table_size=lambda metadata: metadata.item_count + 1,  # the last row precedes every user's first rating
        warm_start_rows=lambda mapping: np.append(mapping.item_map, mapping.item_count),
        fades_in_future=True,
    ),
    KeySpec(
        "day",
        "t",
        "drift",
        required_columns=("day",),
        index_builder=lambda inputs: LookupIndices(inputs.compute_calendar_column("position")),
        table_size=lambda metadata: len(metadata.calendar.days),
        is_time_only=True,
    ),
    KeySpec(
        "bin",
        "bin(t)",
        "drift",
        required_columns=("day",),
        index_builder=lambda inputs: LookupIndices(inputs.compute_calendar_column("bin")),
        table_size=lambda metadata: metadata.calendar.bins,
        warm_start_rows=lambda mapping: mapping.bin_map,
        is_time_only=True,
        fades_in_future=True,
    ),
    KeySpec(
        "tenure",
        "tenure(u,t)",
        "drift",
        required_columns=("day",),
        index_builder=_build_tenure_indices,
        table_size=lambda metadata: len(metadata.constants.tenure_edges) + 1,
        warm_start_rows=lambda mapping: np.arange(mapping.table_size),
        is_time_only=True,
        fades_in_future=True,
    ),
    KeySpec(
        "item_bin",
        "i,bin(t)",
        "drift",
        entity="item",
        required_columns=("day",),
        index_builder=lambda inputs: _build_grid_indices(
            inputs.rows["item"], inputs.compute_calendar_column("bin"), inputs.metadata.calendar.bins
        ),
        table_size=lambda metadata: metadata.item_count * metadata.calendar.bins,
        warm_start_rows=lambda mapping: _map_item_rows(mapping, mapping.bin_map),
        fades_in_future=True,
    ),
    KeySpec(
        "item_period",
        "i,period(t)",
        "season",
        entity="item",
        required_columns=("day",),
        index_builder=lambda inputs: _build_grid_indices(
            inputs.rows["item"], inputs.compute_calendar_column("period"), PERIODS[inputs.metadata.calendar.period]
        ),
        table_size=lambda metadata: metadata.item_count * PERIODS[metadata.calendar.period],
        warm_start_rows=_map_item_rows,
    ),
    KeySpec(
        "item_frequency",
        "i,f(u,t)",
        "frequency",
        entity="item",
        required_columns=("day_ratings",),
        index_builder=_build_frequency_indices,
        table_size=lambda metadata: metadata.item_count * metadata.constants.frequency_level_count,
        warm_start_rows=_map_item_rows,
        user_level=lambda rows, constants: compute_frequency_level(rows["day_ratings"], constants),
    ),
    KeySpec(
        "user_weekday",
        "u,weekday(t)",
        "season",
        entity="user",
        required_columns=("day",),
        index_builder=lambda inputs: _build_grid_indices(
            inputs.rows["user"], inputs.compute_calendar_column("weekday"), DAYS_PER_WEEK
        ),
        rows_per_user=DAYS_PER_WEEK,
    ),
    KeySpec(
        "user_spline",
        "u,spline(t)",
        "drift",
        entity="user",
        required_columns=("day",),
        index_builder=_build_spline_indices,
        rows_per_user=lambda history, constants: history.get_control_points(constants.max_control_points)[0][:-1],
        ragged=True,
        fades_in_future=True,
    ),
    KeySpec(
        "user_month", "u,month(t)", "drift", entity="user", required_columns=("day",), days=30, fades_in_future=True
    ),
    KeySpec("user_day", "u,t", "mood", entity="user", required_columns=("day",), days=1),
    KeySpec("user_visit", "u,visit(t)", "mood", entity="user", required_columns=("time",), seconds=600),
    KeySpec("user_minute", "u,minute(t)", "mood", entity="user", required_columns=("time",), seconds=60),
    KeySpec("user_second", "u,second(t)", "mood", entity="user", required_columns=("time",), seconds=1),
    KeySpec(
        "item_features",
        "F_i",
        "features",
        entity="item",
        index_builder=lambda inputs: LookupIndices(*inputs.metadata.padded_features, bag_index=inputs.rows["item"]),
        table_size=lambda metadata: metadata.feature_counts["item"],
        is_side_feature=True,
        ragged=True,
    ),
    KeySpec(
        "user_features",
        "F_u",
        "features",
        entity="user",
        index_builder=lambda inputs: LookupIndices(*inputs.history.padded_features, bag_index=inputs.rows["user"]),
        table_size=lambda metadata: metadata.feature_counts["user"],
        is_side_feature=True,
        ragged=True,
    ),
)
KEYS = {key.name: key for key in _KEYS}
