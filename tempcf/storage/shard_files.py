"""Writing a shard's ratings from a task, which Spark may kill, retry, or run twice concurrently."""

import uuid

import pyarrow as pa
import pyarrow.parquet as pq

from tempcf.storage import feature_layout as layout
from tempcf.storage.checksums import digest_bytes, report_digest
from tempcf.storage.paths import StoragePath

_DICTIONARY_COLUMNS = ["user", "item", "rating", "day", "day_ratings", "previous_item"]


def write_shard(
    rows: pa.Table, split: int, shard_index: int, output_directory: StoragePath, scratch_directory: StoragePath
) -> None:
    """Write one ratings file idempotently: every attempt writes the same bytes, and renames them once complete.

    Args:
        rows: The result of `RatingShard.to_table`.
        split: The split that `rows` belong to.
        shard_index: The shard that `rows` belong to.
        output_directory: The data directory of the staged features.
        scratch_directory: A directory on the same file system, for the temporary file and its checksum.
    """
    stream = pa.BufferOutputStream()
    pq.write_table(
        rows,
        stream,
        row_group_size=len(rows),  # each row group would repeat the dictionaries
        use_dictionary=_DICTIONARY_COLUMNS,
        dictionary_pagesize_limit=1 << 30,
        write_statistics=False,  # readers never skip row groups
        store_schema=False,  # so that ids are read as strings by default
        write_batch_size=1 << 14,
    )
    content = stream.getvalue()
    file_name = layout.get_shard_file(split, shard_index)
    temporary_file = scratch_directory / uuid.uuid4().hex
    temporary_file.write_bytes(content)
    report_digest(scratch_directory, file_name, digest_bytes(content))
    temporary_file.move(output_directory / file_name)
