"""Forms of plain operations that compile to fast, accurate CPU code. Eager, each is the plain one."""

import math

import torch
from torch import Tensor

from sekai._tensors.layout import env_innermost, join


def _compiling_for_cpu(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() and tensor.is_cpu


def expm1(x: Tensor) -> Tensor:
    """exp(x) - 1. Compiled, torch computes just that, which loses half the digits of a small return."""
    if not _compiling_for_cpu(x):
        return torch.expm1(x)
    terms, limit = (6, 0.2) if x.dtype == torch.float32 else (8, 0.04)
    small = x.clamp(-limit, limit)
    series = small / math.factorial(terms)
    for power in range(terms - 1, 0, -1):
        series = small * (series + 1 / math.factorial(power))
    return torch.where(x.abs() < limit, series, torch.exp(x) - 1)


def along_envs(tensor: Tensor) -> Tensor:
    """`tensor` [N, ...], stored with the env axis innermost, so that what reads it vectorises over envs."""
    if not torch.compiler.is_compiling():
        return tensor
    return _stored(env_innermost(tensor))


def with_flags(values: Tensor, flags: Tensor) -> Tensor:
    """[N, ..., 2]: `values` [N, ..., 1] beside `flags` as 1 and 0. Compiled, it is one pass, not two."""
    if not _compiling_for_cpu(values):
        return join([values, flags], values.ndim - 1)
    is_first = torch.arange(2, device=values.device) == 0
    return along_envs(torch.where(is_first, values, torch.where(flags, 1.0, 0.0)))


def _stored(tensor: Tensor) -> Tensor:
    """Make the compiler write `tensor` to memory as it is: it must honour explicit strides."""
    return tensor.as_strided(tensor.shape, tensor.stride())
