"""Market-v0."""

from typing import Any

import numpy as np
from torch import Tensor

from sekai.dynamics._allocation.market import Market
from sekai.envs.finance._fronts import AllocationVecFront, MarketFront, SingleFront, TensorFront
from sekai.envs.finance._named_actions import Layout, TakesNamedActions


class _Helpers(TakesNamedActions, MarketFront):
    _market = Market
    dynamics: Market

    def _slot_indices(self) -> Tensor:
        market, state = self._current()
        return market.slot_assets(state)

    def _layout(self, rows: int) -> Layout:
        market, state = self._current()
        slots = market.slot_assets(state).masked_fill(~market.tradable(state), -1)
        room = market.room(state).detach().double()
        names = tuple(self.dynamics._asset_names(market.n_assets))
        return Layout(names, slots.cpu().numpy(), room.cpu().numpy(), not market.allow_short)

    def _slot_names(self) -> list[tuple[str | None, ...]]:
        names = (*self.dynamics.assets, None)
        return [tuple(names[asset] for asset in row) for row in self._slot_indices().tolist()]


class MarketEnv(_Helpers, SingleFront):
    """Market-v0, one env."""

    @property
    def slot_assets(self) -> tuple[str | None, ...]:
        """The name of each slot's asset; None for an empty slot."""
        return self._slot_names()[0]

    def action_mask(self) -> np.ndarray:
        """int8, shaped like an action: 1 for the slots that are tradable now, and for cash."""
        return self._action_mask()


class MarketVecEnv(_Helpers, AllocationVecFront):
    """Market-v0, a NumPy batch."""

    @property
    def slot_assets(self) -> list[tuple[str | None, ...]]:
        """For each sub-env, the name of each slot's asset; None for an empty slot."""
        return self._slot_names()

    def action_mask(self) -> np.ndarray:
        """int8, shaped like a batch of actions: 1 for the slots that are tradable now, and for cash."""
        return self._action_mask()


class MarketTensorEnv(_Helpers, TensorFront):
    """Market-v0, a batch of tensors."""

    @property
    def slot_assets(self) -> Any:
        """[N, max_assets] int64: each slot's index into `assets`; -1 for an empty slot."""
        return self._per_env(self._slot_indices())
