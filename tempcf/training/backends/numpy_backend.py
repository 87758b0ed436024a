"""The CPU backend: numpy arrays and numba kernels."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tempcf.models.forward import Array
from tempcf.training.backends.base import ArrayBackend, PriorKernels
from tempcf.training.kernels.prior_kernels import add_weighted_counts, compile_prior_kernels
from tempcf.training.kernels.simd import allocate_aligned_zeros


class NumpyBackend(ArrayBackend):
    """Keeps arrays in host memory. `ArrayBackend` documents the arguments."""

    def allocate_zeros(self, *shape: int, dtype: Any = np.float32) -> Array:
        """Return zeros of the given `shape` and `dtype`. A float32 array starts on a cache line."""
        if dtype == np.float32:
            return allocate_aligned_zeros(math.prod(shape)).reshape(shape)
        return np.zeros(shape, dtype)

    def to_device(self, array: np.ndarray) -> Array:
        """Return `array` itself."""
        return array

    def concatenate(self, arrays: Sequence[Array]) -> Array:
        """Return `arrays` concatenated along their first axis."""
        return np.concatenate(arrays)

    def compute_column_dots(self, first: Array, second: Array) -> np.ndarray:
        """Return the column-wise dot products of `first` and `second`."""
        return np.asarray(np.einsum("ij,ij->j", first, second))

    def get_kernels(self, width: int) -> PriorKernels:
        """Return the numba kernels that are specialized to `width`."""
        return compile_prior_kernels(width)

    def add_weighted_counts(
        self, weighted_counts: Array, rows: Array, weights: Array | None, sample_weights: Array | None
    ) -> None:
        """Add `weights ** 2 * sample_weights` to `weighted_counts` at `rows`."""
        add_weighted_counts(weighted_counts, rows, weights, sample_weights)

    def get_chunk_rows(self, width: int) -> int:
        """Return the rows per call for `width`: float32 sums stay accurate, and noise is one slice of the pool."""
        return 1 << (16 if width == 1 else 13)

    def split_range(self, size: int, min_size: int) -> list[slice]:
        """Return `range(size)` as one slice per thread, or fewer if they would be shorter than `min_size`."""
        return self.process_group.thread_pool.split_range(size, min_size)

    def can_cache(self, byte_count: int) -> bool:
        """Return False for any `byte_count`: numpy columns need no device copy."""
        return False


def to_numpy(array: Array) -> np.ndarray:
    """Return `array`, of any backend, as a numpy array."""
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def to_device_of(array: Array, values: Any) -> Array:
    """Return the numpy `values` in a form that can be assigned to `array`, of any backend."""
    return values if isinstance(array, np.ndarray) else array.new_tensor(values)
