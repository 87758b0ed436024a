"""Every representation of ids and times gives the result of the plain one, or a TempcfError."""

from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import Row

import synthetic_data
from tempcf.errors import TempcfError
from tempcf.prediction.dataframes import NO_TIME, extract_role_columns, resolve_as_of, to_microseconds
from tempcf.prediction.predictor import Predictor

RATINGS = synthetic_data.generate_factor_ratings(users=40, ratings_per_user=10)
SECONDS = 883_657_800
TIMESTAMP = pd.Timestamp(SECONDS, unit="s", tz="UTC")
LOCAL_TIME = datetime(1998, 1, 1, 21, 30)  # TIMESTAMP in Asia/Tokyo


@pytest.fixture(scope="module")
def predictor():
    return Predictor(synthetic_data.train_model(RATINGS, model="blf", epochs=3))


def parse_time_column(times):
    frame = pd.DataFrame({"time": times}).assign(user=1, item=1)
    return to_microseconds(extract_role_columns(frame, None, ("user", "item"))["time"], "Asia/Tokyo").tolist()


@pytest.mark.parametrize("copies", [1, 40])
@pytest.mark.parametrize(
    "ids",
    [
        [Decimal("0.00"), Decimal("10.00")],
        [Decimal("0E-10"), Decimal("1E+1")],
        ["0", 10.0],
        [np.float32(0), "10"],
        [Decimal("0.0"), "10"],
        [0, b"10"],
    ],
)
def test_integral_numbers_of_any_type_match_the_integer_id(predictor, ids, copies):
    pairs = pd.DataFrame({"user": ids * copies, "item": ids * copies})
    expected = pd.DataFrame({"user": [0, 10] * copies, "item": [0, 10] * copies})
    assert predictor.predict(pairs)["prediction"].equals(predictor.predict(expected)["prediction"])
    assert predictor.select_candidates(ids, None, 0).tolist() == predictor.select_candidates([0, 10], None, 0).tolist()
    actual = predictor.fold_in(pairs.assign(rating=3)).predict(expected)
    assert actual.equals(predictor.fold_in(expected.assign(rating=3)).predict(expected))


@pytest.mark.parametrize(
    "ids",
    [
        np.array([[1], [2]]),
        np.array([1, 2], ">i8"),
        pd.DataFrame({"id": [1, 2]}),
        pa.table({"id": [1, 2]}),
        pa.array([[1], [2]]),
        [(1,), (2,)],
        [Row(id=1), Row(id=2)],
        [{"id": 1}, {"id": 2}],
        [1, (2,)],
    ],
)
def test_one_column_is_flattened(predictor, ids):
    assert predictor.recommend(ids, deny=ids).equals(predictor.recommend([1, 2], deny=[1, 2]))
    assert predictor.recommend(allow=ids).equals(predictor.recommend(allow=[1, 2]))
    assert predictor.similar(ids).equals(predictor.similar([1, 2]))


@pytest.mark.parametrize("parameter", ["users", "allow", "deny"])
@pytest.mark.parametrize("ids", [np.ones((2, 2)), np.ones((2, 1, 1)), RATINGS, [(1, "a")], [Row(user=1, item=2)]])
def test_several_columns_are_rejected(predictor, parameter, ids):
    with pytest.raises(TempcfError, match=f"`{parameter}` has"):
        predictor.recommend(**{parameter: ids})


@pytest.mark.parametrize("parameter", ["allow", "deny"])
@pytest.mark.parametrize("item_id", ["12.0", "12\n", "'12'"])
def test_a_decorated_item_id_is_rejected(predictor, parameter, item_id):
    with pytest.raises(TempcfError, match='but it has "12"'):
        predictor.recommend(**{parameter: ["3", item_id]})


