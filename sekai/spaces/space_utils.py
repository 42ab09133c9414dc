"""Batches and flat forms of a space's elements.

Each function takes the space of one element, sekai's or Gymnasium's.
"""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces as gym
from gymnasium.vector import utils as gym_vector

from sekai.spaces._box import Box, repeated_box
from sekai.spaces._composite import Dict, Sequence, Tuple
from sekai.spaces._discrete import Discrete, MultiBinary, MultiDiscrete
from sekai.spaces._masked_box import MaskedBox, with_parts
from sekai.spaces._parts import ARRAYS, parts_of
from sekai.utils import _checks

__all__ = ["batch_space", "concatenate", "flatdim", "flatten", "flatten_space", "iterate", "unflatten"]


def batch_space(space: gym.Space, n: int = 1) -> gym.Space:
    """The space of `n` elements of `space`.

    Arrays gain a leading axis, so a Discrete becomes a MultiDiscrete. A Dict or Tuple is batched part by
    part, and any other space becomes a Tuple of `n` copies. Sampling the batch leaves `space` untouched.
    """
    n = _checks.count("n", n, at_most=_checks.MAX_ENVS)
    if isinstance(space, gym.Box):
        return repeated_box(space, n)
    if isinstance(space, gym.Discrete | gym.MultiDiscrete):
        shape = (n, *(space.shape or ()))
        _checks.elements("a batch of the space", *shape)
        nvec = np.full(shape, space.n if isinstance(space, gym.Discrete) else space.nvec)
        return MultiDiscrete(nvec, space.dtype, copy.deepcopy(space.np_random), np.full(shape, space.start))
    if isinstance(space, gym.MultiBinary):
        return MultiBinary((n, *space.shape), copy.deepcopy(space.np_random))
    if isinstance(space, gym.Tuple):
        return Tuple(batch_space(part, n) for part in space.spaces)
    if isinstance(space, gym.Dict):
        parts = {key: batch_space(part, n) for key, part in space.spaces.items()}
        return with_parts(space, parts) if isinstance(space, MaskedBox) else Dict(parts)
    copies = [copy.deepcopy(space) for _ in range(n)]
    return Tuple(copies, seed=int(copies[0].np_random.integers(2**63)))


def concatenate(space: gym.Space, items: Iterable[Any]) -> Any:
    """Join elements of `space` into one new element of `batch_space(space, len(items))`."""
    items = list(items)
    if isinstance(space, ARRAYS):
        batch = np.array(items, dtype=space.dtype)
        if batch.shape[1:] != space.shape:
            raise ValueError(f"items must have shape {space.shape}, got {batch.shape[1:]}")
        return batch
    if isinstance(space, gym.Dict):
        return {key: concatenate(part, [item[key] for item in items]) for key, part in space.spaces.items()}
    if isinstance(space, gym.Tuple):
        return tuple(concatenate(*pair) for pair in zip(space.spaces, zip(*items, strict=True), strict=True))
    return tuple(items)


def iterate(space: gym.Space, batch: Any) -> Iterator[Any]:
    """The elements of `space` in a batch: the inverse of `concatenate`."""
    if isinstance(space, gym.Dict):
        columns = [iterate(part, batch[key]) for key, part in space.spaces.items()]
        return (dict(zip(space.spaces, item, strict=True)) for item in zip(*columns, strict=True))
    if isinstance(space, gym.Tuple):
        return zip(*(iterate(*pair) for pair in zip(space.spaces, batch, strict=True)), strict=True)
    return iter(batch)


def flatdim(space: gym.Space) -> int:
    """The length of a flattened element."""
    return sum(int(gym.flatdim(leaf)) for leaf in _leaves(space))


def flatten_space(space: gym.Space) -> Box:
    """The Box of flattened elements: float32, unless a part is a float64 Box."""
    dtype = _flat_dtype(space)
    _checks.elements("a flattened element", flatdim(space), at_most=_checks.MAX_ELEMENT_SIZE)
    flat = gym.flatten_space(space)
    assert isinstance(flat, gym.Box)
    return Box(flat.low, flat.high, dtype=dtype)


def flatten(space: gym.Space, x: Any) -> np.ndarray:
    """`x` as a new vector in `flatten_space(space)`. A MaskedBox's values come before its mask."""
    dtype = _flat_dtype(space)
    parts: list[Any] = [gym.flatten(*pair) for pair in _checked_parts(space, x)]
    return np.concatenate(parts, dtype=dtype)


def unflatten(space: gym.Space, x: Any) -> Any:
    """The element whose flattened form is `x`."""
    flat, size = np.array(x), flatdim(space)
    if flat.shape != (size,):
        raise ValueError(f"x must have shape ({size},), got {flat.shape}")
    return gym.unflatten(space, flat)


def _leaves(space: gym.Space) -> Iterator[gym.Space]:
    for _, leaf in parts_of(space):
        if isinstance(leaf, gym.Sequence):
            raise ValueError(
                f"{leaf} has no fixed size, so it cannot be flattened: use PadSequenceObservation"
            )
        yield leaf


def _flat_dtype(space: gym.Space) -> type:
    return np.float64 if np.float64 in [leaf.dtype for leaf in _leaves(space)] else np.float32


def _checked_parts(space: gym.Space, x: Any) -> Iterator[tuple[gym.Space, Any]]:
    """Each leaf and its part of `x`. Gymnasium would flatten a wrong shape or a negative index silently."""
    if isinstance(space, gym.Dict):
        for key, part in space.items():
            yield from _checked_parts(part, x[key])
    elif isinstance(space, gym.Tuple):
        for part, item in zip(space, x, strict=True):
            yield from _checked_parts(part, item)
    elif space.shape is not None and np.shape(x) != space.shape:
        raise ValueError(f"an element of {space} has shape {space.shape}, got {np.shape(x)}")
    elif isinstance(space, gym.Discrete | gym.MultiDiscrete) and x not in space:
        raise ValueError(f"{x!r:.80} is not in {space}")
    else:
        yield space, x


def _register_with_gymnasium() -> None:
    """Keep masked sampling in Gymnasium's vector envs, and pass their checks for an exactly known class."""
    by_exact_class: tuple[Any, ...] = (gym_vector.iterate, gym_vector.batch_differing_spaces)
    for cls in (Box, Discrete, MultiDiscrete, MultiBinary, Tuple, Dict, MaskedBox, Sequence):
        gym_vector.batch_space.register(cls, batch_space)
        for function in by_exact_class:
            function.register(cls, function.dispatch(cls))


_register_with_gymnasium()
