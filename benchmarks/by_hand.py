"""The default markets, vectorised by hand in float32 NumPy, with no checks and no info.

Each `step` returns (observation, reward, done), and restarts the batch at the end of its episode.
"""

import math
from typing import Any

import numpy as np
from scipy.special import ndtr

from sekai.envs.finance import random_correlation

F = np.float32
DAY = 1 / 252


class ByHand:
    """`n` envs whose episodes end together."""

    horizon = 252

    def __init__(self, n: int, seed: int = 0) -> None:
        self.n, self.rng, self.elapsed = n, np.random.default_rng(seed), 0
        self.start()

    def start(self) -> None:
        raise NotImplementedError

    def advance(self, action: np.ndarray) -> Any:
        """The rewards [n]."""
        raise NotImplementedError

    def observe(self) -> Any:
        raise NotImplementedError

    def step(self, action: np.ndarray) -> tuple[Any, Any, np.ndarray]:
        self.elapsed += 1
        reward = self.advance(action)
        done = self.elapsed == self.horizon
        if done:
            self.elapsed = 0
            self.start()
        return self.observe(), reward, np.full(self.n, done)

    def normals(self, *shape: int) -> np.ndarray:
        """[*shape, n]: with the envs innermost, sums over assets are fast."""
        return self.rng.standard_normal((*shape, self.n), F)

    def uniforms(self, *shape: int) -> np.ndarray:
        return self.rng.random((*shape, self.n), F)

    def time_left(self) -> np.ndarray:
        return np.full(self.n, 1 - self.elapsed / self.horizon, F)


class MarketMaking(ByHand):
    horizon = 200

    def start(self) -> None:
        self.inventory, self.mid, self.wealth = np.zeros((3, self.n), F)

    def advance(self, action: np.ndarray) -> np.ndarray:
        dt, offsets = 1 / self.horizon, action.T.clip(0, 5)
        hit = self.uniforms(2) < -np.expm1(-140 * dt * np.exp(-1.5 * offsets))
        bought, sold = hit[0] & (self.inventory < 50), hit[1] & (self.inventory > -50)
        self.inventory = self.inventory + bought - sold
        move = 2 * math.sqrt(dt) * self.normals()
        gain = bought * offsets[0] + sold * offsets[1] + self.inventory * move
        self.mid += move
        self.wealth += gain
        return gain - 0.2 * dt * self.inventory**2

    def observe(self) -> np.ndarray:
        return np.stack([self.inventory / 50, self.time_left()]).T


class OptimalExecution(ByHand):
    """The benchmark never sells everything before the last period."""

    horizon = 25

    def start(self) -> None:
        self.left, self.drift = np.ones(self.n, F), np.zeros(self.n, F)

    def advance(self, action: np.ndarray) -> np.ndarray:
        dt = 5 / self.horizon
        sold = self.left if self.elapsed == self.horizon else self.left * action[:, 0].clip(0, 1)
        self.left = self.left - sold
        paid = sold * (0.0625 + 2.5 / dt * sold - self.drift)
        self.drift += 0.95 * math.sqrt(dt) * self.normals() - 0.25 * sold
        return -200 * (paid + 0.95**2 * dt * self.left**2)

    def observe(self) -> np.ndarray:
        return np.stack([self.left, self.time_left(), self.drift / (0.95 * math.sqrt(5))]).T


class Hedging(ByHand):
    horizon = 50
    deviation = 0.2 * math.sqrt(0.25 / 50)  # of one step

    def start(self) -> None:
        self.price = np.full(self.n, 100, F)
        self.held, self.wealth = np.zeros((2, self.n), F)
        self.mark()

    def mark(self) -> None:
        """Value the call at the current price."""
        left = max(self.deviation * math.sqrt(self.horizon - self.elapsed), 1e-15)
        self.moneyness = np.log(self.price / 100)
        d1 = self.moneyness / left + left / 2
        self.delta = ndtr(d1)
        self.option = self.price * self.delta - 100 * ndtr(d1 - left)

    def advance(self, action: np.ndarray) -> np.ndarray:
        held, price, option = action[:, 0].clip(-1, 1), self.price, self.option
        self.price = price * np.exp(self.deviation * self.normals() - self.deviation**2 / 2)
        self.mark()
        gain = held * (self.price - price) - (self.option - option) - 0.002 * price * np.abs(held - self.held)
        self.held = held
        self.wealth += gain
        return gain - gain * gain / 2

    def observe(self) -> np.ndarray:
        return np.stack([self.moneyness, self.time_left(), self.held, self.delta]).T


class SignalTrading(ByHand):
    horizon = 250
    strengths = np.array([[0.1], [0.05]], F)
    persistence = 0.5 ** (1 / np.array([[3], [30]], F))
    renewal = strengths * np.sqrt(1 - persistence**2)

    def start(self) -> None:
        self.signals = self.strengths * self.normals(2)
        self.position, self.wealth = np.zeros((2, self.n), F)

    def advance(self, action: np.ndarray) -> np.ndarray:
        position, shocks = action[:, 0].clip(-10, 10), self.normals(3)
        gain = position * (self.signals.sum(0) + shocks[0]) - (position - self.position) ** 2 / 2
        self.signals = self.persistence * self.signals + self.renewal * shocks[1:]
        self.position = position
        self.wealth += gain
        return gain - 0.05 * position**2

    def observe(self) -> np.ndarray:
        return np.stack([*self.signals, self.position, self.time_left()]).T


