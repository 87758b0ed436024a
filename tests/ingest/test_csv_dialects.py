"""Delimited files round-trip, whichever program wrote them."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tempcf.data.columns import RATING_ROLES, ColumnMapping
from tempcf.errors import TempcfError
from tempcf.ingest import read_ids, read_pairs
from tempcf.ingest.formats.csv_dialect import sniff_dialect
from tempcf.settings.inputs import InputSettings
from tempcf.spark.errors import translate_spark_errors

HEADER = ["user", "item", "rating", "review"]
WRITERS = ("rfc4180", "rfc4180-all", "spark", "spark-all", "mysql-enclosed", "mysql", "python-escapechar")
SPECIAL_ITEMS = ['called it "fine", then; left\t|', "C:\\dir,\\", 'line 1\nu9,i9,5,"line" 2', 'a\\"b']


def format_row(fields, writer, separator, line_end):
    if writer.startswith(("rfc4180", "python")):
        options = {"doublequote": False, "escapechar": "\\"} if writer.startswith("python") else {}
        quoting = csv.QUOTE_ALL if writer.endswith("all") else csv.QUOTE_MINIMAL
        output = io.StringIO()
        csv.writer(output, delimiter=separator, quoting=quoting, **options).writerow(fields)
        return output.getvalue().removesuffix("\r\n") + line_end

    def format_field(field):
        if writer == "spark" and not set(field) & {separator, '"', "\n"}:
            return field
        special = {"mysql": f"\\\n{separator}", "mysql-enclosed": '\\\n"'}.get(writer, '\\"')
        escaped = "".join(f"\\{character}" if character in special else character for character in field)
        return escaped if writer == "mysql" else f'"{escaped}"'

    return separator.join(map(format_field, fields)) + line_end


texts = st.text('ab é7,;|\t"\\\n', min_size=1, max_size=8).map(str.strip).filter(bool)
csv_files = st.fixed_dictionaries(
    {
        "rows": st.lists(st.tuples(texts, st.sampled_from(["0.5", "3", "4.25"]), texts), max_size=6),
        "writer": st.sampled_from(WRITERS),
        "separator": st.sampled_from(",;\t|"),
        "line_end": st.sampled_from(["\n", "\r\n", "\r"]),
        "bom": st.sampled_from(["", "\ufeff"]),
        "decimal_separator": st.sampled_from(".,"),
        "titles": st.lists(st.sampled_from(["Ratings export", "# March 2024", ""]), max_size=2),
    }
)


def build_file(rows, writer, separator, line_end, bom, decimal_separator, titles):
    """Return the file's text and its ratings. `SPECIAL_ITEMS` make the escape style identifiable."""
    rows = [*rows, *((item, "1.5", "ok") for item in SPECIAL_ITEMS), *[("plain", "2", "ok")] * 12]
    records = [
        [f"u{index}", item, rating.replace(".", decimal_separator), review]
        for index, (item, rating, review) in enumerate(rows)
    ]
    lines = [format_row(record, writer, separator, line_end) for record in [HEADER, *records]]
    expected = sorted((f"u{index}", item, float(rating), 0) for index, (item, rating, _) in enumerate(rows))
    return bom + "".join(title + line_end for title in titles) + "".join(lines), expected


@settings(max_examples=100)
@given(csv_files)
def test_any_dialect_is_detected(csv_file):
    text, expected = build_file(**csv_file)
    column_mapping = ColumnMapping.parse(None, RATING_ROLES, RATING_ROLES[:3], "--columns")
    dialect = sniff_dialect(
        text.removeprefix("\ufeff"), "ratings.csv", column_mapping, separator=None, is_complete=True
    )
    assert sorted(row[:2] for row in dialect.rows) == [row[:2] for row in expected]


def test_any_dialect_round_trips(load_ratings, write_file):
    @settings(max_examples=10)
    @given(csv_files)
    def check_round_trip(csv_file):
        text, expected = build_file(**csv_file)
        loaded = load_ratings(write_file(text))
        assert (loaded.rows, loaded.rejected) == (expected, {})

    check_round_trip()


