"""OptimalExecution-v0."""

from typing import Any

from sekai.dynamics._execution import OptimalExecution
from sekai.envs.finance._fronts import MarketFront, SingleFront, TensorFront, VecFront


class _Helpers(MarketFront):
    _market = OptimalExecution
    dynamics: OptimalExecution

    def almgren_chriss_trajectory(self) -> Any:
        """(n_steps + 1,) the optimal holdings in shares, from the whole inventory down to zero."""
        return self._shared(self.dynamics.almgren_chriss_trajectory())

    def almgren_chriss_actions(self) -> Any:
        """(n_steps, 1) the optimal schedule as actions, for every env alike; index it by `elapsed_steps`."""
        return self._shared(self.dynamics.almgren_chriss_actions(), action=True)

    def expected_shortfall(self, trades: Any) -> tuple[Any, Any]:
        """The shortfall's mean and variance, in currency, when `trades` (..., n_steps) shares are sold."""
        mean, variance = self.dynamics.expected_shortfall(self._argument("trades", trades))
        return self._shared(mean), self._shared(variance)


class OptimalExecutionEnv(_Helpers, SingleFront):
    """OptimalExecution-v0, one env."""


class OptimalExecutionVecEnv(_Helpers, VecFront):
    """OptimalExecution-v0, a NumPy batch."""

    _shared_results = frozenset({"almgren_chriss_trajectory", "almgren_chriss_actions", "expected_shortfall"})


class OptimalExecutionTensorEnv(_Helpers, TensorFront):
    """OptimalExecution-v0, a batch of tensors."""
