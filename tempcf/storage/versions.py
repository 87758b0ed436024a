"""Reading one immutable version of a features or model directory, whatever replaces it meanwhile."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tempcf.data.manifests import Kind
from tempcf.errors import TempcfError
from tempcf.storage.checksums import digest_bytes, digest_file
from tempcf.storage.locks import Lease
from tempcf.storage.manifest import get_lease_file, open_output, read_manifest
from tempcf.storage.paths import StoragePath

# The files that this process has verified: their path, expected checksum and modification stamp.
_verified_files: set[tuple[StoragePath, str | None, object]] = set()
_process_leases: dict[StoragePath, Lease] = {}


class OutputVersion:
    """The version of an output that was current when it was opened.

    On local storage, a lease prevents the deletion of its files for the lifetime of this object.

    Args:
        location: The output directory.
        kind: The expected type of output.

    Raises:
        TempcfError: If the output is missing, of another `kind`, or corrupt.
    """

    def __init__(self, location: StoragePath, kind: Kind) -> None:
        self.location = location
        while True:
            self.manifest, self.data_directory = open_output(location, kind)
            self._lease = self._acquire_lease()
            if self._lease is None or read_manifest(location) == self.manifest:
                break

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lease": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A task relies on the driver's lease. A second lease would outlive the job, as Spark reuses Python workers.
        task_context = sys.modules.get("pyspark.taskcontext")
        if task_context is None or task_context.TaskContext.get() is None:
            self._lease = self._acquire_lease()

    def _acquire_lease(self) -> Lease | None:
        lease_file = get_lease_file(self.manifest)
        return Lease((self.location / lease_file).path) if lease_file and self.location.is_local else None

    def release(self) -> None:
        """Let an overwrite delete this version, although this object is still alive."""
        if self._lease:
            self._lease.release()

    def retain_until_exit(self) -> None:
        """Keep this version until the process exits, for lazy Spark plans that outlive this object."""
        lease = _process_leases.get(self.data_directory) or self._acquire_lease()
        if lease:
            _process_leases[self.data_directory] = lease

    def get_file(self, name: str) -> StoragePath:
        """Return the path of the data file `name`, after verifying it once in this process.

        Raises:
            TempcfError: If the file is missing or unreadable, or its checksum differs from the manifest's.
        """
        file = self.data_directory / name
        expected_checksum = self.manifest.checksums.get(name)
        with self.translate_errors(name):
            cache_key = file, expected_checksum, _get_modification_stamp(file)
            if expected_checksum and cache_key not in _verified_files:
                self.verify_checksum(name, digest_file(file).checksum)
                _verified_files.add(cache_key)
        return file

    def read_buffer(self, name: str) -> pa.Buffer:
        """Return the verified content of the data file `name`: memory-mapped, or downloaded once."""
        with self.translate_errors(name):
            if self.data_directory.is_local:
                return self.get_file(name).read_buffer()
            buffer = (self.data_directory / name).read_buffer()
        self.verify_checksum(name, digest_bytes(buffer).checksum)
        return buffer

    def read_table(
        self, name: str, columns: list[str] | None = None, dictionaries: list[str] | None = None
    ) -> pa.Table:
        """Return the `columns` of the verified Parquet file `name`. Those in `dictionaries` stay dictionary-encoded."""
        with self.translate_errors(name):
            return pq.ParquetFile(pa.BufferReader(self.read_buffer(name)), read_dictionary=dictionaries).read(columns)

    def verify_checksum(self, name: str, actual_checksum: str) -> None:
        """Raise `TempcfError` if the manifest's checksum of `name` is not `actual_checksum`. Version 1 has none."""
        expected_checksum = self.manifest.checksums.get(name, actual_checksum)
        if actual_checksum != expected_checksum:
            raise TempcfError(
                f"Cannot read {self.data_directory / name}: the file is corrupt. "
                f"Its checksum is {actual_checksum}, and the "
                f"manifest has {expected_checksum}. Restore it, or write {self.location} again."
            )

    @contextmanager
    def translate_errors(self, name: str) -> Iterator[None]:
        """Turn an I/O or Parquet error in the block into a `TempcfError` that names the data file `name`."""
        try:
            yield
        except FileNotFoundError:
            raise TempcfError(
                f"Cannot read {self.data_directory / name}: the file does not exist. "
                f"{self.location} was replaced or deleted "
                "after it was opened, or is not on storage that every machine shares."
            ) from None
        except (OSError, pa.ArrowInvalid) as error:
            raise TempcfError(f"Cannot read {name} in {self.location}; it may be corrupt: {error}") from None


def _get_modification_stamp(file: StoragePath) -> object:
    if file.is_local:
        status = Path(file.path).stat()
        return status.st_ino, status.st_size, status.st_ctime_ns
    info = file.filesystem.get_file_info(file.path)
    if not info.is_file:
        raise FileNotFoundError(str(file))
    return info.size, info.mtime_ns
