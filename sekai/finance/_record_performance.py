"""A wrapper that measures each episode from the env's infos."""

import math
import numbers
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sekai._parameters.values import Varied
from sekai.core import Env, ResetResult, StepResult, Wrapper
from sekai.errors import ResetRequired
from sekai.finance._metric_arithmetic import came_from_float32, checked_periods, over_drawdown, steadied
from sekai.finance.metrics import (
    PerformanceSummary,
    PnLSummary,
    annualized_return,
    performance_summary,
    pnl_summary,
    returns_from_equity,
    sortino_ratio,
)
from sekai.utils import _checks


@dataclass
class _Episode:
    key: str
    compounds: bool
    values: list[float]
    dt: float | None = None  # of the first step, as the last one may be cut short
    turnover: list[float | None] = field(default_factory=list)
    costs: list[float | None] = field(default_factory=list)
    cash_rates: list[float] = field(default_factory=list)  # annual; it can be set within an episode


class RecordPerformance(Wrapper):
    """Puts a summary of each episode in its last step's `info["performance"]`.

    It reads the account from the infos, the reset's included, so the reward makes no difference.

    Args:
        periods_per_year: by default `1 / info["dt"]` of the first step, or 252 if the env reports none.
        equity_key: the equity, which gives a `PerformanceSummary`.
        pnl_key: a running profit, which gives a `PnLSummary` instead. With both keys at their defaults,
            an env that reports `"wealth"` and no `"equity"` gets one too.
        turnover_key, cost_key: each step's turnover and cost. None leaves one out, as does an env that
            lacks the default key.
        risk_free: the annual rate that the Sharpe, Sortino and Calmar ratios of a `PerformanceSummary` are
            above. By default the episode's mean of the market's `cash_rate`, or 0 if there is none.
        deque_size: how many episodes `summaries` keeps.
    """

    summaries: deque[PerformanceSummary | PnLSummary]

    def __init__(
        self,
        env: Env,
        *,
        periods_per_year: float | None = None,
        equity_key: str = "equity",
        pnl_key: str | None = None,
        turnover_key: str | None = "turnover",
        cost_key: str | None = "cost",
        risk_free: float | None = None,
        deque_size: int = 100,
    ) -> None:
        super().__init__(env)
        self._periods_per_year = None if periods_per_year is None else checked_periods(periods_per_year)
        keys = {"equity": equity_key, "pnl": pnl_key, "turnover": turnover_key, "cost": cost_key}
        for name, key in keys.items():
            if not isinstance(key, str | None):
                raise ValueError(f"{name}_key must be the name of an info entry, got {key!r}")
        self._equity_key, self._pnl_key = equity_key, pnl_key
        self._turnover_key, self._cost_key = turnover_key, cost_key
        self._risk_free = None if risk_free is None else _checks.real("risk_free", risk_free)
        self.summaries = deque(maxlen=_checks.count("deque_size", deque_size, at_most=_checks.MAX_STEPS))
        self._episode: _Episode | None = None

    @property
    def last_summary(self) -> PerformanceSummary | PnLSummary | None:
        """That of the last finished episode, if there is one."""
        return self.summaries[-1] if self.summaries else None

    def summary(self) -> dict[str, float]:
        """The mean of each field over `summaries`, without those that are not known; empty at first."""
        records = [summary.as_dict() for summary in self.summaries]
        means = {name: np.mean([record[name] for record in records]) for name in next(iter(records), ())}
        return {name: float(mean) for name, mean in means.items() if not np.isnan(mean)}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        obs, info = self.env.reset(seed=seed, options=options)
        self._episode = None
        if self._pnl_key is not None:
            self._episode = _Episode(self._pnl_key, False, [_read(info, self._pnl_key, "pnl_key")])
        elif self._equity_key == "equity" and "equity" not in info and "wealth" in info:
            self._episode = _Episode("wealth", False, [_read(info, "wealth", "pnl_key")])
        else:
            self._episode = _Episode(self._equity_key, True, [_read(info, self._equity_key, "equity_key")])
        return ResetResult(obs, info)

    def step(self, action: Any) -> StepResult:
        episode = self._episode
        if episode is None:
            raise ResetRequired
        obs, reward, terminated, truncated, info = self.env.step(action)
        episode.values.append(_read(info, episode.key, "equity_key" if episode.compounds else "pnl_key"))
        if episode.dt is None:
            episode.dt = info.get("dt")
        if episode.compounds:
            episode.turnover.append(_read_optional(info, self._turnover_key, "turnover"))
            episode.costs.append(_read_optional(info, self._cost_key, "cost"))
            if self._risk_free is None:
                episode.cash_rates.append(self._cash_rate(info))
        if terminated or truncated:
            self._episode = None
            self.summaries.append(self._summarize(episode))
            info = {**info, "performance": self.last_summary}
        return StepResult(obs, reward, terminated, truncated, info)

    def _cash_rate(self, info: dict[str, Any]) -> float:
        """The annual rate of the step that gave `info`."""
        if (rate := cash_rate_of(self)) is not None:
            return rate
        # A user's market need not report a rate that is drawn, as the info has it among the parameters.
        drawn = info.get("parameters", {})
        return _read(drawn if "cash_rate" in drawn else info, "cash_rate", "or else risk_free=")

    def _summarize(self, episode: _Episode) -> PerformanceSummary | PnLSummary:
        periods = self._periods_per_year
        if periods is None:
            periods = 252 if episode.dt is None else 1 / _checks.real("info['dt']", episode.dt, above=0)
        values = np.array(episode.values)
        if not episode.compounds:
            scale = np.abs(values).max()
            return pnl_summary(
                steadied(np.diff(values), came_from_float32(values), scale), periods, scale=scale
            )
        risk_free = self._risk_free
        if risk_free is None:
            # Interest accrues by the env's `dt`, whatever length of year the summary was told to assume.
            risk_free = float(np.mean(episode.cash_rates)) * (
                float(episode.dt) * periods if episode.dt else 1
            )
        return summary_above(
            risk_free,
            returns_from_equity(np.maximum(values, 0)),  # an account that ends in debt has lost everything
            periods,
            turnover=_filled(episode.turnover),
            costs=_filled(episode.costs),
        )


def _read(info: dict[str, Any], key: str, argument: str) -> float:
    if key not in info:
        raise ValueError(
            f"RecordPerformance needs info[{key!r}] ({argument}), but the info has {list(info)!r:.300}"
        )
    return _checks.real(f"info[{key!r}]", info[key], at_least=None, at_most=None)


def _read_optional(info: dict[str, Any], key: str | None, default: str) -> float | None:
    if key is None or (key == default and key not in info):
        return None
    return _read(info, key, f"{default}_key")


def _filled(amounts: list[float | None]) -> list[float] | None:
    """Zero on the steps that reported nothing, unless none reported anything."""
    return None if all(amount is None for amount in amounts) else [amount or 0.0 for amount in amounts]


def summary_above(
    risk_free: float,
    returns: np.ndarray,
    periods_per_year: float,
    *,
    turnover: ArrayLike | None,
    costs: ArrayLike | None,
) -> PerformanceSummary:
    """The summary of one account's `(T,)` returns, with all three ratios above the annual `risk_free`."""
    summary = performance_summary(
        returns, periods_per_year, risk_free=risk_free, turnover=turnover, costs=costs
    )
    if risk_free == 0:
        return summary
    rate = risk_free / periods_per_year
    sortino = sortino_ratio(returns, periods_per_year, rate)
    gain = summary.annualized_return - annualized_return([rate], periods_per_year)
    calmar = over_drawdown(gain, summary.max_drawdown)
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
