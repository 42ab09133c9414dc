"""The metrics of one run, gathered in a record."""

import math
from typing import Any, NamedTuple

import numpy as np

from sekai.finance._performance import _metrics
from sekai.finance._performance._metrics import Metric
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
        turnover, costs: each period's, in the shape of `returns`.
    """
    returns = _metrics.as_finite("returns", returns)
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


def pnl_summary(pnl: Any, periods_per_year: float = 252, *, scale: float = 0.0) -> PnLSummary:
    """Every metric of `(T,)` or `(T, N)` profits per period.

    Args:
        scale: the size of the wealth that `pnl` is the differences of. A spread no larger than the
            rounding error of such a number counts as none, which makes the Sharpe ratio 0.
    """
    pnl = _metrics.as_finite("pnl", pnl)
    annualizer = math.sqrt(_metrics.checked_periods(periods_per_year))
    mean = pnl.mean(axis=0)
    spread = _metrics.deviation(pnl, _checks.real("scale", scale, at_least=0, at_most=None))
    return PnLSummary(
        n_periods=len(pnl),
        total_pnl=_metrics.per_column(pnl.sum(axis=0)),
        mean_pnl=_metrics.per_column(mean),
        pnl_volatility=_metrics.per_column(spread),
        sharpe_ratio=_metrics.ratio(mean * annualizer, spread, at_zero=0),
        max_drawdown=_metrics.per_column(_metrics.fall_from_peak(pnl).max(axis=0)),
        hit_rate=_metrics.hit_rate(pnl),
    )


def _total(name: str, values: Any, shape: tuple[int, ...], per: int = 1) -> Metric:
    if values is None:
        # Tuples compare by identity first, so sharing one NaN keeps equal summaries equal.
        return math.nan if len(shape) == 1 else np.full(shape[1], np.nan)
    table = _metrics.as_finite(name, values)
    if table.shape != shape:
        raise ValueError(f"{name} must have the shape of returns, {shape}, got {table.shape}")
    return _metrics.per_column(table.sum(axis=0) / per)
