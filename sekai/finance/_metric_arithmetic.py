"""Arithmetic on columns of returns that tells rounding from risk, so that no ratio divides by rounding."""

import math
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri

from sekai.finance._data._tables import as_numbers, refuse_values
from sekai.utils import _checks

Metric: TypeAlias = Any  # a float for one series, and an (N,) array for N columns

# A change this small, relative to the totals that it is a difference of, is float64's rounding error.
ROUNDING = 64 * float(np.finfo(np.float64).eps)
# The same for float32. A change lies between two totals, and each is off by up to one last place.
FLOAT32_ROUNDING = 2 * float(np.finfo(np.float32).eps)


def has_float32_dtype(values: object) -> Any:
    """Whether an array, tensor, list or pandas object holds float32; `(N,)` bool for a DataFrame."""
    if isinstance(values, torch.Tensor):
        return values.dtype == torch.float32
    if isinstance(values, pd.DataFrame):
        return (values.dtypes == np.float32).to_numpy()
    return np.asarray(values).dtype == np.float32


def came_from_float32(totals: np.ndarray) -> np.ndarray:
    """For each column of float64 `totals`, whether they are float32 numbers that were widened, as by `item`.

    Whole numbers fit any format, and so prove nothing.
    """
    with np.errstate(over="ignore"):
        fits = (totals.astype(np.float32) == totals).all(axis=0)
    return fits & (totals != totals.round()).any(axis=0)


def steadied(changes: np.ndarray, is_float32: Any, scale: Any) -> np.ndarray:
    """`changes`, with their mean in each float32 column that only rounding keeps from being constant.

    `scale` is the size of the totals that they are differences of: 1 for returns. Rounding never makes a
    rising total fall, so a column with both gains and losses is left alone, however small they are.
    """
    lowest, highest = changes.min(axis=0), changes.max(axis=0)
    rounding = FLOAT32_ROUNDING * np.maximum(scale, np.maximum(-lowest, highest))
    steady = is_float32 & (highest - lowest <= 2 * rounding) & ((lowest >= 0) | (highest <= 0))
    return np.where(steady, changes.mean(axis=0), changes) if np.any(steady) else changes


def as_returns(returns: Any) -> np.ndarray:
    """A float64 table of finite returns, without the jitter that float32 gives to a steady rate."""
    return steadied(as_finite("returns", returns), has_float32_dtype(returns), 1)


def as_finite(name: str, values: object) -> np.ndarray:
    table = as_numbers(name, values)
    if table.size == 0:
        raise ValueError(f"{name} must not be empty, got shape {table.shape}")
    refuse_values(f"{name} must be finite", table, ~np.isfinite(table))
    return table


def checked_periods(periods_per_year: float) -> float:
    return _checks.real("periods_per_year", periods_per_year, above=0)


def per_column(result: Any) -> Metric:
    return float(result) if np.ndim(result) == 0 else result


def ratio(top: Any, bottom: Any, *, at_zero: float) -> Metric:
    return per_column(np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), at_zero))


def over_drawdown(gain: Any, drawdown: Any) -> Metric:
    """`gain / drawdown`; infinite where the drawdown is none, or only rounding."""
    return ratio(gain, np.where(drawdown > ROUNDING, drawdown, 0), at_zero=math.inf)


def share_of_gains(values: np.ndarray, scale: float) -> Metric:
    """Among the values that are more than the rounding of numbers as large as `scale`."""
    rounding = ROUNDING * scale
    return ratio((values > rounding).sum(axis=0), (np.abs(values) > rounding).sum(axis=0), at_zero=0)


def deviation(values: np.ndarray, scale: float) -> np.ndarray:
    """The sample standard deviation, or 0 where it is only the rounding of numbers as large as `scale`."""
    # Without the shift, the rounding of a long column's mean would count as spread.
    spread = (values - values[0]).std(axis=0, ddof=min(1, len(values) - 1))
    return np.where(spread > ROUNDING * np.maximum(scale, np.abs(values).max(axis=0)), spread, 0.0)


def best_by_luck(trials: int, spread: float) -> float:
    """About the expected largest of `trials` normal numbers with mean 0 and the deviation `spread`."""
    if trials == 1:
        return 0.0
    first, second = -ndtri(1 / trials), -ndtri(1 / (trials * math.e))
    return spread * float((1 - np.euler_gamma) * first + np.euler_gamma * second)


def fall_from_peak(increments: np.ndarray) -> np.ndarray:
    """`T + 1` rows: how far the running total, which starts at 0, is below its highest value so far."""
    totals = np.cumsum(np.insert(increments, 0, 0, axis=0), axis=0)
    return np.maximum.accumulate(totals, axis=0) - totals
