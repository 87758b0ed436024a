"""Conversion between callers' pandas or Arrow data and the columns that `Predictor` works on."""

import time
from datetime import date, datetime
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tempcf.data.calendar import Calendar
from tempcf.data.columns import RATING_ROLES, ColumnMapping
from tempcf.data.timestamps import DATE_IN_DIGITS, MICROSECONDS_PER_DAY, MIN_INFERRED_MICROSECONDS, NANOSECONDS_PER_UNIT
from tempcf.errors import TempcfError
from tempcf.prediction.arrow_conversion import to_arrow_array, to_id_array, to_time_array

Frame: TypeAlias = pd.DataFrame | pa.Table | pa.RecordBatch
TimeLike = str | date | datetime | np.datetime64 | None
ColumnNames = str | dict[str, str] | None
NO_TIME = np.iinfo(np.int64).min
MAX_DATE_ADVANCE = 365 * MICROSECONDS_PER_DAY
_NANOSECONDS_PER_MICROSECOND = NANOSECONDS_PER_UNIT["microseconds"]
_EPOCH_TEXT_PATTERN = r"^\d{9,}(\.\d+)?$"
_UTC_OFFSET_PATTERN = r":\d\d(?:\.\d+)?\s*(?:Z|[+-]\d\d:?\d*)$"


def extract_role_columns(frame: Frame, columns: ColumnNames, required: tuple[str, ...]) -> dict[str, pa.Array]:
    """Find the user, item, rating and time columns of a frame.

    Args:
        frame: The caller's data. A named pandas index level supplies a role that no column has.
        columns: Column names by role, as a dict or as text. Other roles are matched by their known aliases.
        required: The roles that `frame` must have.

    Returns:
        The column of each required role, and of `time` if there is one.

    Raises:
        TempcfError: If `frame` has another type, or a role is missing or ambiguous.
    """
    if not isinstance(frame, Frame):
        raise TempcfError(f"Expected a pandas DataFrame or an Arrow table, got {type(frame).__name__}.")
    roles = tuple(role for role in RATING_ROLES if role in required or role == "time")
    mapping = ColumnMapping.parse(columns, roles, required, "columns:")
    names = list(map(str, _get_column_names(frame)))
    column_count = len(names)
    levels = _find_index_levels(frame, mapping, names) if isinstance(frame, pd.DataFrame) else []
    names += [str(level.name) for level in levels]
    arrays = {}
    for role, index in mapping.assign(names, "The frame").items():
        if index >= column_count:
            values = levels[index - column_count]
        else:
            values = frame.iloc[:, index] if isinstance(frame, pd.DataFrame) else frame.column(index)
        if role == "time":
            arrays[role] = to_time_array(values)
        elif role == "rating":
            arrays[role] = to_arrow_array(values)
        else:
            arrays[role] = to_id_array(values, names[index])
    return arrays


def to_microseconds(times: pa.Array, time_zone: str) -> np.ndarray:
    """Parse times.

    Args:
        times: Timestamps, dates, ISO 8601 text, or epoch times in one unit from seconds to nanoseconds.
        time_zone: The zone of the times that have none.

    Returns:
        Microseconds since 1970, with NO_TIME for a null.

    Raises:
        TempcfError: If a value cannot be parsed, or the values mix units, or only some have a UTC offset, or
            they are numbers such as 199801011230, which may be dates or epoch times.
    """
    if pa.types.is_dictionary(times.type):
        times = times.dictionary_decode()
    if pa.types.is_decimal(times.type) or pa.types.is_string_view(times.type):
        times = times.cast(pa.string())
    if _is_epoch_text(times):
        times = pa.array(pd.to_numeric(times.to_pandas(), errors="coerce", dtype_backend="numpy_nullable"))
    if pa.types.is_integer(times.type) or pa.types.is_floating(times.type):
        return _convert_epoch_times(times)
    try:
        timestamps = pd.DatetimeIndex(pd.to_datetime(times.to_pandas(), format="ISO8601", utc=_has_utc_offsets(times)))
    except (ValueError, TypeError) as error:
        cause = str(error).partition(". You might")[0].partition("\n")[0]
        raise TempcfError(f"Cannot read the times: {cause}. Pass ISO 8601 text, epoch times or datetimes.") from None
    if timestamps.tz is None:
        is_dst = np.ones(len(timestamps), bool)
        timestamps = timestamps.tz_localize(time_zone, ambiguous=is_dst, nonexistent="shift_forward")
    return np.asarray(timestamps.as_unit("us").asi8)


def resolve_as_of(as_of: TimeLike, calendar: Calendar, newest: int | None = None) -> int:
    """Determine the time of undated pairs.

    Args:
        as_of: The caller's time, if any.
        calendar: The model's calendar.
        newest: The newest time that was folded in, if any.

    Returns:
        `as_of` in microseconds. By default, the start of the day after the last training date and after `newest`.

    Raises:
        TempcfError: If `as_of` cannot be parsed.
    """
    if as_of is not None:
        times = to_microseconds(to_time_array(as_of), calendar.time_zone)
        if len(times) != 1 or times[0] == NO_TIME:
            raise TempcfError(f"`as_of` must be one time, got {as_of!r}. Pass None for the default.")
        return int(times[0])
    last_day = calendar.end
    if newest is not None:
        last_day = max(last_day, int(calendar.to_days(np.array([newest]))[0]))
    return calendar.get_day_start(last_day + 1)


