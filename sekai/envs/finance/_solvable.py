"""OptimalExecution-v0, Hedging-v0 and SignalTrading-v0."""

from typing import Any

from sekai.dynamics._execution import OptimalExecution
from sekai.dynamics._hedging.market import Hedging
from sekai.dynamics._signal_trading.market import SignalTrading
from sekai.envs.finance._fronts import HasOptimum, SingleFront, TensorFront, VecFront
from sekai.utils import _checks as check


class _ExecutionHelpers(HasOptimum):
    _market = OptimalExecution
    dynamics: OptimalExecution

    def almgren_chriss_trajectory(self) -> Any:
        """(n_steps + 1,) the optimal holdings in shares, from the whole inventory down to zero."""
        return self._query_market(lambda market: market.almgren_chriss_trajectory())

    def almgren_chriss_actions(self) -> Any:
        """(n_steps, 1) the optimal schedule as actions, for every env alike; index it by `elapsed_steps`."""
        return self._query_market(lambda market: market.almgren_chriss_actions(), action=True)

    def expected_shortfall(self, trades: Any) -> tuple[Any, Any]:
        """The shortfall's mean and variance, in currency, when `trades` (..., n_steps) shares are sold."""
        schedule = self._argument("trades", trades)
        return self._query_market(lambda market: market.expected_shortfall(schedule))


class OptimalExecutionEnv(_ExecutionHelpers, SingleFront):
    """OptimalExecution-v0, one env."""


class OptimalExecutionVecEnv(_ExecutionHelpers, VecFront):
    """OptimalExecution-v0, a NumPy batch."""

    _shared_results = frozenset(
        {"almgren_chriss_trajectory", "almgren_chriss_actions", "expected_shortfall", "optimal_value"}
    )


class OptimalExecutionTensorEnv(_ExecutionHelpers, TensorFront):
    """OptimalExecution-v0, a batch of tensors."""


class _HedgingHelpers(HasOptimum):
    _market = Hedging
    dynamics: Hedging

    def no_trade_band(self, prices: Any, step: int = 0) -> Any:
        """(..., 2) the lowest and the highest holding that the optimum leaves alone at `prices` (...).

        `step` is the number of steps already taken.
        """
        prices, step = self._argument("prices", prices), check.count("step", step, at_least=0)
        if step >= self.dynamics.n_steps:
            raise ValueError(f"step must be below n_steps = {self.dynamics.n_steps}, got {step}")
        if not (prices > 0).all():
            raise ValueError("prices must be above 0")
        return self._query_market(lambda market: market.no_trade_band(prices, step))


class HedgingEnv(_HedgingHelpers, SingleFront):
    """Hedging-v0, one env."""


class HedgingVecEnv(_HedgingHelpers, VecFront):
    """Hedging-v0, a NumPy batch."""

    _shared_results = frozenset({"optimal_value", "no_trade_band"})


class HedgingTensorEnv(_HedgingHelpers, TensorFront):
    """Hedging-v0, a batch of tensors."""


class _SignalHelpers(HasOptimum):
    _market = SignalTrading
    dynamics: SignalTrading


class SignalTradingEnv(_SignalHelpers, SingleFront):
    """SignalTrading-v0, one env."""


class SignalTradingVecEnv(_SignalHelpers, VecFront):
    """SignalTrading-v0, a NumPy batch."""

    _shared_results = frozenset({"optimal_value"})


class SignalTradingTensorEnv(_SignalHelpers, TensorFront):
    """SignalTrading-v0, a batch of tensors."""
