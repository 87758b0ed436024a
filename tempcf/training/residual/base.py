"""The interface between the training loop and a term that is fitted to the residuals of the trained tables."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tempcf.models.terms import Term
from tempcf.models.trained import Arrays
from tempcf.settings.training import TrainingSettings
from tempcf.training.bayes.averaging import PosteriorAverager
from tempcf.training.bayes.hyperparameters import HyperparameterUpdater
from tempcf.training.blocks import BlockLoader
from tempcf.training.data_loader import FeatureSource, ShardRange
from tempcf.training.distributed.process_group import ProcessGroup


@dataclass(frozen=True)
class TrainedTables:
    """A worker's state after the last epoch.

    Attributes:
        source: The training features.
        blocks: This worker's ratings.
        shard_ranges: The range of each of this worker's shards in `blocks`.
        updater: The final parameters and hyperparameters.
        averager: The snapshots, with each rating's residual if the term's `records_epoch_residuals` is true.
        process_group: The workers.
    """

    source: FeatureSource
    blocks: BlockLoader
    shard_ranges: dict[int, ShardRange]
    updater: HyperparameterUpdater
    averager: PosteriorAverager
    process_group: ProcessGroup


class ResidualTermTrainer(Protocol):
    """Fits a model's residual term. The default implementations describe a model that has no such term.

    Attributes:
        block_columns: The feature columns that the term needs in the blocks and in the stored histories.
        neighbor_count: The length of the neighbor lists that `fit` needs, or 0 if it needs none.
    """

    block_columns: frozenset[str] = frozenset()
    neighbor_count: int = 0

    def configure_term(self, settings: TrainingSettings) -> Term | None:
        """Return the term of a registry model with `settings` applied, or None if no setting applies to it."""
        return None

    def check_settings(self, settings: TrainingSettings, model_name: str) -> None:
        """Raise a `TempcfError` that names `model_name` if the term cannot be trained with `settings`."""
        return None

    def fit(self, tables: TrainedTables, neighbor_lists: np.ndarray | None) -> Arrays:
        """Fit the term. Every worker must call it, and gets the same result.

        Args:
            tables: The trained tables, whose residuals the term explains.
            neighbor_lists: Each item's neighbors, if `neighbor_count` is positive.

        Returns:
            The term's arrays that all users share, by stored name.
        """
        return {}

    def build_user_arrays(self, shard: int, table_arrays: Arrays) -> Arrays:
        """After `fit`, return the arrays of `shard` that add to or replace its snapshots in `table_arrays`."""
        return {}
