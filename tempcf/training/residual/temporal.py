"""Fits the `nearby` term: a regression of each residual on the means of the user's residuals around it in time."""

from functools import partial

import numpy as np

from tempcf.models.temporal_residuals import compute_residual_means
from tempcf.models.terms import TemporalResiduals
from tempcf.models.trained import Arrays
from tempcf.training.data_loader import get_shard_rows
from tempcf.training.residual.base import ResidualTermTrainer, TrainedTables

SAMPLE_SIZE = 100_000  # ratings; the weights' standard errors are then about 0.02
ROWS_PER_CALL = 1 << 11
RIDGE_PENALTY = 4.0
COORDINATE_DESCENT_ITERATIONS = 100


class TemporalResidualsTrainer(ResidualTermTrainer):
    """Fits the weight of each residual mean of `term`, on a sample of the first shards' ratings."""

    def __init__(self, term: TemporalResiduals) -> None:
        self.term = term

    def fit(self, tables: TrainedTables, neighbor_lists: np.ndarray | None) -> Arrays:
        """Return the weights under `nearby`. See `ResidualTermTrainer.fit` for `tables` and `neighbor_lists`."""
        shard_sizes = tables.source.manifest.shard_ratings
        sampled_shard_count = int(np.searchsorted(np.cumsum(shard_sizes), SAMPLE_SIZE)) + 1
        sampling_interval = max(sum(shard_sizes[:sampled_shard_count]) // SAMPLE_SIZE, 1)
        local_shards = [shard for shard in tables.shard_ranges if shard < sampled_shard_count]
        shard_matrices = tables.process_group.thread_pool.map(
            partial(self._compute_gram_matrix, tables, sampling_interval), local_shards
        )
        column_count = tables.source.metadata.constants.residual_mean_count + 1
        local_matrix = sum(shard_matrices, np.zeros((column_count, column_count)))
        return {"nearby": _solve_nonnegative_ridge(tables.process_group.all_reduce_scalar(local_matrix))}

    def build_user_arrays(self, shard: int, table_arrays: Arrays) -> Arrays:
        """Return the residuals of `shard`, which `table_arrays` has as a single snapshot."""
        return {"residual": table_arrays["residual"][0]}

    def _compute_gram_matrix(self, tables: TrainedTables, sampling_interval: int, shard: int) -> np.ndarray:
        """Return [X y]'[X y] over a shard's sample, where X has the residual means and y the residuals."""
        shard_rows = get_shard_rows(tables.blocks, tables.shard_ranges[shard])
        residuals = tables.averager.build_user_arrays(*shard_rows, only="residual")["residual"][0]
        _, histories = tables.source.read_shard(shard, ["time"])
        user_indices = histories.expand_user_indices()
        times = histories.columns["time"]
        sampled_rows = np.arange(0, len(residuals), sampling_interval)
        constants = tables.source.metadata.constants
        column_count = constants.residual_mean_count + 1
        gram_matrix = np.zeros((column_count, column_count))
        for rows in np.split(sampled_rows, range(ROWS_PER_CALL, len(sampled_rows), ROWS_PER_CALL)):
            means = compute_residual_means(
                histories, residuals, user_indices[rows], times[rows], self.term.nearby, rows, constants=constants
            )
            columns = np.vstack([means, residuals[rows]])
            gram_matrix += np.einsum("ik,jk->ij", columns, columns)
        return gram_matrix


def _solve_nonnegative_ridge(gram_matrix: np.ndarray) -> np.ndarray:
    """Solve by coordinate descent from [X y]'[X y]. Only overfitted residuals would suggest a negative weight."""
    weight_count = len(gram_matrix) - 1
    normal_matrix = gram_matrix[:-1, :-1] + RIDGE_PENALTY * np.eye(weight_count)
    right_hand_side = gram_matrix[:-1, -1]
    weights = np.zeros(weight_count)
    for _ in range(COORDINATE_DESCENT_ITERATIONS):
        for index in range(weight_count):
            update = (right_hand_side[index] - normal_matrix[index] @ weights) / normal_matrix[index, index]
            weights[index] = max(weights[index] + update, 0)
    return weights.astype(np.float32)
