"""What `evaluate` returns."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from sekai import plots
from sekai.evaluation._desk import HORIZONS, Desk
from sekai.evaluation._intervals import EffectiveSample
from sekai.evaluation._risk import entropic_risk, risk_measures
from sekai.utils import _checks as check
from sekai.utils._text import printable

_TAIL = 0.05
_HEADINGS = {"cvar": "worst 5%", "max_drawdown": "drawdown"}
_DESK_HEADINGS = {
    "quotes_filled": "quotes filled",
    "passive_share": "passive volume",
    "beyond_depth": "beyond depth",
}
_DESK_HEADINGS |= {f"mid_move_{steps}": f"mid after {steps}" for steps in HORIZONS}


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
    ) -> None:
        self.returns = pd.DataFrame({name: one["return"] for name, one in totals.items()}).rename_axis("path")
        self.baseline, self.confidence, self.optimum, self.starts = baseline, confidence, optimum, starts
        self.episodes, self.independent_episodes = len(self.returns), sample.independent
        rates = np.atleast_1d(totals[baseline].get("risk_free", 0.0))
        self.risk_free = float(rates[0] if (rates == rates[0]).all() else rates.mean())
        self._rows = {
            name: self._row(one, totals[baseline]["return"], sample) for name, one in totals.items()
        }
        self._episodes = {name: desk.episode() for name, desk in (_desks or {}).items()}
        for name, desk in (_desks or {}).items():
            self._rows[name] |= desk.measures()
        self.risk_aversion = risk_aversion if "wealth" in totals[baseline] else None
        if self.risk_aversion is not None:
            for name, one in totals.items():
                self._rows[name]["entropic_risk"] = entropic_risk(one["wealth"], risk_aversion)

    def _row(
        self, totals: Mapping[str, np.ndarray], baseline: np.ndarray, sample: EffectiveSample
    ) -> dict[str, float]:
        returns, gaps = totals["return"], totals["return"] - baseline
        mean, margin = returns.mean(), sample.margin(returns, self.confidence)
        gap, gap_margin = gaps.mean(), 0.0 if returns is baseline else sample.margin(gaps, self.confidence)
        row = {
            "mean": mean,
            "std": returns.std(ddof=1) if len(returns) > 1 else math.nan,
            "std_error": sample.error(returns),
            "ci_low": mean - margin,
            "ci_high": mean + margin,
            "difference": gap,
            "difference_low": gap - gap_margin,
            "difference_high": gap + gap_margin,
        }
        if self.optimum is not None:
            row["regret"] = self.optimum - mean
        row["cvar"] = np.sort(returns)[: math.ceil(_TAIL * len(returns))].mean()
        row |= risk_measures(totals) | {"length": totals["length"].mean()}
        return {name: float(value) for name, value in row.items()}

    def to_frame(self) -> pd.DataFrame:
        """A row for each policy; docs/evaluation.md lists the columns."""
        return pd.DataFrame.from_dict(self._rows, orient="index").rename_axis("policy")

    def to_dict(self) -> dict[str, Any]:
        """The same, and the settings, for JSON: a number that is not finite becomes None."""
        names = ("episodes", "independent_episodes", "confidence", "baseline", "optimum", "risk_free")
        policies = {
            name: {key: value if math.isfinite(value) else None for key, value in row.items()}
            for name, row in self._rows.items()
        }
        settings = {name: getattr(self, name) for name in (*names, "risk_aversion")}
        return settings | {"policies": policies}

    def plot(self) -> Any:
        """A matplotlib figure of the means and the paired differences."""
        return plots.comparison(self.to_frame(), self.optimum)

    def episode(self, policy: str | None = None) -> pd.DataFrame:
        """In a recorded book, the first path as `policy` played it, by default the baseline."""
        if not self._episodes:
            raise ValueError("an episode is kept only in a recorded book, and not for a batch of single envs")
        return self._episodes[check.choice("policy", policy or self.baseline, self._episodes)].copy()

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
        table, versus = pd.DataFrame(index=frame.index.rename(None)), f"vs {printable(self.baseline)}"
        for heading, centre, high in (
            ("mean", "mean", "ci_high"),
            (versus, "difference", "difference_high"),
        ):
            table[heading] = [
                f"{x:+.{places}f} ± {top - x:.{places}f}"
                for x, top in zip(frame[centre], frame[high], strict=True)
            ]
        table.loc[self.baseline, versus] = ""
        for name in ("std", "regret", "cvar", "volatility", "sharpe", "max_drawdown"):
            if name in frame:
                table[_HEADINGS.get(name, name)] = frame[name].map(
                    f"{{:.{2 if name == 'sharpe' else places}f}}".format
                )
        if self.risk_aversion is not None:
            table[f"entropic({self.risk_aversion:g})"] = frame["entropic_risk"].map(f"{{:.{places}f}}".format)
        lines = [
            table.rename(index=printable).to_string(),
            f"{self.episodes:,} episodes, the same for all; ± is the {percent} confidence interval.",
        ]
        if self._episodes:
            desk = (
                frame[list(_DESK_HEADINGS)].rename(index=printable, columns=_DESK_HEADINGS).rename_axis(None)
            )
            formats = ["{:.1%}".format] * 3 + ["{:+.2f}".format] * len(HORIZONS)
            lines.insert(1, f"\n{desk.to_string(formatters=formats, na_rep='-')}\n")
            lines.append(
                "Moves of the mid are in ticks for each lot traded, and positive in the policy's favour."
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
