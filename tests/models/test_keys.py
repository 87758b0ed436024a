"""A bias on any key ranks, folds in and warm-starts. This checks the fields of a new `KeySpec`."""

import numpy as np
import pandas as pd
import pytest

import synthetic_data
from synthetic_data import compute_rmse, predict_ratings, train_model
from tempcf.models.keys import KEYS
from tempcf.prediction.predictor import Predictor

TRAINING, TEST = synthetic_data.split_train_test(synthetic_data.generate_bias_ratings())


@pytest.mark.parametrize("name", [key.name for key in KEYS.values() if not (key.is_id or key.is_side_feature)])
def test_a_bias_on_the_key_ranks_folds_in_and_warm_starts(name):
    terms = [{"bias": "user"}, {"bias": "item"}, {"bias": name}]
    model = train_model(TRAINING, terms=terms)
    predictor = Predictor(model)

    time = TRAINING["time"].iloc[0]
    recommendations = predictor.recommend(range(5), as_of=time)
    expected = predict_ratings(predictor, recommendations[["user", "item"]].assign(time=time))
    np.testing.assert_allclose(recommendations["prediction"], expected, atol=1e-5)

    folded_in = predictor.fold_in(TRAINING.assign(user=TRAINING["user"] + 1000))
    assert compute_rmse(folded_in, TEST.assign(user=TEST["user"] + 1000)) < compute_rmse(model, TEST) + 0.01

    with_new_item = pd.concat([TRAINING, TRAINING[::1000].assign(item=-5)])
    warm_model = train_model(with_new_item, previous_model=model, terms=terms)
    assert warm_model.is_warm_started
    assert compute_rmse(warm_model, TEST) < compute_rmse(model, TEST) + 0.01
