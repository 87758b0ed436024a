"""Merges the updates that each thread of each worker has made to its replica of the shared tables.

Workers exchange only the cache lines that at least one of them has changed: in a large catalog, most items get no
rating between two merges.
"""

from typing import Any

import numpy as np
from numba import njit

from tempcf.training.distributed.process_group import ProcessGroup
from tempcf.training.kernels.simd import FLOATS_PER_CACHE_LINE, JIT_OPTIONS, inline_jit, load, reduce_sum, store

MIN_LINES_PER_THREAD = 6_000


def merge_deltas(shared: np.ndarray, replicas: np.ndarray, process_group: ProcessGroup) -> None:
    """Add the deltas of all replicas of all workers to `shared`, and reset this worker's replicas to the result.

    Args:
        shared: The flat shared tables as of the last merge. Its length is a multiple of `FLOATS_PER_CACHE_LINE`.
        replicas: This worker's updated copies of `shared`, shape (replica count, len(shared)).
        process_group: The workers, all of which must make this call.
    """
    thread_pool = process_group.thread_pool

    def run_kernel(kernel: Any, line_count: int, *arrays: np.ndarray) -> None:
        ranges = thread_pool.split_range(line_count, MIN_LINES_PER_THREAD)
        thread_pool.run_parallel(lambda lines: kernel(shared, replicas, lines.start, lines.stop, *arrays), ranges)

    line_count = len(shared) // FLOATS_PER_CACHE_LINE
    if process_group.world_size == 1:
        run_kernel(_merge_lines, line_count)
        return
    is_changed = np.empty(line_count, np.int32)
    run_kernel(_mark_changed_lines, line_count, is_changed)
    changed_lines = np.flatnonzero(process_group.all_reduce_sum(is_changed) != 0)
    deltas = np.empty(len(changed_lines) * FLOATS_PER_CACHE_LINE, np.float32)
    run_kernel(_pack_deltas, len(changed_lines), changed_lines, deltas)
    run_kernel(_apply_packed_deltas, len(changed_lines), changed_lines, process_group.all_reduce_sum(deltas))


@inline_jit
def _sum_line_deltas(shared: np.ndarray, replicas: np.ndarray, line: int) -> Any:
    line_count = len(shared) // FLOATS_PER_CACHE_LINE
    base = load(shared, line, FLOATS_PER_CACHE_LINE)
    delta = load(replicas, line, FLOATS_PER_CACHE_LINE) - base
    for replica in range(1, len(replicas)):
        delta = delta + (load(replicas, replica * line_count + line, FLOATS_PER_CACHE_LINE) - base)
    return delta


@inline_jit
def _apply_line_delta(shared: np.ndarray, replicas: np.ndarray, line: int, delta: Any) -> None:
    line_count = len(shared) // FLOATS_PER_CACHE_LINE
    value = load(shared, line, FLOATS_PER_CACHE_LINE) + delta
    store(shared, line, value)
    for replica in range(len(replicas)):
        store(replicas, replica * line_count + line, value)


@njit(**JIT_OPTIONS)
def _merge_lines(shared: np.ndarray, replicas: np.ndarray, start: int, stop: int) -> None:
    for line in range(start, stop):
        _apply_line_delta(shared, replicas, line, _sum_line_deltas(shared, replicas, line))


@njit(**JIT_OPTIONS)
def _mark_changed_lines(
    shared: np.ndarray, replicas: np.ndarray, start: int, stop: int, is_changed: np.ndarray
) -> None:
    for line in range(start, stop):
        delta = _sum_line_deltas(shared, replicas, line)
        is_changed[line] = reduce_sum(delta * delta) != 0


@njit(**JIT_OPTIONS)
def _pack_deltas(
    shared: np.ndarray, replicas: np.ndarray, start: int, stop: int, lines: np.ndarray, deltas: np.ndarray
) -> None:
    for index in range(start, stop):
        store(deltas, index, _sum_line_deltas(shared, replicas, lines[index]))


@njit(**JIT_OPTIONS)
def _apply_packed_deltas(
    shared: np.ndarray, replicas: np.ndarray, start: int, stop: int, lines: np.ndarray, deltas: np.ndarray
) -> None:
    for index in range(start, stop):
        _apply_line_delta(shared, replicas, lines[index], load(deltas, index, FLOATS_PER_CACHE_LINE))
