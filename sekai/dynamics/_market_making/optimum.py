"""Backward induction for market making, over the step and the inventory, on the host in float64."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_CELLS = 10**7
MAX_SOLVED_STEPS = 10**5
_STARTS = 5
_MOST_ROUNDS = 200
_SETTLED = 1e-8  # a change in fill probability


class QuotingProblem(NamedTuple):
    """A session with inventory counted in orders, from -levels to levels. Column j holds j - levels."""

    n_steps: int
    levels: int
    order_size: int
    arrivals: float  # expected in one step, at the mid
    decay: float
    max_offset: float
    penalty: float  # for each squared unit, in one step
    linear: bool

    def check_size(self) -> None:
        """Refuse a table that is too large to solve."""
        width = 2 * self.levels + 1
        if self.n_steps * width > MAX_CELLS or self.n_steps > MAX_SOLVED_STEPS:
            raise ValueError(
                f"a table of {self.n_steps:,} steps x {width:,} inventories is beyond the limit of "
                f"{MAX_CELLS:,} cells and {MAX_SOLVED_STEPS:,} steps; lower n_steps or max_inventory"
            )

    def fills(self, offset: np.ndarray) -> np.ndarray:
        """The chance of a fill at each offset."""
        rate = self.arrivals * np.exp(-self.decay * offset)
        return np.minimum(rate, 1) if self.linear else -np.expm1(-rate)

    def best_offset(self, worth: np.ndarray) -> np.ndarray:
        """The offset d that maximises `fills(d) * (d + worth)`, which has a single peak."""
        at_mid = math.log(max(self.arrivals, 1e-300))
        level = at_mid + self.decay * worth
        log_rate = np.minimum(level - 1, 0.0 if self.linear else np.interp(level, *_first_order_condition()))
        return np.clip((at_mid - log_rate) / self.decay, 0, self.max_offset)


class QuotingSolution(NamedTuple):
    """For T steps and W inventories."""

    value: Tensor  # the expected return from a flat start
    quotes: Tensor  # [T, W, 2] the bid and ask distances that earn it


class _Stage:
    """One step's choice, given the values `later` [W] of the next. Gains are for each unit of an order."""

    def __init__(self, problem: QuotingProblem, later: np.ndarray) -> None:
        self.problem = problem
        held = np.arange(-problem.levels, problem.levels + 1.0)
        self.can_buy, self.can_sell = held < problem.levels, held > -problem.levels
        self.stay = later - problem.penalty * (held * problem.order_size) ** 2
        rise = np.diff(self.stay) / problem.order_size
        self.up, self.down = np.append(rise, 0.0), np.append(0.0, -rise)
        self.both = -(self.up + self.down)  # two fills in one step cancel

    def values(self, bid: np.ndarray, ask: np.ndarray) -> np.ndarray:
        buy, sell = self.problem.fills(bid) * self.can_buy, self.problem.fills(ask) * self.can_sell
        gain = buy * (bid + self.up) + sell * (ask + self.down) + buy * sell * self.both
        return self.stay + self.problem.order_size * gain

    def best_quotes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each side answers the other until they settle, from several starts: there can be several peaks."""
        problem = self.problem
        sell = np.linspace(0, problem.fills(np.zeros(())), _STARTS)[:, None] * self.can_sell
        for _ in range(_MOST_ROUNDS):
            bid = problem.best_offset(self.up + sell * self.both)
            ask = problem.best_offset(self.down + problem.fills(bid) * self.can_buy * self.both)
            before, sell = sell, problem.fills(ask) * self.can_sell
            if np.abs(sell - before).max() < _SETTLED:
                break
        best = self.values(bid, ask).argmax(0), np.arange(len(self.stay))
        away = problem.max_offset
        return np.where(self.can_buy, bid[best], away), np.where(self.can_sell, ask[best], away)


@functools.cache
def _first_order_condition() -> tuple[np.ndarray, np.ndarray]:
    """`log(x) + expm1(x) / x` and `log(x)`, for arrival rates x up to where a fill is certain in float64."""
    log_rate = np.linspace(-20, math.log(40), 2**16)
    rate = np.exp(log_rate)
    return log_rate + np.expm1(rate) / rate, log_rate


def solve(problem: QuotingProblem) -> QuotingSolution:
    """The optimum of a problem that has passed `check_size`."""
    values = np.zeros(2 * problem.levels + 1)
    quotes = np.empty((problem.n_steps, len(values), 2))
    for row in quotes[::-1]:
        stage = _Stage(problem, values)
        row[:, 0], row[:, 1] = stage.best_quotes()
        values = stage.values(*row.T)
    return QuotingSolution(torch.from_numpy(np.array(values[problem.levels])), torch.from_numpy(quotes))


def value_of(problem: QuotingProblem, quotes: np.ndarray) -> float:
    """The expected return of `quotes` [n_steps, W, 2] from a flat start."""
    values = np.zeros(2 * problem.levels + 1)
    for row in quotes[::-1]:
        values = _Stage(problem, values).values(*row.clip(0, problem.max_offset).T)
    return float(values[problem.levels])
