"""How many rows of a history make a year."""

import numpy as np
import pandas as pd

from sekai.finance._data._timestamps import periods_over_span

# Durations are in seconds.
_HOUR = 3600
_DAY = 24 * _HOUR
_WEEK = 7 * _DAY
_WEEKS_A_YEAR = 365.25 / 7
_ENOUGH_WEEKS = 13  # for their share of holidays to stand for a year's
_SHORTEST_PAUSE = _HOUR / 2
_LONGEST_CLOSURE = 14 * _DAY  # the lunar new year has taken 11 days
_STEPS_IN_A_HOLE = 5
_A_SUNDAY = np.datetime64("1970-01-04")


def holes(timestamps: np.ndarray) -> np.ndarray:
    """`(T - 1,)`: the steps between increasing dates in which rows are missing.

    Those are far longer than a holiday and a usual step. In a series with no nights and no weekends, which
    would recur at least weekly, they are all the few steps that skip a row.
    """
    steps = np.diff(timestamps.astype("M8[s]")).astype(np.int64)
    usual = np.quantile(steps, 0.5, method="lower")
    skips = steps > 1.5 * usual
    if skips.mean() < 0.1 and skips.sum() < steps[~skips].sum() / _WEEK / 2:
        return skips
    return (steps > _LONGEST_CLOSURE) & (steps > _STEPS_IN_A_HOLE * usual)


def periods_per_year(timestamps: np.ndarray, is_hole: np.ndarray | None = None) -> float:
    """Rows in 365.25 days, from `(T,)` increasing dates. Each step that `is_hole`, by default each of
    the `holes`, counts as one row's time.

    A few days of intraday bars hold fewer nights and weekends than their share, so their span would give
    too many. They count as bars a day times days a year.
    """
    is_hole = holes(timestamps) if is_hole is None else is_hole
    if np.datetime_data(timestamps.dtype)[0] in ("Y", "M", "W", "D"):
        return _over_span(timestamps, is_hole)
    seconds = (timestamps - timestamps[0]) / np.timedelta64(1, "s")
    steps = np.diff(seconds)
    bar = np.quantile(steps, 0.25, method="lower")  # of two bars a day, half the steps are nights
    # Daily bars are 23 hours apart when the clocks change.
    if bar >= _DAY - 2 * _HOUR or steps[~is_hole].max() < bar + _SHORTEST_PAUSE:
        return _over_span(timestamps, is_hole)
    # Whole weeks are counted from the first row of each stretch between holes.
    stretches = [times - times[0] for times in np.split(seconds, np.flatnonzero(is_hole) + 1)]
    weeks = [int(times[-1] // _WEEK) for times in stretches]
    if sum(weeks) >= _ENOUGH_WEEKS:
        rows = sum(int(np.searchsorted(times, n * _WEEK)) for times, n in zip(stretches, weeks, strict=True))
        return rows / sum(weeks) * _WEEKS_A_YEAR

    # With its whole days of closure taken out, the history repeats daily, wherever midnight falls in a
    # session. The hour is for a weekend on which the clocks go forward.
    days_closed = np.where(steps > _DAY, (steps + _HOUR) // _DAY, 0)
    open_seconds = np.append(0, np.maximum(steps - days_closed * _DAY, 0).cumsum())
    into_sunday = _steps_into_sunday(timestamps, seconds)
    weekends = days_closed[into_sunday[~is_hole[into_sunday]]]
    if weekends.size:
        days_off = min(np.quantile(weekends, 0.5, method="lower"), 2)  # any more are holidays
    else:
        days_off = 2 if _closes_daily(seconds, bar) else 0
    days = max(int(open_seconds[-1] // _DAY), 1)  # whole ones, unless the rows fill less than one
    return int(np.searchsorted(open_seconds, days * _DAY)) / days * float(7 - days_off) * _WEEKS_A_YEAR


def _over_span(timestamps: np.ndarray, is_hole: np.ndarray) -> float:
    if not is_hole.any():
        return periods_over_span(timestamps)
    steps = np.diff(pd.DatetimeIndex(timestamps).to_numpy()) / np.timedelta64(1, "s")
    return _WEEKS_A_YEAR * _WEEK / float(steps[~is_hole].mean())


def _steps_into_sunday(timestamps: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The steps that hold the midnight after a Saturday, which every market's weekend includes."""
    first = (_A_SUNDAY - timestamps[0]) / np.timedelta64(1, "s") % _WEEK
    return np.searchsorted(seconds, np.arange(first, seconds[-1], _WEEK), side="right") - 1


def _closes_daily(seconds: np.ndarray, bar: float) -> bool:
    """Whether some time of day never has a bar. One short pause may as well be an outage."""
    unused = np.diff(np.unique(seconds % _DAY), append=_DAY).max() - bar
    pauses = np.count_nonzero(np.diff(seconds) >= bar + _SHORTEST_PAUSE)
    return bool(unused >= (_SHORTEST_PAUSE if pauses > 1 else 4 * _HOUR))
