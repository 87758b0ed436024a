"""The Netflix Prize format: a line `MOVIE_ID:`, followed by that movie's comma-separated rows."""

import re

from tempcf.ingest.expressions.sql import build_reason_sql, quote_literal
from tempcf.ingest.formats.csv_dialect import NULL_MARKER
from tempcf.ingest.hadoop_files import HadoopFileSystem
from tempcf.ingest.presets import PRESETS_BY_NAME
from tempcf.ingest.raw_table import RawTable
from tempcf.ingest.source_file import FileHead, SourceFile, get_escaped_paths

MOVIE_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+:[ \t]*[\r\n]")
# The probe, qualifying and training files, by their number of fields.
FIELD_NAMES = {1: ["user"], 2: ["user", "date"], 3: ["user", "rating", "date"]}


def read_netflix(filesystem: HadoopFileSystem, files: list[SourceFile], head: FileHead) -> RawTable:
    """Read files in the Netflix Prize format.

    Args:
        filesystem: Access to the files.
        files: The files to read.
        head: The first bytes of the first file, which determine the fields of all.

    Returns:
        A table with the column "movie", followed by the fields as text.
    """
    rows = [line.split(",") for line in head.decode(None).split() if not line.endswith(":")]
    names = FIELD_NAMES.get(len(rows[0]) if rows else 3, FIELD_NAMES[3])
    lines = (
        filesystem.create_reader([])
        .text(get_escaped_paths(files))
        .selectExpr(
            "trim(value) as line",
            "_metadata.file_path as _file",
            # Splits of a file can be read in any order, but each is read from its start to its end.
            "_metadata.file_block_start as block_start",
            "monotonically_increasing_id() as line_index",
        )
    )
    movie = (
        "last(if(endswith(line, ':'), rtrim(':', line), null), true) "
        "over (partition by _file order by block_start, line_index rows unbounded preceding)"
    )
    null_marker = quote_literal(NULL_MARKER)
    parse_error = build_reason_sql([(f"size(fields) != {len(names)}", "wrong number of fields")])
    frame = (
        lines.selectExpr("line", "_file", f"{movie} as movie")
        .where("line != '' and not endswith(line, ':')")
        .selectExpr("movie", "_file", "split(line, ',') as fields")
        .selectExpr(
            "movie as c0",
            *(f"nullif(get(fields, {index}), {null_marker}) as c{index + 1}" for index in range(len(names))),
            "_file",
            f"{parse_error} as _parse_error",
        )
    )
    complete_rows = [row for row in rows if len(row) == len(names)]
    return RawTable(
        label=files[0].label,
        description="blocks of rows under movie: lines",
        frame=frame,
        names=["movie", *names],
        estimated_row_count=head.estimate_row_count(files, len(rows)),
        is_text=True,
        sample_rows=[[None, *(None if value == NULL_MARKER else value for value in row)] for row in complete_rows],
        preset=PRESETS_BY_NAME["netflix"],
    )
