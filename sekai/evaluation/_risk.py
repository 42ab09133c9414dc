"""Risk measures of many accounts, gathered step by step."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sekai.finance._metric_arithmetic import FLOAT32_ROUNDING, ROUNDING

TALLIED = ("equity", "wealth", "cash_rate")  # the entries of a step's info that are read


class Tally:
    """Each episode's return and length and, if the info has "equity" or "wealth", its risk; each [N].

    The totals are float64, apart from "is_float32": whether every level of the equity fitted that format.
    Their "wealth" is the latest one, and their "cash_rate" is the sum of the steps' annual rates.
    """

    def __init__(self, info: Mapping[str, Any], shape: tuple[int, ...]) -> None:
        zero = np.zeros(shape)
        self.key = next((key for key in ("equity", "wealth") if key in info), None)
        self.totals: dict[str, np.ndarray] = dict.fromkeys(("return", "length"), zero)
        if "wealth" in info:
            self.totals["wealth"] = zero + _floats(info, "wealth")
        if "cash_rate" in info:
            self.totals["cash_rate"] = zero
        if self.key is not None:
            self.level = self.peak = zero + _floats(info, self.key)
            self.totals |= dict.fromkeys(("change", "square", "max_drawdown"), zero)
            if self.key == "equity" and "dt" in info:
                self.totals |= {"dt": zero + _floats(info, "dt"), "is_float32": np.ones(shape, bool)}

    @np.errstate(all="ignore")  # equity may be 0, or beyond the range of float32
    def add(self, reward: ArrayLike, info: Mapping[str, Any], alive: np.ndarray) -> None:
        """One step, which counts in the episodes that were `alive` [N] before it."""
        totals, gains = self.totals, {"return": reward, "length": 1.0}
        if "cash_rate" in totals:
            gains["cash_rate"] = _floats(info, "cash_rate")
        if "wealth" in totals:
            totals["wealth"] = np.where(alive, _floats(info, "wealth"), totals["wealth"])
        if self.key is not None:
            level = np.where(alive, _floats(info, self.key), self.level)
            self.peak = np.maximum(self.peak, level)
            change, drawdown = level - self.level, self.peak - level
            if self.key == "equity":  # which can round to 0 while its episode goes on
                change, drawdown = np.where(self.level == 0, 0.0, change / self.level), drawdown / self.peak
            if "is_float32" in totals:  # told by the values, as an env may have widened them on the way
                totals["is_float32"] = totals["is_float32"] & (level.astype(np.float32) == level)
            gains |= {"change": change, "square": change * change}
            self.level, totals["max_drawdown"] = level, np.maximum(totals["max_drawdown"], drawdown)
        for name, gain in gains.items():
            totals[name] = totals[name] + np.where(alive, gain, 0.0)


def risk_measures(totals: Mapping[str, Any]) -> dict[str, float]:
    """From a `Tally`'s totals as arrays, and each path's annual "risk_free".

    Volatility and the Sharpe ratio are annual, over all steps, and of the returns above that rate.
    """
    measures = {}
    if "dt" in totals:
        lengths, change, square = totals["length"], totals["change"], totals["square"]
        steps, rate = lengths.sum(), totals.get("risk_free", 0.0) * totals["dt"]
        years = (lengths * totals["dt"]).sum() / steps  # of one step
        mean = (change - lengths * rate).sum() / steps
        mean_square = (square - 2 * rate * change + lengths * rate**2).sum() / steps
        variance = (mean_square - mean**2) * steps / max(steps - 1, 1)
        # Rounding enters twice: in the equity itself, and where the sums above cancel.
        rounding = FLOAT32_ROUNDING if np.all(totals.get("is_float32", False)) else ROUNDING
        is_riskless = variance <= rounding**2 + 1e-12 * (square + lengths * rate**2).sum() / steps
        measures["volatility"] = 0.0 if is_riskless else math.sqrt(variance / years)
        measures["sharpe"] = 0.0 if is_riskless else mean / math.sqrt(variance * years)
    if "max_drawdown" in totals:
        measures["max_drawdown"] = float(totals["max_drawdown"].mean())
    return measures


def entropic_risk(wealth: np.ndarray, aversion: float) -> float:
    """`log(mean(exp(-aversion * wealth))) / aversion`, and at an aversion of 0 its limit, the mean loss."""
    if aversion == 0:
        return -float(wealth.mean())
    # Measured from the worst outcome nothing overflows, and `expm1` keeps the digits of a small aversion.
    worst = wealth.min()
    return float(np.log1p(np.expm1(-aversion * (wealth - worst)).mean()) / aversion - worst)


def _floats(info: Mapping[str, Any], key: str) -> np.ndarray:
    return np.asarray(info.get(key, math.nan), np.float64)
