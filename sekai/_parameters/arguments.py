"""The varied arguments of a market, also those of its model and costs: their names, and plain values."""

import collections
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from sekai._parameters.values import Varied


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


def _paths(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Varied]]:
    if isinstance(value, Varied):
        yield path, value
        return
    for name, argument in _arguments(value).items():
        yield from _paths(argument, (*path, name))


def _arguments(value: Any) -> dict[str, Any]:
    """What a market, one of its parts or a tuple of parts was made from. Anything else has nothing."""
    if type(value) is tuple:
        return {str(place): item for place, item in enumerate(value)}
    if not getattr(type(value), "_holds_parameters", False):
        return {}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    names = inspect.signature(type(value).__init__).parameters
    return {name: vars(value)[name] for name in names if name in vars(value)}
