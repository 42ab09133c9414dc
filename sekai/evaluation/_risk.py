"""Risk measures of many accounts, gathered step by step on their device."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class Tally:
    """Each episode's return and length and, if the info has "equity" or "wealth", its risk; each [N]."""

    def __init__(self, info: Mapping[str, Any], like: Tensor) -> None:
        zero = torch.zeros_like(like, dtype=torch.float64)
        self.key = next((key for key in ("equity", "wealth") if key in info), None)
        self.totals = dict.fromkeys(("return", "length"), zero)
        if self.key is not None:
            self.level = self.peak = _floats(info[self.key], zero)
            self.totals |= dict.fromkeys(("change", "square", "max_drawdown"), zero)
            if self.key == "equity" and "dt" in info:
                self.totals["dt"] = _floats(info["dt"], zero)

    def add(self, reward: Tensor, info: Mapping[str, Any], alive: Tensor) -> None:
        """One step, which counts in the episodes that were `alive` [N] before it."""
        totals = self.totals
        gains = {"return": reward.double(), "length": torch.ones_like(totals["length"])}
        if self.key is not None:
            level = torch.where(alive, _floats(info.get(self.key, math.nan), self.level), self.level)
            self.peak = torch.maximum(self.peak, level)
            change, drawdown = level - self.level, self.peak - level
            if self.key == "equity":
                change, drawdown = change / self.level, drawdown / self.peak
            gains |= {"change": change, "square": change * change}
            self.level, totals["max_drawdown"] = level, torch.maximum(totals["max_drawdown"], drawdown)
        for name, gain in gains.items():
            totals[name] = totals[name] + torch.where(alive, gain, 0.0)


def risk_measures(totals: Mapping[str, Any]) -> dict[str, float]:
    """From a `Tally`'s totals as arrays. Volatility and the Sharpe ratio are annual, over all steps."""
    measures = {}
    if "dt" in totals:
        steps, years = totals["length"].sum(), float(totals["dt"][0])
        mean = totals["change"].sum() / steps
        variance = max(totals["square"].sum() / steps - mean**2, 0.0) * steps / max(steps - 1, 1)
        is_risky = variance > 1e-12 * mean**2 and variance > 0
        measures["volatility"] = math.sqrt(variance / years)
        measures["sharpe"] = mean / math.sqrt(variance * years) if is_risky else 0.0
    if "max_drawdown" in totals:
        measures["max_drawdown"] = float(totals["max_drawdown"].mean())
    return measures


def _floats(values: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device=like.device).expand_as(like)
