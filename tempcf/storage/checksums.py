"""Sizes and CRC-32 checksums of files, and the two ways in which a writer reports them to the committer."""

import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pyarrow as pa

from tempcf.storage.paths import StoragePath

_CHUNK_BYTES = 1 << 23
_DIGEST_DIRECTORY = "digests"


class FileDigest(NamedTuple):
    """A file's size in bytes and its checksum."""

    size: int
    checksum: str


DigestFunction = Callable[[Sequence[StoragePath]], list[FileDigest]]


def digest_bytes(data: bytes | memoryview | pa.Buffer) -> FileDigest:
    """Return the digest of a file whose content is `data`."""
    view = memoryview(data)
    return FileDigest(view.nbytes, _format_checksum(zlib.crc32(view)))


def digest_file(file: StoragePath) -> FileDigest:
    """Read `file` in chunks and return its digest."""
    size = checksum = 0
    with file.filesystem.open_input_stream(file.path, compression=None) as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            size += len(chunk)
            checksum = zlib.crc32(chunk, checksum)
    return FileDigest(size, _format_checksum(checksum))


def digest_files(files: Sequence[StoragePath]) -> list[FileDigest]:
    """Return the digests of `files`, computed in this process's threads: zlib releases the GIL."""
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(digest_file, files))


def compute_json_checksum(fields: Mapping[str, Any]) -> str:
    """Return a checksum of `fields` that does not depend on the key order or whitespace of their JSON text."""
    parsed = json.loads(json.dumps(fields))
    return digest_bytes(json.dumps(parsed, sort_keys=True).encode()).checksum


class DigestRecordingPath(StoragePath):
    """A path to `directory` that records, in `digests`, each file that this process writes below it."""

    def __init__(self, directory: StoragePath) -> None:
        super().__init__(directory)
        self._prefix = f"{self._path}/"
        self.digests: dict[str, FileDigest] = {}  # by relative path; child paths share this dictionary

    def write_bytes(self, data: bytes | memoryview | pa.Buffer) -> None:
        """Write `data` to the file, and record its digest."""
        super().write_bytes(data)
        self.digests[self._path.removeprefix(self._prefix)] = digest_bytes(data)


def report_digest(scratch: StoragePath, name: str, digest: FileDigest) -> None:
    """Report from a Spark task that it wrote a data file of a staged output.

    The digest is the name of an empty file, so a killed task leaves no partial record and one listing reads them all.

    Args:
        scratch: The staged output's scratch directory.
        name: The file's path within the data directory.
        digest: The file's size and checksum.
    """
    (scratch / _DIGEST_DIRECTORY / name / f"{digest.size}-{digest.checksum}").write_bytes(b"")


def read_reported_digests(scratch: StoragePath) -> dict[str, list[FileDigest]]:
    """Return the digests reported in `scratch` for each data file: several if task attempts wrote different bytes."""
    digests = defaultdict(list)
    for path in (scratch / _DIGEST_DIRECTORY).list_files():
        name, _, digest = path.rpartition("/")
        size, _, checksum = digest.partition("-")
        digests[name].append(FileDigest(int(size), checksum))
    return dict(digests)


def _format_checksum(value: int) -> str:
    return f"crc32-{value:08x}"
