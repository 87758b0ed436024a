"""Pairs retain their rows and columns, and gain parsed ids and times."""

from decimal import Decimal

import pyarrow as pa
import pytest

from tempcf.errors import TempcfError
from tempcf.ingest import read_pairs
from tempcf.settings.inputs import InputSettings


def collect_keys(pairs):
    return [tuple(row) for row in pairs.rows.select("_user", "_item", "_time").collect()]


def test_all_rows_and_columns_are_retained(spark, write_file):
    path = write_file("Note.1,userId,item,date\nx,007,a,2023-11-14\ny,007,a,\nz,,a,2023-11-14\nw,7,b,soon\n")
    pairs = read_pairs(spark, path, InputSettings(max_rejected=0.5))
    assert pairs.rows.columns == ["Note.1", "userId", "item", "date", "_user", "_item", "_time"]
    assert [tuple(row) for row in pairs.rows.collect()] == [
        ("x", "007", "a", "2023-11-14", "007", "a", 1699920000 * 10**6),
        ("y", "007", "a", None, "007", "a", None),
        ("z", None, "a", "2023-11-14", None, "a", 1699920000 * 10**6),
        ("w", "7", "b", "soon", "7", "b", None),
    ]
    assert pairs.validate() == {"no user": 1, "time cannot be read": 1}


@pytest.mark.parametrize(
    ("first", "second", "is_text"),
    [
        (pa.array([2**60 + 1]), pa.array([0.5]), True),
        (pa.array([Decimal("19.99")], pa.decimal128(38, 18)), pa.array([Decimal(5)], pa.decimal128(38, 0)), True),
        (pa.array([3]), pa.array([0.5]), False),
    ],
)
def test_numeric_columns_of_different_types_keep_their_values(spark, write_parquet, first, second, is_text):
    paths = [
        write_parquet(f"{index}.parquet", user=[index], item=[1], amount=values)
        for index, values in enumerate([first, second])
    ]
    amounts = [row.amount for row in read_pairs(spark, paths, InputSettings()).rows.orderBy("user").collect()]
    assert list(map(Decimal, amounts)) == [first[0].as_py(), second[0].as_py()]
    assert isinstance(amounts[0], str) == is_text


def test_numeric_ids_match_their_text_or_are_rejected(spark):
    frame = spark.sql("select * from values (4294967297, 1.0d), (2, 1.5d), (3, 1e20d) as pairs(user, item)")
    pairs = read_pairs(spark, frame, InputSettings())
    assert collect_keys(pairs) == [("4294967297", "1", None), ("2", None, None), ("3", None, None)]
    assert pairs.rows.dtypes[:2] == frame.dtypes
    with pytest.raises(TempcfError, match="2 x item id is not an exact whole number"):
        pairs.validate()


@pytest.mark.parametrize(
    ("file", "row_count", "first_key"),
    [
        ("netflix-prize/probe.txt", 8, ("9076990", "1", None)),
        ("netflix-prize/qualifying.txt", 8, ("9080473", "1", 1134691200 * 10**6)),
        ("movielens-10m/ratings.dat", 26, ("90001", "1", 931620873 * 10**6)),
        ("amazon-2018/Specimen.json", 22, ("AMADEUP00005", "0009990011", 1499644800 * 10**6)),
    ],
)
def test_pairs_in_public_formats(spark, samples_directory, file, row_count, first_key):
    actual = collect_keys(read_pairs(spark, str(samples_directory / file), InputSettings()))
    assert (len(actual), actual[0]) == (row_count, first_key)


@pytest.mark.parametrize(("line", "time"), [("u\ta", None), ("u\ta\t4", None), ("u\ta\t1970-01-02", 86400 * 10**6)])
def test_headerless_pairs(spark, write_file, line, time):
    assert collect_keys(read_pairs(spark, write_file(line), InputSettings())) == [("u", "a", time)]


def test_json_ids_are_preserved(spark, write_file):
    lines = '{"user": 100000000000000000001, "item": 7, "n": 1}\n{"user": 1.5, "item": "007", "n": 2}\n'
    pairs = read_pairs(spark, write_file(lines, "pairs.json"), InputSettings())
    assert collect_keys(pairs) == [("100000000000000000001", "7", None), ("1.5", "007", None)]
    assert dict(pairs.rows.dtypes)["n"] == "bigint"


def test_duplicate_column_name_is_an_error(spark, write_file):
    with pytest.raises(TempcfError, match='two columns named "note"'):
        read_pairs(spark, write_file("user,item,note,Note\nu,a,1,2\n"), InputSettings())
