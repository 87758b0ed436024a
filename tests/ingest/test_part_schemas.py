"""Each part of a source is read in its own schema."""

import gzip
import json
from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import orc

from tempcf.errors import TempcfError
from tempcf.ingest import read_ids, read_pairs
from tempcf.ingest.formats import footers
from tempcf.settings.inputs import InputSettings

MIDNIGHT = 1_699_920_000  # 2023-11-14 00:00 UTC
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
TIME_ENCODINGS = [
    *(f"{kind} {unit}" for kind in ("integer", "naive", "instant") for unit in TICKS_PER_SECOND),
    *("text s", "text ms", "float s", "iso s", "int96 ns"),
]
ID_TYPES = [pa.int32(), pa.int64(), pa.float64(), pa.string()]


def encode_times(seconds, encoding):
    kind, unit = encoding.split()
    if kind == "iso":
        return pa.array([datetime.fromtimestamp(value, UTC).isoformat() for value in seconds], pa.string())
    data_types = {"integer": pa.int64(), "text": pa.string(), "float": pa.float64(), "naive": pa.timestamp(unit)}
    ticks = pa.array([value * TICKS_PER_SECOND[unit] for value in seconds], pa.int64())
    return ticks.cast(data_types.get(kind, pa.timestamp(unit, "Asia/Tokyo")))


def write_part(path, rows, time_encoding, id_type=ID_TYPES[1], item_name="item"):
    users, items, ratings, seconds = (pa.array([row[index] for row in rows], pa.int64()) for index in range(4))
    columns = {"user": users.cast(id_type), item_name: items, "rating": ratings.cast(id_type)}
    table = pa.table(columns | {"time": encode_times(seconds.to_pylist(), time_encoding)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, use_deprecated_int96_timestamps=time_encoding.startswith("int96"))


def format_rows(rows):
    return sorted((str(user), str(item), rating, seconds) for user, item, rating, seconds in rows)


def read_id_set(spark, source):
    return {row.id for row in read_ids(spark, source, "item", InputSettings()).collect()}


def format_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


RATINGS = st.tuples(st.integers(0, 2**31 - 1), st.integers(0, 9), st.integers(1, 5), st.integers(2 * 10**8, 4 * 10**9))
PARTS = st.tuples(
    st.lists(RATINGS, max_size=4),
    st.sampled_from(["", "2024/01", "shop=a", "shop=1/year=2024", "x/shop=b/y", "year=2023/x/shop=c"]),
    st.sampled_from(TIME_ENCODINGS),
    st.sampled_from(ID_TYPES),
    st.sampled_from(["item", "item_id", "movieId"]),
)


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(PARTS, min_size=2, max_size=4).filter(lambda parts: sum(bool(part[0]) for part in parts) > 1))
def test_any_partitioning_and_time_unit_round_trips(load_ratings, tmp_path_factory, parts):
    root = tmp_path_factory.mktemp("parts")
    for index, (rows, directory, *encodings) in enumerate(parts):
        write_part(root / directory / f"{index}.parquet", rows, *encodings)
    expected = format_rows(row for rows, *_ in parts for row in rows)
    loaded = load_ratings(root)
    assert (loaded.rows, loaded.rejected, loaded.ratings.estimated_row_count) == (expected, {}, len(expected))


def test_every_time_encoding_in_one_source(load_ratings, tmp_path):
    rows = [(index, 1, 5, MIDNIGHT + index) for index in range(len(TIME_ENCODINGS))]
    for row, encoding in zip(rows, TIME_ENCODINGS, strict=True):
        write_part(tmp_path / f"{encoding}.parquet", [row], encoding)
    assert load_ratings(tmp_path).rows == format_rows(rows)


def test_time_zone_applies_only_to_parts_without_an_offset(load_ratings, write_parquet, tmp_path):
    write_parquet("0.parquet", user=[0], item=[1], rating=[5], time=[date(2023, 11, 14)])
    write_part(tmp_path / "1.parquet", [(1, 1, 5, MIDNIGHT)], "naive ns")
    write_part(tmp_path / "2.parquet", [(2, 1, 5, MIDNIGHT)], "instant us")
    assert [row[3] - MIDNIGHT for row in load_ratings(tmp_path, time_zone="Europe/Paris").rows] == [-3600, -3600, 0]


def test_values_that_cannot_be_converted_are_rejected(load_ratings, write_parquet, tmp_path):
    write_parquet("0.parquet", user=["007", "7"], item=[1, 1], rating=["4,5", "good"], time=[MIDNIGHT] * 2)
    times = [MIDNIGHT * 1000, MIDNIGHT * 1000, 12]
    write_parquet("1.parquet", user=[7.0, 7.5, 8.0], item=[1] * 3, rating=[3] * 3, time=times)
    loaded = load_ratings(tmp_path, max_rejected=0.6)
    assert loaded.rows == [("007", "1", 4.5, MIDNIGHT), ("7", "1", 3, MIDNIGHT)]
    assert loaded.rejected == {
        "rating is not a number": 1,
        "user id is not an exact whole number": 1,
        "time cannot be read in the unit or format of its part": 1,
    }


