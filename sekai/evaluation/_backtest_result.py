"""What one policy did to one account over a history."""

import contextlib
import csv
import os
from typing import Any

import numpy as np
import pandas as pd

from sekai import plots
from sekai.finance import PerformanceSummary
from sekai.finance._record_performance import summary_above
from sekai.finance.metrics import sharpe_ratio
from sekai.plots._results import WEIGHT_PREFIX
from sekai.utils._files import replacing

LEDGER = ["equity", "return", "turnover", "cost"]


class Backtest:
    """It prints as a summary, and `frame` has a row for each date.

    Attributes:
        frame: "equity" on arriving at the date and the "return" that led to it; then the "turnover", the
            "cost" (a fraction of equity) and a "weight:NAME" for each asset, of the decision made there.
            Nothing is traded on the last row, whose weights are those left by the last price move.
        summary: the `PerformanceSummary` of the returns.
        wiped_out: whether the pass ended because all equity was lost.
        market: the id of the market that it ran on.
        risk_free: the annual rate that the summary's Sharpe, Sortino and Calmar ratios are above. Where each
            row has its own, this is their mean, and the Sharpe ratio is above each row's.
    """

    frame: pd.DataFrame
    summary: PerformanceSummary
    wiped_out: bool
    market: str | None
    risk_free: float
    periods_per_year: float

    def __init__(
        self,
        frame: pd.DataFrame,
        periods_per_year: float,
        wiped_out: bool,
        *,
        market: str | None = None,
        risk_free: float | np.ndarray = 0.0,
    ) -> None:
        self.frame, self.periods_per_year, self.wiped_out = frame, periods_per_year, wiped_out
        self.market, self.risk_free = market, float(np.mean(risk_free))
        self._excess = frame["return"].to_numpy()[1:] - risk_free / periods_per_year
        turnover, costs = (frame[name].to_numpy()[:-1] for name in ("turnover", "cost"))
        self.summary = summary_above(
            self.risk_free,
            frame["return"].to_numpy()[1:],
            periods_per_year,
            turnover=None if np.isnan(turnover).all() else turnover,
            costs=None if np.isnan(costs).all() else costs,
        )
        if np.ndim(risk_free):
            self.summary = self.summary._replace(sharpe_ratio=sharpe_ratio(self._excess, periods_per_year))

    @property
    def equity(self) -> pd.Series:
        """1 on the first date."""
        return self.frame["equity"]

    @property
    def weights(self) -> pd.DataFrame:
        """A column for each asset, under its own name. The rest of the equity is cash."""
        return self.frame.drop(columns=LEDGER).rename(columns=lambda name: name.removeprefix(WEIGHT_PREFIX))

    def to_frame(self) -> pd.DataFrame:
        """A copy of `frame`."""
        return self.frame.copy()

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `frame`. No cell begins with an asset's name, so a spreadsheet takes none for a formula."""
        is_file = isinstance(path, str | os.PathLike)  # and not a stream
        with replacing(path) if is_file else contextlib.nullcontext(path) as draft:
            self.frame.to_csv(draft, quoting=csv.QUOTE_NONNUMERIC)

    def plot(self) -> Any:
        """A matplotlib figure of equity, drawdown and weights."""
        return plots.backtest(self.frame)

    def __repr__(self) -> str:
        summary, (first, last) = self.summary, self.frame.index[[0, -1]].astype(str)
        rows = {
            "total return": f"{summary.total_return:+.2%}",
            "annual return": f"{summary.annualized_return:+.2%}",
            "annual volatility": f"{summary.annualized_volatility:.2%}",
            "Sharpe ratio": f"{summary.sharpe_ratio:.2f}",
            "max drawdown": f"{summary.max_drawdown:.2%}",
            "mean turnover": f"{summary.mean_turnover:.2%}",
            "total cost": f"{summary.total_cost:.2%}",
        }
        on = "" if self.market is None else f", on {self.market}"
        lines = [f"Backtest from {first} to {last}, {summary.n_periods:,} periods{on}"]
        lines += [f"  {name:<18}{value:>12}" for name, value in rows.items() if value != "nan%"]
        if self.risk_free:
            lines.append(f"The Sharpe ratio is of returns above {self.risk_free:.2%} a year.")
        if self.wiped_out:
            lines.append(f"The account was wiped out at {last}, which ended the pass.")
        return "\n".join(lines)
