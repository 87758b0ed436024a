"""The GPU backend. Sparse products use a Triton kernel, because torch would materialize one vector per rating."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tempcf.training.backends.base import PriorKernels
from tempcf.training.backends.torch_backend import TorchBackend

SEGMENT_LENGTH = 128  # the maximum number of entries in a segment
VALUES_PER_TILE = 512
LAUNCH_OPTIONS = {"num_warps": 1, "enable_fp_fusion": True}


class RowSegments(NamedTuple):
    """The rows of a CSR matrix, split into short segments to balance the load. Each field has an entry per segment."""

    rows: Tensor
    starts: Tensor  # the index of the segment's first entry
    lengths: Tensor
    indices_in_row: Tensor  # the segment's index among the segments of its row
    counts_in_row: Tensor  # the number of segments of its row

    @classmethod
    def from_offsets(cls, offsets: Tensor) -> "RowSegments":
        """Return the rows with the CSR `offsets` as segments of nearly equal length, at most `SEGMENT_LENGTH`."""
        segment_counts = (offsets.diff() + SEGMENT_LENGTH - 1) // SEGMENT_LENGTH
        rows = torch.repeat_interleave(segment_counts)
        first_segments = segment_counts.cumsum(0) - segment_counts
        indices_in_row = torch.arange(len(rows), device=rows.device) - first_segments[rows]
        row_lengths = offsets.diff()[rows]
        counts_in_row = segment_counts[rows]
        starts_in_row = indices_in_row * row_lengths // counts_in_row
        lengths = (indices_in_row + 1) * row_lengths // counts_in_row - starts_in_row
        return cls(rows, offsets[rows] + starts_in_row, lengths, indices_in_row, counts_in_row)


class TritonBackend(TorchBackend):
    """The torch backend with Triton's sparse products."""

    def get_kernels(self, width: int) -> PriorKernels:
        """Return the kernels for tables with `width` columns."""
        return replace(
            super().get_kernels(width),
            multiply_sparse=partial(self._multiply_sparse, transposed=False),
            multiply_sparse_transposed=partial(self._multiply_sparse, transposed=True),
        )

    def _multiply_sparse(
        self,
        offsets: np.ndarray,
        columns: Tensor,
        weights: Tensor | None,
        source: Tensor,
        output: Tensor,
        transposed: bool,
    ) -> None:
        segments = RowSegments.from_offsets(self.to_device(offsets).long())
        width = source.shape[1]
        padded_width = triton.next_power_of_2(width)
        tile_rows = min(max(VALUES_PER_TILE // padded_width, 1), SEGMENT_LENGTH)
        _add_sparse_product[(len(segments.rows),)](
            segments.rows,
            segments.starts,
            segments.lengths,
            columns,
            weights,
            source.contiguous(),
            output,
            transposed,
            width,
            padded_width,
            tile_rows,
            **LAUNCH_OPTIONS,
        )


@triton.jit
def _add_sparse_product(  # type: ignore[no-untyped-def]  # Triton interprets annotations as its own types
    segment_rows,
    segment_starts,
    segment_lengths,
    columns,
    weights,
    source,
    output,
    TRANSPOSED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
):
    """Compute `output += X @ source`, or `output += X.T @ source`, for one segment of X."""
    segment = tl.program_id(0)
    dimension = tl.arange(0, PADDED_WIDTH)[None, :]
    row_offsets = tl.load(segment_rows + segment) * WIDTH + dimension
    start = tl.load(segment_starts + segment)
    length = tl.load(segment_lengths + segment)
    vectors = tl.zeros((TILE_ROWS, PADDED_WIDTH), tl.float32)
    if TRANSPOSED:
        vectors += tl.load(source + row_offsets, dimension < WIDTH, 0.0)
    for tile_start in range(0, length, TILE_ROWS):
        entry = tile_start + tl.arange(0, TILE_ROWS)[:, None]
        column_offsets = tl.load(columns + start + entry, entry < length, 0).to(tl.int64) * WIDTH + dimension
        weight = 1.0 if weights is None else tl.load(weights + start + entry, entry < length, 0.0)
        mask = (entry < length) & (dimension < WIDTH)
        if TRANSPOSED:
            tl.atomic_add(output + column_offsets, vectors * weight, mask, sem="relaxed")
        else:
            vectors += tl.load(source + column_offsets, mask, 0.0) * weight
    if not TRANSPOSED:
        tl.atomic_add(output + row_offsets, tl.sum(vectors, 0, keep_dims=True), dimension < WIDTH, sem="relaxed")
