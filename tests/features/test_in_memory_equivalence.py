"""`InMemoryFeatureDataset` against the features that the Spark job stores for the same ratings."""

import numpy as np
import pandas as pd
import pytest

from tempcf.cluster.featurize import featurize
from tempcf.data.histories import COLUMN_TYPES
from tempcf.data.in_memory import InMemoryFeatureDataset
from tempcf.data.timestamps import MICROSECONDS_PER_DAY
from tempcf.settings.features import FeatureSettings
from tempcf.storage import feature_layout as layout
from tempcf.storage.feature_dataset import FeatureDataset

# The keys that describe files or the input's format. A dataset in memory has neither.
SOURCE_KEYS = {"id_types", "row_counts", "rejected", "rejected_by_reason", "holdout", "holdout_start"}


def generate_ratings(user_count, row_count=600):
    """Ratings with ties in time, repeats, conflicting values at one instant, and re-ratings."""
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "user": random.integers(-2, user_count - 2, row_count),
            "item": random.integers(0, 25, row_count),
            "rating": random.integers(1, 6, row_count).astype(float),
            "time": random.choice([18_000, 18_000.5, 18_001, 18_400], row_count) * MICROSECONDS_PER_DAY,
        }
    ).astype({"time": np.int64})


def assert_arrays_equal(actual_arrays, expected_arrays):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("case", ["integer ids with item features", "text ids with an empty shard"])
def test_in_memory_features_equal_stored_features(spark, tmp_path, case):
    shard_count = 3
    if case == "integer ids with item features":
        ratings = generate_ratings(user_count=30)
        items = pd.DataFrame({"item": range(27), "genre": ["a", "b", "c"] * 9, "price": np.arange(27) ** 1.5})
    else:
        ratings = generate_ratings(user_count=2)
        ratings = ratings.assign(user="usér " + ratings["user"].astype(str), item="i" + ratings["item"].astype(str))
        items = ()
    featurize(spark, ratings, tmp_path / "features", FeatureSettings(shards=shard_count), items)
    expected = FeatureDataset(tmp_path / "features")
    encoded_features = expected.get_file(layout.ITEM_FEATURES).read_table().to_pandas()
    item_features = encoded_features.pivot(index="id", columns="feature", values="value") if len(items) else None
    actual = InMemoryFeatureDataset(ratings.sample(frac=1, random_state=0), shard_count, item_features)

    actual_fields = {key: value for key, value in actual.manifest.to_fields().items() if key not in SOURCE_KEYS}
    assert actual_fields == {key: expected.manifest.to_fields()[key] for key in actual_fields}
    assert {"fingerprint", "mean", "deviation", "scale", "shard_ratings", "feature_names"} < set(actual_fields)
    assert min(actual.manifest.repeats, actual.manifest.averaged, actual.manifest.re_ratings) > 0

    assert actual.item_ids == expected.item_ids
    assert actual.metadata.feature_counts == expected.metadata.feature_counts
    assert_arrays_equal([actual.metadata.item_counts], [expected.metadata.item_counts])
    assert_arrays_equal(actual.metadata.item_features, expected.metadata.item_features)
    assert_arrays_equal(vars(actual.metadata.calendar).values(), vars(expected.metadata.calendar).values())

    for shard_index in range(shard_count):
        actual_ids, actual_histories = actual.read_shard(shard_index, COLUMN_TYPES)
        expected_ids, expected_histories = expected.read_shard(shard_index, COLUMN_TYPES)
        assert actual_ids == expected_ids
        assert_arrays_equal(
            [actual_histories.offsets, actual_histories.mean_day, *actual_histories.columns.values()],
            [expected_histories.offsets, expected_histories.mean_day, *expected_histories.columns.values()],
        )
