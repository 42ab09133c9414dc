"""Causal features: row `t` of a result depends on rows up to `t` alone.

An input is `(T,)` or `(T, N)`: an array, list, tensor or pandas object, with NaN for what is missing. The
result is a new float64 array of the same shape, with NaN wherever it is undefined.
"""

import datetime
import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.typing import ExponentialMovingWindow, Rolling

from sekai.finance._data._causality import check_causal
from sekai.finance._data._tables import as_columns, as_series, refuse_values
from sekai.finance._data._timestamps import as_times
from sekai.utils import _checks

__all__ = [
    "asof_join",
    "check_causal",
    "cross_sectional_rank",
    "cross_sectional_zscore",
    "ewm_mean",
    "ewm_std",
    "forward_fill",
    "lag",
    "log_returns",
    "momentum",
    "realized_volatility",
    "rolling_mean",
    "rolling_std",
    "rolling_zscore",
    "simple_returns",
]


def lag(x: ArrayLike, periods: int = 1) -> np.ndarray:
    """`x[t - periods]`. A negative lag would read the future, and is refused."""
    return _shifted(as_series("x", x), _checks.count("periods", periods, at_least=0))


def forward_fill(x: ArrayLike, *, limit: int | None = None) -> np.ndarray:
    """Carry the last value into the gap after it, for at most `limit` rows."""
    x = as_series("x", x)
    if limit is not None:
        limit = min(_checks.count("limit", limit, at_least=0), len(x))
    return x.copy() if limit == 0 else _like(x, pd.DataFrame(x).ffill(limit=limit))


def simple_returns(prices: ArrayLike) -> np.ndarray:
    """`p[t] / p[t - 1] - 1`."""
    return _growth(prices, 1) - 1


def log_returns(prices: ArrayLike) -> np.ndarray:
    """`log(p[t] / p[t - 1])`."""
    return np.log(_growth(prices, 1))


def momentum(prices: ArrayLike, window: int) -> np.ndarray:
    """`log(p[t] / p[t - window])`."""
    return np.log(_growth(prices, _checks.count("window", window)))


def rolling_mean(x: ArrayLike, window: int, *, min_periods: int | None = None) -> np.ndarray:
    """The mean of the last `window` rows, row `t` included, if `min_periods` (by default all) have values."""
    x = as_series("x", x)
    return _like(x, _rolling(x, window, min_periods).mean())


def rolling_std(x: ArrayLike, window: int, *, min_periods: int | None = None, ddof: int = 1) -> np.ndarray:
    """The standard deviation over the windows of `rolling_mean`; NaN with `ddof` values or fewer."""
    x = as_series("x", x)
    windows = _rolling(x, window, min_periods)
    std = _like(x, windows.std(ddof=_checks.count("ddof", ddof, at_least=0, at_most=_checks.MAX_STEPS)))
    # Running sums can leave a residue of earlier rows in a window that is constant.
    std[_like(x, windows.max() - windows.min()) * std == 0] = 0
    return std


def rolling_zscore(x: ArrayLike, window: int, *, min_periods: int | None = None, ddof: int = 1) -> np.ndarray:
    """`(x - rolling_mean) / rolling_std`; NaN where the window is constant."""
    x = as_series("x", x)
    mean = rolling_mean(x, window, min_periods=min_periods)
    return _ratio(x - mean, rolling_std(x, window, min_periods=min_periods, ddof=ddof))


def realized_volatility(
    returns: ArrayLike, window: int, *, periods_per_year: float | None = None
) -> np.ndarray:
    """The rolling standard deviation of returns: per period, or annual if `periods_per_year` is given."""
    periods = 1 if periods_per_year is None else _checks.real("periods_per_year", periods_per_year, above=0)
    return rolling_std(as_series("returns", returns), window) * math.sqrt(periods)


def ewm_mean(x: ArrayLike, halflife: float, *, min_periods: int = 1) -> np.ndarray:
    """`m += a * (x - m)` from the first value on, with `a = 1 - 2 ** (-1 / halflife)`.

    A NaN row gives NaN and leaves `m` alone. The result is NaN until `min_periods` values have been seen.
    """
    x = as_series("x", x)
    return np.where(np.isnan(x), np.nan, _like(x, _decaying(x, halflife, min_periods).mean()))


def ewm_std(x: ArrayLike, halflife: float, *, min_periods: int = 2) -> np.ndarray:
    """The root of `v = (1 - a) * (v + a * (x - m) ** 2)`, where `m` is `ewm_mean` before the row."""
    x = as_series("x", x)
    return np.where(np.isnan(x), np.nan, _like(x, _decaying(x, halflife, min_periods).std(bias=True)))


def cross_sectional_rank(x: ArrayLike) -> np.ndarray:
    """Each value's rank within its row, from 0 (lowest) to 1. Ties share their mean; a lone value has 0.5."""
    x = as_series("x", x)
    table = as_columns(x)
    others = (~np.isnan(table)).sum(axis=1, keepdims=True) - 1
    below = _like(table, pd.DataFrame(table).rank(axis=1)) - 1
    return _like(x, np.where(others > 0, _ratio(below, others), below + 0.5))


def cross_sectional_zscore(x: ArrayLike) -> np.ndarray:
    """Each value's distance from its row's mean, in standard deviations (`ddof=0`); NaN in a constant row."""
    x = as_series("x", x)
    # Measured from its maximum, a constant row is exactly zero, with no rounding noise to be scaled up.
    table = as_columns(x) - np.fmax.reduce(as_columns(x), axis=1, keepdims=True, initial=np.nan)
    deviations = table - _row_mean(table)
    return _like(x, _ratio(deviations, np.sqrt(_row_mean(deviations**2))))


def asof_join(
    target_times: ArrayLike, event_times: ArrayLike, values: ArrayLike, *, lag: Any = None
) -> np.ndarray:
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


def _like(x: np.ndarray, result: ArrayLike) -> np.ndarray:
    return np.array(result, dtype=np.float64, order="C").reshape(x.shape)


def _shifted(x: np.ndarray, periods: int) -> np.ndarray:
    shifted = np.full(x.shape, np.nan)
    if periods < len(x):
        shifted[periods:] = x[: len(x) - periods]
    return shifted


def _growth(prices: ArrayLike, periods: int) -> np.ndarray:
    prices = as_series("prices", prices)
    refuse_values("prices must be positive", prices, prices <= 0)
    return prices / _shifted(prices, periods)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return top / np.where(bottom > 0, bottom, np.nan)


def _row_mean(table: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(table, axis=1, keepdims=True), (~np.isnan(table)).sum(axis=1, keepdims=True))


def _rolling(x: np.ndarray, window: int, min_periods: int | None) -> Rolling:
    window = _checks.count("window", window, at_most=_checks.MAX_STEPS)
    if min_periods is not None:
        min_periods = _checks.count("min_periods", min_periods, at_most=window)
    return pd.DataFrame(x).rolling(window, min_periods=min_periods)


def _decaying(x: np.ndarray, halflife: float, min_periods: int) -> ExponentialMovingWindow:
    return pd.DataFrame(x).ewm(
        halflife=_checks.real("halflife", halflife, above=0),
        min_periods=_checks.count("min_periods", min_periods, at_most=_checks.MAX_STEPS),
        adjust=False,
        ignore_na=True,
    )


def _times(name: str, times: ArrayLike) -> np.ndarray:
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
