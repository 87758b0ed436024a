"""A coarse class of a time value, which separates parts that may need different units or formats.

The class only decides which files are read together. `build_timestamp_expression` then finds each group's format.
"""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from itertools import islice
from typing import TypeVar

from tempcf.data.timestamps import MICROSECONDS_PER_SECOND, MIN_INFERRED_MICROSECONDS
from tempcf.ingest.source_file import FileHead

Member = TypeVar("Member")

# Epoch seconds have 9 to 11 digits since 1973, and each finer unit has three more.
MIN_EPOCH_VALUE = MIN_INFERRED_MICROSECONDS // MICROSECONDS_PER_SECOND
EPOCH_CLASS_PREFIX = "epoch unit "
SAMPLE_SIZE = 20
TIME_IN_LINE = re.compile(r"(?<![\w.])(?:\d{9,19}|\d{4}[-/]\d\d?[-/]\d)")


def classify_time(value: object) -> str | None:
    """Return a label that is equal for values of one unit or format, or None if `value` gives no evidence."""
    text = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    try:
        numeric_value = float(text)
    except ValueError:
        date_match = re.match(r"\d{4}([-/.])", text)
        return f"date with {date_match[1]}" if date_match else None
    if not MIN_EPOCH_VALUE <= numeric_value < math.inf:
        return None
    return f"{EPOCH_CLASS_PREFIX}{int(math.log10(numeric_value / MIN_EPOCH_VALUE) // 3)}"


def classify_times(values: Iterable[object]) -> str | None:
    """Return the most common class among the first SAMPLE_SIZE `values`."""
    class_counts = Counter(filter(None, map(classify_time, islice(values, SAMPLE_SIZE))))
    return class_counts.most_common(1)[0][0] if class_counts else None


def group_by_time_class(heads: list[FileHead], encoding: str | None) -> list[list[FileHead]]:
    """Group the `heads` of delimited files in `encoding` by the time classes in most lines, in any column."""
    groups: dict[tuple[Hashable, str | None], list[FileHead]] = {}
    for head in heads:
        lines = head.decode(encoding).splitlines()[-SAMPLE_SIZE:] if len(heads) > 1 else []
        line_classes = [sorted(filter(None, map(classify_time, TIME_IN_LINE.findall(line)))) for line in lines]
        label_counts = Counter(", ".join(classes) for classes in line_classes if classes)
        is_in_most_lines = label_counts and 2 * label_counts.total() >= len(lines)
        groups.setdefault((None, label_counts.most_common(1)[0][0] if is_in_most_lines else None), []).append(head)
    return [group for _, group in merge_unclassified(groups)]


def merge_unclassified(
    groups: Mapping[tuple[Hashable, str | None], list[Member]],
) -> list[tuple[str | None, list[Member]]]:
    """Return (time class, members) for `groups` keyed by (schema, time class).

    A group without a class joins the largest classified group of its schema. On its own, a part that holds only
    invalid times would stop the job, where its rows should be rejected and counted.
    """
    merged = {key: list(members) for key, members in groups.items()}
    for schema, time_class in groups:
        classified_keys = [key for key in groups if key[0] == schema and key[1] is not None]
        if time_class is None and classified_keys:
            merged[max(classified_keys, key=lambda key: len(groups[key]))] += merged.pop((schema, None))
    return [(time_class, members) for (_, time_class), members in merged.items()]
