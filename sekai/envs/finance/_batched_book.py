"""LimitOrderBook-v0 in batches, on the tensor book."""

from sekai.dynamics._order_book import LimitOrderBook
from sekai.envs.finance._fronts import MarketFront, TensorFront, VecFront


class _Helpers(MarketFront):
    _market = LimitOrderBook


class LimitOrderBookVecEnv(_Helpers, VecFront):
    """LimitOrderBook-v0, a NumPy batch."""


class LimitOrderBookTensorEnv(_Helpers, TensorFront):
    """LimitOrderBook-v0, a batch of tensors."""
