"""LimitOrderBook-v0 in batches, on the tensor book."""

import numpy as np

from sekai.dynamics._order_book import LimitOrderBook
from sekai.envs.finance._fronts import MarketFront, TensorFront, VecFront


class _Helpers(MarketFront):
    _market = LimitOrderBook


class LimitOrderBookVecEnv(_Helpers, VecFront):
    """LimitOrderBook-v0, a NumPy batch."""

    def action_mask(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An int8 mask (num_envs, choices) for each part of the action."""
        return self._action_mask()


class LimitOrderBookTensorEnv(_Helpers, TensorFront):
    """LimitOrderBook-v0, a batch of tensors."""
