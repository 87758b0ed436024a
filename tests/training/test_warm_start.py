"""A warm start matches a cold start, whatever the previous model is."""

import logging
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import synthetic_data
from synthetic_data import DAY, build_trainer, compute_rmse, predict_ratings, train_model
from tempcf.console import configure_console
from tempcf.data.in_memory import InMemoryFeatureDataset
from tempcf.data.model_constants import ModelConstants
from tempcf.settings.training import TrainingSettings
from tempcf.storage.feature_dataset import FeatureDataset
from tempcf.storage.model_io import StoredModel
from tempcf.storage.paths import StoragePath
from tempcf.training.checkpoint import CheckpointManager
from tempcf.training.distributed.process_group import ProcessGroup
from tempcf.training.trainer import Trainer
from tempcf.training.warm_start.data_changes import compare_data
from tempcf.training.warm_start.plan import plan_start

TRAINING, TEST = synthetic_data.split_train_test(synthetic_data.generate_factor_ratings())
TRAINING = pd.concat([TRAINING, TRAINING[::300].assign(item=-5)])  # an item that is new since YESTERDAY
YESTERDAY = TRAINING[
    (TRAINING["user"] > 0) & (TRAINING["item"] >= 0) & (synthetic_data.get_day_offsets(TRAINING) < 715)
]
ITEM_FEATURES = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["price", "age"])
UNKNOWN_PAIRS = pd.concat([TEST.assign(user=-1), TEST.assign(item=-1)])


@cache
def train_cold(model="combined"):
    return train_model(TRAINING, model=model)


def train_with_metadata(**changes):
    """Train the default model with these `changes` to the dataset's metadata."""
    source = InMemoryFeatureDataset(TRAINING)
    source.metadata = replace(source.metadata, **changes)
    return Trainer(source, TrainingSettings(rank=4)).train()


def train_with_bins(bin_count):
    return train_with_metadata(calendar=replace(train_cold().metadata.calendar, bins=bin_count))


@pytest.fixture
def read_console(capsys):
    """Show the log on the console, and provide a function that returns the output so far."""
    with configure_console(logging.INFO):
        yield lambda: capsys.readouterr().out


@pytest.mark.parametrize("model", ["blf", "combined", "fpmc-v", "frequency", "time-neighbours"])
def test_a_nightly_warm_start_takes_a_fraction_of_the_epochs(model, read_console):
    warm = train_model(TRAINING, previous_model=train_model(YESTERDAY, model=model), model=model)
    cold = train_cold(model)
    assert "starting warm" in read_console()
    assert warm.is_warm_started
    assert 4 * len(warm.curve) <= len(cold.curve)
    assert compute_rmse(warm, TEST) < compute_rmse(cold, TEST) + 0.003


# By case: a function that trains the previous model, and part of the reason for the cold start.
UNUSABLE_MODELS = {
    "first 5%": (lambda: train_model(TRAINING[TRAINING["time"] < TRAINING["time"].quantile(0.05)]), "has changed"),
    "other users": (lambda: train_model(TRAINING.assign(user=TRAINING["user"] + 1000)), "100.0% of the data"),
    "renumbered items": (lambda: train_model(TRAINING.assign(item=TRAINING["item"] + 1)), "has changed"),
    "more data": (lambda: train_model(pd.concat([TRAINING, TEST])), "has changed"),
    "other scale": (lambda: train_model(TRAINING.assign(rating=2 * TRAINING["rating"])), "has changed"),
    "other dates": (lambda: train_model(TRAINING.assign(time=TRAINING["time"] - 400 * DAY)), "has changed"),
    "other bins": (lambda: train_with_bins(5), "bins=5, not 30"),
    "other constants": (
        lambda: train_with_metadata(constants=ModelConstants(tenure_edges=(1, 10))),
        "tenure_edges=(1, 10), not",
    ),
    "other model": (lambda: train_cold("blf"), "other terms"),
    "other rank": (lambda: train_model(TRAINING, rank=32, epochs=1), "other terms"),
    "side features": (lambda: train_model(TRAINING, ITEM_FEATURES), "other terms"),
    "other method": (lambda: train_model(TRAINING, method="bayes", epochs=30), "method=bayes, not sgd"),
    "other penalty": (lambda: train_model(TRAINING, penalty=100), "penalty=100"),
    "a window": (lambda: train_model(TRAINING, window_days=30), "window_days=30"),
    "one epoch": (lambda: train_model(TRAINING, epochs=1), "--epochs 1,"),
    "tiny steps": (lambda: train_model(TRAINING, learning_rate=0.001), "learning_rate=0.001"),
}


