"""LimitOrderBook-v0 in batches, on the tensor book."""

from typing import Any

import numpy as np

from sekai.dynamics import Dynamics
from sekai.dynamics._competing_traders import CompetingTraders
from sekai.dynamics._order_book import LimitOrderBook
from sekai.envs.finance._fronts import MarketFront, TensorFront, VecFront
from sekai.envs.finance._order_book import for_one_trader


class _Helpers(MarketFront):
    _market = LimitOrderBook


class LimitOrderBookVecEnv(_Helpers, VecFront):
    """LimitOrderBook-v0, a NumPy batch."""

    def action_mask(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An int8 mask (num_envs, choices) for each part of the action."""
        return self._action_mask()

    def _new_market(self, *history: Any, **parameters: Any) -> Dynamics:
        return for_one_trader(*history, **parameters)


class LimitOrderBookTensorEnv(_Helpers, TensorFront):
    """LimitOrderBook-v0, a batch of tensors.

    With `n_agents`, that many traders share each book. `decision_intervals`, `jitter` and `tie_break` are
    then as in `LimitOrderBookMarket`.
    """

    def _new_market(self, *history: Any, **parameters: Any) -> Dynamics:
        make: Any = for_one_trader if parameters.get("n_agents") is None else CompetingTraders
        return make(*history, **parameters)
