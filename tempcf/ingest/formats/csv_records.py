"""Spark readers that split delimited files into fields."""

import re
from collections.abc import Sequence

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from tempcf.ingest.expressions.sql import quote_literal
from tempcf.ingest.formats.csv_dialect import CsvDialect
from tempcf.ingest.formats.csv_quoting import ODD_BACKSLASHES, EscapeStyle
from tempcf.ingest.hadoop_files import HadoopFileSystem
from tempcf.ingest.raw_table import make_positional_names
from tempcf.ingest.source_file import SourceFile, get_escaped_paths, is_wide_encoding


def read_lines(
    filesystem: HadoopFileSystem,
    files: list[SourceFile],
    encoding: str | None,
    line_end: str | None = None,
    partition_fields: Sequence[StructField] = (),
) -> DataFrame:
    """Return the column `line`, followed by the partition columns.

    Args:
        filesystem: Access to the files.
        files: Files of one partition layout.
        encoding: Their encoding, or None for UTF-8.
        line_end: The line terminator. By default CR, LF and CRLF all end a line.
        partition_fields: Partition columns whose types Spark must not infer.
    """
    schema = _build_schema(["line"], partition_fields)
    if is_wide_encoding(encoding):
        reader = filesystem.create_reader(files, encoding).schema(schema)
        return reader.options(sep="\0", quote="", multiLine=True).csv(get_escaped_paths(files))
    frame = filesystem.create_reader(files).schema(schema).text(get_escaped_paths(files), lineSep=line_end)
    if encoding in (None, "utf-8"):
        return frame
    charset = (encoding or "").replace("mac-", "Mac")
    return frame.withColumn("line", F.decode(F.col("line").cast("binary"), charset))


def read_fields(
    filesystem: HadoopFileSystem,
    files: list[SourceFile],
    dialect: CsvDialect,
    encoding: str | None,
    split: bool,
    partition_fields: Sequence[StructField],
) -> DataFrame:
    """Return one row per record: c0, c1, ..., `_extra` (the first excess field), `_file`, then partition columns.

    Args:
        filesystem: Access to the files.
        files: Files that all have `dialect`.
        dialect: Their layout.
        encoding: Their encoding, or None for UTF-8.
        split: If false, c0 is the whole line.
        partition_fields: Partition columns whose types Spark must not infer.
    """
    if dialect.quoting.style is EscapeStyle.BACKSLASH:
        return _read_escaped_fields(filesystem, files, dialect, encoding, partition_fields)
    quoting = dialect.quoting
    # With a column that is never selected, Spark pads and truncates records silently. `_extra` reveals the long ones.
    schema = _build_schema([*make_positional_names(dialect.width), "_extra", "_file"], partition_fields)
    frame = (
        filesystem.create_reader(files, encoding)
        .schema(schema)
        .options(
            sep=dialect.separator.replace("\\", "\\\\") if split else "\0",
            quote='"' if quoting.quoted else "",
            escape="\\" if quoting.quoted and quoting.style is EscapeStyle.BACKSLASH_IN_QUOTES else '"',
            multiLine=quoting.multi_line or is_wide_encoding(encoding),
            # Where fields span lines, a misplaced quote would merge the following rows into one field.
            unescapedQuoteHandling="RAISE_ERROR" if quoting.multi_line else "STOP_AT_DELIMITER",
            ignoreLeadingWhiteSpace=True,
            ignoreTrailingWhiteSpace=True,
        )
        .csv(get_escaped_paths(files))
    )
    # Spark would copy all of _metadata into every row, even when none is used.
    return frame.withColumn("_file", F.input_file_name())


def _build_schema(names: list[str], partition_fields: Sequence[StructField]) -> StructType:
    return StructType([*(StructField(name, StringType()) for name in names), *partition_fields])


def _read_escaped_fields(
    filesystem: HadoopFileSystem,
    files: list[SourceFile],
    dialect: CsvDialect,
    encoding: str | None,
    partition_fields: Sequence[StructField],
) -> DataFrame:
    """Spark's CSV parser supports neither escapes outside quotes nor escaped line ends, so these use regexes."""
    lines = read_lines(filesystem, files, encoding, dialect.line_end, partition_fields)
    partition_names = lines.columns[1:]
    partition_columns = [f"p{index}" for index in range(len(partition_names))]
    records = lines.selectExpr("*", "input_file_name()", "_metadata.file_block_start", "monotonically_increasing_id()")
    records = records.toDF("line", *partition_columns, "_file", "block_start", "line_index")
    if dialect.quoting.multi_line:
        records = _join_continued_lines(records, dialect, partition_columns)

    delimiter = re.escape(dialect.separator)
    padding = "" if dialect.separator == " " else " *"
    quoted_field = r'"(?:[^"\\]++|\\.)*+"|' if dialect.quoting.quoted else ""
    field_pattern = rf"(?s)\G{padding}({quoted_field}(?:\\.|(?!{delimiter}).)*+){padding}{delimiter}"
    record = f"rtrim({quote_literal(chr(13))}, line) || {quote_literal(dialect.separator)}"
    content = "rtrim(field)"
    if dialect.quoting.quoted:
        content = f"""regexp_replace({content}, r'(?s)^"(.*)"$', '$1')"""
    unescaped = rf"nullif(regexp_replace({content}, r'(?s)\\([^N])', '$1'), '')"
    fields = f"transform(regexp_extract_all({record}, {quote_literal(field_pattern)}, 1), field -> {unescaped})"
    # explode stops the optimizer from repeating the regular expression for every column.
    records = records.selectExpr(f"explode(array({fields})) as fields", "_file", *partition_columns)
    columns = [f"get(fields, {index})" for index in range(dialect.width + 1)]
    records = records.selectExpr(*columns, "_file", *partition_columns)
    return records.toDF(*make_positional_names(dialect.width), "_extra", "_file", *partition_names)


def _join_continued_lines(lines: DataFrame, dialect: CsvDialect, partition_columns: list[str]) -> DataFrame:
    window = "partition by _file order by block_start, line_index rows between unbounded preceding and"
    escaped_line_end = ODD_BACKSLASHES + r"\r?\z"
    is_continued = f"line rlike {quote_literal(escaped_line_end)}"
    if dialect.quoting.quoted:
        quote_count = r"""length(regexp_replace(line, r'(?s)\\.|[^"]', ''))"""
        is_continued += f" or sum({quote_count}) over ({window} current row) % 2 = 1"
    ordered_lines = "array_sort(collect_list(struct(block_start, line_index, line))).line"
    return (
        lines.selectExpr("*", f"{is_continued} as is_continued")
        .selectExpr("*", f"count_if(not is_continued) over ({window} 1 preceding) as record_index")
        .groupBy("_file", "record_index", *partition_columns)
        .agg(F.expr(f"array_join({ordered_lines}, {quote_literal(dialect.line_end)}) as line"))
    )
