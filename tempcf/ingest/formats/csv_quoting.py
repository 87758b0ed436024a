"""Inference of a delimited file's quoting and escape style from line statistics. No Spark.

Each line is classified under every style with regular expressions that Python and Java interpret identically,
so the same decision applies to a file's head on the driver and to a full scan on the executors.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import dropwhile
from typing import NamedTuple

ALWAYS_QUOTED_SEPARATORS = (",", ";")
# With other separators, quotes are data unless this many lines are valid per malformed line.
MIN_VALID_LINES_PER_MALFORMED = 20
ODD_BACKSLASHES = r"(?<!\\)(?:\\\\)*+\\"


class EscapeStyle(Enum):
    """How special characters are written inside a field. Earlier members win ties."""

    DOUBLED = "doubled quotes"  # RFC 4180, Excel, pandas
    BACKSLASH_IN_QUOTES = "backslash escapes in quotes"  # Spark
    BACKSLASH = "backslash escapes"  # MySQL, Hive, Python's escapechar: unquoted fields and line ends too


@dataclass(frozen=True)
class Quoting:
    """Whether fields may be enclosed in quotes, their escape style, and whether records span lines."""

    quoted: bool
    style: EscapeStyle = EscapeStyle.DOUBLED
    multi_line: bool = False


class LineProfile(NamedTuple):
    """A line's class under each `EscapeStyle`, in order, followed by its use of backslashes."""

    doubled_class: str
    backslash_in_quotes_class: str
    backslash_class: str
    has_invalid_escape: bool
    has_escaped_separator: bool
    has_escaped_line_end: bool


LineCounts = Counter[LineProfile]


def build_class_patterns(separator: str, style: EscapeStyle) -> dict[str, str]:
    """Return each line class's pattern for `separator` and `style`. The first match applies, or else "malformed"."""
    delimiter = re.escape(separator)
    padding = "" if separator == " " else " *+"
    content = r'(?:[^"]++|"")*+' if style is EscapeStyle.DOUBLED else r'(?:[^"\\]++|\\.?)*+'
    escape = r"\\.?|" if style is EscapeStyle.BACKSLASH else ""
    unquoted = f'(?:{escape}(?!{delimiter})[^"])*+'
    quoted = f'{padding}"{content}"{padding}'
    field = f"(?:{quoted}|{unquoted})"
    lenient_field = f'(?:{quoted}|(?!{padding}")(?:(?!{delimiter}).)*+)'
    opening = f'(?:{field}{delimiter})*+{padding}"{content}'
    closing = f'{content}"{padding}(?:{delimiter}{field})*+'
    patterns = {
        "unquoted": f'(?:{escape}[^"])*+',
        "quoted": f"(?:{field}{delimiter})*+{field}",
        "opens_or_closes": f"(?={opening}$){closing}",
        "opens": opening,
        "closes": closing,
        "inside": f'{content}(?:"{padding}{delimiter}{opening})?',
        "stray_quote": f"(?:{lenient_field}{delimiter})*+{lenient_field}",
    }
    return {name: f"(?s)^(?:{pattern})$" for name, pattern in patterns.items()}


def build_escape_patterns(separator: str) -> list[str]:
    """Return the search patterns of the three boolean fields of `LineProfile`, for `separator`."""
    delimiter = re.escape(separator)
    return [rf'{ODD_BACKSLASHES}(?!["N0]|{delimiter}|$)', f"{ODD_BACKSLASHES}{delimiter}", f"{ODD_BACKSLASHES}$"]


def profile_lines(lines: Sequence[str], separator: str) -> LineCounts:
    """Count the profiles, under `separator`, of the `lines` with a quote or a backslash other than a null marker."""
    class_patterns = [
        {name: re.compile(pattern) for name, pattern in build_class_patterns(separator, style).items()}
        for style in EscapeStyle
    ]
    escape_patterns = [re.compile(pattern) for pattern in build_escape_patterns(separator)]
    counts: LineCounts = Counter()
    for line in lines:
        if '"' in line or "\\" in line.replace("\\N", ""):
            classes = [
                next((name for name, pattern in patterns.items() if pattern.match(line)), "malformed")
                for patterns in class_patterns
            ]
            counts[LineProfile._make([*classes, *(bool(pattern.search(line)) for pattern in escape_patterns)])] += 1
    return counts


def count_ragged_lines(lines: Sequence[str], separator: str) -> int:
    """Count the `lines` below any title whose count of `separator` is not the most common one."""
    separator_counts = [line.count(separator) for line in lines if line.strip()]
    if not separator_counts:
        return 0
    mode = Counter(separator_counts).most_common(1)[0][0]
    return sum(count != mode for count in dropwhile(lambda count: count < mode, separator_counts))


