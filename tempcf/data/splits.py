"""The codes of the ratings' splits, which are stored in the directory names `part=N`."""

TRAINING = 0
HOLDOUT = 1
SPARSE = 2  # training ratings that --min-ratings excluded
