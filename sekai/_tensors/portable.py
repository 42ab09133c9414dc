"""Parts whose constants follow an env to its device and dtype."""

import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


def constant(values: Any) -> Tensor:
    """A CPU copy of `values` at full precision, which `Portable.to` later moves and narrows."""
    return torch.from_numpy(np.array(values, order="C"))


class Portable:
    """Holds constant tensors as attributes: directly, in tuples or dicts, or in other portable parts."""

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """A shallow copy with every tensor on `device`, and every floating one in `dtype`."""
        moved = copy.copy(self)
        vars(moved).update({name: _moved(value, device, dtype) for name, value in vars(self).items()})
        return moved


def _moved(value: Any, device: torch.device, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, dtype if value.is_floating_point() else value.dtype)
    if isinstance(value, Portable):
        return value.to(device, dtype)
    if type(value) is tuple:
        return tuple(_moved(item, device, dtype) for item in value)
    if type(value) is dict:
        return {key: _moved(item, device, dtype) for key, item in value.items()}
    return value
