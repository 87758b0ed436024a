"""Benchmarks of a trained model: the latency of recommendation and fold-in, fold-in accuracy, and warm starts."""

from statistics import median

import numpy as np
import pyarrow.compute as pc

import tempcf
from benchmarks.harness import (
    CORE_COUNT,
    BenchmarkData,
    compute_rmse,
    measure_seconds,
    print_comparison,
    run_job,
    train_model,
)
from tempcf.data import synthetic
from tempcf.data.in_memory import InMemoryFeatureDataset
from tempcf.data.splits import TRAINING
from tempcf.prediction.predictor import Predictor
from tempcf.settings.generation import NETFLIX_ITEMS
from tempcf.settings.training import TrainingSettings
from tempcf.training.trainer import Trainer

CALL_COUNT = 200
LATENCY_RATING_COUNT = 2_000_000
MAX_RATING_COUNT = 5_000_000
NEW_USER_SUFFIX = "07"  # selects one user in a hundred


def run_benchmarks(data: BenchmarkData) -> None:
    """Print the results of the serving benchmarks on `data`."""
    _measure_latency(data)
    _compare_incremental_updates(data)


def _compare_incremental_updates(data: BenchmarkData) -> None:
    """Compare fold-in and a warm start with training from scratch."""
    training = data.read_split(TRAINING)[:MAX_RATING_COUNT]
    test = data.test.filter(pc.is_in(data.test["user"], pc.unique(training["user"])))
    new_user_test = test.filter(pc.ends_with(test["user"], NEW_USER_SUFFIX))
    ratings = training.to_pandas()
    is_new_user = ratings["user"].str.endswith(NEW_USER_SUFFIX)
    source = InMemoryFeatureDataset(ratings)
    previous_source = InMemoryFeatureDataset(ratings[ratings["time"] < ratings["time"].quantile(0.99)])
    for model_name in ("blf", "timesvdpp"):
        cold = train_model(source, model=model_name)
        model_without_new_users = train_model(InMemoryFeatureDataset(ratings[~is_new_user]), model=model_name)
        fold_in_rmse = compute_rmse(Predictor(model_without_new_users).fold_in(ratings[is_new_user]), new_user_test)
        retrained_rmse = compute_rmse(Predictor(cold), new_user_test)
        print(f"{model_name}: folded-in users' RMSE {fold_in_rmse:.4f}; retrained {retrained_rmse:.4f}")

        settings = TrainingSettings(model=model_name, threads=CORE_COUNT, warm_start="yesterday")
        warm = Trainer(source, settings, warm_start_model=train_model(previous_source, model=model_name)).train()
        note = f"RMSE {compute_rmse(Predictor(warm), test):.4f}, cold {compute_rmse(Predictor(cold), test):.4f}"
        print_comparison(
            f"{model_name}, warm start", warm.manifest.train_seconds, "cold", cold.manifest.train_seconds, "3", note
        )


def _measure_latency(data: BenchmarkData) -> None:
    """Time single-user calls on a catalog of Netflix's size."""
    ratings_path = data.directory / "latency" / "ratings"
    features_path = data.directory / "latency" / "features"
    model_path = data.directory / "latency" / "model"
    run_job("generate", "--ratings-count", LATENCY_RATING_COUNT, "--item-count", NETFLIX_ITEMS, "--out", ratings_path)
    run_job("featurize", "--ratings", ratings_path, "--out", features_path)
    random = np.random.default_rng(0)
    for model_name in ("blf", "timesvdpp"):
        run_job("train", "--features", features_path, "--model", model_name, "--out", model_path)
        predictor = tempcf.load(model_path)
        items = random.integers(1, NETFLIX_ITEMS, 50)
        users = random.integers(1, 10_000, CALL_COUNT).tolist()
        recent_ratings = predictor.recommend(1, 50).assign(
            user="new", item=items, rating=items % 5 + 1, time=str(synthetic.LAST_DATE)
        )
        recommend_seconds = median(measure_seconds(predictor.recommend, user, min_item_ratings=0) for user in users)
        fold_in_seconds = median(measure_seconds(predictor.fold_in, recent_ratings) for _ in range(CALL_COUNT))
        print(
            f"{model_name}: top 10 of {NETFLIX_ITEMS:,} items in {recommend_seconds * 1e3:.2f} ms (target 2), "
            f"fold-in of 50 ratings in {fold_in_seconds * 1e3:.2f} ms (target 10)",
            flush=True,
        )

    run_job("train", "--features", features_path, "--model", "tdlf-v", "--out", model_path)
    predictor = tempcf.load(model_path)
    sampled_users = users[:50]
    exact_top = predictor.recommend(sampled_users, NETFLIX_ITEMS, min_item_ratings=0).query("rank <= 10")
    matches = predictor.recommend(sampled_users, 10, min_item_ratings=0).merge(exact_top, on=["user", "item"])
    print(f"tdlf-v: its shortlist finds {len(matches) / len(exact_top):.1%} of the exact top 10", flush=True)
