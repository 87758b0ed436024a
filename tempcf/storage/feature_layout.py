"""The file names and the ratings schema of a features directory."""

RATINGS = "ratings"  # a directory per split, with a file per shard
USER_FEATURES = "user_features"  # id, feature, value; a file per shard
ITEMS = "items.parquet"  # id, ratings, title; in index order
ITEM_FEATURES = "item_features.parquet"  # id, feature, value
CALENDAR = "calendar.parquet"  # day, ratings

# The columns of the ratings, with their Spark types. The last three are null on most rows, which is cheap to write.
COLUMNS = {
    "user": "string",
    "item": "string",
    "rating": "double",
    "time": "long",  # microseconds since 1970
    "day": "int",  # days since 1970, in the features' time zone
    "dev": "float",  # sign(day - mean_day) * |day - mean_day| ** drift_exponent
    "day_ratings": "int",  # the number of the user's ratings on this day
    "previous_item": "string",  # null on a user's first row
    "mean_day": "double",  # only on a user's first row
    "repeats": "int",  # input rows dropped because they repeat this rating
    "averaged": "int",  # further distinct values at the same instant, averaged into this rating
}
SCHEMA = ", ".join(f"{name} {spark_type}" for name, spark_type in COLUMNS.items())


def get_split_directory(split: int) -> str:
    """Return the relative path of the directory that holds the ratings of `split`."""
    return f"{RATINGS}/part={split}"


def get_shard_file(split: int, shard_index: int) -> str:
    """Return the relative path of the ratings of `split` and `shard_index`. An empty shard may have no file."""
    return f"{get_split_directory(split)}/part-{shard_index:05}-ratings.snappy.parquet"


def parse_shard_index(path: str) -> int:
    """Return the shard index in `path`, whose file name starts as Spark's do, with `part-INDEX-`."""
    return int(path.rpartition("/")[2].split("-")[1])
