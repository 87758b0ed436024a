"""Inputs of prior means that training and fold-in must compute identically."""

import numpy as np

from tempcf.data.model_constants import ModelConstants


def compute_activity_features(counts: np.ndarray, mean: float, std: float, *, constants: ModelConstants) -> np.ndarray:
    """Compute the regressors of the `activity` prior.

    Args:
        counts: The number of ratings of each user or item.
        mean: The mean of log(counts) in training.
        std: The standard deviation of log(counts) in training.
        constants: The model's constants.

    Returns:
        The columns z and (z^2 - 1) / 2, where z is the clipped z-score of log(counts).
    """
    z_score = (np.log(np.maximum(counts, 1)) - mean) / std
    z_score = z_score.clip(-constants.max_activity_z_score, constants.max_activity_z_score)
    return np.stack([z_score, (z_score**2 - 1) / 2], axis=1).astype(np.float32)
