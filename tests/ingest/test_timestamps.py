"""Detection and parsing of time formats."""

import re
import shlex

import pyarrow as pa
import pytest

from tempcf.errors import TempcfError
from tempcf.ingest import read_ratings
from tempcf.prediction.dataframes import to_microseconds
from tempcf.settings.inputs import InputSettings

INSTANT = 1700000040
MIDNIGHT = 1699920000


@pytest.fixture
def parse_times(load_ratings, write_file):
    def parse_times(*values, **settings):
        lines = "".join(f"u;{index};3;{value}\n" for index, value in enumerate(values))
        return [row[3] for row in load_ratings(write_file("user;item;rating;time\n" + lines), **settings).rows]

    return parse_times


@pytest.fixture
def spark_in_tokyo(spark):
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    yield
    spark.conf.set("spark.sql.session.timeZone", "UTC")


@pytest.mark.parametrize(
    ("values", "settings", "expected"),
    [
        (["1700000040", "1700000001", "1700000020.5"], {}, [INSTANT, 1700000001, 1700000020.5]),
        (["1700000040000"], {}, [INSTANT]),
        (["1700000040000001999"], {}, [INSTANT + 1e-6]),
        (["2023-11-14T22:14:00Z", "2023-11-14T23:14:00+01:00", "2023-11-14 22:14"], {}, [INSTANT] * 3),
        (["2023-11-14T22:14:00Z", "2023/11/14 23:14:00"], {"time_zone": "Europe/Paris"}, [INSTANT] * 2),
        (["20231114"], {"time_format": "yyyyMMdd"}, [MIDNIGHT]),
        (["14/11/2023 22:14", "4/11/2023 0:00"], {"time_format": "dd/MM/yyyy HH:mm"}, [INSTANT, MIDNIGHT - 864000]),
        (["11/14/2023T23:14+0100"], {"time_format": "%m/%d/%YT%H:%M%z"}, [INSTANT]),
        (["45244,5"], {"time_format": "excel"}, [MIDNIGHT + 43200]),
        (["Tue Nov 14 15:14:00 -0700 2023"], {"time_format": "EEE MMM dd HH:mm:ss Z yyyy"}, [INSTANT]),
        (["Tue Nov 14 22:14:00 +0000 2023", "Sat Nov  4 00:00:00 UTC 2023"], {}, [INSTANT, MIDNIGHT - 864000]),
        (
            ["Tue, 14 Nov 2023 22:14:00 GMT", "Tue, 14 Nov 2023 14:14:00 -0800 (PST)", "14 Nov 2023 18:14 EDT"],
            {"time_zone": "Europe/Paris"},
            [INSTANT] * 3,
        ),
        (["Tuesday, November 14th, 2023 10:14 PM"], {"time_format": "%A, %B %d, %Y %I:%M %p"}, [INSTANT]),
        (
            ["14.11.2023 22:14:00.25", "14.11.2023 22:14:00", "14.11.2023 22:14:00.000001999"],
            {"time_format": "dd.MM.yyyy HH:mm:ss.SSS"},
            [INSTANT + 0.25, INSTANT, INSTANT + 1e-6],
        ),
        (["2023-11-14 22:14:00,5"], {}, [INSTANT + 0.5]),
        (["14/11/23", "02/01/70"], {"time_format": "dd/MM/yy"}, [MIDNIGHT, 86400]),
        (["-5", "12"], {"time_format": "s"}, [-5, 12]),
        (["1700000040", "1700000040000", "2023-11-14T22:14:00Z"], {"time_format": "mixed"}, [INSTANT] * 3),
    ],
)
def test_parsed_time_is_independent_of_the_session_time_zone(parse_times, spark_in_tokyo, values, settings, expected):
    assert parse_times(*values, **settings) == expected


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        (["20231114"], {}, "--time-format yyyyMMdd or"),
        (["202311142214"], {}, "--time-format yyyyMMddHHmm or --time-format milliseconds"),
        (["03/04/2023"], {}, "dd/MM/yyyy or --time-format MM/dd/yyyy"),
        (["45244"], {}, "unit is ambiguous"),
        (["1,7E+12"], {}, "a spreadsheet has rounded"),
        (["1700000040000", "1700000001", "1700000020"], {}, 'another unit.*"1700000040000"'),
        (["1700000040000", "1700000001000", "1700000020"], {}, 'another unit.*"1700000020"'),
        (["2023-11-14", "2023-11-15", "12:30"], {}, 'time cannot be read.*"12:30"'),
        (["2023-11-14", "9999-12-31"], {}, "outside the years 1900-2200"),
        (["2023-11-14", ""], {}, "1 x no time"),
        (["2023-11-14"], {"time_format": "YYYY-mm-dd"}, "--time-format"),
        (["2023-11-14"], {"time_format": "yyyy-MM-ddd"}, "--time-format"),
    ],
)
def test_ambiguous_or_invalid_times_are_rejected(parse_times, values, settings, message):
    with pytest.raises(TempcfError, match=message):
        parse_times(*values, **settings)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["11/14/2023 10:14:00 PM", "11/14/2023 10:14 PM", "11/14/2023"], [INSTANT, INSTANT, MIDNIGHT]),
        (["14-11-2023T23:14:00.000+01:00"], [INSTANT]),
        (["Tue Nov 14 23:14:00 CET 2023"], [INSTANT]),
        (["14-NOV-23"], [MIDNIGHT]),
        (["20231114221400"], [INSTANT]),
        (["2023111400"], [MIDNIGHT]),
    ],
)
def test_suggested_format_parses_the_values(parse_times, values, expected):
    with pytest.raises(TempcfError) as error:
        parse_times(*values)
    arguments = shlex.split(re.search("Pass (.*), or ignore", str(error.value))[1])
    assert parse_times(*values, time_format=arguments[1]) == expected


