"""Writing named arrays to a safetensors file, and reading them without a copy."""

import json
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import safetensors.numpy

from tempcf.errors import TempcfError
from tempcf.storage.paths import StoragePath

_NUMPY_DTYPES = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "I32": "<i4", "I64": "<i8"}
_HEADER_LENGTH_BYTES = 8


def write_arrays(file: StoragePath, arrays: Mapping[str, np.ndarray]) -> None:
    """Write `arrays`, by name, to the safetensors `file`."""
    file.write_bytes(safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()}))


def map_arrays(file: StoragePath, buffer: pa.Buffer | None = None) -> dict[str, np.ndarray]:
    """Parse a safetensors file without copying its arrays, which the `safetensors` loader would do.

    Args:
        file: The file. It is memory-mapped if it is local.
        buffer: The file's content, if the caller has read it already.

    Returns:
        Read-only views of the content, by name.

    Raises:
        TempcfError: If the content is malformed.
    """
    if buffer is None:
        buffer = file.read_buffer()
    try:
        data_offset = _HEADER_LENGTH_BYTES + int.from_bytes(buffer[:_HEADER_LENGTH_BYTES].to_pybytes(), "little")
        header = json.loads(buffer[_HEADER_LENGTH_BYTES:data_offset].to_pybytes())
        arrays = {}
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            values = np.frombuffer(buffer[data_offset + start : data_offset + end], _NUMPY_DTYPES[entry["dtype"]])
            arrays[name] = values.reshape(entry["shape"])
    except (ValueError, KeyError, OverflowError):
        raise TempcfError(f"{file} is corrupt. Restore it, or write it again.") from None
    return arrays
