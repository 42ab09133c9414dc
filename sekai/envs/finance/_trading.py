"""Trading-v0."""

from sekai.dynamics._allocation.trading import Trading
from sekai.envs.finance._fronts import AllocationVecFront, MarketFront, SingleFront, TensorFront


class _Helpers(MarketFront):
    _market = Trading


class TradingEnv(_Helpers, SingleFront):
    """Trading-v0, one env."""


class TradingVecEnv(_Helpers, AllocationVecFront):
    """Trading-v0, a NumPy batch."""


class TradingTensorEnv(_Helpers, TensorFront):
    """Trading-v0, a batch of tensors."""