def test_suggested_option_ignores_times_of_a_headerless_file(load_ratings, write_file):
    path = write_file("u,a,3,last week\n")
    with pytest.raises(TempcfError, match="match no known format") as error:
        load_ratings(path, columns="user,item,rating,time")
    assert load_ratings(path, columns=str(error.value).split("--columns ")[1]).rows == [("u", "a", 3, 0)]


def test_summary_names_ignored_columns_that_look_like_times(spark, load_ratings, write_file):
    text_source = write_file("user,item,rating,release_date,is_candidate,stamp\nu,a,3,,1,2023-11-14\n")
    typed_source = spark.sql(
        "select 1 as user, 2 as item, 3 as rating, date'2023-11-14' as release_date, 7 as size, 1700000040 as stamp"
    )
    for source in (text_source, typed_source):
        ratings = load_ratings(source).ratings
        assert not ratings.timed
        assert re.search(
            'times: column "release_date", column "stamp"\\. .* --columns time=release_date', ratings.input_summary[-1]
        )
    assert load_ratings(text_source, columns="time=stamp").rows == [("u", "a", 3, MIDNIGHT)]


def test_times_can_be_ignored(parse_times):
    assert parse_times("whenever", columns="time=none") == [0]


@pytest.mark.parametrize(
    ("values", "time_zone", "expected_seconds"),
    [
        ([INSTANT, 10**8], "UTC", [INSTANT, 10**8]),
        ([INSTANT + 0.5], "UTC", [INSTANT + 0.5]),
        ([INSTANT * 10**3], "Europe/Paris", [INSTANT]),
        ([INSTANT * 10**6], "UTC", [INSTANT]),
        ([INSTANT * 10**9 + 999], "UTC", [INSTANT]),
        (["2023-11-14", "2023-11-14 22:14", "2023-11-14T22:14:00.25"], "UTC", [MIDNIGHT, INSTANT, INSTANT + 0.25]),
        (["2023-11-14T22:14:00Z", "2023-11-14T23:14:00+01:00"], "Asia/Tokyo", [INSTANT, INSTANT]),
        (["2023-11-14 23:14:00"], "Europe/Paris", [INSTANT]),
        (["2023-10-29 02:30:00"], "Europe/Paris", [1698539400]),  # occurs twice: the first is used
        ([45244], "UTC", None),
        ([INSTANT, INSTANT, INSTANT * 10**3], "UTC", None),
        (["last week"], "UTC", None),
    ],
)
def test_spark_and_in_memory_parsers_agree(spark, values, time_zone, expected_seconds):
    times = pa.array(values)
    row_count = len(values)
    table = pa.table({"user": range(row_count), "item": [1] * row_count, "rating": [3] * row_count, "time": times})

    def parse_with_spark():
        ratings = read_ratings(spark, table, InputSettings(time_zone=time_zone))
        rows = sorted(ratings.rows.collect())
        ratings.validate()
        return [row.time for row in rows]

    def parse_in_memory():
        return to_microseconds(times, time_zone).tolist()

    for parse_values in (parse_with_spark, parse_in_memory):
        if expected_seconds is None:
            with pytest.raises(TempcfError):
                parse_values()
        else:
            assert parse_values() == [round(seconds * 10**6) for seconds in expected_seconds]
