"""Small rating data sets with simulated effects, and models trained on them in memory."""

import numpy as np
import pandas as pd

from tempcf.data.in_memory import InMemoryFeatureDataset
from tempcf.prediction.predictor import Predictor
from tempcf.settings.training import TrainingSettings
from tempcf.training.distributed.process_group import ProcessGroup, resolve_local_device
from tempcf.training.trainer import Trainer

DAY = 86_400_000_000  # microseconds
FIRST_DAY = 18_000
DAYS = 720
DEVICE = resolve_local_device("auto")


def generate_bias_ratings(users=300, items=60, ratings_per_user=40, days_per_user=8, seed=0):
    """Generate ratings that are the sum of a user bias, an item bias and noise, each with standard deviation 0.3.

    Args:
        users: The number of users.
        items: The number of items.
        ratings_per_user: The number of ratings of each user.
        days_per_user: The number of days on which each user may rate.
        seed: The random seed.

    Returns:
        A DataFrame of user, item, rating and time, sorted by user and time.
    """
    random = np.random.default_rng(seed)
    user = np.repeat(np.arange(users), ratings_per_user)
    item = np.concatenate([random.permutation(items)[:ratings_per_user] for _ in range(users)])
    active_days = random.integers(0, DAYS, (users, days_per_user))
    day = active_days[user, random.integers(0, days_per_user, len(user))]
    time = (FIRST_DAY + day) * DAY + random.integers(0, 86_400, len(user)) * 10**6
    user_bias = random.normal(0, 0.3, users)
    item_bias = random.normal(0, 0.3, items)
    rating = 3 + user_bias[user] + item_bias[item] + random.normal(0, 0.3, len(user))
    ratings = pd.DataFrame({"user": user, "item": item, "rating": rating, "time": time})
    return ratings.sort_values(["user", "time"], ignore_index=True)


def get_day_offsets(ratings):
    """Return the day of each of `ratings`, counted from FIRST_DAY."""
    return (ratings["time"] // DAY - FIRST_DAY).to_numpy()


def generate_dot_products(left, right, rank=2, size=0.5, seed=1):
    """Return dot products, of standard deviation `size`, of random `rank`-vectors for the keys `left` and `right`."""
    random = np.random.default_rng(seed)
    left_vectors = random.normal(0, 1, (np.max(left) + 1, rank))[left]
    right_vectors = random.normal(0, 1, (np.max(right) + 1, rank))[right]
    return (left_vectors * right_vectors).sum(1) * size / rank**0.5


def generate_factor_ratings(**shape):
    """Return `generate_bias_ratings(**shape)` plus a user-item dot product."""
    ratings = generate_bias_ratings(**shape)
    return ratings.assign(rating=ratings["rating"] + generate_dot_products(ratings["user"], ratings["item"]))


def split_train_test(ratings, test_fraction=0.1):
    """Return a training set and a test set, which is a random `test_fraction` of `ratings`."""
    is_test = np.random.default_rng(9).random(len(ratings)) < test_fraction
    return ratings[~is_test], ratings[is_test]


def build_neighbor_lists(items, length=20):
    """Return neighbor lists for `items` items, in which each has the next `length` items."""
    neighbor_lists = (np.arange(items + 1)[:, None] + np.arange(1, length + 1)) % items
    neighbor_lists[-1] = -1
    return neighbor_lists.astype(np.int32)


def build_trainer(ratings, item_features=None, previous_model=None, **settings):
    """Return a `Trainer` for `ratings` and `item_features`, `settings`, and a `previous_model` to start from."""
    source = InMemoryFeatureDataset(ratings, item_features=item_features)
    neighbor_lists = None
    if "neighbours" in settings.get("model", ""):
        neighbor_lists = build_neighbor_lists(source.metadata.item_count)
    settings = TrainingSettings(**{"rank": 4, "device": "cpu"} | settings)
    process_group = ProcessGroup(settings.threads or 1, device=settings.device)
    return Trainer(source, settings, process_group, neighbor_lists, previous_model)


def train_model(ratings, item_features=None, previous_model=None, **settings):
    """Return the model that `build_trainer` trains from the same arguments."""
    return build_trainer(ratings, item_features, previous_model, **settings).train()


def predict_ratings(model, rows):
    """Return the predictions for `rows` of `model`, a trained model or a `Predictor`."""
    predictor = model if isinstance(model, Predictor) else Predictor(model)
    return predictor.predict(rows)["prediction"].to_numpy()


def compute_rmse(model, rows):
    """Return the RMSE on `rows` of `model`, a trained model or a `Predictor`."""
    return float(np.sqrt(np.mean((predict_ratings(model, rows) - rows["rating"]) ** 2)))
