"""MarketMaking-v0."""

from typing import Any

from sekai.dynamics._market_making import MarketMaking
from sekai.envs.finance._fronts import MarketFront, SingleFront, TensorFront, VecFront


class _Helpers(MarketFront):
    _market = MarketMaking
    dynamics: MarketMaking

    @property
    def wealth(self) -> Any:
        """Cash plus the inventory at the mid price, for each env."""
        return self._per_env(self._current()[1].wealth)

    @property
    def time_remaining(self) -> Any:
        """The time left in each env's session, in the units of `total_time`."""
        market, state = self._current()
        return self._per_env(market.time_remaining(state))

    def fill_probability(self, offset: Any) -> Any:
        """The chance that a quote `offset` away from the mid is filled within a step; any shape."""
        offsets = self._argument("offset", offset)
        if offsets.is_cpu and offsets.isnan().any():
            raise ValueError("offset must not be NaN")
        return self._shared(self.dynamics.fill_probability(offsets))

    def avellaneda_stoikov_action(self) -> Any:
        """The closed-form bid and ask distances for the current state: (2,), or (num_envs, 2) in a batch."""
        market, state = self._current()
        return self._per_env(market.avellaneda_stoikov_action(state), action=True)


class MarketMakingEnv(_Helpers, SingleFront):
    """MarketMaking-v0, one env."""


class MarketMakingVecEnv(_Helpers, VecFront):
    """MarketMaking-v0, a NumPy batch."""

    _shared_results = frozenset({"fill_probability"})


class MarketMakingTensorEnv(_Helpers, TensorFront):
    """MarketMaking-v0, a batch of tensors."""
