"""Resolving paths and URIs, and reading and writing files through them."""

import pickle

import pandas as pd
import pyarrow as pa
import pytest

from tempcf.errors import TempcfError
from tempcf.storage.atomic_output import publish
from tempcf.storage.paths import StoragePath


def test_all_forms_of_a_local_path_are_equal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "a b"
    assert {StoragePath(name) for name in ("a b", "./a b/", path, path.as_uri(), f"file:{path}")} == {StoragePath(path)}
    assert StoragePath("a b").spark_uri == f"file://{path}"


def test_s3_path_has_a_spark_uri_and_a_display_form_without_credentials():
    path = StoragePath("s3a://key:secret@bucket/logs/?session_token=secret") / "day"
    assert path == StoragePath("s3://bucket/logs/day") == pickle.loads(pickle.dumps(path))
    assert (str(path), path.spark_uri) == ("s3://bucket/logs/day", "s3a://bucket/logs/day")


def test_files_round_trip(output_directory):
    table = pa.table({"a": [1, 2], "b": ["x", "y"]})
    (output_directory / "deep/t.parquet").write_table(table)
    (output_directory / "raw.gz").write_bytes(b"not compressed")
    assert (output_directory / "deep" / "t.parquet").read_table(["b"]) == table.select(["b"])
    assert (output_directory / "raw.gz").read_bytes() == b"not compressed"
    assert [child.name for child in output_directory.list_children()] == ["deep", "raw.gz"]
    assert list(output_directory.list_files()) == ["deep/t.parquet", "raw.gz"]
    output_directory.delete()
    assert not output_directory.exists() and output_directory.list_children() == []


def test_error_names_an_unknown_scheme():
    with pytest.raises(TempcfError, match="Cannot open nowhere://host/x"):
        StoragePath("nowhere://host/x").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("dbfs:/x/y", "dbfs:///x/y"),
        ("hdfs:/x", "hdfs:///x"),
        ("HDFS:///x/", "hdfs:///x"),
        ("hdfs://namenode:8020//x", "hdfs://namenode:8020/x"),
        ("S3://bucket/X", "s3a://bucket/X"),
        ("s3://bucket/part-?/day=1", "s3a://bucket/part-?/day=1"),
        ("FILE:/x", "file:///x"),
        ("file://localhost/x", "file:///x"),
        ("//x", "file:///x"),
        ("export-12:30.csv", "file://CWD/export-12:30.csv"),
        ("./dbfs:/x", "file://CWD/dbfs:/x"),
    ],
)
def test_each_form_resolves_to_one_uri(text, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert StoragePath(text).spark_uri == expected.replace("CWD", str(tmp_path))
    assert StoragePath(StoragePath(text).uri) == StoragePath(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dbfs:/x", "Cannot open dbfs:///x.*/dbfs/PATH"),
        ("dbfs:x", "Write dbfs:/x"),
        ("s3:/bucket/x", "Write s3://bucket/x"),
        ("gs:///bucket/x", "Write gs://bucket/x"),
        ("file://relative/x", "not a valid file URI"),
        ("table:warehouse.model", "names a catalog table"),
    ],
)
def test_invalid_output_uri_fails_before_the_job_starts(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TempcfError, match=message), publish(text, "model"):
        pytest.fail("The job started.")
    assert list(tmp_path.iterdir()) == []


def test_inputs_that_are_not_paths_are_recorded(tmp_path):
    inputs = {"ratings": pd.DataFrame({"user": [1, 2]}), "items": ["table:warehouse.items"]}
    with publish(tmp_path / "out", "features", inputs=inputs) as staged_output:
        pass
    assert staged_output.manifest.inputs == {"ratings": "(DataFrame)", "items": ["table:warehouse.items"]}
