"""Inference of the rating scale from a histogram, to exclude outliers and "not rated" markers from training."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tempcf.errors import TempcfError

MANTISSA_BITS = 12  # bounds the histogram of continuous ratings, and keeps integers up to 8,192 exact
GAP_FACTOR = 3  # a gap that ends the scale is at least this many times the largest gap inside it
MAX_MARKER_COUNT = 2
MIN_EDGE_COUNT = 30  # with this many ratings at a scale's end, the next values are not absent by chance


def compute_histogram(ratings: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Return each distinct value in `ratings`, rounded to MANTISSA_BITS (rating), and its count (ratings)."""
    value_counts = pc.value_counts(ratings)
    mantissa, exponent = np.frexp(value_counts.field("values").to_numpy())
    rounded = np.ldexp(np.rint(np.ldexp(mantissa, MANTISSA_BITS + 1)), exponent - MANTISSA_BITS - 1) + 0.0
    return _sum_by_rating(pa.table({"rating": rounded, "ratings": value_counts.field("counts")}))


def _sum_by_rating(histogram: pa.Table) -> pa.Table:
    sums = histogram.group_by("rating").aggregate([("ratings", "sum")])
    return pa.table({"rating": sums["rating"], "ratings": sums["ratings_sum"]})


def infer_scale(
    histogram: pa.Table, max_rejected: float, known_scale: tuple[float, float] | None = None
) -> tuple[float, float] | None:
    """Find the rating scale, by growing it from the central values until large gaps end it.

    Args:
        histogram: The result of `compute_histogram`, with one row per distinct value.
        max_rejected: The largest fraction of ratings that may be outside the scale.
        known_scale: A trained model's scale, to which the result is anchored.

    Returns:
        Inclusive bounds that exclude the values outside the scale, or None if there are no such values.

    Raises:
        TempcfError: If more than `max_rejected` of the ratings are outside the scale.
    """
    if known_scale:  # its bounds join the values with a count of zero
        bounds = pa.table({"rating": np.array(known_scale, float), "ratings": [0, 0]})
        histogram = _sum_by_rating(pa.concat_tables([histogram.cast(bounds.schema), bounds]))
    histogram = histogram.sort_by("rating")
    values, counts = histogram["rating"].to_numpy(), histogram["ratings"].to_numpy()
    if len(values) < 2 or (len(values) == 2 and counts.min() > max_rejected * counts.sum()):
        return None
    first, last = np.searchsorted(values, known_scale).tolist() if known_scale else _find_central_indices(counts)
    first, last = _find_scale_indices(values, counts, first, last)
    if known_scale:
        first = min(first, int(np.searchsorted(values, known_scale[0])))
    outlier_indices = np.r_[:first, last + 1 : len(values)]
    if not len(outlier_indices):
        return None
    low, high = values[first], values[last]
    outlier_count = counts[outlier_indices].sum()
    if outlier_count > max_rejected * counts.sum():
        marker = values[outlier_indices[counts[outlier_indices].argmax()]]
        raise TempcfError(
            f"{outlier_count:,} of {counts.sum():,} ratings have values such as {marker:g}, which lie "
            f"outside the scale of the others, {low:g} to {high:g}.\n"
            f'If they mark unrated rows, exclude them: --where "RATING_COLUMN between {low:g} and {high:g}". '
            f"If they are ratings, declare the scale: --scale={values[0]:g}-{values[-1]:g}"
        )
    margin = 2.0**-MANTISSA_BITS  # the histogram's values are rounded
    return float(low - abs(low) * margin), float(high + abs(high) * margin)


def _find_central_indices(counts: np.ndarray) -> tuple[int, int]:
    """Return the first and last index of the central values, which lie on the scale, from their `counts`."""
    # The most frequent value may be a marker, so its weight is capped.
    weights = np.minimum(counts, max(np.sort(counts)[-2], counts.sum() // 50)).cumsum()
    first, last = np.searchsorted(weights, np.array([0.4, 0.5]) * weights[-1]).tolist()
    return first, last if last - first >= 2 else first


def _find_scale_indices(values: np.ndarray, counts: np.ndarray, first: int, last: int) -> tuple[int, int]:
    """Return the indices of the scale's lowest and highest value among the ascending distinct `values`.

    The scale grows outward from `first` and `last`, across the narrower gap first, until a gap ends it on each side.
    """
    largest_gap = np.diff(values[first : last + 1]).max(initial=0)
    while True:
        low, high = values[first], values[last]
        span = max(high, 0) - min(low, 0)  # includes zero
        step = largest_gap or GAP_FACTOR * max(span, 1)
        gap_below = low - values[first - 1] if first else np.inf
        gap_above = values[last + 1] - high if last + 1 < len(values) else np.inf
        if gap_below >= span and gap_below > GAP_FACTOR * step and not (first and values[first - 1] >= 0):
            gap_below = np.inf
        is_complete = (
            last - first >= 3 and counts[last] >= MIN_EDGE_COUNT and len(values) - last <= MAX_MARKER_COUNT + 1
        )
        if (gap_above >= span or is_complete) and gap_above > GAP_FACTOR * step:
            gap_above = np.inf
        if gap_below == gap_above == np.inf:
            return first + _count_negative_markers(values[first : last + 1]), last
        largest_gap = max(largest_gap, min(gap_below, gap_above))
        if gap_below <= gap_above:
            first -= 1
        else:
            last += 1


def _count_negative_markers(values: np.ndarray) -> int:
    """Count the leading `values` that are markers such as -1 below a positive scale."""
    negatives = values[values < 0]
    positive_count = np.count_nonzero(values > 0)
    are_markers = len(negatives) <= MAX_MARKER_COUNT and (negatives % 1 == 0).all()
    # A bipolar scale, whose negative values are ratings, is nearly symmetric.
    is_one_sided = positive_count >= 2 * len(negatives) + 2 and (values[-1] >= 5 or 0 not in values)
    return len(negatives) if are_markers and is_one_sided else 0
