"""Memory layout. Shapes put the env axis first, and memory keeps it innermost."""

import functools
import math

import torch
from torch import Tensor


def env_innermost(tensor: Tensor) -> Tensor:
    """A copy in which neighbouring envs are neighbours in memory, so that kernels vectorise over them."""
    return tensor.movedim(0, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 0)


def laid_out(tensor: Tensor) -> Tensor:
    """`tensor` [N, ...] with the env axis innermost, copied only if it is not."""
    return tensor if _is_laid_out(tensor.shape, tensor.stride()) else env_innermost(tensor)


def with_exact_strides(tensor: Tensor) -> Tensor:
    """`laid_out`, and with the usual stride on each axis of length 1, where any would do."""
    tensor, strides = laid_out(tensor), _strides(tensor.shape)
    return tensor if tensor.stride() == strides else tensor.as_strided(tensor.shape, strides)


@functools.lru_cache(maxsize=4096)
def _is_laid_out(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    return all(size < 2 or a == b for size, a, b in zip(shape, strides, _strides(shape), strict=True))


def _strides(shape: torch.Size) -> tuple[int, ...]:
    inner = [math.prod(shape[axis + 1 :]) * shape[0] for axis in range(1, len(shape))]
    return (1, *inner)


def join(parts: list[Tensor], dim: int = 1) -> Tensor:
    """`torch.cat` along `dim` (1 or more) that keeps the env axis innermost in memory."""
    return torch.cat([part.movedim(0, -1) for part in parts], dim - 1).movedim(-1, 0)


def columns(*values: Tensor) -> Tensor:
    """Stack k tensors of shape [N] into [N, k], with the env axis innermost in memory."""
    return torch.stack(values).T
