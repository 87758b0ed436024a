"""The drift report: its statistics, model comparisons, charts and HTML page."""
