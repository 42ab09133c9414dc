"""Trading on signals that fade, with whole matrices in NumPy and no use of their symmetry."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag, sqrtm

from tests.reference.ledger import Step


@dataclass(frozen=True)
class SignalTrading:
    n_assets: int = 1
    corr: float = 0.0
    n_steps: int = 250
    strengths: tuple = (0.1, 0.05)
    half_lives: tuple = (3, 30)
    risk_aversion: float = 0.1
    cost: float = 1.0
    max_position: float = 10.0
    observe_signals: bool = True
    lookback: int = 30

    @property
    def covariance(self):
        return np.where(np.eye(self.n_assets, dtype=bool), 1.0, self.corr)

    @property
    def persistence(self):
        return 0.5 ** (1 / np.array(self.half_lives))

    def episode(self, rng, actions):
        """The reset's `Step` and one for each action, on the normals of `rng`."""
        strengths, covariance, root = np.array(self.strengths), self.covariance, sqrtm(self.covariance)
        signals, moves = strengths * rng.standard_normal((self.n_assets, len(strengths))), []

        def advance():
            moves.append(signals.sum(1) + root @ rng.standard_normal(self.n_assets))
            news = strengths * np.sqrt(1 - self.persistence**2) * rng.standard_normal(signals.shape)
            return self.persistence * signals + news

        for _ in range(0 if self.observe_signals else self.lookback):
            signals = advance()
        held, move, wealth, paid, reward, steps = *np.zeros((2, self.n_assets)), 0.0, 0.0, 0.0, []
        for step in range(len(actions) + 1):
            if step:
                target = np.clip(np.asarray(actions[step - 1], float), -self.max_position, self.max_position)
                signals, move = advance(), moves[-1]
                paid = self.cost * (target - held) @ covariance @ (target - held) / 2
                reward = target @ move - self.risk_aversion * target @ covariance @ target / 2 - paid
                held, wealth = target, wealth + target @ move - paid
            seen = signals if self.observe_signals else moves[-self.lookback :]
            observation = np.array([*np.ravel(seen), *held, 1 - step / self.n_steps])
            info = {"positions": held, "moves": move, "trading_cost": paid, "wealth": wealth}
            steps.append(
                Step(observation, reward, step == self.n_steps, False, info | {"timestamp": step, "dt": 1.0})
            )
        return steps

    def linear_policy(self, cost=None):
        """(the expected return, the matrix from (signals, positions) to the first action), with no limit.

        The policy is the optimum, or else the best for one step if trading had this `cost`.
        """
        assets, signals = self.n_assets, self.n_assets * len(self.strengths)
        persistence, variances = np.tile(self.persistence, assets), np.tile(np.square(self.strengths), assets)
        # Rewards and values are quadratic forms. These pick the parts of (signals, positions, action).
        f, x, u = np.split(np.eye(signals + 2 * assets), [signals, signals + assets])
        forecast = np.kron(np.eye(assets), np.ones(len(self.strengths))) @ f

        def reward(cost):
            risk = self.risk_aversion * u.T @ self.covariance @ u + cost * (u - x).T @ self.covariance @ (
                u - x
            )
            return (u.T @ forecast + forecast.T @ u - risk) / 2

        following = np.vstack([persistence[:, None] * f, u])
        news = block_diag(np.diag(variances * (1 - persistence**2)), np.zeros((assets, assets)))
        value, constant = np.zeros_like(news), 0.0
        for _ in range(self.n_steps):
            total = reward(self.cost) + following.T @ value @ following
            chosen = total if cost is None else reward(cost)
            rule = -np.linalg.solve(chosen[-assets:, -assets:], chosen[-assets:, :-assets])
            played = np.vstack([np.eye(signals + assets), rule])
            value, constant = played.T @ total @ played, constant + np.trace(value @ news)
        return constant + np.diag(value)[:signals] @ variances, rule
