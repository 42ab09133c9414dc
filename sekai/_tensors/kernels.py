"""Forms of plain operations that compile to fast, accurate CPU code. Eager, each is the plain one."""

import math

import torch
from torch import Tensor

from sekai._tensors.layout import env_innermost, join
from sekai._tensors.tracing import is_traced


def _compiling_for_cpu(tensor: Tensor) -> bool:
    return is_traced() and tensor.is_cpu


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


def cos_of_turns(turns: Tensor) -> Tensor:
    """cos(2 pi turns), for `turns` in [0, 1]. On so short a range a series is far quicker than torch's."""
    if not _compiling_for_cpu(turns):
        return torch.cos(2 * math.pi * turns)
    angle = 2 * math.pi * ((turns - 0.5).abs() - 0.25)  # within pi / 2, and its sine is the answer
    square, terms = angle * angle, 6 if turns.dtype == torch.float32 else 11
    factors = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(terms))]
    series = square * factors[0] + factors[1]
    for factor in factors[2:]:
        series = series * square + factor
    return angle * series


def as_numbers(flags: Tensor, dtype: torch.dtype) -> Tensor:
    """1 where `flags` is set and 0 elsewhere. Compiled, a plain conversion of bools is no vector code."""
    return (torch.where(flags, 1.0, 0.0) if is_traced() else flags).to(dtype)


def written_as_bytes(tensor: Tensor) -> Tensor:
    """A result of a CPU graph. torch stores bools one by one, but bytes with vector instructions."""
    if tensor.dtype != torch.bool or torch.__version__ < "2.13":  # an older one cannot compile this view
        return tensor
    return _stored(torch.where(tensor, 1.0, 0.0).to(torch.uint8)).view(torch.bool)


def along_envs(tensor: Tensor) -> Tensor:
    """`tensor` [N, ...], stored with the env axis innermost, so that what reads it vectorises over envs."""
    if not is_traced():
        return tensor
    return _stored(env_innermost(tensor))


def stored_flags(flags: Tensor) -> Tensor:
    """`flags` [N, ...] that much else reads. Compiled, they are kept as floats, which load in vectors."""
    return along_envs(torch.where(flags, 1.0, 0.0)) > 0 if _compiling_for_cpu(flags) else flags


def with_true_column(flags: Tensor) -> Tensor:
    """[N, k + 1] bool from `flags` [N, k]."""
    if not _compiling_for_cpu(flags):
        return join([flags, torch.ones_like(flags[:, :1])])
    numbers = torch.where(flags, 1.0, 0.0)
    return join([numbers, torch.ones_like(numbers[:, :1])]) > 0


def defined_and_flagged(values: Tensor, shown: Tensor) -> Tensor:
    """[N, ..., 2] from `values` [N, ..., 1]: (value, 1) where it is `shown` and no NaN, and else (0, 0).

    Compiled, it is one pass. A NaN is unequal to itself, and that test, unlike `isnan`, is vector code.
    """
    if not _compiling_for_cpu(values):
        defined = (values == values) & shown
        return join([torch.where(defined, values, 0.0), defined], values.ndim - 1)
    is_value = torch.arange(2, dtype=torch.int32, device=values.device) == 0
    values = values.expand(*values.shape[:-1], 2)
    return along_envs(torch.where((values == values) & shown, torch.where(is_value, values, 1.0), 0.0))


def _stored(tensor: Tensor) -> Tensor:
    """Make the compiler write `tensor` to memory as it is: it must honour explicit strides."""
    return tensor.as_strided(tensor.shape, tensor.stride())
