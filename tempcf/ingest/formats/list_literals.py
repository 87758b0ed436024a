"""Id lists that are written as a JSON or Python list, such as [50, 100]."""

import ast
import json
import re
from dataclasses import replace

import pyarrow as pa

from tempcf.errors import TempcfError
from tempcf.ingest.formats.dataframes import from_arrow
from tempcf.ingest.hadoop_files import HadoopFileSystem
from tempcf.ingest.raw_table import RawTable, ReadOptions
from tempcf.ingest.source_file import FileHead, get_escaped_paths

# A list that is neither an array of records nor a bracketed word such as "[unknown]", or else a tuple or a set.
LIST_START = re.compile(r"""\s*(\[(?!\s*\{|[^\W\d][^,\[\]'"(\n]*\])|[({]\s*(-?[\d.]+|"[^"\n]*"|'[^'\n]*')\s*[,)}])""")


def is_list_literal(head: FileHead, encoding: str | None) -> bool:
    """Return whether `head`, in `encoding` (None for UTF-8), starts a list of values."""
    text = head.data.decode(encoding or "utf-8", "replace").removeprefix("\ufeff")
    return LIST_START.match(text) is not None


def read_list_literal(filesystem: HadoopFileSystem, head: FileHead, options: ReadOptions) -> RawTable:
    """Parse a list on the driver, and return its elements as one text column.

    Args:
        filesystem: Access to the file.
        head: The first bytes of the file.
        options: How to open the source.

    Raises:
        TempcfError: If the file is not one list of strings and integers.
    """
    if not head.is_complete:
        frame = filesystem.create_reader([]).text(get_escaped_paths([head.file]), wholetext=True)
        head = replace(head, data=bytes(frame.selectExpr("binary(value)").collect()[0][0]), is_complete=True)
    column_mapping = options.column_mapping
    role = column_mapping.roles[0]
    try:
        ids = [_format_id(element) for element in _parse_list(head.decode(options.encoding)) if element is not None]
    except (ValueError, TypeError, SyntaxError, RecursionError):
        raise TempcfError(
            f"{head.file.label} starts like a JSON or Python list, but is not one list of strings and integers.\n"
            f'Correct the list, or write one id per line below the header "{role}".'
        ) from None
    name = column_mapping.positional_names[0] if column_mapping.positional_names else role
    return from_arrow(filesystem.spark, pa.table({name: pa.array(ids, pa.string())}), head.file.label)


def _parse_list(text: str) -> list[object]:
    try:
        elements = json.loads(text)
    except ValueError:
        # Python would concatenate the adjacent strings of NumPy's ['a' 'b'].
        if re.search(r"""["']\s+["']""", text):
            raise
        elements = ast.literal_eval(text.strip())
    if not isinstance(elements, list | tuple | set):
        raise TypeError(f"Expected a list, but got {type(elements).__name__}.")
    return list(elements)


def _format_id(element: object) -> str:
    """As in a typed column, a float is valid only if it is an exact integer."""
    if isinstance(element, float) and element.is_integer() and abs(element) < 2**53:
        return str(int(element))
    if isinstance(element, bool) or not isinstance(element, str | int):
        raise TypeError(f"Expected a string or an integer, but got {element!r}.")
    return str(element)
