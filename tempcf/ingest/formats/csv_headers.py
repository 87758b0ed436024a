"""Detection of a second header with other columns, which concatenated delimited files may contain."""

import re

from tempcf.data.columns import ROLE_ALIASES, ColumnMapping
from tempcf.ingest.expressions.sql import quote_literal, quote_literals
from tempcf.ingest.formats.csv_dialect import PLACEHOLDER_SEPARATOR, CsvDialect
from tempcf.ingest.raw_table import make_positional_names

# Text that starts with a digit, a sign or a decimal point sorts before this character, and letters sort after it.
AFTER_DIGITS = ":"
# The command line prints the rest of the line after this prefix in a task's error, without a traceback.
USER_ERROR_PREFIX = "tempcf.errors.TempcfError: "


def build_header_check_sql(dialect: CsvDialect, names: list[str], column_mapping: ColumnMapping, label: str) -> str:
    """Return a condition that fails the Spark job at a header that differs from the first, and is otherwise true.

    The rows below such a header would be read into the wrong columns. Rejecting the header as an invalid row is not
    enough, because --where may remove it and --max-rejected may tolerate it.

    Args:
        dialect: The layout of the files.
        names: The names of their columns.
        column_mapping: Identifies the roles among `names`.
        label: The files' name in the error message.
    """
    header = list(dialect.header or names)
    roles = {index: role for role in column_mapping.roles for index in column_mapping.find_candidates(names, role)[:1]}
    id_indices = [index for index, role in roles.items() if role in column_mapping.roles[:2]]
    if dialect.width == 1 or not id_indices:
        return "true"
    columns = make_positional_names(dialect.width)
    fields = ", ".join(f"coalesce({column}, '')" for column in [*columns, "_extra"])
    line = f"concat_ws({quote_literal(PLACEHOLDER_SEPARATOR)}, {fields})"
    punctuation = quote_literal(rf"[^\p{{L}}\p{{N}}{PLACEHOLDER_SEPARATOR}]")
    normalized_line = f"translate(regexp_replace(lower({line}), {punctuation}, ''), '{PLACEHOLDER_SEPARATOR}', ',')"
    pattern = _build_other_header_pattern(header, dialect.header is not None, roles, id_indices)
    is_other_header = (
        f"{_build_prefilter_sql(dialect, header, id_indices)} and {normalized_line} rlike {quote_literal(pattern)}"
    )
    prefix = f'{USER_ERROR_PREFIX}{label} has a second header, "'
    suffix = (
        f'", which differs from the columns "{",".join(header)}". The rows below it would be read into the wrong '
        "columns. Pass the original files or their directory instead of concatenating them.\n"
    )
    message = f"{quote_literal(prefix)} || concat_ws(',', {', '.join(columns)}, _extra) || {quote_literal(suffix)}"
    return f"if({is_other_header}, raise_error({message}), true)"


def _build_prefilter_sql(dialect: CsvDialect, header: list[str], id_indices: list[int]) -> str:
    """Return a cheap condition that is false for nearly all data rows, so that they skip the regular expressions."""
    rows = [row for row in dialect.rows if len(row) >= dialect.width]
    for index in range(dialect.width):
        if sum("" < row[index] < AFTER_DIGITS for row in rows) > 0.9 * len(rows):
            return f"(c{index} is null or c{index} >= '{AFTER_DIGITS}')"
    lowercase_names = quote_literals(name.lower() for name in header)
    conditions = [f"c{index} is null or lower(c{index}) in ({lowercase_names})" for index in id_indices]
    return f"({' or '.join(conditions)})"


def _build_other_header_pattern(
    header: list[str], has_header: bool, roles: dict[int, str], id_indices: list[int]
) -> str:
    """Match normalized, comma-terminated fields that name the id columns, hold no number, and have another layout."""
    names = [re.sub(r"[\W_]", "", name.lower()) for name in header]
    # The last aliases of an id, such as "book" and "customer", also occur as values.
    required_fields = ["|".join([names[index], *ROLE_ALIASES[roles[index]][:-1]]) for index in id_indices]
    if len(id_indices) == 1:
        required_fields.append("|".join(name for index, name in enumerate(names) if name and index not in id_indices))
    same_layout = ""
    for index, name in enumerate(names):
        if index in roles:
            same_layout += f"({'|'.join([name, *ROLE_ALIASES[roles[index]]])}),"
        else:
            same_layout += f"{name}," if has_header else "[^,]*,"
    has_fields = "".join(f"(?=(.*,)?({field})(,|$))" for field in required_fields)
    return rf"^{has_fields}(?!(.*,)?\d+(,|$))(?!{same_layout})"
