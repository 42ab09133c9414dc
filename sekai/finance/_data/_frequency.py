"""How many rows of a history make a year."""

import numpy as np

from sekai.finance._data._timestamps import periods_over_span

# Durations are in seconds.
_HOUR = 3600
_DAY = 24 * _HOUR
_WEEK = 7 * _DAY
_WEEKS_A_YEAR = 365.25 / 7
_ENOUGH_WEEKS = 13  # for their share of holidays to stand for a year's
_SHORTEST_PAUSE = _HOUR / 2
_A_SUNDAY = np.datetime64("1970-01-04")


def periods_per_year(timestamps: np.ndarray) -> float:
    """Rows in 365.25 days, from `(T,)` increasing dates.

    A few days of intraday bars hold fewer nights and weekends than their share, so their span would give
    too many. They count as bars a day times days a year.
    """
    if np.datetime_data(timestamps.dtype)[0] in ("Y", "M", "W", "D"):
        return periods_over_span(timestamps)
    seconds = (timestamps - timestamps[0]) / np.timedelta64(1, "s")
    steps = np.diff(seconds)
    bar = np.quantile(steps, 0.25, method="lower")  # of two bars a day, half the steps are nights
    # Daily bars are 23 hours apart when the clocks change.
    if bar >= _DAY - 2 * _HOUR or steps.max() < bar + _SHORTEST_PAUSE:
        return periods_over_span(timestamps)
    if seconds[-1] >= _ENOUGH_WEEKS * _WEEK:
        return _rows_in_each(_WEEK, seconds) * _WEEKS_A_YEAR

    # With its whole days of closure taken out, the history repeats daily, wherever midnight falls in a
    # session. The hour is for a weekend on which the clocks go forward.
    days_closed = np.where(steps > _DAY, (steps + _HOUR) // _DAY, 0)
    open_seconds = np.append(0, np.maximum(steps - days_closed * _DAY, 0).cumsum())
    weekends = days_closed[_steps_into_sunday(timestamps, seconds)]
    if weekends.size:
        days_off = min(np.quantile(weekends, 0.5, method="lower"), 2)  # any more are holidays
    else:
        days_off = 2 if _closes_daily(seconds, bar) else 0
    return _rows_in_each(_DAY, open_seconds) * float(7 - days_off) * _WEEKS_A_YEAR


def _rows_in_each(period: int, seconds: np.ndarray) -> float:
    """The mean over whole periods from the first row on, or all the rows if they fill less than one."""
    periods = max(int(seconds[-1] // period), 1)
    return int(np.searchsorted(seconds, periods * period)) / periods


def _steps_into_sunday(timestamps: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The steps that hold the midnight after a Saturday, which every market's weekend includes."""
    first = (_A_SUNDAY - timestamps[0]) / np.timedelta64(1, "s") % _WEEK
    return np.searchsorted(seconds, np.arange(first, seconds[-1], _WEEK), side="right") - 1


def _closes_daily(seconds: np.ndarray, bar: float) -> bool:
    """Whether some time of day never has a bar. One short pause may as well be an outage."""
    unused = np.diff(np.unique(seconds % _DAY), append=_DAY).max() - bar
    pauses = np.count_nonzero(np.diff(seconds) >= bar + _SHORTEST_PAUSE)
    return bool(unused >= (_SHORTEST_PAUSE if pauses > 1 else 4 * _HOUR))
