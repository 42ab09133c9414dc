"""SignalTrading-v0."""

from typing import Any

from sekai.dynamics._signal_trading.market import SignalTrading
from sekai.envs.finance._fronts import MarketFront, SingleFront, TensorFront, VecFront


class _Helpers(MarketFront):
    _market = SignalTrading
    dynamics: SignalTrading

    def optimal_action(self) -> Any:
        """The best positions for the current state: (n_assets,), or (num_envs, n_assets) in a batch."""
        market, state = self._current()
        return self._per_env(market.optimal_action(state), action=True)

    def optimal_value(self) -> Any:
        """The expected return of a whole episode of `optimal_action`, which no policy can beat.

        It is out of reach where `max_position` binds, and for a policy that cannot see the signals.
        """
        return self._ask(lambda market: market.optimal_value())


class SignalTradingEnv(_Helpers, SingleFront):
    """SignalTrading-v0, one env."""


class SignalTradingVecEnv(_Helpers, VecFront):
    """SignalTrading-v0, a NumPy batch."""

    _shared_results = frozenset({"optimal_value"})


class SignalTradingTensorEnv(_Helpers, TensorFront):
    """SignalTrading-v0, a batch of tensors."""
