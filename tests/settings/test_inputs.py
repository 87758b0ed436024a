"""Input settings, and the assignment of roles to columns."""

import pandas as pd
import pytest
from pydantic import ValidationError

from tempcf.data.columns import RATING_ROLES, ColumnMapping
from tempcf.prediction.dataframes import extract_role_columns
from tempcf.settings.inputs import InputSettings


@pytest.mark.parametrize(
    ("value", "scale"), [("1-5", (1, 5)), ("0.5,5", (0.5, 5)), ("-10-10", (-10, 10)), ([0, 1], (0, 1))]
)
def test_scale_is_parsed(value, scale):
    assert InputSettings(scale=value).scale == scale


def find_time_column(*names):
    names = ["user", "item", *names]
    roles = ColumnMapping.parse(None, RATING_ROLES, ("user", "item"), "--columns").assign(names, "pairs")
    return names[roles["time"]] if "time" in roles else None


def test_attribute_dates_are_never_the_event_time():
    names = ["release_date", "is_candidate", "birthdate", "update", "signup_timestamp", "last_order_date", "runtime"]
    assert find_time_column(*names) is None
    pairs = pd.DataFrame({name: [1] for name in ["user", "item", *names]})
    assert list(extract_role_columns(pairs, None, ("user", "item"))) == ["user", "item"]


@pytest.mark.parametrize(
    "name",
    ["review_date", "event_timestamp", "rated_at", "order_date", "purchaseDate", "interaction_timestamp", "Date Rated"],
)
def test_event_time_is_preferred_to_other_dates(name):
    assert find_time_column("release_date", "dt", name) == name


def test_column_mapping_accepts_names_with_separators():
    mapping = ColumnMapping.parse({"user": "last, first", "item": "a=b"}, RATING_ROLES, ("user", "item"), "--columns")
    assert mapping.assign(["a=b", "last, first"], "pairs") == {"user": 1, "item": 0}


@pytest.mark.parametrize(
    ("columns", "positional_columns", "secondary_columns"),
    [
        (["user", "item"], ("user", "item"), None),
        ("user=buyer", (), "user=buyer"),
        ({"user": "a,b", "item": 2024}, (), {"user": "a,b", "item": "2024"}),
    ],
)
def test_only_columns_by_name_apply_to_a_secondary_file(columns, positional_columns, secondary_columns):
    settings = InputSettings(columns=columns)
    assert settings.positional_columns == positional_columns
    assert settings.for_secondary_file().columns == secondary_columns


def test_lists_and_mappings_from_yaml():
    settings = InputSettings(columns={"user": "buyer"}, item_features=["a", "b"], separator="tab")
    assert (settings.columns, settings.item_features, settings.separator) == ({"user": "buyer"}, "a,b", "\t")


@pytest.mark.parametrize(
    "setting", [{"scale": "5-1"}, {"scale": "five"}, {"encoding": "ansi?"}, {"time_zone": "Paris"}, {"decimal": ";"}]
)
def test_invalid_setting_is_rejected(setting):
    with pytest.raises(ValidationError, match=next(iter(setting))):
        InputSettings(**setting)
