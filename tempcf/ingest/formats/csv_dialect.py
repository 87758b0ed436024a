"""Inference of a delimited file's dialect from its first lines. No Spark."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice, takewhile
from typing import Literal

from tempcf.data.columns import ColumnMapping
from tempcf.ingest.formats.csv_quoting import EscapeStyle, Quoting, choose_quoting, count_ragged_lines, profile_lines
from tempcf.ingest.raw_table import SAMPLE_ROWS, EmptySourceError

# In order of preference: a decimal comma or a comma in a title does not make a file comma-separated.
SEPARATORS = {"::": '"::"', "\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
MAX_INSPECTED_LINES = 100
MAX_TITLE_LINES = 30
NULL_MARKER = "\\N"  # MySQL, PostgreSQL and Hive
# Replaces a multi-character separator, which the csv module does not support.
PLACEHOLDER_SEPARATOR = "\x1f"

Fields = tuple[str, ...]


@dataclass(frozen=True)
class CsvDialect:
    """The layout of a delimited file. Files with equal dialects can be read together.

    Attributes:
        separator: The field separator.
        quoting: The quoting and escape style.
        titles: Lines above the header or the data, which are skipped.
        header: The header's fields, or None.
        width: The number of columns.
        rows: The first data rows.
        line_end: The last character of a line.
    """

    separator: str
    quoting: Quoting
    titles: tuple[Fields, ...]
    header: Fields | None
    width: int
    rows: list[Fields] = field(compare=False)
    line_end: str = "\n"

    @property
    def description(self) -> str:
        """The dialect in words, for the input summary."""
        parts = [f"text split by {SEPARATORS.get(self.separator, repr(self.separator))}"]
        parts.append("with a header" if self.header else "with no header")
        if self.quoting.style is not EscapeStyle.DOUBLED:
            parts.append(f"with {self.quoting.style.value}")
        if self.titles:
            parts.append(f"below {len(self.titles)} skipped line(s)")
        return ", ".join(parts)


def sniff_dialect(
    text: str,
    label: str,
    column_mapping: ColumnMapping,
    separator: str | None,
    is_complete: bool,
    quoting: Quoting | None = None,
) -> CsvDialect:
    """Infer the dialect of a delimited file.

    Args:
        text: The file's first lines.
        label: Its name in messages.
        column_mapping: Identifies a header by its id columns.
        separator: The field separator, or None to infer it.
        is_complete: Whether `text` is the whole file.
        quoting: The quoting, or None to infer it from `text`.

    Raises:
        EmptySourceError: If `text` has only blank rows.
    """
    separator = separator or _find_separator(text, column_mapping)
    quoting = quoting or _infer_quoting(text, separator, is_complete)
    rows = _parse_rows(text, separator, quoting, SAMPLE_ROWS)
    if not rows:
        raise EmptySourceError(label)
    line_end = "\r" if re.match(r"[^\r\n]*\r(?!\n)", text) and not text.endswith("\n") else "\n"
    header_index = _find_header(rows, column_mapping)
    if header_index is None:
        # Positional names may include trailing columns that are empty in the sample.
        width, _ = _find_common_width(rows, drop_empty=not column_mapping.positional_names)
        titles = tuple(takewhile(lambda row: width > 1 and _is_title(row), rows[: min(MAX_TITLE_LINES, len(rows) - 1)]))
        return CsvDialect(separator, quoting, titles, None, width, rows[len(titles) :], line_end)
    header = rows[header_index]
    data_rows = [row for row in rows[header_index + 1 :] if row != header]
    return CsvDialect(separator, quoting, tuple(rows[:header_index]), header, len(header), data_rows, line_end)


def split_lines(text: str) -> list[str]:
    """Return the non-empty lines of `text`. Unlike `str.splitlines`, only CR and LF end a line."""
    return re.findall(r"[^\r\n]+", text)


def _infer_quoting(text: str, separator: str, is_complete: bool) -> Quoting:
    if separator == "::" and not text.startswith('"'):
        return Quoting(False)
    lines = split_lines(text)
    get_ragged_count = partial(count_ragged_lines, lines, separator)
    is_truncated = not is_complete or len(lines) > SAMPLE_ROWS
    return choose_quoting(profile_lines(lines[:SAMPLE_ROWS], separator), separator, get_ragged_count, is_truncated)


def _create_csv_reader(text: str, separator: str, quoting: Quoting) -> Iterator[list[str]]:
    if len(separator) > 1:
        text = text.replace(separator, PLACEHOLDER_SEPARATOR)
        separator = PLACEHOLDER_SEPARATOR
    # csv applies `escapechar` everywhere, so backslashes that are data must be escaped first.
    if quoting.style is EscapeStyle.BACKSLASH_IN_QUOTES:
        text = re.sub(r'(?s)("(?:[^"\\]++|\\.)*+")|\\', lambda match: match[1] or r"\\", text)
    elif quoting.style is EscapeStyle.BACKSLASH:
        text = re.sub(r"(?s)\\(.)", lambda match: r"\\N" if match[1] == "N" else match[0], text)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    mode: Literal[0, 3] = csv.QUOTE_MINIMAL if quoting.quoted else csv.QUOTE_NONE
    return csv.reader(
        io.StringIO(text, newline=""),
        delimiter=separator,
        quoting=mode,
        escapechar=None if quoting.style is EscapeStyle.DOUBLED else "\\",
        skipinitialspace=separator != " ",
    )


def _parse_rows(text: str, separator: str, quoting: Quoting, limit: int) -> list[Fields]:
    """Return up to `limit` non-blank rows. Unless records span lines, an open quote ends with its line, as in Spark."""
    chunks = [text] if quoting.multi_line or '"' not in text else split_lines(text)
    rows = (
        tuple(value.strip(" \t") for value in row)
        for chunk in chunks
        for row in _create_csv_reader(chunk, separator, quoting)
    )
    return list(islice(filter(any, rows), limit))


def _find_common_width(rows: list[Fields], drop_empty: bool = True) -> tuple[int, float]:
    """Return the most common field count, less empty last columns if `drop_empty`, and the fraction of rows with it."""
    width, count = Counter(len(row) for row in rows).most_common(1)[0]
    while drop_empty and width > 1 and not any(len(row) >= width and row[width - 1] for row in rows):
        width -= 1
    return width, count / len(rows)


def _find_separator(text: str, column_mapping: ColumnMapping) -> str:
    def score_separator(separator: str) -> tuple[bool, bool, float]:
        """Rank by: splits and is not a space, yields a header, yields a consistent width."""
        quoting = _infer_quoting(text, separator, is_complete=False)
        if quoting.style is not EscapeStyle.BACKSLASH:
            quoting = replace(quoting, quoted=True)  # a candidate that occurs only inside quotes splits nothing
        rows = _parse_rows(text, separator, quoting, MAX_INSPECTED_LINES)
        width, row_fraction = _find_common_width(rows) if rows else (1, 0)
        # Spaces split titles and ids too, so they count only where ratings or pairs have no other separator.
        if width == 1 or (separator == " " and len(column_mapping.roles) == 1):
            return False, False, 0.01 if separator == "," else 0.0
        has_header = any(len(row) > 1 and column_mapping.is_header(row) for row in rows[:MAX_TITLE_LINES])
        return separator != " ", has_header, round(row_fraction, 1)

    return max((separator for separator in SEPARATORS if separator in text or separator == ","), key=score_separator)


def _find_header(rows: list[Fields], column_mapping: ColumnMapping) -> int | None:
    width = _find_common_width(rows)[0]
    leading_rows = rows[:MAX_TITLE_LINES]
    for index, row in enumerate(leading_rows):
        if len(row) >= min(width, 2) and column_mapping.is_header(row) and not any(map(_is_number, row)):
            return index
    # A header of unknown names: the first mostly filled line has no number, above a column of numbers.
    first_index = next((index for index, row in enumerate(leading_rows) if sum(map(bool, row)) > width / 2), 0)
    data_rows = [row for row in rows[first_index + 1 : first_index + MAX_INSPECTED_LINES] if len(row) >= width]
    has_numeric_column = any(
        sum(_is_number(row[column]) for row in data_rows) > len(data_rows) / 2 for column in range(width)
    )
    if (
        has_numeric_column
        and width > 1
        and not any(map(_is_number, rows[first_index]))
        and NULL_MARKER not in rows[first_index]
    ):
        return first_index
    return next(
        (index for index, row in enumerate(leading_rows) if column_mapping.by_name and column_mapping.is_header(row)),
        None,
    )


def _is_title(row: Fields) -> bool:
    """Return whether `row` is a title or a comment, as opposed to a truncated record."""
    return not any(row[1:]) and (" " in row[0] or row[0].startswith("#"))


def _is_number(value: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d[\d.,]*|(?i:true|false)", value))
