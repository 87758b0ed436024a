"""Empty sources, the inferred scale, and the conservation of rows."""

import os

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tempcf.errors import TempcfError
from tempcf.ingest import RowCounts, read_attributes, read_ids, read_ratings
from tempcf.ingest.hadoop_files import HadoopFileSystem
from tempcf.settings.inputs import InputSettings
from tempcf.spark.conf import override_conf


def test_allow_empty_returns_zero_rows(spark, write_file, tmp_path):
    write_file("", "markers/_SUCCESS")
    pq.write_table(pa.table({"user": [1], "item": [1], "rating": [1]})[:0], tmp_path / "empty.parquet")
    sources = [
        (write_file("", "zero.csv"), {}),
        (write_file("user,item,rating,time\n", "header.csv"), {}),
        (str(tmp_path / "markers"), {}),
        (str(tmp_path / "empty.parquet"), {}),
        (write_file("user,item,rating\nu,a,1\n"), {"where": "rating > 1"}),
        (pd.DataFrame(), {}),
    ]
    for source, settings in sources:
        ratings = read_ratings(spark, source, InputSettings(**settings), allow_empty=True)
        assert (ratings.rows.collect(), ratings.validate(), ratings.row_counts.valid) == ([], {}, 0)
    with pytest.raises(TempcfError, match="no such file"):
        read_ratings(spark, str(tmp_path / "absent.csv"), InputSettings(), allow_empty=True)


def test_ratings_outside_the_inferred_scale_are_rejected(spark, write_file):
    path = write_file("user,item,rating\nu,a,1\nu,b,5\nu,c,999\n")
    ratings = read_ratings(spark, path, InputSettings(max_rejected=0.5), inferred_scale=(1, 5))
    assert sorted(row.rating for row in ratings.rows.collect()) == [1, 5]
    assert ratings.validate() == {"rating outside the inferred scale": 1}
    assert (ratings.row_counts, ratings.scale) == (RowCounts(source=3, filtered=0, rejected=1), None)
    with pytest.raises(TempcfError, match=r"--where.*--scale"):
        read_ratings(spark, path, InputSettings(), inferred_scale=(1, 5)).validate()


def test_row_counts_come_from_the_footers(load_ratings, write_parquet, tmp_path):
    write_parquet("shop=a/0.parquet", user=[1, 2, None], item=[1, 1, 1], rating=[1, 2, 3])
    write_parquet("shop=b/0.parquet", user=[3, 4], item=[1, 1], rating=[4, 5])
    ratings = load_ratings(tmp_path, where="shop = 'a'", max_rejected=0.5).ratings
    assert (ratings.estimated_row_count, ratings.row_counts) == (5, RowCounts(source=5, filtered=2, rejected=1))


def test_fewer_rows_than_the_footers_list_is_an_error(spark, write_parquet):
    ratings = read_ratings(spark, write_parquet("0.parquet", user=[1], item=[1], rating=[1]), InputSettings())
    ratings.table.footer_row_count = 2
    ratings.rows.collect()
    with pytest.raises(TempcfError, match="footers list 2 rows, but Spark read 1"):
        ratings.validate()


def test_file_that_changed_after_listing_is_an_error(spark, write_file, tmp_path):
    content = "user,item,rating\nu,a,1\n"
    path = write_file(content)
    ratings = read_ratings(spark, tmp_path, InputSettings())
    ratings.rows.collect()
    os.utime(path, (0, 0))
    with pytest.raises(TempcfError, match=r"ratings\.csv was modified"):
        ratings.validate()
    write_file(content + "v,a,2\n")
    with pytest.raises(TempcfError, match=r"ratings\.csv changed from 23 to 29 bytes"):
        ratings.validate()
    (tmp_path / "ratings.csv").unlink()
    with pytest.raises(TempcfError, match=r"ratings\.csv was removed"):
        ratings.validate()


@pytest.mark.parametrize("entity_type", ["item", "user"])
@pytest.mark.parametrize("content", ["attributes", "ids"])
def test_attribute_or_id_file_that_changed_after_listing_is_an_error(
    spark, write_file, monkeypatch, content, entity_type
):
    path = write_file(f"{entity_type},group\n1,a\n", "entities.csv")
    read_head = HadoopFileSystem.read_head

    def append_and_read_head(filesystem, file, size):
        write_file(f"{entity_type},group\n1,a\n2,b\n", "entities.csv")
        return read_head(filesystem, file, size)

    monkeypatch.setattr(HadoopFileSystem, "read_head", append_and_read_head)
    read_source, source = (read_ids, path) if content == "ids" else (read_attributes, [path])
    with pytest.raises(TempcfError, match=r"entities\.csv changed from 15 to 19 bytes"):
        read_source(spark, source, entity_type, InputSettings())


def test_attribute_file_can_be_checked_after_the_last_action(spark, write_file):
    path = write_file("item,genre\n1,drama\n", "items.csv")
    attributes = read_attributes(spark, [path], "item", InputSettings())
    attributes.values.collect()
    attributes.check_unchanged()
    os.utime(path, (0, 0))
    with pytest.raises(TempcfError, match=r"items\.csv was modified"):
        attributes.check_unchanged()


@pytest.mark.parametrize("name", ["ratings.parquet", "ratings.csv"])
def test_session_settings_cannot_hide_an_unreadable_file(spark, tmp_path, name):
    frame = pd.DataFrame({"user": [1], "item": [1], "rating": [1]})
    path = tmp_path / name
    if name.endswith("parquet"):
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False)
    with override_conf(spark, {f"spark.sql.files.ignore{kind}Files": "true" for kind in ("Corrupt", "Missing")}):
        rows = read_ratings(spark, path, InputSettings()).rows
        path.unlink()
        with pytest.raises(Exception, match=name):
            rows.collect()
