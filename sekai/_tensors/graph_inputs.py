"""Turning the numbers that parts hold into inputs of a graph, so that a new value needs no new graph."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sekai._tensors.internals import Unavailable
from sekai._tensors.portable import Hidden, Portable, map_attributes, parts_in

_NUMBERS = {int: torch.int64, float: torch.float64}
_CHOICES = (bool, int, str, type(None), torch.dtype, torch.device)


def tensors_in(parts: Any, device: torch.device | str = "cpu") -> list[Tensor]:
    """The tensors that `parts` hold, and a tensor without axes for each of their varying numbers.

    That is as wide as a Python number, and takes the dtype of a floating tensor that it meets.
    """
    tensors = []

    def note(value: object, varies: bool) -> None:
        if varies and type(value) is int and abs(value) >= 2**63:
            raise Unavailable(f"a built step cannot hold the whole number {value:.3g}")
        if isinstance(value, Tensor):
            tensors.append(value)
        elif varies and type(value) in _NUMBERS:
            tensors.append(torch.tensor(value, dtype=_NUMBERS[type(value)], device=device))

    map_attributes(note, parts)
    return tensors


def with_tensors(parts: Any, tensors: Iterable[Tensor]) -> Any:
    """A copy of `parts` that holds `tensors`, which are like those of `tensors_in`.

    A graph that is traced from built-in parts then depends only on those and on what `structure` describes.
    """
    rest = iter(tensors)

    def replaced(value: object, varies: bool) -> Any:
        return next(rest) if isinstance(value, Tensor) or (varies and type(value) in _NUMBERS) else value

    return map_attributes(replaced, _outline(parts) if _are_built_in(parts) else parts)


def _outline(parts: Any) -> Any:
    """A copy of `parts` with only tensors, varying numbers, sizes and choices; all else is hidden."""

    def kept(value: object, varies: bool) -> Any:
        if isinstance(value, Tensor) or value is None:
            return value
        shapes_the_graph = isinstance(value, (*_CHOICES, frozenset)) and not varies
        return value if shapes_the_graph or (varies and type(value) in _NUMBERS) else Hidden()

    return map_attributes(kept, parts)


def _are_built_in(parts: Any) -> bool:
    return all(part.pure is True and part._is_built_in() for part in parts_in(parts))


def structure(parts: Any) -> str | None:
    """Text that is equal for parts that give the same graphs. None if one of them is a user's."""
    if not _are_built_in(parts):
        return None

    def described(value: object, varies: bool) -> str:
        if isinstance(value, Tensor):
            return f"{value.dtype}{list(value.shape[1:] if varies else value.shape)}"
        if varies:
            return type(value).__name__
        return repr(sorted(value) if isinstance(value, frozenset) else value)

    return _spelled(map_attributes(described, _outline(parts)))


def _spelled(value: Any) -> str:
    if isinstance(value, Portable):
        return f"{type(value).__module__}.{type(value).__qualname__}{_spelled(vars(value))}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_spelled(item)}" for key, item in value.items()) + "}"
    return f"({', '.join(map(_spelled, value))})" if isinstance(value, tuple) else value