def find_newest_time(times: np.ndarray, calendar: Calendar, previous: int | None = None) -> int | None:
    """Find the newest time that is not an outlier.

    An outlier is more than a year after the training dates, after `previous` and after the median of the `times` that
    are not in the future. The median lets current ratings move the date of a model that was trained on old data.

    Args:
        times: Times in microseconds.
        calendar: The model's calendar.
        previous: The result for earlier times, if any.

    Returns:
        The newest of `previous` and the `times` that are not outliers, or None if there is none.
    """
    known_times = [] if previous is None else [previous]
    references = [calendar.end * MICROSECONDS_PER_DAY, *known_times]
    past_times = times[times <= time.time_ns() // _NANOSECONDS_PER_MICROSECOND]
    if len(past_times):
        references.append(int(np.quantile(past_times, 0.5, method="lower")))
    plausible_times = times[times <= max(references) + MAX_DATE_ADVANCE]
    if len(plausible_times):
        known_times.append(int(plausible_times.max()))
    return max(known_times, default=None)


def append_columns(frame: Frame, columns: dict[str, np.ndarray]) -> Frame:
    """Return a copy of `frame`, of the same type, with `columns` added. Raise a TempcfError if one already exists."""
    if duplicates := set(columns) & set(_get_column_names(frame)):
        raise TempcfError(f"The frame already has a column {min(duplicates)!r}. Rename or drop it.")
    if isinstance(frame, pd.DataFrame):
        return frame.assign(**columns)
    for name, column in columns.items():
        frame = frame.append_column(name, pa.array(column))
    return frame


def _get_column_names(frame: Frame) -> list[Any]:
    return list(frame.columns if isinstance(frame, pd.DataFrame) else frame.column_names)


def _find_index_levels(frame: pd.DataFrame, mapping: ColumnMapping, column_names: list[str]) -> list[pd.Index]:
    """Return the named index levels of `frame` that match a role for which `column_names` has no candidate."""
    level_names = ["" if name is None else str(name) for name in frame.index.names]
    if not any(level_names):
        return []
    level_indices: set[int] = set()
    for role in mapping.roles:
        if not mapping.find_candidates(column_names, role):
            level_indices.update(mapping.find_candidates(level_names, role))
    return [frame.index.get_level_values(index) for index in sorted(level_indices)]


def _is_text(values: pa.Array) -> bool:
    return bool(pa.types.is_string(values.type) or pa.types.is_large_string(values.type))


def _is_epoch_text(times: pa.Array) -> bool:
    if not _is_text(times):
        return False
    texts = times.drop_null()
    # The first value is tested separately, so that ISO 8601 text is not scanned.
    return all(pc.all(pc.match_substring_regex(part, _EPOCH_TEXT_PATTERN)).as_py() for part in (texts[:1], texts))


def _has_utc_offsets(times: pa.Array) -> bool:
    if not _is_text(times):
        return False
    has_offset = times.drop_null().to_pandas().str.contains(_UTC_OFFSET_PATTERN)
    if has_offset.any() and not has_offset.all():
        raise ValueError("some have an offset from UTC and some do not")
    return bool(has_offset.any())


def _convert_epoch_times(times: pa.Array) -> np.ndarray:
    """Infer the unit from the magnitude. Each unit covers a factor of 1000, which is the years 1973 to 5138."""
    values = times.fill_null(0).to_numpy()
    values = values.astype(np.float64 if pa.types.is_floating(times.type) else np.int64)  # 32 bits would overflow
    is_unconverted = times.is_valid().to_numpy(zero_copy_only=False)
    microseconds = np.full(len(values), NO_TIME)
    for unit_nanoseconds in sorted(NANOSECONDS_PER_UNIT.values()):
        min_value = MIN_INFERRED_MICROSECONDS * _NANOSECONDS_PER_MICROSECOND / unit_nanoseconds
        is_in_unit = is_unconverted & (values >= min_value) & (values < min_value * 1000)
        if not is_in_unit.any():
            continue
        if unit_nanoseconds < _NANOSECONDS_PER_MICROSECOND:
            microseconds[is_in_unit] = values[is_in_unit] // _NANOSECONDS_PER_MICROSECOND
        else:
            microseconds[is_in_unit] = values[is_in_unit] * (unit_nanoseconds // _NANOSECONDS_PER_MICROSECOND)
        is_unconverted &= ~is_in_unit
        break
    if is_unconverted.any():
        raise TempcfError(
            f"The time {values[is_unconverted][0]} is not an epoch time after March 1973 in the unit of the other "
            "times. Convert the times to datetimes."
        )
    valid_values = values[microseconds != NO_TIME] if times.null_count else values
    if len(valid_values) and all(DATE_IN_DIGITS.fullmatch(str(int(value))) for value in valid_values):
        raise TempcfError(
            f"The time {int(valid_values[0])} may be a date in digits, such as yyyyMMddHHmm, or an epoch time. "
            "Convert the times to datetimes, with the `format` or the `unit` of `pandas.to_datetime`."
        )
    return microseconds
