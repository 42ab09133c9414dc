"""The dates of a simulated history."""

import math

import numpy as np

from sekai.utils import _checks as check

_FIRST_DAY = np.datetime64("2000-01-03")
_SECONDS_A_YEAR = 365.25 * 86_400
_TICKS_A_SECOND = {"D": 1 / 86_400, "s": 1.0, "us": 1e6, "ns": 1e9}
_MOST_TICKS = 2.0**62  # leaves room in an int64 for the years before the first day
_MOST_YEARS = 1e9  # pandas keeps a year in 32 bits


def simulated_dates(n_rows: int, dt: float) -> np.ndarray:
    """Evenly spaced, as only that gives `dt` back from every slice: weekdays would make 1/252 into 1/261."""
    unit = _time_unit(n_rows, dt)
    offsets = np.rint(np.arange(n_rows) * _ticks(dt, unit)).astype(np.int64)
    return _FIRST_DAY + offsets.astype(f"timedelta64[{unit}]")


def _time_unit(n_rows: int, dt: float) -> str:
    """The coarsest unit in which a step is a whole number, or else one that is fine enough to round to."""
    check.size("the span of the history, n_rows x dt,", (n_rows - 1) * dt, int(_MOST_YEARS), "years")
    steps = {unit: _ticks(dt, unit) for unit in _TICKS_A_SECOND}
    usable = [unit for unit, step in steps.items() if step >= 1 and step * n_rows < _MOST_TICKS]
    if not usable:
        raise ValueError(f"dt is {dt:g} years, but the rows of a history must be at least a nanosecond apart")
    for unit in usable:
        # Nanoseconds end in the year 2262, so steps of a second or more make do with microseconds.
        if steps[unit].is_integer() or (unit == "us" and steps[unit] >= _TICKS_A_SECOND["us"]):
            return unit
    return usable[-1]


def _ticks(dt: float, unit: str) -> float:
    """`dt` years in `unit`: a whole number if only the rounding of floats keeps it from being one."""
    ticks = dt * _SECONDS_A_YEAR * _TICKS_A_SECOND[unit]
    return float(round(ticks)) if math.isclose(ticks, round(ticks), rel_tol=1e-14) else ticks
