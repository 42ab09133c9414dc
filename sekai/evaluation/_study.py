"""Several strategies on one history, side by side."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from sekai import plots
from sekai.evaluation._backtest_result import Backtest
from sekai.evaluation._intervals import SharpeBootstrap
from sekai.utils import _checks as check
from sekai.utils._text import printable

# The columns that are means over the seeds, and the field of a `PerformanceSummary` that each comes from.
_MEANS = {
    "annual_return": "annualized_return",
    "volatility": "annualized_volatility",
    "max_drawdown": "max_drawdown",
    "turnover": "mean_turnover",
}


def checked_confidence(confidence: float) -> float:
    """The level of an interval."""
    return check.real("confidence", confidence, at_least=0.01, at_most=0.9999)


def account_names(seeds: Mapping[str, Collection[Any]]) -> dict[str, list[str]]:
    """The names of each strategy's accounts, from its `seeds`. No two may be the same."""
    names = {
        strategy: [strategy if len(own) == 1 else f"{strategy} (seed {seed})" for seed in own]
        for strategy, own in seeds.items()
    }
    together = pd.Index([name for own in names.values() for name in own])
    if together.has_duplicates:
        raise ValueError(f"two accounts would be named {together[together.duplicated()][0]!r}; rename one")
    return names


class Study:
    """What `walk_forward`, and `backtest` with several policies, return. It prints as a table.

    Attributes:
        equity: a row for each date and a column for each account, from 1. A column has its strategy's name,
            or "NAME (seed S)" where that has several seeds.
        backtests: each account's `Backtest`, with its weights and costs, under the name of its column.
        baseline: the strategy that differences are taken from.
        retrained: the dates on which a new policy took over; empty after `backtest`.
        confidence, market, risk_free, periods_per_year: as they were given, or their defaults.
    """

    equity: pd.DataFrame
    backtests: dict[str, Backtest]
    baseline: str
    retrained: pd.Index
    confidence: float
    market: str | None
    risk_free: float
    periods_per_year: float

    def __init__(
        self,
        results: Mapping[str, Mapping[Any, Backtest]],
        baseline: str,
        confidence: float,
        retrained: Any = (),
    ) -> None:
        """`results` are by strategy and then by seed, which is None for one that is not trained."""
        self.baseline, self.confidence, self.retrained = baseline, confidence, pd.Index(retrained)
        self._columns = account_names(results)
        self.backtests = {}
        for name, runs in results.items():
            self.backtests.update(zip(self._columns[name], runs.values(), strict=True))
        longest = max(self.backtests.values(), key=lambda one: len(one.frame))
        self.market, self.periods_per_year = longest.market, longest.periods_per_year
        self.risk_free = longest.risk_free
        dates = longest.frame.index
        # An account that was wiped out stays at 0.
        self.equity = pd.DataFrame(
            {name: one.equity.reindex(dates).ffill() for name, one in self.backtests.items()}
        )

        excess = [np.pad(one._excess, (0, len(dates) - len(one.frame))) for one in self.backtests.values()]
        bootstrap = SharpeBootstrap(np.column_stack(excess), self.periods_per_year)
        resampled = pd.DataFrame(bootstrap.sharpe_ratios, columns=list(self.backtests))
        self._rows = {name: self._row(name, bootstrap, resampled) for name in results}
        self._block = bootstrap.block

    def _row(self, name: str, bootstrap: SharpeBootstrap, resampled: pd.DataFrame) -> dict[str, float]:
        def of_seeds(strategy: str, field: str) -> np.ndarray:
            return np.array([getattr(self.backtests[one].summary, field) for one in self._columns[strategy]])

        def resampled_mean(strategy: str) -> np.ndarray:
            """NaN if an account was wiped out, as its ratio is then of other rows than the rest."""
            is_cut_short = any(self.backtests[one].wiped_out for one in self._columns[strategy])
            return resampled[self._columns[strategy]].to_numpy().mean(1) * (math.nan if is_cut_short else 1)

        ratios = of_seeds(name, "sharpe_ratio")
        sharpe, gap = ratios.mean(), ratios.mean() - of_seeds(self.baseline, "sharpe_ratio").mean()
        margin = bootstrap.margin(resampled_mean(name), self.confidence)
        gap_margin = bootstrap.margin(resampled_mean(name) - resampled_mean(self.baseline), self.confidence)
        gap_margin = 0.0 if name == self.baseline else gap_margin
        row = {
            "sharpe": sharpe,
            "sharpe_low": sharpe - margin,
            "sharpe_high": sharpe + margin,
            "difference": gap,
            "difference_low": gap - gap_margin,
            "difference_high": gap + gap_margin,
            "seed_std": ratios.std(ddof=1) if len(ratios) > 1 else math.nan,
            "seed_min": ratios.min(),
            "seed_max": ratios.max(),
            **{column: of_seeds(name, field).mean() for column, field in _MEANS.items()},
        }
        return {column: float(value) for column, value in row.items()} | {"seeds": len(ratios)}

    def to_frame(self) -> pd.DataFrame:
        """A row for each strategy; docs/studies.md lists the columns."""
        return pd.DataFrame.from_dict(self._rows, orient="index").rename_axis("strategy")

    def to_dict(self) -> dict[str, Any]:
        """The same, and the settings, for JSON: a number that is not finite becomes None."""
        first, last = self.equity.index[[0, -1]].astype(str)
        strategies = {
            name: {column: value if math.isfinite(value) else None for column, value in row.items()}
            for name, row in self._rows.items()
        }
        names = ("market", "baseline", "confidence", "risk_free", "periods_per_year")
        settings = {name: getattr(self, name) for name in names}
        return settings | {
            "start": first,
            "end": last,
            "periods": len(self.equity) - 1,
            "strategies": strategies,
        }

    def plot(self) -> Any:
        """A matplotlib figure of equity, the Sharpe ratios and their differences."""
        curves = {name: self.equity[columns] for name, columns in self._columns.items()}
        return plots.study(curves, self.to_frame(), self.baseline, self.retrained)

    def __getitem__(self, strategy: str) -> pd.Series:
        """One strategy's row of `to_frame()`."""
        return self.to_frame().loc[strategy]

    def __repr__(self) -> str:
        frame, (first, last) = self.to_frame(), self.equity.index[[0, -1]].astype(str)
        table, versus = pd.DataFrame(index=frame.index.rename(None)), f"vs {printable(self.baseline)}"
        for heading, column in (("Sharpe", "sharpe"), (versus, "difference")):
            pairs = zip(frame[column], frame[f"{column}_high"], strict=True)
            table[heading] = [f"{centre:+.2f} ± {high - centre:.2f}" for centre, high in pairs]
        table.loc[self.baseline, versus] = ""
        if frame["seeds"].max() > 1:
            spreads = frame[["seed_min", "seed_max", "seeds"]].itertuples(index=False)
            table["over seeds"] = [f"{low:+.2f} to {high:+.2f}" if n > 1 else "" for low, high, n in spreads]
        for column in _MEANS:
            if frame[column].notna().any():
                table[column.replace("_", " ")] = frame[column].map("{:.1%}".format)
        folds = f", in {len(self.retrained)} folds" if len(self.retrained) > 1 else ""
        lines = [
            f"From {first} to {last}, {len(self.equity) - 1:,} periods on {self.market}{folds}",
            table.rename(index=printable).to_string(),
            f"± is the {100 * self.confidence:g}% interval, from resampling blocks of {self._block} periods.",
        ]
        if self.risk_free:
            lines.append(f"Sharpe ratios are of returns above {self.risk_free:.2%} a year on average.")
        for name, one in self.backtests.items():
            if one.wiped_out:
                lines.append(f"{printable(name)} was wiped out at {one.frame.index[[-1]].astype(str)[0]}.")
        return "\n".join(lines)
