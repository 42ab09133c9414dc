"""The time axis of a history: reading it, and finding a moment on it."""

import bisect
import contextlib
import datetime
import re
from typing import Any

import numpy as np
import pandas as pd

from sekai.utils import _checks

_DATE_KINDS = ("string", "date", "datetime", "datetime64")
_YEAR = pd.Timedelta(days=365.25)


def as_times(name: str, values: Any) -> np.ndarray:
    """A `(T,)` copy of dates or numbers, in any order.

    A NumPy datetime64 array keeps its unit. Other dates become whole days when all fall on midnight.
    """
    if np.ndim(values) != 1 or isinstance(values, pd.MultiIndex):
        raise ValueError(f"{name} must be one date or number for each row, got {values!r:.80}")
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        stamps = values.copy()
    else:
        stamps = _from_index(name, pd.Index(values).infer_objects())
    missing = ~np.isfinite(stamps)
    if missing.any():
        raise ValueError(f"{name} must have no missing value, got one in row {missing.argmax()}")
    return stamps


def as_timestamps(name: str, values: object) -> np.ndarray:
    """A read-only `(T,)` copy of dates or numbers, strictly increasing."""
    stamps = as_times(name, values)
    disordered = stamps[1:] <= stamps[:-1]
    if disordered.any():
        row = disordered.argmax() + 1
        raise ValueError(
            f"{name} must be strictly increasing, but row {row} ({stamps[row]}) follows {stamps[row - 1]}"
        )
    stamps.flags.writeable = False
    return stamps


def _from_index(name: str, index: pd.Index) -> np.ndarray:
    if isinstance(index, pd.CategoricalIndex):
        index = pd.Index(np.asarray(index))
    if index.dtype.kind in "iuf":
        return np.array(index)
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if index.dropna().inferred_type not in _DATE_KINDS:
        raise ValueError(f"{name} must hold dates or numbers, got {index.inferred_type} values")
    # Only ISO text is read, since 01/02/2020 is January in one country and February in another.
    dates = pd.to_datetime(index, format="ISO8601", errors="coerce")
    unread = dates.isna() & index.notna()
    if unread.any():
        row = unread.argmax()
        raise ValueError(
            f"{name} must hold ISO dates such as 2020-01-31, got {index[row]!r} in row {row}; "
            "convert other formats with pandas.to_datetime"
        )
    if dates.tz is not None:
        raise ValueError(
            f"{name} must be timezone-naive, got {dates.tz}; drop it with tz_localize(None), after "
            "tz_convert to the exchange's zone if the bars are daily, or they may fall on the day before"
        )
    stamps = np.array(dates)
    return stamps.astype("datetime64[D]") if dates.is_normalized else stamps


def periods_over_span(timestamps: np.ndarray) -> float:
    """The steps between `(T,)` increasing dates, over their span in years of 365.25 days."""
    span = pd.Timestamp(timestamps[-1]) - pd.Timestamp(timestamps[0])
    try:
        years = span / _YEAR
    except pd.errors.OutOfBoundsTimedelta:  # pandas divides in the finer unit, which a long span overflows
        years = span / _YEAR.as_unit("s")
    return (len(timestamps) - 1) / years


def shown(time: np.generic) -> str:
    """A timestamp for a message, without trailing zeros."""
    return str(np.datetime_as_string(time, unit="auto") if isinstance(time, np.datetime64) else time)


def is_date(when: object) -> bool:
    """Whether `when` is of a type that names a date."""
    return isinstance(when, str | datetime.date | np.datetime64)


def search(timestamps: np.ndarray, name: str, when: Any, side: str = "left") -> int:
    """The row at which `when` would be inserted. Errors call it `name`."""
    find = bisect.bisect_left if side == "left" else bisect.bisect_right
    if timestamps.dtype.kind == "M":
        # pandas compares across units exactly, where NumPy would overflow on a far date in nanoseconds.
        return find(timestamps, _as_date(name, when), key=pd.Timestamp)
    if is_date(when):
        raise ValueError(f"{name} is the date {when!r}, but the data has no dates")
    _checks.real(name, when)
    return find(timestamps, when)


def _as_date(name: str, when: object) -> pd.Timestamp:
    date = pd.to_datetime(when, format="ISO8601", errors="coerce") if is_date(when) else pd.NaT
    if date is pd.NaT and isinstance(when, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", when):
        with contextlib.suppress(ValueError):  # pandas 2 parses only the years that nanoseconds can count
            date = pd.Timestamp(np.datetime64(when))
    if date is pd.NaT:
        raise ValueError(f"{name} must be a date such as '2020-01-31', got {when!r}")
    if date.tz is not None:
        raise ValueError(f"{name} must be timezone-naive, got {when!r}")
    return date
