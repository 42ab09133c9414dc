"""For functions that users call directly: numbers or arrays in as tensors, and results back in kind."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_floats(name: str, values: object) -> Tensor:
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
