"""The keys of JSON records, including those that first appear far into a file."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any

from pyspark.sql import DataFrame

from tempcf.data.columns import ColumnMapping
from tempcf.ingest.expressions.sql import quote_literal
from tempcf.ingest.hadoop_files import HadoopFileSystem
from tempcf.ingest.raw_table import ReadOptions
from tempcf.ingest.source_file import FileHead, SourceFile, get_escaped_paths

KeySet = tuple[str, ...]
Record = dict[str, Any]

BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
TAIL_BYTES = 1 << 13
MAX_KEY_SET_COUNT = 100_000
# Above this size, ratings are scanned for keys only on evidence, because a scan doubles the parsing time.
MAX_PRECAUTIONARY_SCAN_BYTES = 1 << 28


def parse_records(text: str, is_array: bool) -> Iterator[Record]:
    """Yield the JSON objects in `text`, an array if `is_array` or else JSON lines. Invalid ones are skipped."""
    decoder = json.JSONDecoder()
    for chunk in [text] if is_array else re.split(r"[\r\n]+", text):
        position = 0
        while True:
            gap = BETWEEN_RECORDS.match(chunk, position)
            if not gap or gap.end() == len(chunk):
                break
            try:
                record, position = decoder.raw_decode(chunk, gap.end())
            except (ValueError, RecursionError):
                break
            if isinstance(record, dict):
                yield record


def list_keys(key_sets: Iterable[Iterable[str]]) -> list[str]:
    """Return the distinct keys of `key_sets`, in order of first appearance."""
    return list(dict.fromkeys(key for key_set in key_sets for key in key_set))


def find_role_keys(keys: Sequence[str], column_mapping: ColumnMapping) -> dict[str, str]:
    """Return the highest-ranking key for each role of `column_mapping` that `keys` can fill."""
    return {
        role: keys[index] for role in column_mapping.roles for index in column_mapping.find_candidates(keys, role)[:1]
    }


def needs_key_scan(
    filesystem: HadoopFileSystem, heads: list[FileHead], keys: list[str], is_array: bool, options: ReadOptions
) -> bool:
    """Return whether the records after `heads` must be scanned for more keys.

    A rating whose key is missed here is rejected and counted, never dropped silently.

    Args:
        filesystem: Access to the files.
        heads: The first bytes of each file.
        keys: The keys that occur in `heads`.
        is_array: Whether each file is one JSON array.
        options: How to open the source.
    """
    files = [head.file for head in heads if not head.is_complete]
    if not files or options.content != "ratings":
        return bool(files)
    column_mapping = options.column_mapping
    role_keys = find_role_keys(keys, column_mapping)
    if any(role not in role_keys and not column_mapping.is_disabled(role) for role in column_mapping.roles):
        return True
    seekable_files = [] if is_array else [file for file in files if not file.is_compressed]
    is_small = sum(file.text_size for file in files) <= MAX_PRECAUTIONARY_SCAN_BYTES
    if is_small and (options.settings.where or seekable_files != files):
        return True
    tail_role_keys = (
        find_role_keys(_read_tail_keys(filesystem, file, options.encoding), column_mapping) for file in seekable_files
    )
    return any(not tail.items() <= role_keys.items() for tail in tail_role_keys)


def read_documents(
    filesystem: HadoopFileSystem, files: list[SourceFile], is_array: bool, encoding: str | None
) -> DataFrame:
    """Return the columns `document` (a line or a whole file, which Spark parses as one JSON value) and `file`.

    Args:
        filesystem: Access to the files.
        files: The files to read.
        is_array: Whether each file is one JSON array.
        encoding: Their encoding, or None for UTF-8.
    """
    rows = filesystem.create_reader([]).text(get_escaped_paths(files), wholetext=is_array)
    text = f"decode(binary(value), {quote_literal(encoding)})" if encoding not in (None, "utf-8") else "value"
    return rows.selectExpr(f"ltrim({quote_literal(chr(0xFEFF))}, {text}) as document", "_metadata.file_path as file")


def scan_key_sets(
    filesystem: HadoopFileSystem, files: list[SourceFile], is_array: bool, encoding: str | None
) -> list[KeySet]:
    """Return the distinct sets of top-level keys. Schema inference would also descend into nested values.

    Args:
        filesystem: Access to the files.
        files: The files to scan.
        is_array: Whether each file is one JSON array.
        encoding: Their encoding, or None for UTF-8.
    """
    rows = read_documents(filesystem, files, is_array, encoding)
    if is_array:
        keys = "explode(transform(from_json(document, 'array<map<string,string>>'), record -> map_keys(record)))"
    else:
        keys = "json_object_keys(document)"
    key_sets = rows.selectExpr(f"{keys} as keys").where("keys is not null").selectExpr("array_sort(keys) as keys")
    return sorted(tuple(row["keys"]) for row in key_sets.distinct().limit(MAX_KEY_SET_COUNT).collect())


def find_aliases(key_sets: Sequence[KeySet], column_mapping: ColumnMapping) -> dict[str, list[str]]:
    """Find roles whose key differs between records, such as `item` and later `item_id`.

    Keys that occur together in some record are different fields, such as `item_id` and a title named `item`.

    Args:
        key_sets: The distinct key sets of the records.
        column_mapping: The roles to match.

    Returns:
        For the highest-ranking key of each such role, all of the role's keys.
    """
    keys = list_keys(key_sets)
    candidate_keys = {key for key in keys if find_role_keys([key], column_mapping)}
    reduced_sets = list(dict.fromkeys(tuple(key for key in keys if key in candidate_keys) for keys in key_sets))
    role_keys_by_set = [find_role_keys(key_set, column_mapping) for key_set in reduced_sets]
    aliases = {}
    for role in column_mapping.roles:
        names = list(dict.fromkeys(role_keys[role] for role_keys in role_keys_by_set if role in role_keys))
        pairs = list(combinations(names, 2))
        if pairs and not any(first in keys and second in keys for first, second in pairs for keys in reduced_sets):
            aliases[find_role_keys(names, column_mapping)[role]] = names
    return aliases


def _read_tail_keys(filesystem: HadoopFileSystem, file: SourceFile, encoding: str | None) -> list[str]:
    with filesystem.open_file(file.uri, file.size) as stream:
        stream.seek(max(file.size - TAIL_BYTES, 0))
        complete_lines = stream.read().partition(b"\n")[2]
    return list_keys(parse_records(complete_lines.decode(encoding or "utf-8", "replace"), is_array=False))
