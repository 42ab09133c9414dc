"""Trading-v0, Portfolio-v0 and Market-v0."""

from typing import Any

import numpy as np
from torch import Tensor

from sekai.dynamics._allocation.market import Market
from sekai.dynamics._allocation.portfolio import Portfolio
from sekai.dynamics._allocation.trading import Trading
from sekai.envs.finance._fronts import AllocationVecFront, MarketFront, SingleFront, TensorFront
from sekai.envs.finance._named_actions import ActionLayout, TakesNamedActions
from sekai.errors import InvalidAction


class _TradingHelpers(MarketFront):
    _market = Trading


class TradingEnv(_TradingHelpers, SingleFront):
    """Trading-v0, one env."""


class TradingVecEnv(_TradingHelpers, AllocationVecFront):
    """Trading-v0, a NumPy batch."""


class TradingTensorEnv(_TradingHelpers, TensorFront):
    """Trading-v0, a batch of tensors."""


class _PortfolioHelpers(TakesNamedActions, MarketFront):
    _market = Portfolio
    dynamics: Portfolio

    def _layout(self, rows: int) -> ActionLayout:
        market, count = self.dynamics, self.dynamics.feed.n_assets
        slots = np.full((rows, count), np.arange(count))
        return ActionLayout(
            tuple(market._asset_names(count)), slots, np.ones((rows, 1)), not market.allow_short
        )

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


class PortfolioEnv(_PortfolioHelpers, SingleFront):
    """Portfolio-v0, one env."""


class PortfolioVecEnv(_PortfolioHelpers, AllocationVecFront):
    """Portfolio-v0, a NumPy batch."""

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        if name == "action_to_weights" and (weights := self.action_to_weights(*args, **kwargs)).ndim == 1:
            return [weights.copy() for _ in range(self.num_envs)]
        return super().call(name, *args, **kwargs)


class PortfolioTensorEnv(_PortfolioHelpers, TensorFront):
    """Portfolio-v0, a batch of tensors."""


class _MarketHelpers(TakesNamedActions, MarketFront):
    _market = Market
    dynamics: Market

    def _slot_indices(self) -> Tensor:
        market, state = self._current()
        return market.slot_assets(state)

    def _layout(self, rows: int) -> ActionLayout:
        market, state = self._current()
        slots = market.slot_assets(state).masked_fill(~market.tradable(state), -1)
        room = market.room(state).detach().double()
        names = tuple(self.dynamics._asset_names(market.n_assets))
        return ActionLayout(names, slots.cpu().numpy(), room.cpu().numpy(), not market.allow_short)

    def _slot_names(self) -> list[tuple[str | None, ...]]:
        names = (*self.dynamics.assets, None)
        return [tuple(names[asset] for asset in row) for row in self._slot_indices().tolist()]


class MarketEnv(_MarketHelpers, SingleFront):
    """Market-v0, one env."""

    @property
    def slot_assets(self) -> tuple[str | None, ...]:
        """The name of each slot's asset; None for an empty slot."""
        return self._slot_names()[0]

    def action_mask(self) -> np.ndarray:
        """int8, shaped like an action: 1 for the slots that are tradable now, and for cash."""
        return self._action_mask()


class MarketVecEnv(_MarketHelpers, AllocationVecFront):
    """Market-v0, a NumPy batch."""

    @property
    def slot_assets(self) -> list[tuple[str | None, ...]]:
        """For each sub-env, the name of each slot's asset; None for an empty slot."""
        return self._slot_names()

    def action_mask(self) -> np.ndarray:
        """int8, shaped like a batch of actions: 1 for the slots that are tradable now, and for cash."""
        return self._action_mask()


class MarketTensorEnv(_MarketHelpers, TensorFront):
    """Market-v0, a batch of tensors."""

    @property
    def slot_assets(self) -> Any:
        """[N, max_assets] int64: each slot's index into `assets`; -1 for an empty slot."""
        return self._per_env(self._slot_indices())
