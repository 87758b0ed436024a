"""The training loop on CPU: edge cases, threads, streaming, checkpoints and validation."""

import logging

import numpy as np
import pandas as pd
import pytest

import synthetic_data
from synthetic_data import DAY, build_trainer, compute_rmse, predict_ratings, train_model
from tempcf.console import configure_console
from tempcf.data.model_constants import ModelConstants
from tempcf.errors import TempcfError
from tempcf.models.registry import build_registry
from tempcf.prediction.predictor import Predictor
from tempcf.storage.paths import StoragePath
from tempcf.training.checkpoint import CheckpointManager
from tempcf.training.kernels import numba_epoch
from tempcf.training.metrics_logger import ProgressLogger

TRAINING, TEST = synthetic_data.split_train_test(synthetic_data.generate_factor_ratings())


@pytest.mark.parametrize("model", build_registry(4))
def test_every_model_trains_on_tiny_and_on_constant_ratings(model):
    for ratings in (TRAINING[:1], TRAINING[:3], TRAINING[:90].assign(rating=4.0)):
        terms = Predictor(train_model(ratings, model=model, epochs=4)).explain(TEST[:50])
        unclipped = terms["prediction"] - terms["term_clipping"]
        assert (np.abs(unclipped - ratings["rating"].mean()) <= np.ptp(ratings["rating"]) + 1e-6).all()


@pytest.mark.parametrize("rating_count", [1, 2, 3, 5])
def test_sampling_is_stable_on_a_few_ratings(rating_count):
    ratings = TRAINING[:rating_count]
    model = train_model(ratings, method="bayes", rank=32)
    assert compute_rmse(model, ratings) <= ratings["rating"].std(ddof=0) * 1.5 + 1e-9


def test_an_outlying_date_does_not_widen_the_bins_and_drift_stays_bounded():
    one_week = synthetic_data.generate_bias_ratings(users=50, ratings_per_user=20)
    one_week["time"] = 18_300 * DAY + one_week["time"] % (7 * DAY)
    outlier = pd.DataFrame({"user": [1], "item": [1], "rating": [5.0], "time": [7669 * DAY]})
    model = train_model(pd.concat([one_week, outlier]), model="timesvdpp")
    assert (model.metadata.calendar.start, model.metadata.calendar.end) == (18_300, 18_306)
    assert compute_rmse(model, one_week.assign(time=25_600 * DAY)) < 0.4


def test_the_manifest_records_the_model_constants():
    stored_constants = train_model(TRAINING[:90], model="blf", epochs=1).manifest.to_fields()["constants"]
    assert stored_constants["temperature"] == ModelConstants().temperature
    assert "item_bin" in stored_constants["fading_keys"]


def test_progress_is_logged_by_epoch(capsys):
    with configure_console(logging.INFO), ProgressLogger() as progress_logger:
        build_trainer(TRAINING, model="blf", epochs=12).train(progress_logger)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("epoch  1/12  training RMSE")
    assert lines[-1].startswith("epoch 12/12  training RMSE")


def test_divergence_names_the_epoch_and_the_setting(monkeypatch):
    monkeypatch.setattr(numba_epoch, "MIN_RATINGS_PER_THREAD", 10)
    with pytest.raises(TempcfError, match=r"diverged in epoch \d+.*learning_rate="):
        train_model(TRAINING, model="blf", learning_rate=1e4, threads=32, syncs=1)


@pytest.mark.parametrize("threads", [2, 16])
@pytest.mark.parametrize("method", ["sgd", "bayes"])
def test_threads_match_one_thread_and_are_deterministic(monkeypatch, threads, method):
    monkeypatch.setattr(numba_epoch, "MIN_RATINGS_PER_THREAD", 10)
    first, second = (train_model(TRAINING, threads=threads, method=method, epochs=40) for _ in range(2))
    assert (predict_ratings(first, TEST) == predict_ratings(second, TEST)).all()
    single_thread_rmse = compute_rmse(train_model(TRAINING, method=method, epochs=40), TEST)
    assert compute_rmse(first, TEST) == pytest.approx(single_thread_rmse, abs=0.006)


