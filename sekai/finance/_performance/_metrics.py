"""The metrics' arithmetic. Inputs are `(T,)` or `(T, N)`, and each column gives one result."""

import math
from typing import Any, TypeAlias

import numpy as np

from sekai.finance._data._tables import as_numbers, refuse_values
from sekai.finance._performance._rounding import (
    FLOAT32_ROUNDING,
    ROUNDING,
    came_from_float32,
    has_float32_dtype,
    steadied,
)
from sekai.utils import _checks

Metric: TypeAlias = Any  # a float for one series, and an (N,) array for N columns


def total_return(returns: Any) -> Metric:
    """The compounded return."""
    return per_column(_expm1(_log_growth(returns).sum(axis=0)))


def annualized_return(returns: Any, periods_per_year: float = 252) -> Metric:
    """The yearly rate that compounds to the total return."""
    return per_column(_expm1(_log_growth(returns).mean(axis=0) * checked_periods(periods_per_year)))


def annualized_volatility(returns: Any, periods_per_year: float = 252) -> Metric:
    """The standard deviation (`ddof=1`) times the root of `periods_per_year`; 0 for one period."""
    spread = deviation(as_returns(returns), 1)
    return per_column(spread * math.sqrt(checked_periods(periods_per_year)))


def sharpe_ratio(returns: Any, periods_per_year: float = 252, risk_free: float = 0.0) -> Metric:
    """The annualised mean excess return over its standard deviation; 0 if returns are constant.

    `risk_free` is an annual rate.
    """
    returns, periods = as_returns(returns), checked_periods(periods_per_year)
    excess = returns.mean(axis=0) - _checks.real("risk_free", risk_free) / periods
    return ratio(excess * math.sqrt(periods), deviation(returns, 1), at_zero=0)


def sortino_ratio(returns: Any, periods_per_year: float = 252, target: float = 0.0) -> Metric:
    """The annualised mean return above `target`, over the root mean square shortfall of all periods.

    `target` is a return per period. The ratio is infinite if no period falls short of it.
    """
    returns, target = as_returns(returns), _checks.real("target", target)
    excess = returns - target
    # A steady rate that was read from float32 equity misses the same rate in float64 by a trace.
    is_steady_rate = (returns == returns[0]).all(axis=0) & (returns[0] * target > 0)
    falls_short = excess < -np.where(is_steady_rate, FLOAT32_ROUNDING, ROUNDING)
    shortfall = np.sqrt(np.square(np.where(falls_short, excess, 0)).mean(axis=0))
    reward = excess.mean(axis=0) * math.sqrt(checked_periods(periods_per_year))
    return ratio(reward, shortfall, at_zero=math.inf)


def calmar_ratio(returns: Any, periods_per_year: float = 252) -> Metric:
    """The annualised return over the maximum drawdown; infinite if there is no drawdown."""
    return over_drawdown(annualized_return(returns, periods_per_year), max_drawdown(returns))


def max_drawdown(returns: Any) -> Metric:
    """The deepest fall from a peak, the starting equity included, as a positive fraction of that peak."""
    return per_column(drawdown_series(returns).max(axis=0))


def value_at_risk(returns: Any, level: float = 0.95) -> Metric:
    """Minus the interpolated `1 - level` quantile of the returns, so a loss is positive."""
    return per_column(0 - np.quantile(as_returns(returns), _tail_share(level), axis=0))


def conditional_value_at_risk(returns: Any, level: float = 0.95) -> Metric:
    """The mean loss of the worst periods, up to the place of the value at risk in their order.

    Further periods that tie with the last of those are left out, or a run of zeros would dilute the tail.
    """
    returns = as_returns(returns)
    place = (len(returns) - 1) * _tail_share(level)
    count = math.floor(place + 1e-9) + 1  # 1 - 0.9 is a little less than 0.1
    return per_column(0 - np.sort(returns, axis=0)[:count].mean(axis=0))


def hit_rate(returns: Any) -> Metric:
    """The share of gains among the returns that are not zero; 0 if all are."""
    return share_of_gains(as_returns(returns), 1)


def equity_curve(returns: Any, initial: float = 1.0) -> np.ndarray:
    """`T + 1` rows: `initial`, and then the equity after each period."""
    growth = np.insert(1 + _compoundable(returns), 0, _checks.real("initial", initial, above=0), axis=0)
    return np.cumprod(growth, axis=0)


def drawdown_series(returns: Any) -> np.ndarray:
    """`T + 1` rows: how far equity is below its peak so far, from 0 at a peak to 1 after a wipe-out."""
    return 0 - np.expm1(-fall_from_peak(_log_growth(returns)))


def returns_from_equity(equity: Any) -> np.ndarray:
    """The `T - 1` simple returns of `T` rows of equity. A wipe-out is -1, and the periods after it are 0.

    Float32 equity that grows at one rate, apart from its rounding, gives that rate in every period.
    """
    given, equity = equity, as_finite("equity", equity)
    if len(equity) < 2:
        raise ValueError("equity must have at least 2 rows, got 1")
    refuse_values("equity must not be negative", equity, equity < 0)
    refuse_values("equity must start above 0", equity[:1], equity[:1] == 0)
    wiped_out = np.logical_or.accumulate(equity == 0, axis=0)
    refuse_values("equity must stay at 0 after a wipe-out", equity, wiped_out & (equity > 0))
    returns = np.diff(equity, axis=0) / np.where(wiped_out, 1, equity)[:-1]
    return steadied(returns, has_float32_dtype(given) | came_from_float32(equity), 1)


def as_returns(returns: Any) -> np.ndarray:
    """A float64 table of finite returns, without the jitter that float32 gives to a steady rate."""
    return steadied(as_finite("returns", returns), has_float32_dtype(returns), 1)


def as_finite(name: str, values: Any) -> np.ndarray:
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


def fall_from_peak(increments: np.ndarray) -> np.ndarray:
    """`T + 1` rows: how far the running total, which starts at 0, is below its highest value so far."""
    totals = np.cumsum(np.insert(increments, 0, 0, axis=0), axis=0)
    return np.maximum.accumulate(totals, axis=0) - totals


def _compoundable(returns: Any) -> np.ndarray:
    returns = as_returns(returns)
    refuse_values("returns must be at least -1 to be compounded", returns, returns < -1)
    return returns


def _log_growth(returns: Any) -> np.ndarray:
    with np.errstate(divide="ignore"):  # a wipe-out is -inf
        return np.log1p(_compoundable(returns))


def _expm1(log_growth: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):  # a few good seconds, compounded for a year, are inf
        return np.expm1(log_growth)


def _tail_share(level: float) -> float:
    level = _checks.real("level", level)
    if not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, got {level}")
    return 1 - level
