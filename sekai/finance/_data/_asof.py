"""Irregular events, such as earnings reports, put on the rows of a history."""

import datetime
from typing import Any

import numpy as np
import pandas as pd

from sekai.finance._data._tables import as_series
from sekai.finance._data._timestamps import as_times
from sekai.utils import _checks


def asof_join(target_times: Any, event_times: Any, values: Any, *, lag: Any = None) -> np.ndarray:
    """The value of the last event known at each target time, and NaN before the first one.

    Args:
        target_times: `(T,)` dates or numbers.
        event_times: `(E,)` of the same kind, in any order. Of events at one time, the last listed counts.
        values: `(E,)` or `(E, K)`, which makes the result `(T,)` or `(T, K)`.
        lag: how long an event takes to become known: for dates a timedelta or text such as `"2D"`, and
            for numbers a number.
    """
    targets, events = _times("target_times", target_times), _times("event_times", event_times)
    values = as_series("values", values)
    if len(values) != len(events):
        raise ValueError(f"values has {len(values)} rows for {len(events)} event_times")
    joined = np.full((len(targets), *values.shape[1:]), np.nan)
    if not (len(targets) and len(events)):
        return joined
    if (targets.dtype.kind == "M") != (events.dtype.kind == "M"):
        raise ValueError("target_times and event_times must both be dates or both be numbers")
    order = np.argsort(events, kind="stable")
    known = np.searchsorted(_delayed(events[order], lag), targets, side="right")
    joined[known > 0] = values[order[known[known > 0] - 1]]
    return joined


def _times(name: str, times: Any) -> np.ndarray:
    return np.empty(0) if np.shape(times) == (0,) else as_times(name, times)


def _delayed(events: np.ndarray, lag: Any) -> np.ndarray:
    if lag is None or (isinstance(lag, int) and lag == 0):
        return events
    if events.dtype.kind == "M":
        return (pd.DatetimeIndex(events) + _duration(lag)).to_numpy()
    if isinstance(lag, np.timedelta64):
        raise ValueError(f"lag must be a number, since the times are numbers, got {lag!r}")
    delay = _checks.real("lag", lag, at_least=0)
    # Whole times stay whole, because a float cannot hold nanoseconds since 1970.
    return events + (np.int64(delay) if delay.is_integer() else delay)


def _duration(lag: Any) -> pd.Timedelta:
    # pandas would read a bare number, even as text, as nanoseconds.
    has_unit = isinstance(lag, datetime.timedelta | np.timedelta64) or (
        isinstance(lag, str) and not lag.strip().isdigit()
    )
    duration = pd.to_timedelta(lag, errors="coerce") if has_unit else pd.NaT
    if duration is pd.NaT or duration < pd.Timedelta(0):
        raise ValueError(f"lag must be a duration of zero or more, such as '2D', got {lag!r}")
    return duration
