"""Inference of the rating scale from realistic histograms."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tempcf.data.scale import compute_histogram, infer_scale
from tempcf.errors import TempcfError

RANDOM = np.random.default_rng(0)
SCALES = {
    "stars": RANDOM.integers(1, 6, 5000),
    "half stars": RANDOM.integers(1, 11, 5000) / 2,
    "0 to 10": RANDOM.integers(0, 11, 5000),
    "1 to 10": RANDOM.integers(1, 11, 5000),
    "percent": RANDOM.normal(70, 12, 5000).clip(0, 100).round(),
    "tens": RANDOM.integers(1, 11, 5000) * 10,
    "binary": RANDOM.integers(0, 2, 5000),
    "thumbs": RANDOM.choice([-1, 1], 5000),
    "two thumbs": RANDOM.choice([-1, 0, 1, 2], 5000),
    "bipolar without zero": RANDOM.choice([-2, -1, 1, 2], 5000),
    "continuous": RANDOM.uniform(-10, 10, 5000),
    "unit interval": RANDOM.random(5000),
    "normal": RANDOM.normal(3, 1, 5000),
    "rare low values": np.r_[np.full(4000, 5), np.full(998, 4), 1, 0.5],
    "rare high values": np.r_[np.full(4000, 1), np.full(998, 2), 3, 5],
    "a rare zero far below": np.r_[RANDOM.integers(80, 101, 4999), 0],
    "one rare dislike": np.r_[np.full(4999, 5), 1],
    "three ratings": np.array([1, 2, 5]),
}


def select_on_scale(ratings, max_rejected=0.01):
    low, high = infer_scale(compute_histogram(pa.array(ratings, pa.float64())), max_rejected) or (-np.inf, np.inf)
    return ratings[(ratings >= low) & (ratings <= high)]


@pytest.mark.parametrize("name", SCALES)
def test_every_value_of_a_valid_scale_is_retained(name):
    np.testing.assert_array_equal(select_on_scale(SCALES[name]), SCALES[name])


@pytest.mark.parametrize("name", [name for name in SCALES if name != "three ratings"])
@given(outliers=st.lists(st.sampled_from([999, -999, 9999, 65535, 1e5]), min_size=1, max_size=20))
def test_only_outliers_are_excluded(name, outliers):
    np.testing.assert_array_equal(select_on_scale(np.r_[SCALES[name], outliers]), SCALES[name])


@pytest.mark.parametrize(
    ("name", "marker"),
    [("1 to 10", -1), ("0 to 10", -1), ("stars", -1), ("stars", 9), ("stars", 99), ("percent", -1), ("continuous", 99)],
)
@pytest.mark.parametrize("marker_count", [500, 50_000])
def test_a_frequent_marker_is_an_error_and_a_rare_one_is_excluded(name, marker, marker_count):
    with pytest.raises(TempcfError, match=f"(?s)such as {marker},.*--where.*--scale"):
        select_on_scale(np.r_[SCALES[name], np.full(marker_count, marker)])
    np.testing.assert_array_equal(select_on_scale(np.r_[SCALES[name], marker]), SCALES[name])