@dataclass(frozen=True)
class _StyleFit:
    """The number of lines in each class under one style."""

    classes: Counter[str]
    is_truncated: bool

    @property
    def unclosed_count(self) -> int:
        excess = self.classes["opens"] - self.classes["closes"] - self.classes["opens_or_closes"]
        return max(0, excess - int(self.is_truncated))

    @property
    def is_multi_line(self) -> bool:
        opening_count = self.classes["opens"] + self.classes["opens_or_closes"]
        closing_count = self.classes["closes"] + self.classes["opens_or_closes"] + int(self.is_truncated)
        has_pair = opening_count + closing_count - self.classes["opens_or_closes"] >= 2
        return has_pair and opening_count > 0 and 2 * closing_count >= opening_count

    @property
    def malformed_count(self) -> int:
        """Lines that start a quoted field and do not end it properly."""
        unpaired_count = self.classes["opens"] + self.classes["opens_or_closes"]
        return self.classes["malformed"] + (self.unclosed_count if self.is_multi_line else unpaired_count)

    @property
    def error_count(self) -> int:
        """Lines that a writer of this style cannot have produced."""
        if self.is_multi_line:
            unopened_count = max(0, self.classes["closes"] - self.classes["opens"] - self.classes["opens_or_closes"])
        else:
            unopened_count = self.classes["closes"] + self.classes["inside"]
        return self.malformed_count + self.classes["stray_quote"] + unopened_count

    @property
    def partial_count(self) -> int:
        return self.classes.total() - self.classes["quoted"] - self.classes["unquoted"]


def _fit_styles(counts: LineCounts, is_truncated: bool) -> dict[EscapeStyle, _StyleFit]:
    fits = {style: _StyleFit(Counter(), is_truncated) for style in EscapeStyle}
    for profile, count in counts.items():
        for fit, line_class in zip(fits.values(), profile, strict=False):
            fit.classes[str(line_class)] += count
    return fits


def count_unclosed_quotes(counts: LineCounts, style: EscapeStyle) -> int:
    """Return the number of quoted fields that `style` leaves unclosed in a complete file with these `counts`."""
    return _fit_styles(counts, is_truncated=False)[style].unclosed_count


def may_be_unquoted(counts: LineCounts, separator: str) -> bool:
    """Return whether `counts` under `separator` has evidence against quoting, which valid lines must outweigh."""
    has_escaped_delimiter = any(profile.has_escaped_separator or profile.has_escaped_line_end for profile in counts)
    if has_escaped_delimiter and not any(profile.has_invalid_escape for profile in counts):
        return True
    fits = _fit_styles(counts, is_truncated=False).values()
    return separator not in ALWAYS_QUOTED_SEPARATORS and all(fit.partial_count for fit in fits)


def rank_styles(counts: LineCounts, default: EscapeStyle) -> list[EscapeStyle]:
    """Return the styles from best to worst fit to the summed `counts` of several files. `default` wins ties."""
    fits = _fit_styles(counts, is_truncated=False)
    return sorted(fits, key=lambda style: (fits[style].error_count, style is not default))


def choose_quoting(
    counts: LineCounts,
    separator: str,
    get_ragged_count: Callable[[], int],
    is_truncated: bool = False,
    preference: Sequence[EscapeStyle] = tuple(EscapeStyle),
) -> Quoting:
    """Return the quoting that explains the most lines.

    Args:
        counts: Profiles of the file's lines.
        separator: The field separator.
        get_ragged_count: Returns `count_ragged_lines` of the file. Called only if `counts` is inconclusive.
        is_truncated: Whether the lines are only the start of the file.
        preference: The order in which styles win ties.
    """
    fits = _fit_styles(counts, is_truncated)
    profiles = list(counts.items())
    has_valid_escapes = not any(profile.has_invalid_escape for profile in counts)
    escaped_separator_count = sum(count for profile, count in profiles if profile.has_escaped_separator)
    escaped_line_end_count = sum(count for profile, count in profiles if profile.has_escaped_line_end)

    def get_cost(style: EscapeStyle) -> tuple[int, int]:
        return fits[style].error_count, fits[style].partial_count

    style = min((style for style in preference if style is not EscapeStyle.BACKSLASH), key=get_cost)
    fit = fits[style]
    backslash_fit = fits[EscapeStyle.BACKSLASH]
    is_quoted = fit.malformed_count * MIN_VALID_LINES_PER_MALFORMED <= fit.classes["quoted"] + fit.classes["closes"]

    if has_valid_escapes and backslash_fit.error_count == 0:
        opening_lines = [profile for profile in counts if profile.backslash_class == "opens"]
        escapes_line_ends = any(profile.has_escaped_line_end for profile in opening_lines)
        is_better = get_cost(EscapeStyle.BACKSLASH) < get_cost(style) and not (
            escaped_separator_count and fit.error_count == 0
        )
        if is_better or (escapes_line_ends and all(profile.has_escaped_line_end for profile in opening_lines)):
            return Quoting(True, EscapeStyle.BACKSLASH, backslash_fit.is_multi_line or escaped_line_end_count > 0)
    # A backslash before a delimiter is data if the lines have equal field counts without treating it as an escape.
    escape_count = escaped_separator_count + escaped_line_end_count
    quoted_line_count = fit.classes["quoted"] + (fit.classes["opens"] if fit.is_multi_line else 0)
    # Without an enclosure MySQL leaves quotes unescaped, so a few lines can look quoted by chance.
    has_quoted_fields = is_quoted and quoted_line_count > (escape_count if fit.error_count else 0)
    if has_valid_escapes and escape_count and not has_quoted_fields and 2 * get_ragged_count() > escape_count:
        return Quoting(False, EscapeStyle.BACKSLASH, escaped_line_end_count > 0)

    if separator in ALWAYS_QUOTED_SEPARATORS:
        return Quoting(True, style, fit.is_multi_line)
    # Two stray quotes, as in `"Heroes` and `12"`, would otherwise enclose all the rows between them.
    if not is_quoted or (fit.is_multi_line and not fit.classes["quoted"] and get_ragged_count() == 0):
        return Quoting(False)
    return Quoting(True, style, fit.is_multi_line)
