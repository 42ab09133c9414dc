"""Constructors for the public classes, which take their market's parameters as keywords."""

import inspect
from typing import Any, ClassVar

from sekai._engine.front import Front
from sekai._tensors.portable import is_built_in
from sekai.dynamics import Dynamics
from sekai.single import DynamicsEnv
from sekai.tensor import DynamicsTensorEnv
from sekai.utils import _checks as check
from sekai.utils._planned import planning_batch
from sekai.vector import DynamicsVecEnv


class MarketFront(Front):
    """The base of a market's helpers, which names its dynamics in `_market`."""

    _market: ClassVar[type[Dynamics]]
    _front: ClassVar[type]

    def __init_subclass__(cls) -> None:
        """Give each public class the full signature, for `help` and for editors."""
        super().__init_subclass__()
        if not is_built_in(cls):
            if "__init__" in vars(cls):  # a user's constructor has its own
                cls.__signature__ = None  # type: ignore[attr-defined]
        elif hasattr(cls, "_market") and hasattr(cls, "_front"):
            own = [*inspect.signature(cls._front).parameters.values()][1:]
            merged = sorted([*own, *inspect.signature(cls._market).parameters.values()], key=lambda p: p.kind)
            cls.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
            cls.__doc__ = f"{cls.__doc__}\n\n{cls._market.__doc__}"


class HasOptimum(MarketFront):
    """The helpers of a market whose best policy is known."""

    def optimal_action(self) -> Any:
        """The best action for the current state, or in a batch one for each env."""
        market, state = self._current()
        return self._per_env(market.optimal_action(state), action=True)

    def optimal_value(self) -> Any:
        """The expected return of a whole episode of `optimal_action`, which no policy can beat."""
        return self._query_market(lambda market: market.optimal_value())


class _BatchFront(MarketFront):
    def __init__(self, num_envs: int, *history: Any, **keywords: Any) -> None:
        names = inspect.signature(self._front).parameters
        own = {name: keywords.pop(name) for name in names if name in keywords}
        with planning_batch(check.count("num_envs", num_envs, at_most=check.MAX_ENVS)):
            market = self._new_market(*history, **keywords)
        super().__init__(market, num_envs, **own)  # type: ignore[call-arg]

    def _new_market(self, *history: Any, **parameters: Any) -> Dynamics:
        return self._market(*history, **parameters)


class SingleFront(MarketFront, DynamicsEnv):
    _front = DynamicsEnv

    def __init__(self, *history: Any, compile: bool | None = None, **parameters: Any) -> None:
        super().__init__(self._market(*history, **parameters), compile=compile)


class VecFront(_BatchFront, DynamicsVecEnv):
    _front = DynamicsVecEnv


class AllocationVecFront(VecFront):
    def __setattr__(self, name: str, value: object) -> None:
        if name == "transaction_cost":
            raise AttributeError("transaction_cost is read-only on a native vector env; set cost_model")
        super().__setattr__(name, value)


class TensorFront(_BatchFront, DynamicsTensorEnv):
    _front = DynamicsTensorEnv
