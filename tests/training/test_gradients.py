"""The generated kernels and the torch epoch, compared with autograd on the forward pass."""

import numpy as np
import pytest
import torch

import synthetic_data
from tempcf.data.in_memory import InMemoryFeatureDataset
from tempcf.models.forward import lookup_embeddings, predict
from tempcf.settings.training import TrainingSettings
from tempcf.training.backends.numpy_backend import to_device_of, to_numpy
from tempcf.training.blocks import get_lookup_indices
from tempcf.training.distributed.process_group import ProcessGroup
from tempcf.training.kernels.numba_epoch import NumbaEpochRunner
from tempcf.training.kernels.torch_epoch import TorchEpochRunner
from tempcf.training.parameters import Parameters
from tempcf.training.schedule import EpochConfig
from tempcf.training.trainer import Trainer

STEP_SIZE = 4e-5


@pytest.mark.parametrize("runner_type", ["numba", "torch", "triton"])
@pytest.mark.parametrize("model", ["blf", "fpmc-v", "spline-plus", "frequency", "timesvdpp", "combined"])
def test_epoch_with_a_small_step_size_follows_the_gradient(model, runner_type, monkeypatch):
    if runner_type == "triton":
        triton_epoch = pytest.importorskip("tempcf.training.kernels.triton_epoch")
        monkeypatch.setattr("tempcf.training.backends.triton_backend.SEGMENT_LENGTH", 4)
        monkeypatch.setattr(triton_epoch, "MIN_ROUND_COUNT", 2)
    settings = TrainingSettings(model=model, rank=3, step="auto" if runner_type == "numba" else "torch")
    ratings = synthetic_data.generate_factor_ratings(users=12, items=10, ratings_per_user=6, days_per_user=3)
    process_group = ProcessGroup(device="cpu" if runner_type == "numba" else synthetic_data.DEVICE)
    trainer = Trainer(InMemoryFeatureDataset(ratings), settings, process_group)
    parameters = Parameters(trainer.spec, trainer.blocks, trainer.metadata, process_group, 0)
    random = np.random.default_rng(0)
    initial_tables = {}
    for state in parameters:
        values = state.partitions[0].values
        values[:] = to_device_of(values, random.normal(0, 0.1, values.shape))
        initial_tables[state.table.name] = torch.tensor(to_numpy(values), dtype=torch.float64, requires_grad=True)
        state.step_size_coefficients[:] = [[0], [1 / STEP_SIZE]]

    columns = {name: torch.tensor(column) for name, column in next(trainer.blocks.iter_numpy()).items()}
    vectors = {
        table.name: lookup_embeddings(initial_tables[table.name], get_lookup_indices(columns, table.lookup.name))
        for table in trainer.spec.tables
    }
    expected_squared_error = ((columns["target"] - predict(trainer.spec, vectors, {})) ** 2).sum()
    (expected_squared_error / 2).backward()

    if runner_type == "numba":
        runner = NumbaEpochRunner(parameters, trainer.blocks, process_group, sync_count=None)
    elif runner_type == "torch":
        runner = TorchEpochRunner(parameters, trainer.blocks, process_group)
    else:
        runner = triton_epoch.TritonEpochRunner(parameters, trainer.blocks, process_group, sync_count=None)
    runner.run(EpochConfig(1.0, False, False), random)

    assert float(parameters.squared_errors[0].sum()) == pytest.approx(expected_squared_error.item(), rel=0.01)
    for state in parameters:
        initial_table = initial_tables[state.table.name]
        expected_gradient = initial_table.grad.numpy()
        delta = to_numpy(state.partitions[0].values) - initial_table.detach().numpy()
        max_gradient = np.abs(expected_gradient).max()
        assert max_gradient > 0.01
        np.testing.assert_allclose(
            -delta / STEP_SIZE, expected_gradient, atol=0.06 * max_gradient, err_msg=state.table.name
        )
