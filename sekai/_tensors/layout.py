"""Memory layout. Shapes put the env axis first, and memory keeps it innermost."""

import torch
from torch import Tensor


def env_innermost(tensor: Tensor) -> Tensor:
    """A copy in which neighbouring envs are neighbours in memory, so that kernels vectorise over them."""
    return tensor.movedim(0, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 0)


def join(parts: list[Tensor], dim: int = 1) -> Tensor:
    """`torch.cat` along `dim` (1 or more) that keeps the env axis innermost in memory."""
    return torch.cat([part.movedim(0, -1) for part in parts], dim - 1).movedim(-1, 0)


def columns(*values: Tensor) -> Tensor:
    """Stack k tensors of shape [N] into [N, k], with the env axis innermost in memory."""
    return torch.stack(values).T
