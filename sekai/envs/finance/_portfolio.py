"""Portfolio-v0."""

from typing import Any

import numpy as np

from sekai.dynamics._allocation.portfolio import Portfolio
from sekai.envs.finance._fronts import AllocationVecFront, MarketFront, SingleFront, TensorFront
from sekai.envs.finance._named_actions import Layout, TakesNamedActions
from sekai.errors import InvalidAction


class _Helpers(TakesNamedActions, MarketFront):
    _market = Portfolio
    dynamics: Portfolio

    def _layout(self, rows: int) -> Layout:
        market, count = self.dynamics, self.dynamics.feed.n_assets
        slots = np.tile(np.arange(count), (rows, 1))
        return Layout(tuple(market._asset_names(count)), slots, np.ones((rows, 1)), not market.allow_short)

    def action_to_weights(self, action: Any) -> Any:
        """The target weights (..., n_assets + 1), cash last, of one action or a batch of them."""
        action = self._action_in_order(action, len(action) if getattr(action, "ndim", 1) == 2 else None)
        actions, shape = self._argument("action", action), self.action_space.shape
        if actions.shape[-1:] != shape:
            raise InvalidAction(
                action, self.action_space, f"expected shape {shape}, got {tuple(actions.shape)}"
            )
        if actions.is_cpu and not actions.isfinite().all():
            raise InvalidAction(action, self.action_space, "it is not finite")
        weights = self.dynamics.with_cash(self.dynamics.targets(actions.reshape(-1, *shape)))
        return self._shared(weights.reshape(*actions.shape[:-1], -1))


class PortfolioEnv(_Helpers, SingleFront):
    """Portfolio-v0, one env."""


class PortfolioVecEnv(_Helpers, AllocationVecFront):
    """Portfolio-v0, a NumPy batch."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        if name == "action_to_weights" and (weights := self.action_to_weights(*args, **kwargs)).ndim == 1:
            return [weights.copy() for _ in range(self.num_envs)]
        return super().call(name, *args, **kwargs)


class PortfolioTensorEnv(_Helpers, TensorFront):
    """Portfolio-v0, a batch of tensors."""
