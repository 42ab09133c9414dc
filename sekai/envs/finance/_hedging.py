"""Hedging-v0."""

from typing import Any

from sekai.dynamics._hedging.market import Hedging
from sekai.envs.finance._fronts import MarketFront, SingleFront, TensorFront, VecFront
from sekai.utils import _checks as check


class _Helpers(MarketFront):
    _market = Hedging
    dynamics: Hedging

    def optimal_action(self) -> Any:
        """The best holding for the current state, under GBM: (1,), or (num_envs, 1) in a batch."""
        market, state = self._current()
        return self._per_env(market.optimal_action(state), action=True)

    def optimal_value(self) -> Any:
        """The expected return of a whole episode of `optimal_action`, which no policy can beat."""
        return self._ask(lambda market: market.optimal_value())

    def no_trade_band(self, prices: Any, step: int = 0) -> Any:
        """(..., 2) the lowest and the highest holding that the optimum leaves alone at `prices` (...).

        `step` is the number of steps already taken.
        """
        prices, step = self._argument("prices", prices), check.count("step", step, at_least=0)
        if step >= self.dynamics.n_steps:
            raise ValueError(f"step must be below n_steps = {self.dynamics.n_steps}, got {step}")
        if not (prices > 0).all():
            raise ValueError("prices must be above 0")
        return self._ask(lambda market: market.no_trade_band(prices, step))


class HedgingEnv(_Helpers, SingleFront):
    """Hedging-v0, one env."""


class HedgingVecEnv(_Helpers, VecFront):
    """Hedging-v0, a NumPy batch."""

    _shared_results = frozenset({"optimal_value", "no_trade_band"})


class HedgingTensorEnv(_Helpers, TensorFront):
    """Hedging-v0, a batch of tensors."""
