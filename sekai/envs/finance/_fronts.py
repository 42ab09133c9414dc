"""Constructors for the public classes, which take their market's parameters as keywords."""

import inspect
from typing import Any, ClassVar

from sekai._engine.front import Front
from sekai.dynamics import Dynamics
from sekai.single import DynamicsEnv
from sekai.tensor import DynamicsTensorEnv
from sekai.vector import DynamicsVecEnv


class MarketFront(Front):
    """The base of a market's helpers, which names its dynamics in `_market`."""

    _market: ClassVar[type[Dynamics]]
    _front: ClassVar[type]

    def __init_subclass__(cls) -> None:
        """Give each public class the full signature, for `help` and for editors."""
        if hasattr(cls, "_market") and hasattr(cls, "_front"):
            own = [*inspect.signature(cls._front).parameters.values()][1:]
            merged = sorted([*own, *inspect.signature(cls._market).parameters.values()], key=lambda p: p.kind)
            cls.__signature__ = inspect.Signature(merged)  # type: ignore[attr-defined]
            cls.__doc__ = f"{cls.__doc__}\n\n{cls._market.__doc__}"


def _sort_keywords(front: type, keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """(the front's keywords, the market's)."""
    names = inspect.signature(front).parameters
    own = {name: value for name, value in keywords.items() if name in names}
    return own, {name: value for name, value in keywords.items() if name not in names}


class SingleFront(MarketFront, DynamicsEnv):
    _front = DynamicsEnv

    def __init__(self, *history: Any, **parameters: Any) -> None:
        super().__init__(self._market(*history, **parameters))


class VecFront(MarketFront, DynamicsVecEnv):
    _front = DynamicsVecEnv

    def __init__(self, num_envs: int, *history: Any, **keywords: Any) -> None:
        own, parameters = _sort_keywords(self._front, keywords)
        super().__init__(self._market(*history, **parameters), num_envs, **own)


class AllocationVecFront(VecFront):
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "transaction_cost":
            raise AttributeError("transaction_cost is read-only on a native vector env; set cost_model")
        super().__setattr__(name, value)


class TensorFront(MarketFront, DynamicsTensorEnv):
    _front = DynamicsTensorEnv

    def __init__(self, num_envs: int, *history: Any, **keywords: Any) -> None:
        own, parameters = _sort_keywords(self._front, keywords)
        super().__init__(self._market(*history, **parameters), num_envs, **own)
