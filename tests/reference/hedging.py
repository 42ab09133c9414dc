"""Hedging a sold option, in plain Python floats, and two plain ways to its expected return."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.optimize import minimize_scalar

from tests.reference.ledger import Step

NORMAL = NormalDist()


@dataclass(frozen=True)
class Hedging:
    kind: str = "call"
    strike: float = 100.0
    s0: float = 100.0
    maturity: float = 0.25
    n_steps: int = 50
    sigma: float = 0.2
    implied_volatility: float = 0.2
    cost: float = 0.002
    risk_aversion: float = 1.0
    lookback: int = 0
    mu: float = 0.0

    @property
    def dt(self):
        return self.maturity / self.n_steps

    def greeks(self, step, price):
        """The option's value, delta and gamma. The put's come from the call's, by parity."""
        deviation = self.implied_volatility * math.sqrt((self.n_steps - step) * self.dt)
        if deviation == 0:
            value, delta, gamma = max(price - self.strike, 0), (np.sign(price - self.strike) + 1) / 2, 0.0
        else:
            d1 = math.log(price / self.strike) / deviation + deviation / 2
            value = price * NORMAL.cdf(d1) - self.strike * NORMAL.cdf(d1 - deviation)
            delta, gamma = NORMAL.cdf(d1), NORMAL.pdf(d1) / (price * deviation)
        if self.kind == "put":
            return value - price + self.strike, delta - 1, gamma
        return value, delta, gamma

    def log_return(self, normal):
        return (self.mu - self.sigma**2 / 2) * self.dt + self.sigma * math.sqrt(self.dt) * normal

    def episode(self, log_returns, actions):
        """The reset's `Step` and one for each action. `log_returns` begin with those of the lookback."""
        price, held, wealth, paid, reward, steps = self.s0, 0.0, 0.0, 0.0, 0.0, []
        for step in range(len(actions) + 1):
            if step:
                target = min(max(float(actions[step - 1][0]), -1.0), 1.0)
                after = price * math.exp(log_returns[self.lookback + step - 1])
                paid = self.cost * price * abs(target - held)
                option_move = self.greeks(step, after)[0] - self.greeks(step - 1, price)[0]
                gain = target * (after - price) - option_move - paid
                reward = gain - self.risk_aversion * gain**2 / 2
                price, held, wealth = after, target, wealth + gain
            value, delta, _ = self.greeks(step, price)
            seen = [math.log(price / self.strike), 1 - step / self.n_steps, held, delta]
            info = {"price": price, "option_value": value, "delta": delta, "position": held}
            info |= {"trading_cost": paid, "wealth": wealth, "timestamp": step * self.dt, "dt": self.dt}
            observation = np.array([*seen, *log_returns[step : step + self.lookback]])
            steps.append(Step(observation, reward, step == self.n_steps, False, info))
        return steps

    def whalley_wilmott(self, step, price, held):
        _, delta, gamma = self.greeks(step, price)
        reach = (3 * self.cost * price * gamma**2 / (2 * self.risk_aversion)) ** (1 / 3)
        return min(max(held, delta - reach), delta + reach)

    def outcomes(self, step, price, count=801):
        """From `price` at `step`, over a fine grid of shocks: the chances, next prices and option's moves."""
        shocks = np.linspace(-8, 8, count)
        after = price * np.exp(self.log_return(shocks))
        moves = np.array([self.greeks(step + 1, one)[0] for one in after]) - self.greeks(step, price)[0]
        density = np.exp(-(shocks**2) / 2)
        return density / density.sum(), after, moves

    def mean_reward(self, price, outcomes, held, target):
        """For any arrays `held` and `target` that broadcast."""
        chances, after, moves = outcomes
        free = np.multiply.outer(target, after - price) - moves
        mean, square, paid = free @ chances, free**2 @ chances, self.cost * price * abs(target - held)
        return mean - paid - self.risk_aversion * (square - 2 * paid * mean + paid**2) / 2

    def optimum_of_two_steps(self):
        """By trying every pair of holdings on a fine grid, with no grid of prices to interpolate on."""
        holdings, first = np.linspace(-1, 1, 401), self.outcomes(0, self.s0, 81)
        total = self.mean_reward(self.s0, first, 0.0, holdings)
        for chance, price in zip(*first[:2], strict=True):
            last = self.mean_reward(price, self.outcomes(1, price), holdings[:, None], holdings)
            total += chance * last.max(1)
        return total.max()

    def optimum_without_cost(self):
        """Each step then stands alone: the mean, over its price, of the best mean reward."""
        total = 0.0
        for step in range(self.n_steps):
            shocks, chances = np.polynomial.hermite_e.hermegauss(41 if step else 1)
            for shock, chance in zip(shocks, chances / chances.sum(), strict=True):
                climb = step * self.log_return(0) + self.sigma * math.sqrt(step * self.dt) * shock
                total += chance * self._best_mean_reward(step, self.s0 * math.exp(climb))
        return total

    def _best_mean_reward(self, step, price):
        outcomes = self.outcomes(step, price)
        return -minimize_scalar(lambda h: -self.mean_reward(price, outcomes, h, h), bounds=(-1, 1)).fun
