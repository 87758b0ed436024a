"""Gaussian noise for Langevin sampling."""

from typing import NamedTuple

import numpy as np

from tempcf.models.forward import Array
from tempcf.training.backends.base import ArrayBackend

POOL_SIZE = 1 << 22
MAX_SLICE_SIZE = POOL_SIZE // 4


class GaussianNoisePool:
    """Serves standard normal values as random slices of a fixed pool. Generating them would cost more than an epoch.

    Args:
        seed: Workers with the same seed get the same values, which keeps their shared tables equal.
        backend: The backend that holds the pool.
    """

    def __init__(self, seed: list[int], backend: ArrayBackend) -> None:
        self.seed = seed
        self.backend = backend
        self._values = backend.to_device(np.random.default_rng(seed).standard_normal(POOL_SIZE, np.float32))
        self._negated_values = -self._values

    def start_epoch(self, epoch_seed: int, mirrored: bool) -> None:
        """Reseed `random`, so that a resumed run gets the same noise as an uninterrupted one.

        Args:
            epoch_seed: With `seed`, determines all values until the next call.
            mirrored: Whether the values are negated, for antithetic sampling.
        """
        self.random = np.random.default_rng([*self.seed, 5, epoch_seed])
        self._epoch_values = self._negated_values if mirrored else self._values

    def draw_normal(self, row_count: int, width: int) -> Array:
        """Return standard normal values of shape (row_count, width). They may be a view: do not modify them."""
        size = row_count * width
        if size > MAX_SLICE_SIZE:
            chunk_rows = MAX_SLICE_SIZE // width
            chunk_sizes = [min(chunk_rows, row_count - start) for start in range(0, row_count, chunk_rows)]
            return self.backend.concatenate([self.draw_normal(chunk_size, width) for chunk_size in chunk_sizes])
        start = self.random.integers(POOL_SIZE - size)
        return self._epoch_values[start : start + size].reshape(row_count, width)


class NoisePools(NamedTuple):
    """A worker's two sources of noise."""

    shared: GaussianNoisePool  # has the same seed on every worker
    local: GaussianNoisePool  # has a different seed on each worker

    def select_pool(self, is_per_user: bool) -> GaussianNoisePool:
        """Return the local pool for an array that `is_per_user`, and otherwise the shared pool."""
        return self.local if is_per_user else self.shared
