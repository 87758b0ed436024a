"""A stored model's predictions depend on its stored constants, and not on the current defaults."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import synthetic_data
import tempcf
from tempcf.data.manifests import ModelManifest
from tempcf.data.model_constants import VERSION_1_CONSTANTS, ModelConstants
from tempcf.models.keys import record_fading_keys
from tempcf.prediction.predictor import Predictor

STORED_DIRECTORY = Path(__file__).parents[1] / "storage" / "stored" / "version-1"
MODEL_DIRECTORY = STORED_DIRECTORY / "combined"
CHANGED_VALUES = {
    "future_weight": 0.75,
    "fading_keys": (),
    "tenure_edges": (2000, 3000, 4000, 5000, 6000, 7000, 8000),
    "max_activity_z_score": 0.01,
}
# The constants of the terms that the stored model does not have.
OTHER_CHANGED_VALUES = {
    "temperature": 0.1,
    "frequency_base": 1.5,
    "spline_decay": 0.001,
    "max_control_points": 1,
    "residual_half_weight_seconds": (10**6, 10**7),
    "residual_rank_decay": 0.1,
    "residual_shrinkage": 1,
}


class ModelWithConstants:
    """A trained model with other constants, and with non-zero weights in its `nearby` term."""

    def __init__(self, model, constants):
        self.model = model
        self.metadata = replace(model.metadata, constants=constants)
        self.arrays = model.arrays | {"nearby": np.ones(constants.residual_mean_count, np.float32)}

    def __getattr__(self, name):
        return getattr(self.model, name)


def compute_predictions(model_directory):
    """Return predictions at the training times, at the default time and after a fold-in."""
    predictor = tempcf.load(model_directory)
    ratings = pd.read_csv(STORED_DIRECTORY / "ratings.csv")
    pairs = ratings[["user", "item"]]
    folded = predictor.fold_in(ratings[:3].assign(user="new"))
    frames = [predictor.predict(ratings), predictor.predict(pairs), folded.predict(pairs.assign(user="new"))]
    return np.concatenate([frame["prediction"] for frame in frames])


def read_manifest_fields():
    return json.loads((MODEL_DIRECTORY / "_manifest.json").read_text())


def test_changed_defaults_do_not_affect_a_stored_model(monkeypatch):
    expected = compute_predictions(MODEL_DIRECTORY)
    initialize = ModelConstants.__init__
    monkeypatch.setattr(ModelConstants, "__init__", lambda self, **values: initialize(self, **CHANGED_VALUES | values))
    assert ModelConstants().future_weight == CHANGED_VALUES["future_weight"]
    assert tempcf.load(MODEL_DIRECTORY).trained_model.metadata.constants == VERSION_1_CONSTANTS
    np.testing.assert_array_equal(compute_predictions(MODEL_DIRECTORY), expected)


@pytest.mark.parametrize("name", CHANGED_VALUES)
def test_a_changed_stored_value_changes_the_predictions(name, tmp_path):
    model_directory = shutil.copytree(MODEL_DIRECTORY, tmp_path / "model")
    fields = read_manifest_fields() | {"constants": {name: CHANGED_VALUES[name]}}
    (model_directory / "_manifest.json").write_text(json.dumps(fields))
    assert not np.array_equal(compute_predictions(model_directory), compute_predictions(MODEL_DIRECTORY))


def test_prediction_reads_the_other_constants_from_the_model():
    ratings = synthetic_data.generate_bias_ratings(users=40, ratings_per_user=20)
    terms = [{"bias": "user"}, {"bias": "user_spline"}, {"bias": "item_frequency"}, {"nearby": 4}]
    model = synthetic_data.train_model(ratings, terms=terms, method="bayes", epochs=12)
    expected = Predictor(ModelWithConstants(model, ModelConstants())).predict(ratings)
    for name, value in OTHER_CHANGED_VALUES.items():
        actual = Predictor(ModelWithConstants(model, ModelConstants(**{name: value}))).predict(ratings)
        assert not actual.equals(expected), name


def test_a_manifest_stores_every_constant():
    constants = record_fading_keys(ModelConstants())
    stored = ModelManifest(**read_manifest_fields(), constants=constants).to_fields()
    assert set(stored["constants"]) == set(ModelConstants.model_fields)
    assert "item_bin" in stored["constants"]["fading_keys"]
    assert ModelManifest.model_validate(stored).constants == constants


def test_every_constant_has_an_explicit_version_1_value():
    assert VERSION_1_CONSTANTS.model_fields_set == set(ModelConstants.model_fields)
