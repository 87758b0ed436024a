"""The merge of the replicas of the shared tables, with threads in place of worker processes."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from tempcf.training.distributed.process_group import ProcessGroup
from tempcf.training.kernels import delta_merge
from tempcf.training.kernels.simd import FLOATS_PER_CACHE_LINE

LINE_COUNT = 100


@pytest.mark.parametrize(("worker_count", "replica_count"), [(1, 2), (2, 1), (3, 3)])
def test_replicas_get_the_sum_of_all_deltas_and_only_changed_lines_are_sent(monkeypatch, worker_count, replica_count):
    monkeypatch.setattr(delta_merge, "MIN_LINES_PER_THREAD", 4)
    random = np.random.default_rng(worker_count)
    initial = random.normal(size=LINE_COUNT * FLOATS_PER_CACHE_LINE).astype(np.float32)
    shape = worker_count, replica_count, len(initial)
    deltas = (random.normal(size=shape) * (random.random(shape) < 0.003)).astype(np.float32)
    shared = np.tile(initial, (worker_count, 1))
    replicas = initial + deltas
    barrier = Barrier(worker_count, timeout=60)
    arrays_by_rank = [None] * worker_count
    message_sizes = []

    class ThreadProcessGroup(ProcessGroup):
        def all_reduce_sum(self, array):
            arrays_by_rank[self.rank] = array.copy()
            barrier.wait()
            array[:] = sum(arrays_by_rank)
            message_sizes.append(len(array))
            barrier.wait()
            return array

    def run_worker(rank):
        delta_merge.merge_deltas(shared[rank], replicas[rank], ThreadProcessGroup(replica_count, rank, worker_count))

    with ThreadPoolExecutor(worker_count) as executor:
        list(executor.map(run_worker, range(worker_count)))

    for actual in (*shared, *replicas.reshape(-1, len(initial))):
        np.testing.assert_allclose(actual, initial + deltas.sum((0, 1)), atol=1e-5)
    changed_line_count = deltas.reshape(-1, LINE_COUNT, FLOATS_PER_CACHE_LINE).any((0, 2)).sum()
    expected_sizes = [LINE_COUNT] * worker_count + [changed_line_count * FLOATS_PER_CACHE_LINE] * worker_count
    assert message_sizes == ([] if worker_count == 1 else expected_sizes)
