"""The liquidation problem of Almgren and Chriss (2000) in plain Python floats."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tests.reference.ledger import Step


class State(NamedTuple):
    step: int
    mid: float
    inventory: float
    shortfall: float


@dataclass(frozen=True)
class Execution:
    initial_inventory: float = 1e6
    s0: float = 50.0
    sigma: float = 0.95
    total_time: float = 5.0
    n_steps: int = 25
    permanent_impact: float = 2.5e-7
    temporary_impact: float = 2.5e-6
    fixed_cost: float = 0.0625
    risk_aversion: float = 1e-6

    @property
    def tau(self):
        return self.total_time / self.n_steps

    def reset(self):
        """The first state and its `Step`. Nothing is sold yet, so the execution price is `s0`."""
        state = State(0, self.s0, self.initial_inventory, 0.0)
        return state, self._report(state, 0.0, 0.0, self.s0)

    def step(self, state, action, normal):
        """The next state and its `Step`. `action[0]` is the fraction of the inventory to sell."""
        is_last = state.step == self.n_steps - 1
        sold = state.inventory * (1.0 if is_last else min(max(float(action[0]), 0.0), 1.0))
        price = state.mid - self.fixed_cost - self.temporary_impact / self.tau * sold
        mid = state.mid + self.sigma * math.sqrt(self.tau) * float(normal) - self.permanent_impact * sold
        inventory = state.inventory - sold

        risk = self.risk_aversion * self.sigma**2 * self.tau * inventory**2
        reward = self._bps(sold * (price - self.s0) - risk)
        after = State(state.step + 1, mid, inventory, state.shortfall + sold * (self.s0 - price))
        return after, self._report(after, reward, sold, price)

    def almgren_chriss_trajectory(self):
        """The holdings `x[0..N]` at which the objective's derivative in every inner holding is zero.

        With `a` and `b` the weights of a squared trade and a squared holding, that derivative is
        proportional to `a * (2 * x[j] - x[j - 1] - x[j + 1]) + b * x[j]`.
        """
        a = self.temporary_impact / self.tau - self.permanent_impact / 2
        b = self.risk_aversion * self.sigma**2 * self.tau
        conditions, values = np.eye(self.n_steps + 1), np.zeros(self.n_steps + 1)
        values[0] = self.initial_inventory
        for j in range(1, self.n_steps):
            conditions[j, j - 1 : j + 2] = -1, 2 + b / a, -1
        return np.linalg.solve(conditions, values).tolist()

    def twap_trajectory(self):
        return [self.initial_inventory * (1 - j / self.n_steps) for j in range(self.n_steps + 1)]

    def expected_shortfall(self, trades):
        """The mean and variance, in dollars, of the shortfall of selling `trades[k]` shares in period k."""
        mean = variance = sold = 0.0
        for trade in trades:
            discount = (
                self.permanent_impact * sold + self.fixed_cost + self.temporary_impact / self.tau * trade
            )
            mean += trade * discount
            sold += trade
            variance += self.sigma**2 * self.tau * (self.initial_inventory - sold) ** 2
        return mean, variance

    def mean_return(self, holdings):
        """The exact mean episode return, in basis points, of the static schedule `holdings`."""
        mean, variance = self.expected_shortfall([before - after for before, after in pairwise(holdings)])
        return -self._bps(mean + self.risk_aversion * variance)

    def _bps(self, dollars):
        return 1e4 * dollars / (self.initial_inventory * self.s0)

    def _report(self, state, reward, sold, price):
        horizon_deviation = self.sigma * math.sqrt(self.total_time)
        observation = [
            state.inventory / self.initial_inventory,
            1 - state.step / self.n_steps,
            (state.mid - self.s0) / horizon_deviation if horizon_deviation else 0.0,
        ]
        info = {
            "shares_sold": sold,
            "execution_price": price,
            "inventory": state.inventory,
            "mid_price": state.mid,
            "implementation_shortfall": state.shortfall,
            "shortfall_bps": self._bps(state.shortfall),
            "timestamp": state.step * self.tau,
            "dt": self.tau,
        }
        return Step(observation, reward, state.inventory == 0, False, info)


def actions_of(holdings):
    """The actions, each a list of one fraction, that follow the static schedule `holdings`."""
    return [[1 - after / before if before > 0 else 1.0] for before, after in pairwise(holdings)]