@pytest.mark.parametrize("model", ["combined", "tdlf-v", "time-neighbours"])
def test_streaming_from_disk_gives_the_same_rmse(model):
    trainer = build_trainer(TRAINING, model=model, memory_gib=1e-4)
    assert trainer.blocks.is_streamed
    assert len(trainer.blocks.blocks) > 1
    in_memory_rmse = compute_rmse(train_model(TRAINING, model=model), TEST)
    assert compute_rmse(trainer.train(), TEST) == pytest.approx(in_memory_rmse, abs=0.005)


def train_with_checkpoints(directory, stop_at=None, **settings):
    """Return the model and the epochs that ran. Raise `InterruptedError` after the epoch `stop_at`."""
    epochs = []

    def record_epoch(metrics):
        epochs.append(metrics["pass"])
        if metrics["pass"] == stop_at:
            raise InterruptedError

    trainer = build_trainer(TRAINING, checkpoint_seconds=0, **settings)
    checkpoints = CheckpointManager(StoragePath(directory), ["features"], trainer.settings, trainer.process_group)
    return trainer.train(record_epoch, checkpoints), epochs


@pytest.mark.parametrize(
    ("settings", "stop_at"),
    [
        ({}, 20),
        ({"method": "bayes", "epochs": 48}, 40),
        ({"model": "tdlf-v"}, 30),
        ({"model": "blf", "ensemble": 2}, 31),
        ({"model": "blf", "ensemble": 2}, 50),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, settings, stop_at):
    with pytest.raises(InterruptedError):
        train_with_checkpoints(tmp_path, stop_at, **settings)
    resumed, epochs = train_with_checkpoints(tmp_path, **settings)
    assert epochs[0] == stop_at
    assert (predict_ratings(resumed, TEST) == predict_ratings(train_model(TRAINING, **settings), TEST)).all()


@pytest.mark.parametrize("change", ["settings", "corruption"])
def test_a_checkpoint_of_other_settings_or_a_corrupt_one_is_not_used(tmp_path, change):
    with pytest.raises(InterruptedError):
        train_with_checkpoints(tmp_path, 5)
    if change == "corruption":
        next(tmp_path.glob("*/1.safetensors")).write_bytes(b"truncated")
    _, epochs = train_with_checkpoints(tmp_path, seed=1 if change == "settings" else 0)
    assert epochs[0] == 1


def test_declared_terms_train_like_the_named_model():
    terms = [{"bias": "user"}, {"bias": "item"}, {"product": "taste", "rank": 4, "left": ["user"], "right": ["item"]}]
    np.testing.assert_array_equal(
        predict_ratings(train_model(TRAINING, terms=terms), TEST),
        predict_ratings(train_model(TRAINING, model="blf"), TEST),
    )


def test_a_fixed_penalty_solves_the_ridge_problem():
    ratings = TRAINING[TRAINING["user"] < 30]
    mean_rating = ratings["rating"].mean()
    design = pd.get_dummies(ratings[["user", "item"]].astype(str)).to_numpy(float)
    targets = (ratings["rating"] - mean_rating).to_numpy()
    expected = design @ np.linalg.solve(design.T @ design + 10 * np.eye(design.shape[1]), design.T @ targets)
    model = train_model(ratings, model="static", penalty=10, learning_rate=0.2, epochs=300)
    np.testing.assert_allclose(predict_ratings(model, ratings) - mean_rating, expected, atol=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "tdlf-v", "method": "bayes"}, "cannot sample the network"),
        ({"model": "neighbours", "method": "bayes"}, "cannot sample the neighbor weights"),
        ({"model": "svd+++"}, "no such model"),
        ({"without": "moon"}, "has no 'moon'"),
        ({"terms": [{"product": "p", "rank": 2, "left": ["user"], "right": ["item"], "added": False}]}, "not added"),
        ({"terms": [{"bias": "moon"}]}, "'moon' is not a key"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(TempcfError, match=message):
        train_model(TRAINING, **settings)


def test_ratings_without_times_train_the_default_model_but_no_temporal_one():
    assert compute_rmse(train_model(TRAINING.assign(time=0)), TEST) < 0.36
    with pytest.raises(TempcfError, match="timesvdpp needs times"):
        train_model(TRAINING.assign(time=0), model="timesvdpp")
