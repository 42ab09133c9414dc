"""The metrics of one run, gathered in a record."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sekai._parameters.values import Varied
from sekai.finance._performance import _metrics
from sekai.finance._performance._metrics import Metric
from sekai.finance._performance._rounding import has_float32_dtype, steadied
from sekai.utils import _checks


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
    returns: Any,
    periods_per_year: float = 252,
    *,
    risk_free: float = 0.0,
    level: float = 0.95,
    turnover: Any = None,
    costs: Any = None,
) -> PerformanceSummary:
    """Every metric of `(T,)` or `(T, N)` simple returns.

    Args:
        risk_free: the annual rate in the Sharpe ratio.
        level: of the value at risk and its conditional form.
        turnover, costs: each period's, in the shape of `returns`. Named columns are matched by name.
    """
    turnover, costs = _by_name("turnover", turnover, returns), _by_name("costs", costs, returns)
    returns = _metrics.as_returns(returns)
    return PerformanceSummary(
        n_periods=len(returns),
        total_return=_metrics.total_return(returns),
        annualized_return=_metrics.annualized_return(returns, periods_per_year),
        annualized_volatility=_metrics.annualized_volatility(returns, periods_per_year),
        sharpe_ratio=_metrics.sharpe_ratio(returns, periods_per_year, risk_free),
        sortino_ratio=_metrics.sortino_ratio(returns, periods_per_year),
        max_drawdown=_metrics.max_drawdown(returns),
        calmar_ratio=_metrics.calmar_ratio(returns, periods_per_year),
        value_at_risk=_metrics.value_at_risk(returns, level),
        conditional_value_at_risk=_metrics.conditional_value_at_risk(returns, level),
        hit_rate=_metrics.hit_rate(returns),
        mean_turnover=_total("turnover", turnover, returns.shape, per=len(returns)),
        total_cost=_total("costs", costs, returns.shape),
    )


def summary_above(
    risk_free: float, returns: np.ndarray, periods_per_year: float, *, turnover: Any, costs: Any
) -> PerformanceSummary:
    """The summary of one account's `(T,)` returns, with all three ratios above the annual `risk_free`."""
    summary = performance_summary(
        returns, periods_per_year, risk_free=risk_free, turnover=turnover, costs=costs
    )
    if risk_free == 0:
        return summary
    rate = risk_free / periods_per_year
    sortino = _metrics.sortino_ratio(returns, periods_per_year, rate)
    gain = summary.annualized_return - _metrics.annualized_return([rate], periods_per_year)
    calmar = _metrics.over_drawdown(gain, summary.max_drawdown)
    if calmar == math.inf and sortino < 0:  # it never fell, and still earned less than the rate
        calmar = -math.inf
    return summary._replace(sortino_ratio=sortino, calmar_ratio=calmar)


def cash_rate_of(env: Any) -> float | None:
    """The annual rate that idle cash earns in an env, or 0 if it names none.

    None if that is not one number: each step's rate is then in its `info["cash_rate"]`.
    """
    rate: Any = getattr(getattr(env.unwrapped, "dynamics", env.unwrapped), "cash_rate", None)
    if isinstance(rate, Varied | str):
        return None
    return float(rate) if isinstance(rate, numbers.Real) else 0.0


def pnl_summary(pnl: Any, periods_per_year: float = 252, *, scale: float = 0.0) -> PnLSummary:
    """Every metric of `(T,)` or `(T, N)` profits per period.

    Args:
        scale: the size of the wealth that `pnl` is the differences of. A spread no larger than the
            rounding error of such a number counts as none, which makes the Sharpe ratio 0.
    """
    scale = _checks.real("scale", scale, at_least=0, at_most=None)
    pnl = steadied(_metrics.as_finite("pnl", pnl), has_float32_dtype(pnl), scale)
    annualizer = math.sqrt(_metrics.checked_periods(periods_per_year))
    mean = pnl.mean(axis=0)
    spread = _metrics.deviation(pnl, scale)
    return PnLSummary(
        n_periods=len(pnl),
        total_pnl=_metrics.per_column(pnl.sum(axis=0)),
        mean_pnl=_metrics.per_column(mean),
        pnl_volatility=_metrics.per_column(spread),
        sharpe_ratio=_metrics.ratio(mean * annualizer, spread, at_zero=0),
        max_drawdown=_metrics.per_column(_metrics.fall_from_peak(pnl).max(axis=0)),
        hit_rate=_metrics.share_of_gains(pnl, scale),
    )


def _by_name(name: str, table: Any, returns: Any) -> Any:
    """`table` with its columns in the order of those of `returns`, if they share names."""
    if not (isinstance(table, pd.DataFrame) and isinstance(returns, pd.DataFrame)):
        return table
    given, wanted = table.columns, returns.columns
    if given.equals(wanted) or any(one.equals(pd.RangeIndex(len(one))) for one in (given, wanted)):
        return table
    if missing := [column for column in wanted if column not in given]:
        if len(missing) == len(wanted):  # such as "turnover A" beside "A", which can only be meant in order
            return table
        raise ValueError(f"{name} has no column for {missing[0]!r}")
    return table[wanted]


def _total(name: str, values: Any, shape: tuple[int, ...], per: int = 1) -> Metric:
    if values is None:
        # Tuples compare by identity first, so sharing one NaN keeps equal summaries equal.
        return math.nan if len(shape) == 1 else np.full(shape[1], np.nan)
    table = _metrics.as_finite(name, values)
    if table.shape != shape:
        raise ValueError(f"{name} must have the shape of returns, {shape}, got {table.shape}")
    return _metrics.per_column(table.sum(axis=0) / per)
