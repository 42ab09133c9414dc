"""How much of an episode is left, as the markets with a fixed number of steps show it."""

from typing import Any

import torch
from torch import Tensor


def fraction_left(elapsed: Tensor, n_steps: Any, dtype: torch.dtype) -> Tensor:
    """[N] from 1 at the start to 0 at the end. It stays 0 if `n_steps` is set below the steps taken."""
    return (n_steps - elapsed).to(dtype).clamp(min=0) / n_steps
