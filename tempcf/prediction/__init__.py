"""Prediction, ranking and fold-in from a trained model and raw ids, without Spark."""