def test_spark_csv_output_round_trips(spark, load_ratings, tmp_path):
    items = [*SPECIAL_ITEMS, "ends in \\", "a,\\b"]
    rows = [(f"u{index}", item, 3.0) for index, item in enumerate(items)]
    # One row per part, so some parts are valid in every escape style.
    frame = spark.createDataFrame(rows, "user string, item string, rating double")
    frame.write.option("maxRecordsPerFile", 1).csv(str(tmp_path / "ratings"), header=True)
    assert load_ratings(str(tmp_path / "ratings")).rows == [(*row, 0) for row in rows]


def test_first_escape_beyond_the_head_of_each_part(load_ratings, write_file, tmp_path):
    expected = []
    for writer in ("rfc4180", "spark", "mysql-enclosed", "mysql"):
        items = [f"plain item {index:030}" for index in range(1500)] + SPECIAL_ITEMS
        lines = [format_row([writer, item, "3", "ok"], writer, ",", "\n") for item in items]
        write_file(",".join(HEADER) + "\n" + "".join(lines), f"100% ratings/{writer}.csv")
        expected += [(writer, item, 3, 0) for item in items]
    loaded = load_ratings(str(tmp_path / "100% ratings"))
    assert (loaded.rows, loaded.rejected) == (sorted(expected), {})


def test_trailing_backslash_in_a_large_quoted_file_is_data(load_ratings, write_file):
    loaded = load_ratings(write_file("user,rating,item\n" + 'u,3,"a, b"\nu,3,c\n' * 4000 + "u,3,:-\\\nu,3,d\n"))
    assert ({row[1] for row in loaded.rows}, loaded.rejected) == ({"a, b", "c", ":-\\", "d"}, {})


@pytest.mark.parametrize("items", [['"Heroes', "plain", '12"'], ["C:\\", ":-\\", '"A" side']])
def test_quotes_and_backslashes_in_plain_tsv_are_data(load_ratings, write_file, items):
    loaded = load_ratings(write_file("user\trating\titem\n" + "".join(f"u\t3\t{item}\n" for item in items)))
    assert [row[1] for row in loaded.rows] == sorted(items)


@pytest.mark.parametrize("last_rows", ['u,b,3,"cut\nshort', 'u,b,3,"open\nu,c,3,"ok"\nu,d,3,12"\n'])
def test_unclosed_quote_never_merges_rows(load_ratings, write_file, last_rows):
    with pytest.raises(TempcfError, match=r"no closing quote|unclosed quote"):
        translate_spark_errors(load_ratings)(write_file('user,item,rating,review\nu,a,3,"two\nlines"\n' + last_rows))


def test_late_escape_in_a_numeric_file_is_not_misread(load_ratings, write_file):
    loaded = load_ratings(write_file("user,item,rating\n" + "1000,2000,3\n" * 6000 + '1,"a \\"b\\" c",3\n'))
    assert (len(loaded.rows), sum(loaded.rejected.values())) == (6000, 1)


def test_null_marker_is_null_in_every_reader(spark, load_ratings, load_attributes, write_file):
    dump = write_file("u\ti\t\\N\t\\N\n\\N\ti\t3\t1700000000\nu\t\\N\t3\t1700000000\nNA\tnull\t3\t1700000000\n")
    loaded = load_ratings(dump, max_rejected=1)
    assert loaded.rows == [("NA", "null", 3, 1700000000)]
    assert loaded.rejected == {"no user": 1, "no item": 1, "no rating": 1}

    pairs = read_pairs(spark, write_file("user,item,time,note\n\\N,NA,\\N,\\N\n", "pairs.csv"), InputSettings())
    assert [tuple(row) for row in pairs.rows.collect()] == [(None, "NA", None, None, None, "NA", None)]

    ids = read_ids(spark, write_file("NA\n\\N\nnull\n", "ids.txt"), "item", InputSettings())
    assert sorted(row.id for row in ids.collect()) == ["NA", "null"]

    loaded = load_attributes(
        write_file("item,title,genre\nNA,\\N,drama\n\\N,Moss,comedy\n", "items.csv"), max_rejected=1
    )
    assert (loaded.values, loaded.titles.count()) == ({"genre": {"NA": {"drama"}}}, 0)
