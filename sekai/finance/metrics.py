"""Measures of return and risk.

An input is `(T,)` or `(T, N)` finite simple returns, with time on axis 0: an array, list, tensor or pandas
object. A metric gives a float for `(T,)`, and an `(N,)` array for `(T, N)`.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtr

from sekai.finance._data._tables import align_columns, refuse_values
from sekai.finance._labels import labels_of
from sekai.finance._metric_arithmetic import (
    FLOAT32_ROUNDING,
    ROUNDING,
    Metric,
    as_finite,
    as_returns,
    best_by_luck,
    came_from_float32,
    checked_periods,
    deviation,
    fall_from_peak,
    has_float32_dtype,
    over_drawdown,
    per_column,
    ratio,
    share_of_gains,
    steadied,
)
from sekai.utils import _checks

__all__ = [
    "PerformanceSummary",
    "PnLSummary",
    "annualized_return",
    "annualized_volatility",
    "calmar_ratio",
    "conditional_value_at_risk",
    "deflated_sharpe_ratio",
    "drawdown_series",
    "equity_curve",
    "hit_rate",
    "max_drawdown",
    "performance_summary",
    "pnl_summary",
    "probabilistic_sharpe_ratio",
    "returns_from_equity",
    "sharpe_ratio",
    "sortino_ratio",
    "total_return",
    "value_at_risk",
]


def total_return(returns: ArrayLike) -> Metric:
    """The compounded return."""
    return per_column(_expm1(_log_growth(returns).sum(axis=0)))


def annualized_return(returns: ArrayLike, periods_per_year: float = 252) -> Metric:
    """The yearly rate that compounds to the total return."""
    return per_column(_expm1(_log_growth(returns).mean(axis=0) * checked_periods(periods_per_year)))


def annualized_volatility(returns: ArrayLike, periods_per_year: float = 252) -> Metric:
    """The standard deviation (`ddof=1`) times the root of `periods_per_year`; 0 for one period."""
    spread = deviation(as_returns(returns), 1)
    return per_column(spread * math.sqrt(checked_periods(periods_per_year)))


def sharpe_ratio(returns: ArrayLike, periods_per_year: float = 252, risk_free: float = 0.0) -> Metric:
    """The annualised mean excess return over its standard deviation; 0 if returns are constant.

    `risk_free` is an annual rate.
    """
    returns, periods = as_returns(returns), checked_periods(periods_per_year)
    excess = returns.mean(axis=0) - _checks.real("risk_free", risk_free) / periods
    return ratio(excess * math.sqrt(periods), deviation(returns, 1), at_zero=0)


def probabilistic_sharpe_ratio(
    returns: ArrayLike, benchmark: float = 0.0, periods_per_year: float = 252
) -> Metric:
    """The chance that the true Sharpe ratio is above `benchmark`, an annual one.

    It allows for the length, skewness and kurtosis of the returns (Bailey and López de Prado, 2012), and is
    NaN if they are constant.
    """
    returns, periods = as_returns(returns), checked_periods(periods_per_year)
    to_beat = _checks.real("benchmark", benchmark) / math.sqrt(periods)
    spread, centred = deviation(returns, 1), returns - returns.mean(axis=0)
    with np.errstate(all="ignore"):
        sharpe, standardised = returns.mean(axis=0) / spread, centred / centred.std(axis=0)
        skewness, kurtosis = (standardised**3).mean(axis=0), (standardised**4).mean(axis=0)
        variance = (1 - skewness * sharpe + (kurtosis - 1) * sharpe**2 / 4) / (len(returns) - 1)
        chance = ndtr((sharpe - to_beat) / np.sqrt(variance.clip(min=0)))
    return per_column(np.where(spread > 0, chance, math.nan))


def deflated_sharpe_ratio(
    returns: ArrayLike, trial_sharpes: ArrayLike, periods_per_year: float = 252
) -> Metric:
    """The chance that the true Sharpe ratio is above the best that luck would give in so many trials.

    `trial_sharpes` holds the annual Sharpe ratio of each (Bailey and López de Prado, 2014).
    """
    trials = as_finite("trial_sharpes", trial_sharpes)
    if trials.ndim != 1:
        raise ValueError(f"trial_sharpes must hold one number for each trial, got shape {trials.shape}")
    luck = best_by_luck(len(trials), float(deviation(trials, 0)))
    return probabilistic_sharpe_ratio(returns, luck, periods_per_year)


def sortino_ratio(returns: ArrayLike, periods_per_year: float = 252, target: float = 0.0) -> Metric:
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


def calmar_ratio(returns: ArrayLike, periods_per_year: float = 252) -> Metric:
    """The annualised return over the maximum drawdown; infinite if there is no drawdown."""
    return over_drawdown(annualized_return(returns, periods_per_year), max_drawdown(returns))


def max_drawdown(returns: ArrayLike) -> Metric:
    """The deepest fall from a peak, the starting equity included, as a positive fraction of that peak."""
    return per_column(drawdown_series(returns).max(axis=0))


def value_at_risk(returns: ArrayLike, level: float = 0.95) -> Metric:
    """Minus the interpolated `1 - level` quantile of the returns, so a loss is positive."""
    return per_column(0 - np.quantile(as_returns(returns), _tail_share(level), axis=0))


def conditional_value_at_risk(returns: ArrayLike, level: float = 0.95) -> Metric:
    """The mean loss of the worst periods, up to the place of the value at risk in their order.

    Further periods that tie with the last of those are left out, or a run of zeros would dilute the tail.
    """
    returns = as_returns(returns)
    place = (len(returns) - 1) * _tail_share(level)
    count = math.floor(place + 1e-9) + 1  # 1 - 0.9 is a little less than 0.1
    return per_column(0 - np.sort(returns, axis=0)[:count].mean(axis=0))


def hit_rate(returns: ArrayLike) -> Metric:
    """The share of gains among the returns that are not zero; 0 if all are."""
    return share_of_gains(as_returns(returns), 1)


def equity_curve(returns: ArrayLike, initial: float = 1.0) -> np.ndarray:
    """`T + 1` rows: `initial`, and then the equity after each period."""
    growth = np.insert(1 + _compoundable(returns), 0, _checks.real("initial", initial, above=0), axis=0)
    return np.cumprod(growth, axis=0)


def drawdown_series(returns: ArrayLike) -> np.ndarray:
    """`T + 1` rows: how far equity is below its peak so far, from 0 at a peak to 1 after a wipe-out."""
    return 0 - np.expm1(-fall_from_peak(_log_growth(returns)))


def returns_from_equity(equity: ArrayLike) -> np.ndarray:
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


def _compoundable(returns: ArrayLike) -> np.ndarray:
    returns = as_returns(returns)
    refuse_values("returns must be at least -1 to be compounded", returns, returns < -1)
    return returns


def _log_growth(returns: ArrayLike) -> np.ndarray:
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


class PerformanceSummary(NamedTuple):
    """The metrics of an account that compounds. Turnover and cost are NaN where they are not known."""

    n_periods: int
    total_return: Metric
    annualized_return: Metric
    annualized_volatility: Metric
    sharpe_ratio: Metric
    sortino_ratio: Metric
    max_drawdown: Metric
    calmar_ratio: Metric
    value_at_risk: Metric
    conditional_value_at_risk: Metric
    hit_rate: Metric
    mean_turnover: Metric = math.nan
    total_cost: Metric = math.nan

    def as_dict(self) -> dict[str, Any]:
        """The fields by name."""
        return self._asdict()


class PnLSummary(NamedTuple):
    """The metrics of profits that add up, in currency.

    `mean_pnl` and `pnl_volatility` are per period, and `sharpe_ratio` is annual.
    """

    n_periods: int
    total_pnl: Metric
    mean_pnl: Metric
    pnl_volatility: Metric
    sharpe_ratio: Metric
    max_drawdown: Metric
    hit_rate: Metric

    def as_dict(self) -> dict[str, Any]:
        """The fields by name."""
        return self._asdict()


def performance_summary(
    returns: ArrayLike,
    periods_per_year: float = 252,
    *,
    risk_free: float = 0.0,
    level: float = 0.95,
    turnover: ArrayLike | None = None,
    costs: ArrayLike | None = None,
) -> PerformanceSummary:
    """Every metric of `(T,)` or `(T, N)` simple returns.

    Args:
        risk_free: the annual rate in the Sharpe ratio.
        level: of the value at risk and its conditional form.
        turnover, costs: each period's, in the shape of `returns`. Named columns are matched by name.
    """
    if isinstance(returns, pd.DataFrame) and returns.columns.is_unique:
        turnover = align_columns("turnover", turnover, labels_of(returns))
        costs = align_columns("costs", costs, labels_of(returns))
    returns = as_returns(returns)
    return PerformanceSummary(
        n_periods=len(returns),
        total_return=total_return(returns),
        annualized_return=annualized_return(returns, periods_per_year),
        annualized_volatility=annualized_volatility(returns, periods_per_year),
        sharpe_ratio=sharpe_ratio(returns, periods_per_year, risk_free),
        sortino_ratio=sortino_ratio(returns, periods_per_year),
        max_drawdown=max_drawdown(returns),
        calmar_ratio=calmar_ratio(returns, periods_per_year),
        value_at_risk=value_at_risk(returns, level),
        conditional_value_at_risk=conditional_value_at_risk(returns, level),
        hit_rate=hit_rate(returns),
        mean_turnover=_total("turnover", turnover, returns.shape, per=len(returns)),
        total_cost=_total("costs", costs, returns.shape),
    )


def pnl_summary(pnl: ArrayLike, periods_per_year: float = 252, *, scale: float = 0.0) -> PnLSummary:
    """Every metric of `(T,)` or `(T, N)` profits per period.

    Args:
        scale: the size of the wealth that `pnl` is the differences of. A spread no larger than the
            rounding error of such a number counts as none, which makes the Sharpe ratio 0.
    """
    scale = _checks.real("scale", scale, at_least=0, at_most=None)
    pnl = steadied(as_finite("pnl", pnl), has_float32_dtype(pnl), scale)
    annualizer = math.sqrt(checked_periods(periods_per_year))
    mean = pnl.mean(axis=0)
    spread = deviation(pnl, scale)
    return PnLSummary(
        n_periods=len(pnl),
        total_pnl=per_column(pnl.sum(axis=0)),
        mean_pnl=per_column(mean),
        pnl_volatility=per_column(spread),
        sharpe_ratio=ratio(mean * annualizer, spread, at_zero=0),
        max_drawdown=per_column(fall_from_peak(pnl).max(axis=0)),
        hit_rate=share_of_gains(pnl, scale),
    )


def _total(name: str, values: ArrayLike | None, shape: tuple[int, ...], per: int = 1) -> Metric:
    if values is None:
        # Tuples compare by identity first, so sharing one NaN keeps equal summaries equal.
        return math.nan if len(shape) == 1 else np.full(shape[1], np.nan)
    table = as_finite(name, values)
    if table.shape != shape:
        raise ValueError(f"{name} must have the shape of returns, {shape}, got {table.shape}")
    return per_column(table.sum(axis=0) / per)