@pytest.mark.parametrize("entity", ["user", "item"])
def test_a_known_id_that_is_spelled_as_a_float_is_rejected(predictor, entity):
    ratings = pd.DataFrame({"user": ["1"], "item": "1", "rating": 3})
    folded = predictor.fold_in(ratings.assign(user="new"))
    for method in (predictor.predict, predictor.fold_in, folded.predict):
        with pytest.raises(TempcfError, match=f'no {entity} "12.0", but it has "12"'):
            method(ratings.assign(**{entity: "12.0"}))
    assert folded.predict(ratings.assign(**{entity: "999.0"}))["cold_start"].all()
    with pytest.raises(TempcfError, match='but it has "12"'):
        predictor.recommend("12.0")


def test_a_folded_in_user_id_that_is_spelled_as_a_float_is_rejected(predictor):
    ratings = pd.DataFrame({"user": ["999"], "item": "1", "rating": 3})
    with pytest.raises(TempcfError, match=r'no user "999\.0", but it has "999"'):
        predictor.fold_in(ratings).predict(ratings.assign(user="999.0"))


@pytest.mark.parametrize(
    "times",
    [
        pd.Categorical([TIMESTAMP.tz_convert("America/New_York"), None]),
        pd.Categorical([TIMESTAMP.isoformat(), None]),
        pd.Categorical([SECONDS, None]),
        [str(SECONDS), None],
        [f"{SECONDS}.0", None],
        [f"{SECONDS}000000000", None],
        [Decimal(SECONDS), None],
        [str(SECONDS), SECONDS, None],
        np.array([SECONDS], ">i8"),
        np.array([LOCAL_TIME], ">M8[s]"),
        pd.Series([LOCAL_TIME, pd.Timestamp(LOCAL_TIME), LOCAL_TIME.isoformat(), pd.NaT], dtype=object),
        pd.Series([TIMESTAMP, TIMESTAMP.tz_convert("Europe/Paris"), TIMESTAMP.to_pydatetime()], dtype=object),
    ],
)
def test_time_representations_give_the_same_instant(times):
    assert parse_time_column(times) == [NO_TIME if is_null else SECONDS * 10**6 for is_null in pd.isna(times)]


def test_a_datetime_after_a_date_keeps_its_time_of_day():
    assert parse_time_column([date(1998, 1, 1), LOCAL_TIME])[1] == SECONDS * 10**6


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([1998010112], "date in digits"),
        ([199801011230, None], "date in digits"),
        (["19980101123000"], "date in digits"),
        ([LOCAL_TIME, LOCAL_TIME.replace(tzinfo=UTC)], "some have an offset"),
        ([TIMESTAMP, pd.Timestamp(LOCAL_TIME)], "some have an offset"),
        ([TIMESTAMP, SECONDS], "mix datetimes and numbers"),
    ],
)
def test_ambiguous_times_are_rejected(times, message):
    with pytest.raises(TempcfError, match=message):
        parse_time_column(times)


def test_epoch_times_are_accepted_if_only_some_resemble_dates():
    assert parse_time_column([1998010112, 1998019999]) == [1998010112 * 10**6, 1998019999 * 10**6]


@pytest.mark.parametrize("unit", ["Y", "D", "h", "ns"])
def test_as_of_accepts_datetime64(predictor, unit):
    expected = resolve_as_of("1998-01-01", predictor.calendar)
    assert resolve_as_of(np.datetime64("1998", unit), predictor.calendar) == expected


@pytest.mark.parametrize("levels", [["time"], ["user", "item"], ["item", "time", "rating"]])
def test_named_index_levels_supply_missing_roles(levels):
    roles = ("user", "item", "rating")
    assert extract_role_columns(RATINGS.set_index(levels), None, roles) == extract_role_columns(RATINGS, None, roles)


def test_columns_take_precedence_over_index_levels():
    roles = ("user", "item")
    indexed = RATINGS.rename_axis("user_id")
    assert extract_role_columns(indexed, None, roles) == extract_role_columns(RATINGS, None, roles)
    assert "time" not in extract_role_columns(RATINGS.set_index("time"), "time=none", roles)
