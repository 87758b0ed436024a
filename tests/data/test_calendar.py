import numpy as np

from tempcf.data.calendar import Calendar
from tempcf.data.model_constants import ModelConstants
from tempcf.models.keys import compute_frequency_level


def to_days(*dates):
    return np.array(dates, "datetime64[D]").astype(int)


def test_bins_periods_and_weekdays():
    training_days = to_days("2020-01-01", "2020-01-05", "2020-01-10")
    calendar = Calendar.fit(training_days, np.ones(3), bins=5, period="season", time_zone="UTC")
    columns = calendar.compute_columns(to_days("2019-12-01", "2020-01-02", "2020-01-05", "2020-01-10", "2020-06-01"))
    assert columns["bin"].tolist() == [0, 0, 2, 4, 4]
    assert columns["period"].tolist() == [0, 0, 0, 0, 2]
    assert columns["weekday"].tolist() == [6, 3, 6, 4, 0]
    assert columns["position"].tolist() == [-1, -1, 1, 2, -1]


def test_frequency_levels():
    assert compute_frequency_level(np.array([0, 1, 6, 7, 45, 46]), ModelConstants()).tolist() == [-1, 0, 0, 1, 1, 2]


def test_a_bulk_import_day_does_not_make_the_other_days_outliers():
    calendar = Calendar.fit(np.arange(700), np.array([100_000] + [5] * 699), 30, "season", "UTC")
    assert (calendar.start, calendar.end) == (0, 699)
