"""Several strategies on one history, side by side."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from sekai import plots
from sekai.evaluation._backtest_result import Backtest
from sekai.evaluation._intervals import SharpeBootstrap
from sekai.evaluation._tables import as_text, for_json, plus_minus, with_interval
from sekai.finance._metric_arithmetic import best_by_luck, deviation
from sekai.finance.metrics import probabilistic_sharpe_ratio
from sekai.utils import _checks as check
from sekai.utils._text import printable

# The columns that are means over the seeds, and the field of a `PerformanceSummary` that each comes from.
_MEANS = {
    "annual_return": "annualized_return",
    "volatility": "annualized_volatility",
    "max_drawdown": "max_drawdown",
    "turnover": "mean_turnover",
}
# (column, its heading in print, its format)
_EVIDENCE = (
    ("p_value", "p", ".3f"),
    ("deflated_sharpe", "deflated", ".2f"),
    ("alpha", "alpha", "+.1%"),
    ("beta", "beta", ".2f"),
)


def _regression(returns: pd.Series, market: pd.Series) -> tuple[float, float]:
    """The intercept and slope of `returns` on `market`, on the rows of both. A steady one gives no slope."""
    rows = returns.index.intersection(market.dropna().index)
    y, x = returns[rows].to_numpy(), market[rows].to_numpy()
    if not deviation(x, 1):
        return y.mean(), math.nan
    slope = np.cov(x, y)[0, 1] / x.var(ddof=1)
    return y.mean() - slope * x.mean(), slope


def checked_trials(trials: int | None, strategies: int) -> int:
    """How many strategies were tried, which is at least those of the study."""
    return strategies if trials is None else check.count("trials", trials, at_least=strategies)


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
        trials: how many strategies the deflated Sharpe ratios allow for.
        confidence, market, risk_free, periods_per_year: as they were given, or their defaults.
    """

    equity: pd.DataFrame
    backtests: dict[str, Backtest]
    baseline: str
    retrained: pd.Index
    trials: int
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
        trials: int | None = None,
        *,
        _again: Callable[..., "Study"] | None = None,
    ) -> None:
        """`results` are by strategy and then by seed, which is None for one that is not trained."""
        self.trials, self._again = checked_trials(trials, len(results)), _again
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

        excess = pd.DataFrame({name: pd.Series(one._excess) for name, one in self.backtests.items()})
        bootstrap = SharpeBootstrap(excess.fillna(0).to_numpy(), self.periods_per_year)
        # A wiped-out account's ratio is of other rows than the rest, so it has no interval.
        by_account = pd.DataFrame(bootstrap.sharpe_ratios, columns=excess.columns)
        by_account[[name for name, one in self.backtests.items() if one.wiped_out]] = math.nan
        resampled = pd.DataFrame(
            {name: by_account[own].to_numpy().mean(1) for name, own in self._columns.items()}
        )
        self._rows = {name: self._row(name, bootstrap, resampled) for name in results}
        self._add_evidence(bootstrap, resampled, excess)
        self._block = bootstrap.block

    def rerun(self, **parameters: Any) -> "Study":
        """The study again with other parameters of the market, and the policies that it already has."""
        if self._again is None:
            raise ValueError("this study was loaded from a pickle, which does not hold its policies")
        return self._again(**parameters)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_again": None}

    def _add_evidence(
        self, bootstrap: SharpeBootstrap, resampled: pd.DataFrame, excess: pd.DataFrame
    ) -> None:
        """Add the columns that allow for the whole study, and the regression on the baseline."""
        table = self.to_frame()
        others = table.index.drop(self.baseline)
        gaps = resampled[others].to_numpy() - resampled[[self.baseline]].to_numpy()
        p_values = pd.Series(bootstrap.p_values(table["difference"][others].to_numpy(), gaps), others)
        # One strategy shows no spread, so that of a Sharpe ratio with no edge stands in for it.
        spread = table["sharpe"].std() if len(table) > 1 else math.sqrt(self.periods_per_year / len(excess))
        luck, market = best_by_luck(self.trials, spread), excess[self._columns[self.baseline]].mean(axis=1)
        for name, row in self._rows.items():
            accounts = [excess[one].dropna() for one in self._columns[name]]
            deflated = [probabilistic_sharpe_ratio(one, luck, self.periods_per_year) for one in accounts]
            alpha, beta = np.mean([_regression(one, market) for one in accounts], axis=0)
            row["p_value"] = float(p_values.get(name, math.nan))
            row["deflated_sharpe"] = float(np.mean(deflated))
            row["alpha"], row["beta"] = float(alpha * self.periods_per_year), float(beta)

    def _row(self, name: str, bootstrap: SharpeBootstrap, resampled: pd.DataFrame) -> dict[str, float]:
        def of_seeds(strategy: str, field: str) -> np.ndarray:
            return np.array([getattr(self.backtests[one].summary, field) for one in self._columns[strategy]])

        ratios = of_seeds(name, "sharpe_ratio")
        gap = ratios.mean() - of_seeds(self.baseline, "sharpe_ratio").mean()
        own, others = resampled[name].to_numpy(), resampled[self.baseline].to_numpy()
        gap_margin = 0.0 if name == self.baseline else bootstrap.margin(own - others, self.confidence)
        row = {
            **with_interval("sharpe", ratios.mean(), bootstrap.margin(own, self.confidence)),
            **with_interval("difference", gap, gap_margin),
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
        names = ("market", "baseline", "confidence", "trials", "risk_free", "periods_per_year")
        settings = {name: getattr(self, name) for name in names}
        span = {"start": first, "end": last, "periods": len(self.equity) - 1}
        return settings | span | {"strategies": for_json(self._rows)}

    def plot(self) -> Any:
        """A matplotlib figure of equity, drawdown, turnover, the Sharpe ratios and their differences."""
        curves = {name: self.equity[columns] for name, columns in self._columns.items()}
        traded = pd.DataFrame({name: one.frame["turnover"] for name, one in self.backtests.items()})
        turnover = {name: traded[columns] for name, columns in self._columns.items()}
        return plots.study(curves, self.to_frame(), self.baseline, self.retrained, turnover)

    def __getitem__(self, strategy: str) -> pd.Series:
        """One strategy's row of `to_frame()`."""
        return self.to_frame().loc[strategy]

    def __repr__(self) -> str:
        frame, (first, last) = self.to_frame(), self.equity.index[[0, -1]].astype(str)
        table, versus = pd.DataFrame(index=frame.index), f"vs {printable(self.baseline)}"
        table["Sharpe"] = plus_minus(frame, "sharpe", "+.2f")
        table[versus] = plus_minus(frame, "difference", "+.2f")
        table.loc[self.baseline, versus] = ""
        for column, heading, form in _EVIDENCE:
            if frame[column].notna().any():
                table[heading] = [format(x, form) if math.isfinite(x) else "" for x in frame[column]]
        if frame["seeds"].max() > 1:
            spreads = frame[["seed_min", "seed_max", "seeds"]].itertuples(index=False)
            table["over seeds"] = [f"{low:+.2f} to {high:+.2f}" if n > 1 else "" for low, high, n in spreads]
        for column in _MEANS:
            if frame[column].notna().any():
                table[column.replace("_", " ")] = frame[column].map("{:.1%}".format)
        folds = f", in {len(self.retrained)} folds" if len(self.retrained) > 1 else ""
        lines = [
            f"From {first} to {last}, {len(self.equity) - 1:,} periods on {self.market}{folds}",
            as_text(table),
            f"± is the {100 * self.confidence:g}% interval, from resampling blocks of {self._block} periods.",
        ]
        if self.trials > 1:
            lines.append(f"The deflated ratio allows for {self.trials:,} trials.")
        if len(frame) > 1:
            lines.append("p allows for the whole study.")
        if self.risk_free:
            lines.append(f"Sharpe ratios are of returns above {self.risk_free:.2%} a year on average.")
        for name, one in self.backtests.items():
            if one.wiped_out:
                lines.append(f"{printable(name)} was wiped out at {one.frame.index[[-1]].astype(str)[0]}.")
        return "\n".join(lines)
