"""The objects that pure functions belong to, such as a market, a model or a cost, and their constants."""

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.built_in import is_built_in


def constant(values: object) -> Tensor:
    """A CPU copy of `values` at full precision, which `Portable.to` later moves and narrows."""
    return torch.from_numpy(np.array(values, order="C"))


def is_number(value: object, number: float) -> bool:
    """Whether a varying `value` is known to equal `number`, so that arithmetic with it can be skipped."""
    return not isinstance(value, Tensor) and value == number


def filled(like: Tensor, value: Any) -> Tensor:
    """`torch.full_like` for a varying `value`."""
    return torch.zeros_like(like) + value if isinstance(value, Tensor) else torch.full_like(like, value)


def filled_column(like: Tensor, value: object) -> Tensor:
    """[N, 1] a varying `value`, in the dtype of `like` [N, A]. Unlike `as_column`, it is always a tensor."""
    return filled(like[:, 0], value)[:, None]


def as_column(value: object) -> Any:
    """A varying `value` that broadcasts against [N, A], also where it is a tensor [N] of each env's own."""
    return value[:, None] if isinstance(value, Tensor) and value.ndim == 1 else value


class Portable:
    """Holds constant tensors as attributes: directly, in tuples or dicts, or in other portable parts."""

    # Whether its methods depend only on their arguments and on attributes that never change.
    pure: bool = True
    # The attributes of a built-in part whose values shape no graph. A kernel takes such a number as an
    # input, so the methods then see a tensor in its place. A tensor that is named here may have any length.
    # Where a market's envs each have their own value of such a parameter, that tensor is [N].
    varying: ClassVar[tuple[str, ...]] = ()
    # What a built-in part keeps only to show it, such as an argument that its constants were made from.
    _unused_in_graphs: ClassVar[tuple[str, ...]] = ()

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """A shallow copy with every tensor on `device`, and every floating one in `dtype`."""
        moved = copy.copy(self)
        vars(moved).update({name: _moved(value, device, dtype) for name, value in vars(self).items()})
        return moved

    def _is_built_in(self) -> bool:
        return is_built_in(type(self))


class Hidden:
    """Stands for a value that a graph must not depend on. Any use of it fails."""

    def __bool__(self) -> bool:
        raise TypeError("a graph reads an attribute that is neither varying, a size nor a choice")

    def __repr__(self) -> str:
        return "hidden"


class DeclaresPurity:
    """For a class that users subclass: each subclass is impure unless its own body says `pure = True`.

    The promise is not inherited, since a subclass can add a method that reads outside state.
    """

    pure: bool = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.pure = declared = vars(cls).get("pure", False)
        means_something_else = callable(declared) or "pure" in inspect.get_annotations(cls)
        if not (isinstance(declared, bool | property) or means_something_else):
            raise TypeError(f"{cls.__name__}.pure must be True or False, got {declared!r:.80}")


def parts_in(value: object) -> Iterator[Portable]:
    """Every portable part that `value` is or holds."""
    if isinstance(value, Portable):
        yield value
        value = vars(value)
    if isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from parts_in(item)


def is_pure(value: object) -> bool:
    """Whether every part in `value` has declared itself pure."""
    return all(part.pure is True for part in parts_in(value))


def map_attributes(function: Callable[[Any, bool], Any], value: object, varies: bool = False) -> Any:
    """A copy of the parts in `value` with `function(item, whether it is varying)` for all that they hold.

    An impure part is left as it is. A user's numbers never count as varying: a tensor in the place of one
    would change the dtype of a formula such as `(trade != 0) * self.fee`.
    """
    if isinstance(value, Portable):
        if value.pure is not True:
            return value
        mapped, is_built_in = copy.copy(value), value._is_built_in()
        for name, item in vars(value).items():
            if name in value._unused_in_graphs and is_built_in:
                item = Hidden()
            vars(mapped)[name] = map_attributes(function, item, is_built_in and name in value.varying)
        return mapped
    if type(value) is dict:
        return {key: map_attributes(function, item, varies) for key, item in value.items()}
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return tuple.__new__(type(value), [map_attributes(function, item, varies) for item in value])
    return function(value, varies)


def _moved(value: object, device: torch.device, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, dtype if value.is_floating_point() else value.dtype)
    if isinstance(value, Portable):
        return value.to(device, dtype)
    if type(value) is tuple:
        return tuple(_moved(item, device, dtype) for item in value)
    if type(value) is dict:
        return {key: _moved(item, device, dtype) for key, item in value.items()}
    return value
