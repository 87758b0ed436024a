"""Training of a `ModelSpec` on one worker or many. Nothing here imports Spark."""
