"""Detection of tempcf outputs, such as predictions, that a directory or glob includes beside other data."""

import json
import posixpath
from typing import Any

from tempcf.errors import TempcfError
from tempcf.ingest.hadoop_files import HadoopFileSystem
from tempcf.ingest.source_file import SourceFile, format_uri, get_local_path
from tempcf.storage.manifest import MANIFEST_FILE

# Each check of a remote directory is a network call, and a glob can match thousands of key=value directories.
MAX_CHECKED_PARTITION_COUNT = 50


def read_tempcf_manifest(filesystem: HadoopFileSystem, uri: str, size: int) -> dict[str, Any] | None:
    """Return the fields of the manifest at `uri` on `filesystem`, of `size` bytes, or None if it is not tempcf's."""
    with filesystem.open_file(uri, size) as stream:
        try:
            manifest = json.load(stream)
        except ValueError:
            return None
    return manifest if isinstance(manifest, dict) and "tempcf_version" in manifest else None


def find_outputs_above(filesystem: HadoopFileSystem, matches: list[str], base_depth: int) -> dict[str, str]:
    """Return the kind of each output that contains a match of a glob, by directory.

    Args:
        filesystem: Access to the directories.
        matches: The files and directories that the glob matches.
        base_depth: The number of URI segments before the glob's first wildcard. Only deeper directories are checked.
    """
    directories: set[str] = set()
    for match in matches:
        segments = match.split("/")
        directories.update("/".join(segments[:depth]) for depth in range(base_depth + 1, len(segments)))
    if len(directories) > MAX_CHECKED_PARTITION_COUNT and not get_local_path(matches[0]):
        directories = {directory for directory in directories if "=" not in posixpath.basename(directory)}
    output_kinds = {}
    for directory in directories:
        uri = f"{directory}/{MANIFEST_FILE}"
        for status in filesystem.list_tree(uri) if filesystem.exists(uri) else []:
            manifest = read_tempcf_manifest(filesystem, status.uri, status.size)
            if manifest:
                output_kinds[directory] = manifest["kind"]
    return output_kinds


def check_nested_outputs(uri: str, files: list[SourceFile], output_kinds: dict[str, str]) -> None:
    """Verify that the data files of one source are all input data, or all in tempcf outputs of one kind.

    Args:
        uri: The source's path or glob.
        files: Its data files.
        output_kinds: The kind of each tempcf output among them, by directory. Generated ratings are input data.

    Raises:
        TempcfError: If `files` include both an output and other data.
    """
    if not output_kinds:
        return
    examples_by_kind: dict[str, str] = {}
    for file in files:
        directory = _find_outermost_output(file, output_kinds)
        if file.size:
            examples_by_kind.setdefault(output_kinds[directory] if directory else "ratings", directory or file.uri)
    if len(examples_by_kind) > 1:
        kind = next(kind for kind in examples_by_kind if kind != "ratings")
        output_directory = examples_by_kind.pop(kind)
        other_uri = next(iter(examples_by_kind.values()))
        raise TempcfError(
            f"{format_uri(uri)} includes the tempcf {kind} output {format_uri(output_directory)} beside other data, "
            f"such as {format_uri(other_uri)}. Move the output out of the source, or pass only the paths to read."
        )


def _find_outermost_output(file: SourceFile, output_kinds: dict[str, str]) -> str | None:
    segments = file.uri.split("/")
    ancestors = ("/".join(segments[:depth]) for depth in range(1, len(segments)))
    return next((directory for directory in ancestors if directory in output_kinds), None)
