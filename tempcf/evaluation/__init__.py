"""Error and ranking metrics, and the checks against leakage."""
