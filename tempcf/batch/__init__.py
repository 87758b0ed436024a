"""`Predictor` applied to Spark DataFrames."""
