"""Making a market, a model or a cost from arguments of which some are varied.

Its constructor is written for plain numbers. It is run at the corners of the ranges, so that a bound is
validated just as a value is.
"""

import copy
import dataclasses
import functools
import inspect
import itertools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
from torch import Tensor

from sekai._parameters.values import PerEnv, Varied, as_given
from sekai._tensors.portable import constant
from sekai.utils._fingerprint import fingerprint

Build = Callable[[dict[str, Any]], Any]  # from a plain value for each varied argument, to a finished part
Constructor = TypeVar("Constructor", bound=Callable[..., None])


class TakesVaried:
    """A part of which some parameters can be varied: those in `varying`, and those of `_derive_constants`.

    While it runs in a batch, a varied attribute in `varying` is a tensor [N], or [N, k] for k values an env.
    """

    _varied_names: frozenset[str] = frozenset()
    _is_a_market: ClassVar[bool] = False
    _passed_on: ClassVar[tuple[str, ...]] = ()  # what it hands to an inner part as it is, varied or not
    _same_for_all: ClassVar[Mapping[str, str]] = {}  # the parameters that cannot be varied after all, and why

    def _derive_constants(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The tensors that follow from the parameters, by attribute; "a.b" is the attribute b of the part a.

        A subclass names the parameters that it needs. Each comes as a float64 tensor [1] or [A], or as
        [N, 1] or [N, A] if it is varied. This runs at each restart, so it is pure.
        """
        return {}

    def _constant_parameters(self) -> tuple[str, ...]:
        """The names of the arguments of `_derive_constants`."""
        return argument_names(type(self)._derive_constants)

    def _widen_bounds(self, corners: list[Any]) -> None:
        """Make its bounds hold for all `corners`, the parts built at the ends of the ranges, not just one."""


def constant_arguments(part: TakesVaried) -> dict[str, Any]:
    """The arguments of `_derive_constants`: a tensor for each plain parameter, and the others as they are."""
    values = {name: getattr(part, name) for name in part._constant_parameters()}
    return {
        name: value if isinstance(value, Varied | None) else constant(np.atleast_1d(value))
        for name, value in values.items()
    }


@functools.cache
def argument_names(method: Callable[..., Any]) -> tuple[str, ...]:
    """Those after `self`."""
    arguments = list(inspect.signature(method).parameters.values())[1:]
    return tuple(one.name for one in arguments if one.kind is one.POSITIONAL_OR_KEYWORD)


def takes_varied(constructor: Constructor) -> Constructor:
    """Lets the `__init__` of a `TakesVaried` be given varied arguments."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def construct(part: Any, *args: Any, **kwargs: Any) -> None:
        if not any(isinstance(value, Varied) for value in (*args, *kwargs.values())):
            return constructor(part, *args, **kwargs)
        arguments = dict(signature.bind(part, *args, **kwargs).arguments)
        del arguments["self"]

        def build(plain: dict[str, Any]) -> Any:
            corner = copy.copy(part)
            constructor(corner, **arguments | plain)
            return corner

        return _build_varied(part, _varied_among(part, arguments), build)

    return cast(Constructor, construct)


def takes_varied_fields(post_init: Constructor) -> Constructor:
    """The same for the `__post_init__` of a dataclass, which finds its arguments among its attributes."""

    @functools.wraps(post_init)
    def finish(part: Any, *init_only: Any) -> None:
        def build(plain: dict[str, Any]) -> Any:
            corner = copy.copy(part)
            vars(corner).update(plain)
            post_init(corner, *init_only)
            return corner

        if varied := _varied_among(part, vars(part)):
            _build_varied(part, varied, build)
        else:
            post_init(part, *init_only)

    return cast(Constructor, finish)


def _varied_among(part: TakesVaried, arguments: Mapping[str, Any]) -> dict[str, Varied]:
    """The varied arguments that `part` has to deal with itself."""
    own = (name for name in arguments if name not in part._passed_on)
    return {name: arguments[name] for name in own if isinstance(arguments[name], Varied)}


def _build_varied(part: Any, varied: dict[str, Varied], build: Build) -> None:
    """Give `part` its attributes, with a `Varied` of its own under the name of each `varied` argument."""
    for name in varied:
        _require_declared(part, name)
    is_a_users_market = part._is_a_market and not part._is_built_in()
    if is_a_users_market:
        build = _checked_for_a_user(part, varied, build)
    corners = _validated_corners(varied, build)
    if is_a_users_market:
        _require_nothing_derived([*corners, build(_inside(varied))], varied)
    # Copies, so that one Uniform that is given twice makes two draws.
    own = {name: copy.copy(value) for name, value in varied.items()}
    vars(part).update(vars(corners[0]), **own, _varied_names=frozenset(varied))
    part._widen_bounds(corners)


def _require_declared(part: Any, name: str) -> None:
    declared = (*getattr(part, "varying", ()), *part._constant_parameters())
    if name in part._same_for_all:
        raise ValueError(f"{name} cannot differ between envs: {part._same_for_all[name]}")
    argument = inspect.signature(type(part)).parameters.get(name)
    if argument is not None and argument.annotation in (int, "int"):
        raise ValueError(f"{name} cannot differ between envs: it is a whole number, and only real ones can")
    if name not in declared:
        raise ValueError(
            f"{name} cannot differ between envs, unless {type(part).__name__} lists it in `varying`; "
            "a size, a choice or a table is shared by all"
        )


def _validated_corners(varied: dict[str, Varied], build: Build) -> list[Any]:
    """Parts built, and so validated, at plain values that together enclose those of every env."""
    tables = {name: value.values for name, value in varied.items() if isinstance(value, PerEnv)}
    lengths = {name: len(table) for name, table in tables.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"each PerEnv needs one value for each env, but their lengths differ: {lengths}")

    def around(envs: np.ndarray) -> list[Any]:
        ranges = {name: (value.low, value.high) for name, value in varied.items()}
        ranges |= {name: (table[envs].min(0), table[envs].max(0)) for name, table in tables.items()}
        try:
            return [build(corner) for corner in _corners(ranges)]
        except ValueError:
            # The largest alpha and the largest beta of a sweep may be too much together, but never meet.
            if len(envs) <= 1:
                raise
        return [corner for half in np.array_split(envs, 2) for corner in around(half)]

    if not tables:
        return around(np.arange(0))
    # One env for each distinct combination, sorted, so that halving the list narrows the ranges.
    return around(np.unique(np.column_stack([*tables.values()]), axis=0, return_index=True)[1])


def _corners(ranges: dict[str, tuple[np.ndarray, np.ndarray]]) -> Iterator[dict[str, Any]]:
    """Each corner at which at most two arguments are at the other end than the rest.

    Among those, any five arguments meet in all their combinations, and there are few even for many.
    """
    few = [frozenset(names) for count in range(3) for names in itertools.combinations(ranges, count)]
    for at_high in dict.fromkeys([*few, *(frozenset(ranges) - names for names in few)]):
        yield {name: as_given(np.asarray(ends[name in at_high])) for name, ends in ranges.items()}


def _inside(varied: dict[str, Varied]) -> dict[str, Any]:
    """Values of one possible env, off the middle of each range: `1 - rho**2` is equal at both ends of one."""
    return {
        name: as_given(
            np.asarray(one.values[0] if isinstance(one, PerEnv) else 0.7 * one.low + 0.3 * one.high)
        )
        for name, one in varied.items()
    }


def _checked_for_a_user(market: Any, varied: dict[str, Varied], build: Build) -> Build:
    """`build` for a user's market, whose methods get each env's value in place of the one that it stores."""
    defaults = {field.name: field.default for field in dataclasses.fields(market)}
    for name, one in varied.items():
        if one.low.ndim and isinstance(defaults.get(name), numbers.Real):
            raise ValueError(f"{name} is one number for each env, got {one!r}")

    def build_and_check(plain: dict[str, Any]) -> Any:
        built = build(plain)
        for name, given in plain.items():
            if not np.array_equal(np.ravel(stored := getattr(built, name)), np.ravel(given)):
                raise ValueError(
                    f"{name} cannot differ between envs, as {type(market).__name__} turns {given} into "
                    f"{stored}. Store it as it is given, and convert it in a property"
                )
        return built

    return build_and_check


def _require_nothing_derived(markets: list[Any], varied: dict[str, Varied]) -> None:
    """What a user's constructor computes from a varied parameter would be right for one env only."""
    first, *others = markets
    for name, value in vars(first).items():
        if name not in varied and any(_differ(value, vars(other).get(name)) for other in others):
            raise ValueError(
                f"{' and '.join(varied)} cannot differ between envs, as {type(first).__name__} then needs "
                f"another {name} for each. If {name} sizes nothing, make it a property"
            )


def _differ(first: Any, second: Any) -> bool:
    if inspect.isroutine(first) or isinstance(first, functools.partial):
        return first != second  # one that was made in the constructor holds on to that one's values
    return first is not second and fingerprint(first) != fingerprint(second)
