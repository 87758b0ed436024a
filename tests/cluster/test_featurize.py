"""The featurize job on ratings that are few enough to count by hand."""

import json

import pyarrow.parquet as pq
import pytest

RATINGS_CSV = """user,item,rating,date
u,a,5,2020-01-01
u,a,5,2020-01-01
u,b,2,2020-01-02
u,b,4,2020-01-02
v,a,1,2020-01-02
u,a,4,2020-02-01
v,z,3,2020-02-01
w,a,2,2020-02-02
"""


@pytest.fixture
def run_featurize(run_cli, tmp_path):
    def run_featurize(*options, status=0):
        (tmp_path / "ratings.csv").write_text(RATINGS_CSV)
        return run_cli(
            "featurize", "--ratings", tmp_path / "ratings.csv", "--out", tmp_path / "out", *options, status=status
        )

    return run_featurize


def test_manifest_items_and_calendar(run_featurize, tmp_path):
    run_featurize("--holdout", "after:2020-02-01", "--shards", 4)
    manifest = json.loads((tmp_path / "out" / "_manifest.json").read_text())
    expected = {"ratings": 6, "users": 3, "items": 3, "repeats": 1, "averaged": 1, "re_ratings": 1}
    expected |= {"training_ratings": 3, "holdout_ratings": 3, "holdout_cold": 2, "sparse_ratings": 0}
    expected |= {"dates": ["2020-01-01", "2020-02-02"], "has_time_of_day": False, "scale": [1, 5], "mean": 3}
    assert {name: manifest[name] for name in expected} == expected
    assert manifest["deviation"] == pytest.approx((8 / 3) ** 0.5)
    assert (len(manifest["shard_ratings"]), sum(manifest["shard_ratings"]), sum(manifest["shard_users"])) == (4, 3, 2)
    data_directory = tmp_path / "out" / manifest["data"]
    assert pq.read_table(data_directory / "items.parquet").to_pydict() == {"id": ["a", "b"], "ratings": [2, 1]}
    assert pq.read_table(data_directory / "calendar.parquet").to_pydict() == {"day": [18262, 18263], "ratings": [1, 2]}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "ratings.csv"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--holdout", "after:2021-01-01"], "selects none of the ratings"),
        (["--min-ratings", 9], "no rating to train on"),
        (["--scale", "7-9"], "no valid row remains"),
        (["--where", "rating > 9"], "no row meets"),
    ],
)
def test_an_empty_split_is_rejected(run_featurize, tmp_path, options, message):
    assert message in run_featurize(*options, "--shards", 1, status=1)
    assert not (tmp_path / "out").exists()
