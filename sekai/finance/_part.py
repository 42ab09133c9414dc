"""What models, costs, rewards and samplers have in common."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.portable import is_built_in


class Part:
    """A piece of a market. The attributes that are named after its constructor's arguments describe it."""

    _holds_parameters = True

    def _identity(self) -> dict[str, Any]:
        arguments = inspect.signature(type(self).__init__).parameters
        return {name: vars(self)[name] for name in arguments if name in vars(self)}

    def __setattr__(self, name: str, value: Any) -> None:
        # Envs run on what was derived from the arguments, so a change would be ignored or half obeyed.
        is_set = not name.startswith("_") and name in vars(self)
        if is_set and is_built_in(type(self)) and name in self._identity():
            raise AttributeError(f"{name} is read-only; make a new {type(self).__name__} to change it")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={_brief(value)}" for name, value in self._identity().items())
        return f"{type(self).__name__}({shown})"


def as_floats(name: str, values: Any) -> Tensor:
    """An argument of a part that is called directly: a floating tensor as it is, anything else in float64."""
    if isinstance(values, Tensor):
        return values if values.is_floating_point() else values.double()
    try:
        return torch.from_numpy(np.asarray(values).astype(np.float64, casting="same_kind"))
    except (TypeError, ValueError):
        raise ValueError(f"{name} must hold numbers, got {values!r:.80}") from None


def in_kind(result: Tensor, argument: Any) -> Any:
    """`result` as a tensor if `argument` was one, and else as an array or a float."""
    if isinstance(argument, Tensor):
        return result
    return result.numpy().copy() if result.ndim else result.item()


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return repr(value.tolist()) if value.size <= 12 else f"<array {value.shape}>"
    return repr(value)
