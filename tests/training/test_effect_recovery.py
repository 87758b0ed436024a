"""Each simulated effect is recovered by a model that has its term, and not by one that lacks it."""

import numpy as np
import pandas as pd
import pytest

import synthetic_data
from synthetic_data import compute_rmse, generate_dot_products, get_day_offsets, predict_ratings, train_model
from tempcf.prediction.predictor import Predictor


def generate_biases(keys, std=0.5):
    """Return a normally distributed bias for each of `keys`, which is equal for equal keys."""
    codes, _ = pd.factorize(keys)
    return np.random.default_rng(5).normal(0, std, codes.max() + 1)[codes]


def compute_time_deviation(ratings):
    """Return Koren's dev_u(t), scaled to about 1."""
    days = get_day_offsets(ratings)
    day_gap = days - pd.Series(days).groupby(ratings["user"]).transform("mean").to_numpy()
    return np.sign(day_gap) * np.abs(day_gap) ** 0.4 / 8


def is_high_frequency_day(ratings):
    """Return whether each rating's user has at least 7 training ratings on that day."""
    training, _ = synthetic_data.split_train_test(ratings)
    is_training = pd.Series(ratings.index.isin(training.index))
    return is_training.groupby([ratings["user"], get_day_offsets(ratings)]).transform("sum").to_numpy() >= 7


def compute_season(ratings):
    """Return each rating's season, from 0 to 3."""
    return pd.to_datetime(ratings["time"], unit="us").dt.month.to_numpy() % 12 // 3


# By name: the function that simulates the effect, a model without its term, and the settings of a model with it.
EFFECTS = {
    "latent factors": (
        lambda ratings: generate_dot_products(ratings["user"], ratings["item"]),
        "static",
        {"model": "blf"},
    ),
    "item drift": (
        lambda ratings: generate_biases(ratings["item"], 1.5) * (get_day_offsets(ratings) / synthetic_data.DAYS - 0.5),
        "static",
        {"model": "mov"},
    ),
    "user drift": (
        lambda ratings: generate_biases(ratings["user"]) * compute_time_deviation(ratings),
        "mov",
        {"model": "linear"},
    ),
    "user drift by spline": (
        lambda ratings: generate_biases(ratings["user"]) * compute_time_deviation(ratings),
        "mov",
        {"model": "spline"},
    ),
    "user-day bias": (
        lambda ratings: generate_biases(ratings["user"] * 1000 + get_day_offsets(ratings)),
        "linear",
        {"model": "linear-plus"},
    ),
    "user scale": (
        lambda ratings: (1 + generate_biases(ratings["user"])) * generate_biases(ratings["item"], 1.0),
        "linear-plus",
        {"model": "scaled"},
    ),
    "frequency": (
        lambda ratings: generate_biases(ratings["item"], 1.0) * is_high_frequency_day(ratings),
        "scaled",
        {"model": "frequency"},
    ),
    "weekday": (
        lambda ratings: generate_biases(ratings["user"] * 7 + get_day_offsets(ratings) % 7),
        "static",
        {"model": "static", "periodic": True},
    ),
    "season": (
        lambda ratings: generate_biases(ratings["item"] * 4 + compute_season(ratings)),
        "static",
        {"model": "static", "periodic": True},
    ),
    "drifting latent factors": (
        lambda ratings: (
            generate_dot_products(ratings["user"], ratings["item"])
            + compute_time_deviation(ratings)
            * generate_dot_products(ratings["user"].max() - ratings["user"], ratings["item"])
        ),
        "svdpp",
        {"model": "timesvdpp"},
    ),
    "latent factors by neighborhood": (
        lambda ratings: generate_dot_products(ratings["user"], ratings["item"]),
        "static",
        {"model": "neighbours"},
    ),
}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_simulated_effect_is_recovered(name):
    simulate_effect, baseline_model, settings = EFFECTS[name]
    ratings = synthetic_data.generate_bias_ratings(users=900, days_per_user=7)
    training, test = synthetic_data.split_train_test(
        ratings.assign(rating=ratings["rating"] + simulate_effect(ratings))
    )
    rmse = compute_rmse(train_model(training, **settings), test)
    assert rmse < 0.85 * compute_rmse(train_model(training, model=baseline_model), test)
    assert rmse < 0.45  # the noise alone gives 0.3