class Ledger(ByHand):
    """Holds weights [assets, n] and a window of log returns [lookback, assets, n]."""

    assets, lookback = 1, 30

    def draw(self) -> np.ndarray:
        """The next log returns."""
        raise NotImplementedError

    def start(self) -> None:
        self.window = np.stack([self.draw() for _ in range(self.lookback)])
        self.weights, self.equity = np.zeros((self.assets, self.n), F), np.ones(self.n, F)

    def hold(self, target: np.ndarray, moves: np.ndarray) -> np.ndarray:
        self.window = np.concatenate([self.window[1:], moves[None]])
        cost = 1e-3 * np.abs(target - self.weights).sum(0)
        gains = target * np.expm1(moves)
        gross = 1 + gains.sum(0)
        self.weights = (target + gains) / gross
        growth = gross * (1 - cost)
        self.equity *= growth
        return np.log(growth)

    def with_cash(self) -> np.ndarray:
        return np.concatenate([self.weights, 1 - self.weights.sum(0, keepdims=True)]).T


def shares(scores: np.ndarray) -> np.ndarray:
    """Weights [assets, n] from scores [assets + 1, n], cash last."""
    return scores[:-1] / np.maximum(scores.sum(0), 1e-30)


class Trading(Ledger):
    def draw(self) -> np.ndarray:
        return 0.03 * DAY + 0.2 * math.sqrt(DAY) * self.normals(1)

    def advance(self, action: np.ndarray) -> np.ndarray:
        return self.hold(action.astype(F)[None] - 1, self.draw())

    def observe(self) -> np.ndarray:
        return np.concatenate([self.window[:, 0], self.weights]).T


class Portfolio(Ledger):
    assets = 5
    sigma = np.linspace(0.15, 0.35, 5)[:, None]
    drift = F((0.06 - sigma**2 / 2) * DAY)
    mixing = F(sigma * math.sqrt(DAY) * np.linalg.cholesky(random_correlation(np.random.default_rng(0), 5)))

    def draw(self) -> np.ndarray:
        return self.drift + self.mixing @ self.normals(5)

    def advance(self, action: np.ndarray) -> np.ndarray:
        return self.hold(shares(np.maximum(action.T, 0, order="C")), self.draw())

    def observe(self) -> dict[str, np.ndarray]:
        return {"returns": self.window.transpose(2, 0, 1), "weights": self.with_cash()}


class Market(Ledger):
    """Calm and stressed regimes, and listings. A return beside a gap is stored as zero."""

    assets, lookback = 10, 20
    mu, sigma, corr = np.array([[0.08, -0.2], [0.15, 0.4], [0.2, 0.7]])
    own, common = np.sqrt(1 - corr), np.sqrt(1 + 9 * corr)
    scale = sigma * math.sqrt(DAY)
    switching = -math.expm1(-2.5 * DAY) * np.array([0.2, 0.8])
    by_regime = F([(mu - sigma**2 / 2) * DAY, scale * own, scale * (common - own) / 10, switching])

    def start(self) -> None:
        self.stressed, self.listed = self.uniforms() < 0.2, self.uniforms(10) < 0.8
        self.listed[:2, self.listed.sum(0) < 2] = True
        self.defined: list[np.ndarray] = []
        super().start()

    def draw(self) -> np.ndarray:
        drift, own, common, switching = self.by_regime.take(self.stressed.view(np.int8), 1)
        shocks, chance, before = self.normals(10), self.uniforms(10), self.listed
        self.stressed = self.stressed ^ (self.uniforms() < switching)
        after = before & (chance >= -math.expm1(-0.3 * DAY)) | ~before & (chance < -math.expm1(-DAY))
        self.listed = after | before & (after.sum(0) < 2)
        self.defined = [*self.defined[1 - self.lookback :], before & self.listed]
        return (drift + own * shocks + common * shocks.sum(0)) * self.defined[-1]

    def advance(self, action: np.ndarray) -> np.ndarray:
        scores = np.maximum(action.T, 0, order="C")
        scores[:-1] *= self.listed
        reward = self.hold(shares(scores), self.draw())
        self.weights *= self.listed
        return reward

    def observe(self) -> dict[str, Any]:
        values = np.empty((2, *self.window.shape), F)
        np.multiply(self.window, self.listed.astype(F), out=values[0])
        values[1] = np.stack(self.defined) & self.listed
        return {
            "assets": {"values": values.T, "mask": self.listed.T},
            "portfolio": self.with_cash(),
            "account": np.stack([np.log(self.equity), self.weights.sum(0)]).T,
        }
