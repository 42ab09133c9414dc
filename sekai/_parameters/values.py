"""What a user gives in place of a number so that a parameter differs between envs, and where it is given."""

import collections
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sekai.utils import _checks as check


class Varied(check.NotOneValue):
    """A parameter whose value in every env lies from `low` to `high`, each one number or one an asset."""

    low: np.ndarray
    high: np.ndarray

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{name} is read-only; make a new {type(self).__name__} to change it")

    def __truediv__(self, divisor: float) -> "Varied":
        """The same variation in other units, so that a market can show `dt` as `total_time / n_steps`."""
        scaled, divisor = copy.copy(self), check.real("the divisor", divisor, above=0)
        vars(scaled).update({name: np.asarray(values / divisor) for name, values in vars(self).items()})
        return scaled

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __float__(self) -> NoReturn:
        raise ValueError(f"{self!r} stands where one number for all envs is needed")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        self.__float__()


class _Interval(Varied):
    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        name = type(self).__name__
        lows, highs = _numbers(f"the low of {name}", low, 1), _numbers(f"the high of {name}", high, 1)
        if lows.ndim and highs.ndim and len(lows) != len(highs):
            raise ValueError(f"{name} has {len(lows)} values for low, but {len(highs)} for high")
        shape = lows.shape or highs.shape
        vars(self).update(low=np.broadcast_to(lows, shape), high=np.broadcast_to(highs, shape))
        if (self.low > self.high).any():
            raise ValueError(f"low must not exceed high, got {self!r}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({brief(self.low)}, {brief(self.high)})"


class Uniform(_Interval):
    """A parameter that each env draws evenly from `low` to `high`, anew for each episode.

    With two numbers, an env draws one value, which all its assets share. With a bound for each asset, it
    draws a value for each, independently.
    """


class LogUniform(_Interval):
    """As `Uniform`, but even in the logarithm, for a positive parameter whose order of magnitude is open."""

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        super().__init__(low, high)
        check.reals("the low of LogUniform", self.low, above=0)


class PerEnv(Varied):
    """A parameter that env `i` has as `values[i]` in every episode. `values` is (envs,) or (envs, assets)."""

    values: np.ndarray

    def __init__(self, values: ArrayLike) -> None:
        unindexed = values.to_numpy() if isinstance(values, pd.Series) else values  # its index runs over envs
        table = _numbers("the values of PerEnv", unindexed, 2)
        if table.ndim == 0:
            raise ValueError(f"PerEnv takes a sequence with one value for each env, got {values!r}")
        vars(self).update(values=table, low=np.asarray(table.min(0)), high=np.asarray(table.max(0)))

    def __repr__(self) -> str:
        return f"PerEnv({brief(self.values)})"


def lowest(value: object) -> Any:
    """The least that a parameter is in any env."""
    return as_given(value.low) if isinstance(value, Varied) else value


def highest(value: object) -> Any:
    """The most that a parameter is in any env."""
    return as_given(value.high) if isinstance(value, Varied) else value


def checked(validate: Callable[..., Any], name: str, value: object, **limits: Any) -> Any:
    """`validate(name, value, **limits)`. A varied `value` stays as it is, if both its bounds pass."""
    if not isinstance(value, Varied):
        return validate(name, value, **limits)
    for bound in (lowest(value), highest(value)):
        validate(name, bound, **limits)
    return value


def as_given(values: np.ndarray) -> Any:
    """One env's value as a user would pass it: a float, or an array with an entry for each asset."""
    return values if values.ndim else float(values)


def brief(value: object) -> str:
    """The `repr` of a parameter, with only the shape of a long array."""
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= 12 else f"<array {value.shape}>"
    return repr(value)


def _numbers(name: str, values: object, max_ndim: int) -> np.ndarray:
    if hasattr(values, "keys") and not isinstance(values.keys(), pd.RangeIndex):
        raise ValueError(f"{name} cannot be matched to assets by name; give an array in the assets' order")
    check.length(name, values, check.MAX_ENVS)
    check.elements(f"the size of {name}", *getattr(values, "shape", ()), at_most=check.MAX_ELEMENT_SIZE)
    return check.reals(name, values, max_ndim=max_ndim)


def varied_arguments(part: Any) -> dict[str, Varied]:
    """By the argument's name or, where two have the same, by a path such as "model.regimes.0.sigma"."""
    found: dict[Varied, tuple[str, ...]] = {}
    for path, varied in _paths(part, ()):
        found.setdefault(varied, path)
    uses = collections.Counter(path[-1] for path in found.values())
    return {path[-1] if uses[path[-1]] == 1 else ".".join(path): varied for varied, path in found.items()}


def with_values(part: Any, values: Mapping[Varied, Any]) -> Any:
    """A new, validated `part` in which each varied argument is its plain value."""
    if isinstance(part, Varied):
        return values[part]
    if not any(_paths(part, ())):
        return part
    arguments = {name: with_values(value, values) for name, value in _arguments(part).items()}
    return tuple(arguments.values()) if isinstance(part, tuple) else type(part)(**arguments)


def _paths(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Varied]]:
    if isinstance(value, Varied):
        yield path, value
        return
    for name, argument in _arguments(value).items():
        yield from _paths(argument, (*path, name))


def _arguments(value: object) -> dict[str, Any]:
    """What a market, one of its parts or a tuple of parts was made from. Anything else has nothing."""
    if type(value) is tuple:
        return {str(place): item for place, item in enumerate(value)}
    return own_arguments(value) if getattr(type(value), "_holds_parameters", False) else {}


def own_arguments(part: object) -> dict[str, Any]:
    """The attributes of `part` that are named after its constructor's arguments."""
    names = inspect.signature(type(part).__init__).parameters
    return {name: vars(part)[name] for name in names if name in vars(part)}
