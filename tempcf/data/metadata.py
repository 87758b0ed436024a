"""The part of a dataset that does not depend on the user shard."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tempcf.data.calendar import Calendar
from tempcf.data.histories import SparseFeatureMatrix
from tempcf.data.model_constants import ModelConstants


@dataclass(frozen=True)
class DatasetMetadata:
    """The items, the calendar and the constants, which determine the sizes and indices of shared tables.

    Attributes:
        item_counts: The number of training ratings of each item.
        item_features: The side features, with a row per item.
        feature_counts: The number of `user` and of `item` side features.
        calendar: The training days and their bins.
        constants: The current defaults for a feature dataset, and the stored values for a stored model.
    """

    item_counts: np.ndarray
    item_features: SparseFeatureMatrix
    feature_counts: dict[str, int]
    calendar: Calendar
    constants: ModelConstants = field(default_factory=ModelConstants)

    @property
    def item_count(self) -> int:
        """The number of items, including those with no training rating."""
        return len(self.item_counts)

    @cached_property
    def padded_features(self) -> tuple[np.ndarray, np.ndarray]:
        """`item_features` in the form of `SparseFeatureMatrix.to_padded`."""
        return self.item_features.to_padded()
