"""Deduplication against a reference loop."""

from collections import defaultdict
from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tempcf.data.deduplication import deduplicate_ratings

ROWS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(-2, 3), st.sampled_from([1.0, 2.0, 3.0])))


def deduplicate_by_loop(rows):
    values = defaultdict(set)
    for user, item, time, rating in rows:
        values[user, item, time].add(rating)
    histories = defaultdict(list)
    for (user, item, time), distinct in sorted(values.items()):
        mean = sum(distinct) / len(distinct)
        history = histories[user, item]
        means = [row[3] for row in history]
        changes = list(pairwise(means))
        if means and (means[-1], mean) in changes:
            del history[changes.index((means[-1], mean)) + 2 :]
        elif means[-1:] != [mean]:
            history.append((user, item, time, mean))
    return [row for history in histories.values() for row in history]


def deduplicate_rows(rows):
    user, item, time = np.array([row[:3] for row in rows], np.int64).reshape(-1, 3).T
    result = deduplicate_ratings(user, item, time, np.array([row[3] for row in rows]))
    assert len(rows) == len(result.rows) + result.repeats.sum() + result.averaged.sum()
    assert result.re_rating_count == len(result.rows) - len({row[:2] for row in rows})
    return sorted((*rows[index][:3], rating) for index, rating in zip(result.rows, result.rating, strict=True))


@settings(max_examples=200)
@given(ROWS)
def test_deduplication_equals_reference_conserves_rows_and_is_idempotent(rows):
    assert deduplicate_rows(rows) == deduplicate_by_loop(rows) == deduplicate_rows(deduplicate_rows(rows))


def test_an_unchanged_rating_is_dropped_at_any_time_and_a_changed_one_is_retained():
    rows = [(0, 0, time, rating) for time, rating in [(1, 4.0), (2, 4.0), (3, 5.0), (9, 5.0), (10, 4.0)]]
    assert deduplicate_rows(rows) == [(0, 0, 1, 4.0), (0, 0, 3, 5.0), (0, 0, 10, 4.0)]


@given(st.lists(st.sampled_from([1.0, 2.0, 3.0, 4.0, 5.0]), min_size=1, max_size=5, unique=True), st.integers(1, 4))
def test_a_history_that_is_exported_again_with_new_times_counts_once(history, export_count):
    rows = [(0, 0, time, rating) for time, rating in enumerate(history * export_count)]
    assert [row[3] for row in deduplicate_rows(rows)] == history
