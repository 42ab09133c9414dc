"""Turning the numbers that parts hold into inputs of a graph, so that a new value needs no new graph."""

from typing import Any

import torch
from torch import Tensor

from sekai._tensors.internals import Unavailable
from sekai._tensors.portable import Hidden, Portable, map_attributes, parts_in

_NUMBERS = {int: torch.int64, float: torch.float64}
_CHOICES = (bool, int, str, type(None), torch.dtype, torch.device)


def as_input(value: Any, varies: bool, device: torch.device | str = "cpu") -> Any:
    """A varying number as a tensor without axes, and anything else as it is.

    It is as wide as a Python number, and like one it takes the dtype of the tensor that it meets.
    """
    if not varies or type(value) not in _NUMBERS:
        return value
    if type(value) is int and abs(value) >= 2**63:
        raise Unavailable(f"a compiled step cannot hold the whole number {value:.3g}")
    return torch.tensor(value, dtype=_NUMBERS[type(value)], device=device)


def with_inputs(parts: Any, device: torch.device) -> Any:
    """A copy of `parts` in which every varying number is a tensor on `device`."""
    return map_attributes(lambda value, varies: as_input(value, varies, device), parts)


def outline(parts: Any) -> Any:
    """A copy of `parts` with only tensors, varying numbers, sizes and choices; all else is hidden.

    A graph that is traced from it depends on nothing but its inputs and what `structure` describes.
    """

    def kept(value: Any, varies: bool) -> Any:
        if isinstance(value, Tensor) or value is None:
            return value
        shapes_the_graph = isinstance(value, (*_CHOICES, frozenset)) and not varies
        return value if shapes_the_graph or (varies and type(value) in _NUMBERS) else Hidden()

    return map_attributes(kept, parts)


class Constants:
    """The tensors and varying numbers of `parts`, packed into few tensors, as each input costs time.

    `flat` has one vector for each dtype, and `tables` has the tensors whose length varies; `packed` has
    both. `structure` is that of the parts.
    """

    def __init__(self, parts: Any) -> None:
        self.structure = structure(parts)
        self._parts = parts if self.structure is None else outline(parts)
        pieces: dict[torch.dtype, list[Tensor]] = {}
        self.tables: list[Tensor] = []

        def note(value: Any, varies: bool) -> None:
            if varies and isinstance(value, Tensor):
                self.tables.append(value.contiguous())
            elif isinstance(tensor := as_input(value, varies), Tensor):
                pieces.setdefault(tensor.dtype, []).append(tensor.detach().reshape(-1))

        map_attributes(note, self._parts)
        self.flat = [torch.cat(alike) for alike in pieces.values()]
        self.packed = self.flat + self.tables

    def unpacked(self, packed: list[Tensor]) -> Any:
        """The parts, holding the values in `packed`, which is like the attribute of that name."""
        vectors = {vector.dtype: vector for vector in packed[: len(self.flat)]}
        tables, used = iter(packed[len(self.flat) :]), dict.fromkeys(vectors, 0)

        def view(value: Any, varies: bool) -> Any:
            if varies and isinstance(value, Tensor):
                return next(tables)
            if isinstance(value, Tensor):
                dtype, shape = value.dtype, value.shape
            elif varies and type(value) in _NUMBERS:
                dtype, shape = _NUMBERS[type(value)], torch.Size()
            else:
                return value
            start, used[dtype] = used[dtype], used[dtype] + shape.numel()
            # A copy, as a loop in a graph refuses inputs that share memory. The compiler drops it.
            return vectors[dtype][start : used[dtype]].reshape(shape).clone()

        return map_attributes(view, self._parts)


def structure(parts: Any) -> str | None:
    """Text that is equal for parts that give the same graphs. None if one of them is a user's."""
    if not all(part.pure is True and part._is_built_in() for part in parts_in(parts)):
        return None

    def described(value: Any, varies: bool) -> str:
        if isinstance(value, Tensor):
            return f"{value.dtype}{list(value.shape[1:] if varies else value.shape)}"
        if varies:
            return type(value).__name__
        return repr(sorted(value) if isinstance(value, frozenset) else value)

    return _spelled(map_attributes(described, outline(parts)))


def _spelled(value: Any) -> str:
    if isinstance(value, Portable):
        return f"{type(value).__module__}.{type(value).__qualname__}{_spelled(vars(value))}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_spelled(item)}" for key, item in value.items()) + "}"
    return f"({', '.join(map(_spelled, value))})" if isinstance(value, tuple) else value
