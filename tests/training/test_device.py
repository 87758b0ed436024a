"""Training on torch tensors, compared with numpy and numba. It uses a GPU if there is one, and otherwise the CPU."""

import numpy as np
import pandas as pd
import pytest

import synthetic_data
from synthetic_data import build_trainer, compute_rmse, predict_ratings, train_model
from tempcf.storage.paths import StoragePath
from tempcf.training import schedule
from tempcf.training.backends import torch_backend
from tempcf.training.backends.numpy_backend import NumpyBackend, to_numpy
from tempcf.training.checkpoint import CheckpointManager
from tempcf.training.distributed.process_group import ProcessGroup

TRAINING, TEST = synthetic_data.split_train_test(synthetic_data.generate_factor_ratings())
FEATURES = pd.DataFrame(np.random.default_rng(0).normal(size=(62, 2)), columns=["a", "b"])
DEVICE_SETTINGS = {"device": "cuda"} if synthetic_data.DEVICE == "cuda" else {"step": "torch"}


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("backend_name", ["torch", "triton"])
def test_prior_kernels_match_the_numpy_backend(monkeypatch, width, backend_name):
    backend_class = torch_backend.TorchBackend
    if backend_name == "triton":
        backend_class = pytest.importorskip("tempcf.training.backends.triton_backend").TritonBackend
        monkeypatch.setattr("tempcf.training.backends.triton_backend.SEGMENT_LENGTH", 4)
        monkeypatch.setattr("tempcf.training.backends.triton_backend.VALUES_PER_TILE", 16)
    monkeypatch.setattr(torch_backend, "VALUES_PER_CALL", 10)
    random = np.random.default_rng(0)
    initial_values, means, noise = random.normal(size=(3, 30, width)).astype(np.float32)
    counts = random.integers(0, 4, 30).astype(np.float32)
    vectors = random.uniform(1, 2, (6, width)).astype(np.float32)
    offsets = np.append(0, random.integers(0, 10, 30).cumsum())
    weights = random.normal(size=200).astype(np.float32)
    columns = random.integers(0, 30, 200).astype(np.int32)

    def run_kernels(backend):
        kernels = backend.get_kernels(width)
        to_device = backend.to_device
        values = to_device(initial_values.copy())
        sums = backend.allocate_zeros(5, width)
        gathered, scattered = backend.allocate_zeros(2, 30, width)
        kernels.apply_prior_step(values, to_device(counts), to_device(means), to_device(vectors), to_device(noise))
        kernels.sum_row_moments(values, to_device(counts), to_device(means), to_device(vectors[:3]), sums)
        kernels.multiply_sparse(offsets, to_device(columns), to_device(weights), values, gathered)
        kernels.multiply_sparse_transposed(offsets, to_device(columns), None, values, scattered)
        return np.concatenate([to_numpy(array) for array in (values, sums, gathered, scattered)])

    numpy_result = run_kernels(NumpyBackend(ProcessGroup()))
    device_result = run_kernels(backend_class(ProcessGroup(device=synthetic_data.DEVICE)))
    np.testing.assert_allclose(numpy_result, device_result, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "combined", "item_features": FEATURES, "epochs": 60},  # at 30, seeds differ by the tolerance
        {"model": "combined", "memory_gib": 1e-4, "epochs": 6},
        {"model": "blf", "method": "bayes", "epochs": 48},
        {"model": "tdlf-v", "item_features": FEATURES, "epochs": 12},
        {"model": "spline-plus", "half_life_days": 300, "epochs": 8},
        {"model": "static", "ensemble": 2, "epochs": 8},
        {"model": "time-neighbours", "epochs": 8},
    ],
    ids=lambda settings: " ".join([settings["model"], *list(settings)[1:]]),
)
def test_device_training_reaches_the_rmse_of_cpu_training(settings):
    device_rmse = compute_rmse(train_model(TRAINING, **settings, **DEVICE_SETTINGS), TEST)
    assert device_rmse == pytest.approx(compute_rmse(train_model(TRAINING, **settings), TEST), abs=0.006)


def test_device_training_resumes_a_checkpoint_and_starts_warm(tmp_path):
    settings = {"model": "svdpp", **DEVICE_SETTINGS}
    completed_epochs = []

    def train_until(last_epoch):
        def record_epoch(metrics):
            if metrics["pass"] == last_epoch:
                raise InterruptedError
            completed_epochs.append(metrics["pass"])

        trainer = build_trainer(TRAINING, epochs=10, checkpoint_seconds=0, **settings)
        checkpoints = CheckpointManager(StoragePath(tmp_path), [], trainer.settings, trainer.process_group)
        return trainer.train(record_epoch, checkpoints)

    with pytest.raises(InterruptedError):
        train_until(9)
    resumed = train_until(None)
    uninterrupted = train_model(TRAINING, epochs=10, **settings)
    assert len(completed_epochs) == 10
    assert np.abs(predict_ratings(resumed, TEST) - predict_ratings(uninterrupted, TEST)).mean() < 0.005
    warm = train_model(TRAINING, epochs=2, warm_start="yesterday", previous_model=resumed, **settings)
    assert compute_rmse(warm, TEST) < compute_rmse(resumed, TEST) + 0.005


def test_a_network_trained_on_a_sample_matches_one_trained_on_all_ratings(monkeypatch):
    unsampled = train_model(TRAINING, model="tdlf-v")
    monkeypatch.setattr(schedule, "NETWORK_RATING_COUNT", 4000)
    trainer = build_trainer(TRAINING, model="tdlf-v")
    sampled = trainer.train()
    assert trainer.schedule.epochs[-1].sampling_interval == 8
    assert np.abs(sampled.arrays["layer/weight.1"]).max() > 0
    assert sampled.curve[-1]["rmse"] == pytest.approx(unsampled.curve[-1]["rmse"], rel=0.15)
    assert compute_rmse(sampled, TEST) == pytest.approx(compute_rmse(unsampled, TEST), abs=0.005)
