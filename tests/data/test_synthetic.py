"""The distributions and the simulated effects of the synthetic ratings."""

import numpy as np
import pyarrow as pa
import pytest
from pydantic import ValidationError

from tempcf.data import synthetic
from tempcf.settings.generation import GenerationSettings


def generate_ratings(**options):
    settings = GenerationSettings(**{"ratings_count": 200_000} | options)
    chunks = [synthetic.generate_chunk(settings, index) for index in range(synthetic.count_chunks(settings))]
    return pa.concat_tables(chunks).to_pandas().assign(day=lambda rows: rows.time.dt.floor("D"))


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(synthetic, "CHUNK_ROWS", 70_000)


def test_distributions_resemble_netflix():
    rows = generate_ratings(ratings_count=200_003, user_count=2000)
    assert (len(rows), rows.user.nunique(), set(rows.rating)) == (200_003, 2000, {1, 2, 3, 4, 5})
    assert not rows.duplicated(["user", "item"]).any()
    for counts in (rows.user.value_counts(), rows.item.value_counts()):
        assert counts.max() > 10 * counts.median()
    assert len(rows) / rows.groupby(["user", "day"]).ngroups > 3
    assert (rows.user.diff() == 0).mean() < 0.05
    assert synthetic.FIRST_DATE <= rows.day.min().date() < rows.day.max().date() <= synthetic.LAST_DATE


def test_ratings_are_determined_by_the_seed():
    assert generate_ratings(seed=1).equals(generate_ratings(seed=1))
    assert not generate_ratings(seed=1).equals(generate_ratings(seed=2))


@pytest.mark.parametrize("entity_type", ["user", "item"])
def test_skew_gives_one_id_five_percent_of_the_rows(entity_type):
    assert generate_ratings(skew=entity_type)[entity_type].value_counts(normalize=True).max() == pytest.approx(
        0.05, abs=0.003
    )


@pytest.mark.parametrize(("rating_count", "user_count", "item_count"), [(1, 1, 1), (12, 3, 4), (7, 7, 2)])
def test_densest_and_sparsest_shapes(rating_count, user_count, item_count):
    rows = generate_ratings(ratings_count=rating_count, user_count=user_count, item_count=item_count)
    assert (len(rows.drop_duplicates(["user", "item"])), rows.user.nunique()) == (rating_count, user_count)


def test_impossible_counts_are_rejected():
    with pytest.raises(ValidationError, match="cannot have 13 ratings"):
        GenerationSettings(ratings_count=13, user_count=3, item_count=4)


def measure_effect(effect):
    """Return the ratings without effects, and what `effect` adds to each. It does not change earlier random draws."""
    keys = ["user", "item", "time"]
    baseline, simulated = (
        generate_ratings(planted=name).sort_values(keys, ignore_index=True) for name in ("none", effect)
    )
    assert baseline[keys].equals(simulated[keys])
    return baseline, simulated.rating - baseline.rating


def test_mean_shifts_at_the_change_point():
    rows, differences = measure_effect("jump")
    is_after = rows.day.dt.date >= synthetic.CHANGE_POINT_DATE
    assert differences[is_after].min() == 0 == differences[~is_after].max()
    assert differences[is_after].mean() - differences[~is_after].mean() == pytest.approx(
        synthetic.CHANGE_POINT_SHIFT, abs=0.06
    )


def test_user_day_bias_has_one_sign_per_day():
    rows, differences = measure_effect("day-mood")
    days = differences.groupby([rows.user, rows.day])
    assert differences.std() > 0.2
    assert (days.min() * days.max() >= 0).all()


@pytest.mark.parametrize(
    ("effect", "is_increasing"), [("none", False), ("better-items", True), ("better-matching", True)]
)
def test_ratings_increase_with_item_age_only_if_simulated(effect, is_increasing):
    rows = generate_ratings(planted=effect)
    years = (rows.day - rows.groupby("item").day.transform("min")).dt.days / 365
    assert (np.polyfit(years, rows.rating, 1)[0] > 0.04) == is_increasing