def test_incompatible_parts_are_both_named(load_ratings, write_parquet):
    timed = write_parquet("timed.parquet", user=[1], item=[1], rating=[5], time=[MIDNIGHT])
    with pytest.raises(TempcfError, match=r"/timed\.parquet and .*/untimed\.parquet .* only one has a time column"):
        load_ratings([timed, write_parquet("untimed.parquet", user=[1], item=[1], rating=[5])])
    milliseconds = write_parquet("ms.parquet", user=[1], item=[1], rating=[5], time=[MIDNIGHT * 1000])
    with pytest.raises(TempcfError, match=r"/timed\.parquet and .*/ms\.parquet store times in different units"):
        load_ratings([timed, milliseconds], time_format="ms")
    with pytest.raises(TempcfError, match=r"(?s)other\.parquet: there is no item column.*/timed\.parquet"):
        load_ratings([timed, write_parquet("other.parquet", user=[1], thing=[1], rating=[5], time=[MIDNIGHT])])


def test_columns_of_later_parts_are_merged(spark, load_attributes, write_parquet, tmp_path):
    write_parquet("pairs/0.parquet", user=[1], item=[1], note=[5])
    write_parquet("pairs/1.parquet", item_id=[2], item=["Alien"], user=[2], note=["x"], channel=["web"])
    pairs = read_pairs(spark, tmp_path / "pairs", InputSettings()).rows.drop("_user", "_time")
    assert sorted((row.asDict() for row in pairs.collect()), key=lambda row: row["user"]) == [
        {"user": 1, "item_id": 1, "note": "5", "item": None, "channel": None, "_item": "1"},
        {"user": 2, "item_id": 2, "note": "x", "item": "Alien", "channel": "web", "_item": "2"},
    ]
    write_parquet("items/0.parquet", item=[1], genre=["drama"])
    write_parquet("items/1.parquet", item=[2], price=[9.5])
    assert load_attributes(tmp_path / "items").values == {"genre": {"1": {"drama"}}, "price": {"2": {9.5}}}


def test_id_lists_match_parts_by_role(spark, write_file, write_parquet, tmp_path):
    write_parquet("parquet/0.parquet", item=[1])
    write_parquet("parquet/1.parquet", item_id=["b"], reason=["recalled"])
    assert read_id_set(spark, tmp_path / "parquet") == {"1", "b"}
    write_file('{"item": 1}\n', "json/0.json")
    write_file('[{"item_id": "b", "item": "Alien"}]', "json/1.json")
    assert read_id_set(spark, tmp_path / "json") == {"1", "b"}
    with pytest.raises(TempcfError, match="others have only the keys reference"):
        read_id_set(spark, write_file('{"item": 1}\n{"reference": 2}\n', "unknown.json"))


def test_orc_parts(load_ratings, tmp_path):
    (tmp_path / "nested").mkdir()
    orc.write_table(pa.table({"user": [1], "item": [1], "rating": [5]}), tmp_path / "0.orc")
    orc.write_table(pa.table({"rating": [3.5], "item_id": ["b"], "user": [2]}), tmp_path / "nested/1.orc")
    loaded = load_ratings(tmp_path)
    assert (loaded.rows, loaded.ratings.estimated_row_count) == ([("1", "1", 5, 0), ("2", "b", 3.5, 0)], 2)


def test_json_parts_with_different_keys_and_time_units(load_ratings, write_file, tmp_path):
    write_file(format_json_lines([{"user": 1, "item": 1, "rating": 5, "ts": MIDNIGHT}]), "0.json")
    write_file(format_json_lines([{"user": 2, "item_id": 2, "rating": 4, "ts": MIDNIGHT * 1000}]), "1.json")
    write_file("[]", "2.json")
    assert load_ratings(tmp_path).rows == format_rows([(1, 1, 5, MIDNIGHT), (2, 2, 4, MIDNIGHT)])


def test_csv_parts_with_different_time_units(load_ratings, write_file, tmp_path):
    for user, time in enumerate([MIDNIGHT, MIDNIGHT * 1000, "2023-11-14T00:00:00Z"]):
        write_file(f"user,item,rating,time\n{user},1,5,{time}\n", f"{user}.csv")
    write_file("user,item,rating,time\n", "3.csv")
    assert load_ratings(tmp_path).rows == format_rows((user, 1, 5, MIDNIGHT) for user in range(3))


@pytest.mark.parametrize("name", ["lines.json", "lines.json.gz", "array.json"])
def test_json_keys_that_appear_late(spark, load_ratings, write_file, name):
    records = [{"user": 1, "item": index, "rating": 5, "ts": MIDNIGHT, "text": "x" * 900} for index in range(100)]
    records += [{"user": 1, "item_id": index, "rating": 5, "ts": MIDNIGHT} for index in range(100, 300)]
    content = (json.dumps(records, indent=1) if "array" in name else format_json_lines(records)).encode()
    path = write_file(gzip.compress(content) if name.endswith(".gz") else content, name)
    assert load_ratings(path).rows == format_rows((1, index, 5, MIDNIGHT) for index in range(300))
    if name == "lines.json":
        assert read_id_set(spark, path) == set(map(str, range(300)))
        assert {row._item for row in read_pairs(spark, path, InputSettings()).rows.collect()} == read_id_set(
            spark, path
        )


def test_footers_of_many_files_are_read_on_executors(load_ratings, tmp_path, monkeypatch):
    rows = [(1, 1, 5, MIDNIGHT), (2, 1, 5, MIDNIGHT)]
    write_part(tmp_path / "0.parquet", rows[:1], "naive ns")
    write_part(tmp_path / "1.parquet", rows[1:], "naive us")
    monkeypatch.setattr(footers, "MIN_DISTRIBUTED_FILE_COUNT", 2)
    monkeypatch.setattr(footers, "_read_on_driver", lambda *arguments: pytest.fail("read on the driver"))
    assert load_ratings(tmp_path).rows == format_rows(rows)
