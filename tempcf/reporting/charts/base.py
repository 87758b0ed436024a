"""Drawing a chart as inline SVG, with selectable text, and binning its data."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a title may contain dollar signs
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "date.converter": "concise",
}
DEFAULT_BIN_COUNT = 80


@dataclass
class Chart:
    """A figure of the report: its `title`, its `finding` in one sentence, and its `svg`, which may be empty."""

    title: str
    finding: str
    svg: str = ""


@contextmanager
def draw_chart(chart: Chart, column_count: int = 1, row_count: int = 1, height: float = 3.0) -> Iterator[Any]:
    """Create a figure, and store it in `chart.svg` after the block.

    Args:
        chart: The chart to draw.
        column_count: The number of columns of subplots.
        row_count: The number of rows of subplots.
        height: The figure's height in inches.

    Yields:
        The axes, as `Figure.subplots` returns them.
    """
    buffer = io.StringIO()
    with matplotlib.rc_context(STYLE | {"svg.hashsalt": chart.title}):
        figure = Figure(figsize=(10, height), layout="constrained")
        yield figure.subplots(row_count, column_count)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    document = buffer.getvalue()
    chart.svg = document[document.index("<svg") :]


def to_dates(days: Any) -> np.ndarray:
    """Return `days` since the Unix epoch as numpy dates."""
    return np.asarray(days).astype(np.int64).astype("datetime64[D]")


def compute_binned_means(
    rows: pd.DataFrame, column: str, bin_count: int = DEFAULT_BIN_COUNT, equal_width: bool = False
) -> pd.DataFrame:
    """Convert sums to means within bins.

    Args:
        rows: A table whose numeric columns, other than `column`, are sums over `count` ratings.
        column: The column to bin by.
        bin_count: The maximum number of bins.
        equal_width: Whether the bins have equal widths, as opposed to about equal rating counts. Equal widths suit a
            curve, whose points a burst of ratings would otherwise crowd. Bins with too few ratings are merged.

    Returns:
        A row per bin, with the mean per rating of each numeric column.
    """
    rows = rows.sort_values(column).select_dtypes("number")
    counts = rows["count"]
    values = rows[column]
    if equal_width:
        width_bins = (values - values.min()) * bin_count // (values.max() - values.min() + 1)
        preceding_counts = counts.groupby(width_bins).sum().cumsum().shift(fill_value=0)
        bins = width_bins.map(preceding_counts * 4 * bin_count // counts.sum())
    else:
        bins = (counts.cumsum() - counts) * bin_count // counts.sum()
    sums = rows.assign(**{column: values * counts}).groupby(bins).sum()
    return sums.div(sums["count"], axis=0)
