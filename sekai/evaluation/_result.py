"""What `evaluate` returns."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from sekai import plots
from sekai.evaluation._desk import HORIZONS, Desk
from sekai.evaluation._intervals import EffectiveSample, overlapping_windows
from sekai.evaluation._risk import entropic_risk, risk_measures
from sekai.evaluation._tables import as_text, for_json, plus_minus, with_interval
from sekai.utils import _checks as check
from sekai.utils._text import printable

_TAIL = 0.05
_HEADINGS = {"cvar": "worst 5%", "max_drawdown": "drawdown"}
_DESK_HEADINGS = {"quotes_filled": "quotes filled", "passive_share": "passive volume"}
_DESK_HEADINGS |= {f"mid_move_{steps}": f"mid after {steps}" for steps in HORIZONS}
_FRACTIONS = ("participation", "beyond_depth")


class Evaluation:
    """It prints as a table, and `to_frame()` gives the numbers.

    Attributes:
        returns: each episode's return, with a row for each path and a column for each policy.
        baseline: the name of the policy that differences are taken from.
        episodes: how many paths every policy played.
        independent_episodes: how many independent ones they are worth; fewer where windows overlap.
        optimum: the best possible mean return, where it is known.
        starts: on a history, the row of each path's first decision; -1 for a sub-env that is simulated.
            In a recorded book it is the time of that decision.
        risk_free: the annual rate that the Sharpe ratios are above; the mean over paths if sub-envs differ.
        risk_aversion: that of the entropic risk; None if the market reports no wealth.
    """

    returns: pd.DataFrame
    baseline: str
    confidence: float
    episodes: int
    independent_episodes: float
    optimum: float | None
    starts: np.ndarray | None
    risk_free: float
    risk_aversion: float | None

    def __init__(
        self,
        totals: Mapping[str, Mapping[str, np.ndarray]],
        baseline: str,
        sample: EffectiveSample,
        confidence: float,
        optimum: float | None,
        starts: np.ndarray | None,
        risk_aversion: float = 1.0,
        *,
        _desks: Mapping[str, Desk] | None = None,
        _windows: tuple[np.ndarray, int] | None = None,
    ) -> None:
        self.returns = pd.DataFrame({name: one["return"] for name, one in totals.items()}).rename_axis("path")
        self.baseline, self.confidence, self.optimum, self.starts = baseline, confidence, optimum, starts
        self.episodes, self.independent_episodes = len(self.returns), sample.independent
        rates = np.atleast_1d(totals[baseline].get("risk_free", 0.0))
        self.risk_free = float(rates[0] if (rates == rates[0]).all() else rates.mean())
        self.risk_aversion = risk_aversion if "wealth" in totals[baseline] else None
        self._desks, self._windows = _desks or {}, _windows
        self._rows = {name: self._row(name, one, sample) for name, one in totals.items()}

    def _row(self, name: str, totals: Mapping[str, np.ndarray], sample: EffectiveSample) -> dict[str, float]:
        returns, gaps = totals["return"], totals["return"] - self.returns[self.baseline].to_numpy()
        mean, margin = returns.mean(), sample.margin(returns, self.confidence)
        gap_margin = 0.0 if name == self.baseline else sample.margin(gaps, self.confidence)
        row = {
            "mean": mean,
            "std": returns.std(ddof=1) if len(returns) > 1 else math.nan,
            "std_error": sample.error(returns),
            "ci_low": mean - margin,
            "ci_high": mean + margin,
            **with_interval("difference", gaps.mean(), gap_margin),
        }
        if self.optimum is not None:
            row["regret"] = self.optimum - mean
        row["cvar"] = np.sort(returns)[: math.ceil(_TAIL * len(returns))].mean()
        row |= risk_measures(totals) | {"length": totals["length"].mean()}
        if name in self._desks:
            row |= self._desks[name].measures()
        if self.risk_aversion is not None:
            row["entropic_risk"] = entropic_risk(totals["wealth"], self.risk_aversion)
        return {column: float(value) for column, value in row.items()}

    def to_frame(self) -> pd.DataFrame:
        """A row for each policy; docs/evaluation.md lists the columns."""
        return pd.DataFrame.from_dict(self._rows, orient="index").rename_axis("policy")

    def to_dict(self) -> dict[str, Any]:
        """The same, and the settings, for JSON: a number that is not finite becomes None."""
        names = ("episodes", "independent_episodes", "confidence", "baseline", "optimum", "risk_free")
        settings = {name: getattr(self, name) for name in (*names, "risk_aversion")}
        tables = {"policies": self._rows}
        if self._has_costs():
            tables["costs"] = self.costs().to_dict("index")
        return settings | for_json(tables)

    def plot(self) -> Any:
        """A matplotlib figure of the means and the paired differences."""
        return plots.comparison(self.to_frame(), self.optimum)

    def fills(self, policy: str | None = None) -> pd.DataFrame:
        """In a recorded book, what each order of `policy` traded in each step; by default the baseline's.

        The columns are `path`, `time` (the end of its step for a quote, its arrival for a market order),
        `side` (+1 bought, -1 sold), the mean `price`, `size`, `passive` and `fee`, in currency and units,
        and `recording` if the env has a list of them.
        """
        return self._desk(policy).fills()

    def costs(self, markouts: Sequence[float] = (1, 30)) -> pd.DataFrame:
        """In a recorded book, a row for each policy; docs/desk.md lists the columns.

        Each is a mean over the paths that have a value, with its interval in `..._low` and `..._high`.

        Args:
            markouts: the seconds after a fill at which the mid is compared with its price.
        """
        waits = np.atleast_1d(check.reals("markouts", markouts, at_least=0, at_most=86_400))
        rows: dict[str, dict[str, float]] = {name: {} for name in self._rows}
        for name, row in rows.items():
            desk = self._desk(name)
            # A markout also reads prices after its episode, which later episodes share.
            steps_after = {f"markout_{wait:g}": math.ceil(wait / desk.decision_interval) for wait in waits}
            for column, by_path in desk.costs(waits.tolist()).items():
                margin = self._margin(by_path.dropna(), steps_after.get(str(column), 0))
                row |= with_interval(str(column), by_path.mean(), margin)
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("policy")

    def episode(self, policy: str | None = None) -> pd.DataFrame:
        """In a recorded book, each decision of the first path of `policy`, by default the baseline's.

        The columns are in ticks and lots: `inventory`, and `bid_price_1`, `bid_size_1` and so on for each
        level. The others describe the step before: the `bid_quote` and `ask_quote` that it set or kept, and
        the lots `bought` and `sold`, with their mean `buy_price` and `sell_price`.
        """
        return self._desk(policy).episode()

    def _desk(self, policy: str | None) -> Desk:
        if not self._desks:
            raise ValueError("fills are kept only in a recorded book, and not for a batch of single envs")
        return self._desks[check.choice("policy", policy or self.baseline, self._desks)]

    def _has_costs(self) -> bool:
        return bool(self._desks) and all(desk.has_all_fills for desk in self._desks.values())

    def _margin(self, by_path: pd.Series, steps_after: int) -> float:
        """Of the mean of some of the paths, for a figure that looks that many steps past their ends."""
        if by_path.empty or self._windows is None:
            return math.nan
        starts, length = self._windows
        sample = overlapping_windows(starts[by_path.index], length + steps_after)
        return sample.margin(by_path.to_numpy(), self.confidence)

    def _desk_tables(self) -> str:
        activity = self.to_frame()[list(_DESK_HEADINGS)].rename(columns=_DESK_HEADINGS)
        formats = ["{:.1%}".format] * 2 + ["{:+.2f}".format] * len(HORIZONS)
        tables = [as_text(activity, formatters=formats, na_rep="-")]
        if self._has_costs():
            costs, shown = self.costs(), {}
            for name in costs.columns[::3]:
                cells = plus_minus(costs, name, ".1%" if name in _FRACTIONS else "+.2f")
                shown[name.replace("_", " ")] = np.where(costs[name].isna(), "-", cells)
            tables.append(as_text(pd.DataFrame(shown, costs.index)))
        return "\n" + "\n\n".join(tables) + "\n"

    def plot_episode(self, policy: str | None = None) -> Any:
        """A matplotlib figure of `episode(policy)`: the book, the policy's quotes and its fills."""
        return plots.book_episode(self.episode(policy))

    def __getitem__(self, policy: str) -> pd.Series:
        """One policy's row of `to_frame()`."""
        return self.to_frame().loc[policy]

    def __repr__(self) -> str:
        frame, percent = self.to_frame(), f"{100 * self.confidence:g}%"
        scale = frame[["mean", "std"]].abs().max().max()
        places = min(max(3 - math.floor(math.log10(scale)), 2), 8) if 0 < scale < math.inf else 2
        table, versus = pd.DataFrame(index=frame.index), f"vs {printable(self.baseline)}"
        table["mean"] = plus_minus(frame, "mean", f"+.{places}f", high="ci_high")
        table[versus] = plus_minus(frame, "difference", f"+.{places}f")
        table.loc[self.baseline, versus] = ""
        for name in ("std", "regret", "cvar", "volatility", "sharpe", "max_drawdown"):
            if name in frame:
                digits = 2 if name == "sharpe" else places
                table[_HEADINGS.get(name, name)] = [f"{x:.{digits}f}" for x in frame[name]]
        if self.risk_aversion is not None:
            table[f"entropic({self.risk_aversion:g})"] = frame["entropic_risk"].map(f"{{:.{places}f}}".format)
        lines = [
            as_text(table),
            f"{self.episodes:,} episodes, the same for all; ± is the {percent} confidence interval.",
        ]
        if self._desks:
            lines.insert(1, self._desk_tables())
            lines.append(
                "Moves of the mid are in ticks for each lot traded, and positive in the policy's favour.\n"
                "Slippage is a cost and a markout a gain, both in basis points. Profit is in currency."
            )
        if self.optimum is not None:
            lines.append(f"Regret is the shortfall from the exact optimum, {self.optimum:.3f}.")
        if self.risk_free and "sharpe" in frame:
            lines.append(f"Sharpe ratios are of returns above {self.risk_free:.2%} a year.")
        if self.starts is not None:
            lines.append(
                f"The windows share one history, worth {self.independent_episodes:.1f} independent "
                "episodes; the intervals allow for that."
            )
        return "\n".join(lines)
