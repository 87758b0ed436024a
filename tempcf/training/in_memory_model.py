"""The result of training, before it is written to storage."""

from dataclasses import dataclass, field

import pyarrow as pa

from tempcf.data.manifests import ModelManifest
from tempcf.data.metadata import DatasetMetadata
from tempcf.models.spec import ModelSpec
from tempcf.models.trained import Arrays, UserShard
from tempcf.training.bayes.averaging import PosteriorAverager
from tempcf.training.data_loader import FeatureSource, ShardRows
from tempcf.training.metrics_logger import EpochMetrics
from tempcf.training.residual.base import ResidualTermTrainer


@dataclass(eq=False, repr=False)
class InMemoryModel:
    """The `TrainedModel` that `Trainer.train` returns. It has the users of this worker's shards only.

    A shard is assembled when it is read, so that writing the model never needs a second copy of all users' rows.

    Attributes:
        manifest: The manifest's fields that training determines.
        spec: The model's terms.
        arrays: The arrays that all users share.
        curve: The metrics of every epoch.
        source: The training features, which supply the ids and the histories.
        shard_rows: For each of this worker's shards, its rows in the snapshots of `averager`.
        averager: Holds the trained per-user tables.
        residual_trainer: Holds the per-user arrays of the residual term.
        shard_count: The number of shards over all workers.
    """

    manifest: ModelManifest
    spec: ModelSpec
    arrays: Arrays
    curve: list[EpochMetrics]
    source: FeatureSource
    shard_rows: dict[int, ShardRows]
    averager: PosteriorAverager
    residual_trainer: ResidualTermTrainer
    shard_count: int = field(init=False)

    def __post_init__(self) -> None:
        self.shard_count = len(self.source.manifest.shard_ratings)

    @property
    def metadata(self) -> DatasetMetadata:
        """The item counts, item features and calendar of the training features."""
        return self.source.metadata

    @property
    def item_ids(self) -> pa.Array:
        """The id of each item index."""
        return self.source.item_ids

    @property
    def local_shards(self) -> list[int]:
        """The shards that `read_user_shard` accepts on this worker."""
        return list(self.shard_rows)

    @property
    def is_warm_started(self) -> bool:
        """Whether training started from another model's parameters."""
        return self.manifest.start is not None and self.manifest.start["kind"] == "warm"

    def read_user_ids(self, shard: int) -> pa.Array:
        """Return the ids of the users of `shard`."""
        user_ids, _ = self.source.read_shard(shard, [])
        return user_ids

    def read_excluded_pairs(self, shard: int) -> pa.Table:
        """Return the rated pairs of `shard` that training left out."""
        return self.source.read_excluded_pairs(shard)

    def read_user_shard(self, shard: int) -> UserShard:
        """Return the trained rows of `shard`, one of `local_shards`, with the history that prediction reads."""
        columns = set(self.residual_trainer.block_columns)
        if self.spec.required_columns:
            columns.add("day")
        if self.spec.required_columns & {"time", "previous_item"}:
            columns.add("time")
        user_ids, history = self.source.read_shard(shard, sorted(columns))
        arrays = self.averager.build_user_arrays(*self.shard_rows[shard])
        return UserShard(user_ids, history, arrays | self.residual_trainer.build_user_arrays(shard, arrays))
