"""The Spark steps of featurize: holdout, shuffle, side features and writing."""