def test_a_bias_that_varies_within_a_session_is_recovered():
    ratings = synthetic_data.generate_bias_ratings(days_per_user=1)
    session_position = np.tile(np.arange(40), 300)
    ratings["time"] = ratings["time"] // synthetic_data.DAY * synthetic_data.DAY + session_position * 20 * 10**6
    user_phase = np.random.default_rng(3).uniform(0, 7, 300)
    session_bias = 0.6 * np.sin(session_position / 3 + user_phase[ratings["user"]])
    training, test = synthetic_data.split_train_test(ratings.assign(rating=ratings["rating"] + session_bias))
    assert compute_rmse(train_model(training), test) < 0.45
    assert compute_rmse(train_model(training, without="nearby"), test) > 0.5
    training_without_effect, _ = synthetic_data.split_train_test(ratings)
    assert train_model(training_without_effect).arrays["nearby"].sum() < 0.1


def test_item_transitions_are_recovered():
    ratings = synthetic_data.generate_bias_ratings(users=900)
    ratings["rating"] += generate_dot_products(ratings.groupby("user")["item"].shift(fill_value=60), ratings["item"])
    is_last = ~ratings["user"].duplicated(keep="last")
    training = ratings[~is_last]
    test = ratings[is_last]
    assert compute_rmse(train_model(training, model="fpmc-v"), test) < 0.35
    assert compute_rmse(train_model(training, model="blf"), test) > 0.5


@pytest.mark.parametrize("model", ["fpmc-v", "tdlf-v", "combined"])
def test_side_features_predict_items_with_no_rating(model):
    ratings = synthetic_data.generate_bias_ratings(items=200)
    features = pd.DataFrame(np.random.default_rng(2).normal(size=(200, 2)))
    ratings["rating"] += (features.to_numpy() @ [0.8, -0.5])[ratings["item"]]
    training = ratings[ratings["item"] < 170]
    test = ratings[ratings["item"] >= 170]
    assert compute_rmse(train_model(training, features, model=model), test) < 0.55
    assert compute_rmse(train_model(training, model=model), test) > 0.8


def test_the_network_learns_latent_factors_without_the_dot_product():
    training, test = synthetic_data.split_train_test(synthetic_data.generate_factor_ratings())
    network_rmse = compute_rmse(train_model(training, model="tdlf-v", dot_product=False), test)
    assert network_rmse < 0.85 * compute_rmse(train_model(training, model="static"), test)


def test_90_percent_intervals_have_nominal_coverage():
    training, test = synthetic_data.split_train_test(synthetic_data.generate_factor_ratings(), 0.3)
    predictor = Predictor(train_model(training, method="bayes"))
    predictions = predictor.predict(test)
    is_covered = np.abs(predictions["rating"] - predictions["prediction"]) < 1.645 * predictions["prediction_sd"]
    assert 0.87 < np.mean(is_covered) < 0.94
    assert compute_rmse(predictor, test) < 0.36
    new_user_predictions = predictor.predict(test.assign(user=-1))
    assert new_user_predictions["prediction_sd"].mean() > 1.3 * predictions["prediction_sd"].mean()


@pytest.mark.parametrize("settings", [{"window_days": 200}, {"half_life_days": 60}, {"ensemble": 3}])
def test_sample_weights_adapt_to_a_reversal_of_item_biases(settings):
    ratings = synthetic_data.generate_bias_ratings()
    days = get_day_offsets(ratings)
    ratings["rating"] += generate_biases(ratings["item"], 1.0) * np.where(days > 450, 1, -1)
    training = ratings[days < 680]
    test = ratings[days >= 680]
    weighted_rmse = compute_rmse(train_model(training, model="static", **settings), test)
    assert weighted_rmse < 0.5 * compute_rmse(train_model(training, model="static"), test)


def test_no_default_depends_on_the_rating_scale():
    ratings = synthetic_data.generate_factor_ratings()
    rescaled_predictions = predict_ratings(train_model(ratings.assign(rating=ratings["rating"] * 1000 - 7000)), ratings)
    np.testing.assert_allclose(
        (rescaled_predictions + 7000) / 1000, predict_ratings(train_model(ratings), ratings), atol=2e-3
    )
