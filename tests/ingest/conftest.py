from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tempcf.ingest import read_attributes, read_ratings
from tempcf.settings.inputs import InputSettings


@pytest.fixture(scope="session")
def samples_directory():
    """Small files in the layouts of public data sets, with synthetic content."""
    return Path(__file__).parent / "formats"


@pytest.fixture
def write_file(tmp_path):
    """A function that writes text or bytes to a file below tmp_path, and returns its path."""

    def write_file(content, name="ratings.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write_file


@pytest.fixture
def write_parquet(tmp_path):
    """A function that writes columns to a Parquet file below tmp_path, and returns its path."""

    def write_parquet(name, **columns):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path)
        return str(path)

    return write_parquet


@pytest.fixture
def load_ratings(spark):
    """A function that reads ratings as a job does: one action, then `validate`. Rows are sorted, times in seconds."""

    def load_ratings(source, rejected_uri=None, **settings):
        ratings = read_ratings(spark, source, InputSettings(**settings))
        rows = sorted((row.user, row.item, row.rating, row.time / 10**6) for row in ratings.rows.collect())
        return SimpleNamespace(rows=rows, rejected=ratings.validate(rejected_uri), ratings=ratings)

    return load_ratings


@pytest.fixture
def load_attributes(spark):
    """A function that reads attributes. The result's `values` is {column: {id: set of values}}."""

    def load_attributes(*sources, entity_type="item", **settings):
        attributes = read_attributes(spark, list(sources), entity_type, InputSettings(**settings))
        values = {}
        for row in attributes.values.collect():
            values.setdefault(row.column, {}).setdefault(row.id, set()).add(row.category or row.number)
        return SimpleNamespace(values=values, titles=attributes.titles, summary="\n".join(attributes.input_summary))

    return load_attributes
