"""The study of `report --study`: train a fixed set of models, and compare them on the holdout."""

import logging
from typing import Any, Protocol

from pyspark.sql import SparkSession

from tempcf.console import suppress_info_logs, track_progress
from tempcf.reporting.charts.base import Chart
from tempcf.reporting.charts.models import build_gain_chart
from tempcf.reporting.error_breakdown import sum_holdout_errors
from tempcf.storage.feature_dataset import FeatureDataset
from tempcf.storage.model_io import StoredModel

logger = logging.getLogger(__name__)

# Koren's baseline predictors, in order of increasing detail.
BASELINE_MODELS = ("static", "mov", "linear", "spline", "linear-plus", "spline-plus", "scaled", "frequency")


class TrainingFunction(Protocol):
    """Trains a model on the report's features."""

    def __call__(self, name: str, overrides: dict[str, Any], use_sample: bool = False) -> StoredModel:
        """Train a model, or return the one that was already trained under `name`.

        Args:
            name: The model's label in the report.
            overrides: The training settings that differ from the defaults.
            use_sample: Whether a sample of users suffices, if the dataset is large.

        Returns:
            The model.
        """


def run_study(spark: SparkSession, features: FeatureDataset, train_model: TrainingFunction) -> list[Chart]:
    """Train and compare the baseline models, and the methods of handling drift.

    Args:
        spark: The session.
        features: A dataset with a holdout.
        train_model: Trains a model on `features`.

    Returns:
        For each of the two groups, a chart of every model's RMSE gain over the group's first model.
    """
    groups = {
        "Baseline models": {name: {"model": name} for name in BASELINE_MODELS},
        "Window, decay and ensemble": _list_drift_methods(features),
    }
    model_count = sum(map(len, groups.values()))
    trained_count = 0
    charts = []
    with track_progress(logger, "model") as update_progress:
        for title, overrides_by_name in groups.items():
            models = []
            for name, overrides in overrides_by_name.items():
                with suppress_info_logs():
                    models.append(train_model(name, overrides))
                trained_count += 1
                update_progress(trained_count, model_count, name)
            charts.append(build_gain_chart(title, sum_holdout_errors(spark, features, models), list(overrides_by_name)))
    return charts


def _list_drift_methods(features: FeatureDataset) -> dict[str, dict[str, Any]]:
    """Return the training settings of each method, by label."""
    calendar = features.metadata.calendar
    day_count = calendar.end - calendar.start + 1
    half_day_count = max(day_count // 2, 1)
    quarter_day_count = max(day_count // 4, 1)
    return {
        "blf": {"model": "blf"},
        f"blf on the last {half_day_count} days": {"model": "blf", "window_days": half_day_count},
        f"blf with a half-life of {day_count} days": {"model": "blf", "half_life_days": day_count},
        f"blf with a half-life of {quarter_day_count} days": {"model": "blf", "half_life_days": quarter_day_count},
        "an ensemble of blf over 3 time windows": {"model": "blf", "ensemble": 3},
        "timesvdpp": {"model": "timesvdpp"},
        "combined": {"model": "combined"},
    }
