"""Measures of return and risk.

An input is `(T,)` or `(T, N)` finite simple returns, with time on axis 0: an array, list, tensor or pandas
object. A metric gives a float for `(T,)`, and an `(N,)` array for `(T, N)`.
"""

from sekai.finance._performance._metrics import (
    annualized_return,
    annualized_volatility,
    calmar_ratio,
    conditional_value_at_risk,
    drawdown_series,
    equity_curve,
    hit_rate,
    max_drawdown,
    returns_from_equity,
    sharpe_ratio,
    sortino_ratio,
    total_return,
    value_at_risk,
)
from sekai.finance._performance._summaries import (
    PerformanceSummary,
    PnLSummary,
    performance_summary,
    pnl_summary,
)

__all__ = [
    "PerformanceSummary",
    "PnLSummary",
    "annualized_return",
    "annualized_volatility",
    "calmar_ratio",
    "conditional_value_at_risk",
    "drawdown_series",
    "equity_curve",
    "hit_rate",
    "max_drawdown",
    "performance_summary",
    "pnl_summary",
    "returns_from_equity",
    "sharpe_ratio",
    "sortino_ratio",
    "total_return",
    "value_at_risk",
]
