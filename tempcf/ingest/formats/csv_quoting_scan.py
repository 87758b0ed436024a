"""A Spark job that determines the quoting of whole files, whose first escape may lie far beyond their head."""

import re
from collections import Counter
from functools import partial
from urllib.parse import unquote

from pyspark.sql import functions as F

from tempcf.errors import TempcfError
from tempcf.ingest.expressions.sql import quote_literal
from tempcf.ingest.formats import csv_quoting
from tempcf.ingest.formats.csv_dialect import MAX_INSPECTED_LINES, NULL_MARKER, CsvDialect, split_lines
from tempcf.ingest.formats.csv_quoting import EscapeStyle, LineCounts, LineProfile, Quoting
from tempcf.ingest.formats.csv_records import read_lines
from tempcf.ingest.hadoop_files import HadoopFileSystem
from tempcf.ingest.source_file import FileHead, SourceFile

NUMERIC_OR_TIME = re.compile(r"[-+\d][-+\d.,:/ TZeE]*")
SPARK_PART_NAME = re.compile(r"part-\d+-[\w-]{36,}[.-]c\d{3}\b")


def is_numeric_file(dialect: CsvDialect) -> bool:
    """Return whether every sampled column of `dialect` holds numbers or times, so that no field needs an escape."""
    for index in range(dialect.width):
        values = {row[index] for row in dialect.rows if index < len(row)} - {"", NULL_MARKER}
        if not values or not all(map(NUMERIC_OR_TIME.fullmatch, values)):
            return False
    return True


def detect_quoting(
    filesystem: HadoopFileSystem, dialects: dict[FileHead, CsvDialect], encoding: str | None
) -> dict[FileHead, Quoting]:
    """Return the quoting of each file, inferred from all of its lines.

    Args:
        filesystem: Access to the files.
        dialects: The dialect inferred from each file's head. All have the same separator.
        encoding: The files' encoding, or None for UTF-8.

    Raises:
        TempcfError: If a file has both multi-line fields and unclosed quotes.
    """
    separator = next(iter(dialects.values())).separator
    lines = {head: split_lines(head.decode(encoding)) for head in dialects if head.is_complete}
    scanned_counts = _scan_files(filesystem, [head for head in dialects if not head.is_complete], separator, encoding)
    counts = {
        head: csv_quoting.profile_lines(lines[head], separator) if head.is_complete else scanned_counts[head.file]
        for head in dialects
    }
    # A part whose only escape is a doubled backslash is valid in every style, so it follows the other parts.
    is_spark_output = all(SPARK_PART_NAME.match(head.file.name) for head in dialects)
    default_style = EscapeStyle.BACKSLASH_IN_QUOTES if is_spark_output else EscapeStyle.DOUBLED
    preference = csv_quoting.rank_styles(sum(counts.values(), Counter()), default_style)
    quotings = {}
    for head, dialect in dialects.items():
        if head.is_complete:
            get_ragged_count = partial(csv_quoting.count_ragged_lines, lines[head], separator)
        else:
            get_ragged_count = partial(_count_ragged_lines, filesystem, head.file, dialect, encoding)
        chosen = csv_quoting.choose_quoting(counts[head], separator, get_ragged_count, preference=preference)
        unclosed_count = csv_quoting.count_unclosed_quotes(counts[head], chosen.style)
        if chosen.quoted and chosen.multi_line and unclosed_count:
            raise TempcfError(
                f"{head.file.label}: quoted fields span lines, but {unclosed_count:,} of them have no closing quote, "
                "so the row boundaries are ambiguous. Check whether the file is truncated, and export it again."
            )
        quotings[head] = chosen
    return quotings


def _scan_files(
    filesystem: HadoopFileSystem, heads: list[FileHead], separator: str, encoding: str | None
) -> dict[SourceFile, LineCounts]:
    """Profile the files, skipping lines with balanced quotes where possible: the regexes cost 4x the CSV parsing."""
    files = [
        head.file
        for head in heads
        if separator in csv_quoting.ALWAYS_QUOTED_SEPARATORS or _has_quoted_lines(head.decode(encoding), separator)
    ]
    counts = _profile_files(filesystem, files, separator, encoding, skip_balanced=True)
    undecided_files = [
        head.file
        for head in heads
        if head.file not in counts or csv_quoting.may_be_unquoted(counts[head.file], separator)
    ]
    return counts | _profile_files(filesystem, undecided_files, separator, encoding, skip_balanced=False)


def _has_quoted_lines(text: str, separator: str) -> bool:
    counts = csv_quoting.profile_lines(split_lines(text)[:MAX_INSPECTED_LINES], separator)
    is_valid = all(profile.doubled_class == "quoted" for profile in counts)
    return is_valid and counts.total() >= csv_quoting.MIN_VALID_LINES_PER_MALFORMED


def _profile_files(
    filesystem: HadoopFileSystem, files: list[SourceFile], separator: str, encoding: str | None, skip_balanced: bool
) -> dict[SourceFile, LineCounts]:
    """The Spark equivalent of `csv_quoting.profile_lines`. Only counts reach the driver."""
    counts: dict[SourceFile, LineCounts] = {file: Counter() for file in files}
    if not files:
        return counts
    backslash = quote_literal("\\")
    quote = quote_literal('"')
    has_escape = f"contains(line, {backslash}) and contains(replace(line, {quote_literal(NULL_MARKER)}), {backslash})"
    has_quote = f"contains(line, {quote})"
    if skip_balanced:
        is_unbalanced = f"(octet_length(line) - octet_length(replace(line, {quote}))) % 2 = 1"
        has_quote += f" and ({is_unbalanced} or contains(line, {quote} || {quote}))"
    profile = []
    for style in EscapeStyle:
        patterns = csv_quoting.build_class_patterns(separator, style)
        branches = " ".join(
            f"when line rlike {quote_literal(pattern)} then '{name}'" for name, pattern in patterns.items()
        )
        profile.append(f"case {branches} else 'malformed' end")
    for pattern in csv_quoting.build_escape_patterns(separator):
        profile.append(f"contains(line, {backslash}) and line rlike {quote_literal(pattern)}")
    lines = read_lines(filesystem, files, encoding).where(f"({has_escape}) or ({has_quote})")
    profiles = lines.selectExpr("input_file_name()", *profile).toDF("uri", *LineProfile._fields)
    files_by_uri = {_normalize_uri(file.uri): file for file in files}
    for uri, *fields, count in profiles.groupBy(*profiles.columns).count().collect():
        counts[files_by_uri[_normalize_uri(unquote(uri))]][LineProfile._make(fields)] = count
    return counts


def _normalize_uri(uri: str) -> str:
    return re.sub(r"^(\w+):/+", r"\1:/", uri)


def _count_ragged_lines(
    filesystem: HadoopFileSystem, file: SourceFile, dialect: CsvDialect, encoding: str | None
) -> int:
    """The Spark equivalent of `csv_quoting.count_ragged_lines`."""
    separator_count = F.expr(f"regexp_count(line, {quote_literal(re.escape(dialect.separator))})")
    histogram = read_lines(filesystem, [file], encoding).where("trim(line) != ''").groupBy(separator_count).count()
    line_counts = [row["count"] for row in histogram.collect()]
    return max(0, sum(line_counts) - max(line_counts) - len(dialect.titles))
