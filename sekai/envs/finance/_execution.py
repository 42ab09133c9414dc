"""OptimalExecution-v0."""

from typing import Any

from sekai.dynamics._execution import OptimalExecution
from sekai.envs.finance._fronts import MarketFront, SingleFront, TensorFront, VecFront


class _Helpers(MarketFront):
    _market = OptimalExecution
    dynamics: OptimalExecution

    def almgren_chriss_trajectory(self) -> Any:
        """(n_steps + 1,) the optimal holdings in shares, from the whole inventory down to zero."""
        return self._ask(lambda market: market.almgren_chriss_trajectory())

    def almgren_chriss_actions(self) -> Any:
        """(n_steps, 1) the optimal schedule as actions, for every env alike; index it by `elapsed_steps`."""
        return self._ask(lambda market: market.almgren_chriss_actions(), action=True)

    def optimal_action(self) -> Any:
        """The Almgren-Chriss action for the current step: (1,), or (num_envs, 1) in a batch."""
        market, state = self._current()
        return self._per_env(market.optimal_action(state), action=True)

    def optimal_value(self) -> Any:
        """The expected return of a whole episode of `optimal_action`, in basis points."""
        return self._ask(lambda market: market.optimal_value())

    def expected_shortfall(self, trades: Any) -> tuple[Any, Any]:
        """The shortfall's mean and variance, in currency, when `trades` (..., n_steps) shares are sold."""
        schedule = self._argument("trades", trades)
        return self._ask(lambda market: market.expected_shortfall(schedule))


class OptimalExecutionEnv(_Helpers, SingleFront):
    """OptimalExecution-v0, one env."""


class OptimalExecutionVecEnv(_Helpers, VecFront):
    """OptimalExecution-v0, a NumPy batch."""

    _shared_results = frozenset(
        {"almgren_chriss_trajectory", "almgren_chriss_actions", "expected_shortfall", "optimal_value"}
    )


class OptimalExecutionTensorEnv(_Helpers, TensorFront):
    """OptimalExecution-v0, a batch of tensors."""
