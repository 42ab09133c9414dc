"""A model's simulated path as a dated history."""

import math

import numpy as np

from sekai.finance._data import _gaps
from sekai.finance._data._market_data import MarketData
from sekai.finance._prices.models._base import (
    MarketModel,
    Simulation,
    check_path,
    checked_model,
    checked_simulation,
)
from sekai.utils import _checks as check

_FIRST_DAY = np.datetime64("2000-01-03")
_SECONDS_A_YEAR = 365.25 * 86_400
_TICKS_A_SECOND = {"D": 1 / 86_400, "s": 1.0, "us": 1e6, "ns": 1e9}
_MOST_TICKS = 2.0**62  # leaves room in an int64 for the years before the first day
_MOST_YEARS = 1e9  # pandas keeps a year in 32 bits


def simulated_history(model: MarketModel, n_rows: int, seed: int | None) -> MarketData:
    """One path of `model` with `n_rows` rows, the first of which holds its initial prices."""
    checked_model(type(model).__name__, model)
    n_rows = check.count("n_rows", n_rows, at_least=2)
    check_path("n_rows", n_rows, model.n_assets)
    rng = np.random.default_rng(None if seed is None else check.seed(seed))
    unit = _time_unit(n_rows, float(model.dt))
    path = _path(model, rng, n_rows)
    series = {name: _as_series(rows) for name, rows in path.state.items() if _holds_numbers(rows)}
    with _gaps.already_reported():  # a model's gaps are delistings, however short, and never holidays
        return MarketData(
            path.prices,
            timestamps=_timestamps(n_rows, float(model.dt), unit),
            assets=model._assets or None,
            exogenous=series,
        )


def _path(model: MarketModel, rng: np.random.Generator, n_rows: int) -> Simulation:
    try:
        return checked_simulation(model, rng, n_rows - 1)
    except ValueError as error:
        if "positive and finite" not in str(error):
            raise
        raise ValueError(
            f"{error}. {n_rows:,} rows span {(n_rows - 1) * model.dt:,.6g} years; if a price drifts out of "
            "the range of a float in that time, ask for fewer rows"
        ) from None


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


def _timestamps(n_rows: int, dt: float, unit: str) -> np.ndarray:
    """Evenly spaced, as only that gives `dt` back from every slice: weekdays would make 1/252 into 1/261."""
    offsets = np.rint(np.arange(n_rows) * _ticks(dt, unit)).astype(np.int64)
    return _FIRST_DAY + offsets.astype(f"timedelta64[{unit}]")


def _holds_numbers(rows: np.ndarray) -> bool:
    return rows.dtype.kind in "biuf" and rows.size > 0 and not np.isinf(rows).any()


def _as_series(rows: np.ndarray) -> np.ndarray:
    """`(T,)` or `(T, K)`, with further axes flattened as an env does when it shows them."""
    return rows if rows.ndim == 1 else rows.reshape(len(rows), -1)
