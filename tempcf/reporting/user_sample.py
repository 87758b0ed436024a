"""A sample of users to train on: the first shards of a feature dataset."""

from dataclasses import replace
from functools import cached_property

from pyspark.sql import SparkSession

from tempcf.data.metadata import DatasetMetadata
from tempcf.evaluation.aggregation import Tables, aggregate_shards, sum_by_key
from tempcf.storage.feature_dataset import FeatureDataset


class UserSample(FeatureDataset):
    """A view of the first shards of a dataset.

    Training derives each table row's step size from its rating count, so items and days are counted again.

    Args:
        spark: The session that counts the ratings.
        dataset: The complete dataset.
        shard_count: The number of shards to keep.
    """

    def __init__(self, spark: SparkSession, dataset: FeatureDataset, shard_count: int) -> None:
        def count_ratings(shard: int) -> Tables:
            _, histories = dataset.read_shard(shard, ["day"])
            return {name: sum_by_key(name, histories.columns[name]) for name in ("item", "day")}

        vars(self).update(dataset.__getstate__())
        self.manifest = dataset.manifest.model_copy()
        self.manifest.shard_ratings = dataset.manifest.shard_ratings[:shard_count]
        self.manifest.shard_users = dataset.manifest.shard_users[:shard_count]
        self._dataset = dataset
        self._rating_counts = aggregate_shards(spark, range(shard_count), count_ratings)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_dataset": self._dataset, "_rating_counts": self._rating_counts}

    @cached_property
    def metadata(self) -> DatasetMetadata:
        """The complete dataset's metadata, with the sample's rating counts by item and by day."""
        metadata = self._dataset.metadata
        day_counts = self._rating_counts["day"]["count"]
        item_counts = self._rating_counts["item"]["count"].reindex(range(metadata.item_count), fill_value=0)
        days = day_counts.index.to_numpy(metadata.calendar.days.dtype)
        calendar = replace(metadata.calendar, days=days, rating_counts=day_counts.to_numpy())
        return replace(metadata, item_counts=item_counts.to_numpy(metadata.item_counts.dtype), calendar=calendar)