@pytest.mark.parametrize("case", UNUSABLE_MODELS)
def test_an_unusable_previous_model_gives_a_cold_start(case, read_console):
    train_previous_model, reason = UNUSABLE_MODELS[case]
    model = train_model(TRAINING, previous_model=train_previous_model())
    output = read_console()
    assert "starting cold" in output
    assert reason in output
    np.testing.assert_array_equal(predict_ratings(model, TEST), predict_ratings(train_cold(), TEST))


@pytest.mark.parametrize("settings", [{"model": "tdlf-v"}, {"method": "bayes"}, {"ensemble": 2}])
def test_networks_samplers_and_ensembles_start_cold(settings):
    trainer = build_trainer(TRAINING[:500], epochs=1, **settings)
    plan = plan_start(trainer.train(), trainer.source, trainer.spec, trainer.settings, range(4), ProcessGroup())
    assert plan.changes is None


def test_epochs_meant_for_a_warm_start_do_not_shorten_a_cold_one():
    assert len(train_model(TRAINING, previous_model=train_cold(), epochs=2).curve) == 2
    fallback = train_model(TRAINING, previous_model=train_cold("blf"), epochs=2)
    np.testing.assert_array_equal(predict_ratings(fallback, TEST), predict_ratings(train_cold(), TEST))


def test_side_features_are_compared_by_name_and_value():
    previous_model = train_model(TRAINING, ITEM_FEATURES)
    variants = ITEM_FEATURES[["age", "price"]], -ITEM_FEATURES, ITEM_FEATURES.rename(columns={"age": "year"})
    start_types = [
        train_model(TRAINING, features, previous_model, epochs=1).manifest.start["kind"] for features in variants
    ]
    assert start_types == ["warm", "cold", "cold"]


def test_changed_fractions_count_added_removed_and_modified_ratings():
    ratings = pd.concat([TRAINING[100:], TEST[:200]], ignore_index=True)
    ratings.loc[1000:1049, "rating"] += 1
    ratings.loc[2000:2029, "time"] += DAY
    source = InMemoryFeatureDataset(ratings, shards=3)
    changes = compare_data(train_cold(), source, range(3), ProcessGroup())
    union = TRAINING.merge(ratings, how="outer", indicator=True)
    union["is_changed"] = union["_merge"] != "both"
    assert changes.rating_fraction == pytest.approx(union["is_changed"].mean())
    items = list(map(int, source.item_ids.to_pylist()))
    np.testing.assert_allclose(changes.item_fractions, union.groupby("item")["is_changed"].mean()[items])
    users = list(map(int, source.read_shard(1, [])[0].to_pylist()))
    np.testing.assert_allclose(changes.shards[1].user_fractions, union.groupby("user")["is_changed"].mean()[users])


def test_a_chain_on_unchanged_data_does_not_drift():
    model = train_cold()
    for _ in range(30):
        model = train_model(TRAINING, previous_model=model)
        assert model.manifest.start["kind"] == "warm"
    for pairs in (TEST, UNKNOWN_PAIRS.assign(time=(synthetic_data.FIRST_DAY + synthetic_data.DAYS + 15) * DAY)):
        assert np.abs(predict_ratings(model, pairs) - predict_ratings(train_cold(), pairs)).mean() < 0.003


def test_a_chain_on_growing_data_restarts_cold_when_the_changes_add_up():
    time_quantile = TRAINING["time"].rank(pct=True)
    model = None
    start_types = []
    for fraction in np.linspace(0.9, 1, 8):
        model = train_model(TRAINING[time_quantile <= fraction], previous_model=model)
        start_types.append(model.manifest.start["kind"])
    assert 2 <= start_types.count("cold") <= 3
    assert start_types[-1] == "warm"
    assert compute_rmse(model, TEST) < compute_rmse(train_cold(), TEST) + 0.002


def test_a_resumed_warm_start_equals_an_uninterrupted_one(tmp_path):
    previous_model = train_model(YESTERDAY)

    def train_until(last_epoch):
        def interrupt_training(metrics):
            if metrics["pass"] == last_epoch:
                raise InterruptedError

        trainer = build_trainer(TRAINING, previous_model=previous_model, checkpoint_seconds=0)
        checkpoints = CheckpointManager(StoragePath(tmp_path), [], trainer.settings, trainer.process_group)
        return trainer.train(interrupt_training, checkpoints)

    with pytest.raises(InterruptedError):
        train_until(4)
    expected = predict_ratings(train_model(TRAINING, previous_model=previous_model), TEST)
    np.testing.assert_array_equal(predict_ratings(train_until(None), TEST), expected)


def test_a_version_1_model_can_be_a_warm_start():
    stored_directory = Path(__file__).parents[1] / "storage" / "stored" / "version-1"
    model = StoredModel(stored_directory / "time-neighbours")
    features = FeatureDataset(stored_directory / "features")
    plan = plan_start(model, features, model.spec, TrainingSettings(model="time-neighbours"), [0], ProcessGroup())
    assert plan.changes.rating_fraction == 0
