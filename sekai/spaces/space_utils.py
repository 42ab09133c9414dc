"""Batches and flat forms of a space's elements.

Each function takes the space of one element, sekai's or Gymnasium's. Those for batches dispatch on its
class, so `batch_space.register(MySpace)` and its like teach them a new space.
"""

import copy
from collections.abc import Iterable, Iterator
from functools import singledispatch
from typing import Any

import numpy as np
from gymnasium import spaces as gym
from gymnasium.vector import utils as gym_vector

from sekai.spaces._box import Box, repeated_box
from sekai.spaces._composite import Dict, Sequence, Tuple
from sekai.spaces._discrete import Discrete, MultiBinary, MultiDiscrete
from sekai.spaces._masked_box import MaskedBox, with_parts
from sekai.utils import _checks

__all__ = ["batch_space", "concatenate", "flatdim", "flatten", "flatten_space", "iterate", "unflatten"]


def _batch_size(n: int) -> int:
    return _checks.count("n", n, at_most=_checks.MAX_ENVS)


@singledispatch
def batch_space(space: gym.Space, n: int = 1) -> gym.Space:
    """The space of `n` elements of `space`.

    Arrays gain a leading axis, so a Discrete becomes a MultiDiscrete. A Dict or Tuple is batched part by
    part, and any other space becomes a Tuple of `n` copies. Sampling the batch leaves `space` untouched.
    """
    copies = [copy.deepcopy(space) for _ in range(_batch_size(n))]
    return Tuple(copies, seed=int(copies[0].np_random.integers(2**63)))


@batch_space.register(gym.Box)
def _batch_box(space: gym.Box, n: int = 1) -> Box:
    return repeated_box(space, _batch_size(n))


@batch_space.register(gym.Discrete)
@batch_space.register(gym.MultiDiscrete)
def _batch_integers(space: Any, n: int = 1) -> MultiDiscrete:
    shape = (_batch_size(n), *space.shape)
    _checks.elements("a batch of the space", *shape)
    nvec = np.full(shape, space.n if isinstance(space, gym.Discrete) else space.nvec)
    return MultiDiscrete(nvec, space.dtype, copy.deepcopy(space.np_random), np.full(shape, space.start))


@batch_space.register(gym.MultiBinary)
def _batch_binary(space: gym.MultiBinary, n: int = 1) -> MultiBinary:
    return MultiBinary((_batch_size(n), *space.shape), copy.deepcopy(space.np_random))


@batch_space.register(gym.Tuple)
def _batch_tuple(space: gym.Tuple, n: int = 1) -> Tuple:
    return Tuple(batch_space(part, n) for part in space.spaces)


@batch_space.register(gym.Dict)
def _batch_dict(space: gym.Dict, n: int = 1) -> Dict:
    return Dict({key: batch_space(part, n) for key, part in space.spaces.items()})


@batch_space.register(MaskedBox)
def _batch_masked_box(space: MaskedBox, n: int = 1) -> MaskedBox:
    return with_parts(space, _batch_dict(space, n).spaces)


@singledispatch
def concatenate(space: gym.Space, items: Iterable[Any]) -> Any:
    """Join elements of `space` into one new element of `batch_space(space, len(items))`."""
    return tuple(items)


@concatenate.register(gym.Box)
@concatenate.register(gym.Discrete)
@concatenate.register(gym.MultiDiscrete)
@concatenate.register(gym.MultiBinary)
def _concatenate_arrays(space: gym.Space, items: Iterable[Any]) -> np.ndarray:
    batch = np.array(list(items), dtype=space.dtype)
    if batch.shape[1:] != space.shape:
        raise ValueError(f"items must have shape {space.shape}, got {batch.shape[1:]}")
    return batch


@concatenate.register(gym.Tuple)
def _concatenate_tuples(space: gym.Tuple, items: Iterable[Any]) -> tuple[Any, ...]:
    columns = zip(*items, strict=True)
    return tuple(concatenate(part, column) for part, column in zip(space.spaces, columns, strict=True))


@concatenate.register(gym.Dict)
def _concatenate_dicts(space: gym.Dict, items: Iterable[Any]) -> dict[str, Any]:
    rows = list(items)
    return {key: concatenate(part, [row[key] for row in rows]) for key, part in space.spaces.items()}


@singledispatch
def iterate(space: gym.Space, batch: Any) -> Iterator[Any]:
    """The elements of `space` in a batch: the inverse of `concatenate`."""
    return iter(batch)


@iterate.register(gym.Tuple)
def _iterate_tuples(space: gym.Tuple, batch: Any) -> Iterator[tuple[Any, ...]]:
    return zip(
        *(iterate(part, column) for part, column in zip(space.spaces, batch, strict=True)), strict=True
    )


@iterate.register(gym.Dict)
def _iterate_dicts(space: gym.Dict, batch: Any) -> Iterator[dict[str, Any]]:
    columns = [iterate(part, batch[key]) for key, part in space.spaces.items()]
    return (dict(zip(space.spaces, row, strict=True)) for row in zip(*columns, strict=True))


def _register_with_gymnasium() -> None:
    """Keep masked sampling in Gymnasium's vector envs, and pass their checks for an exactly known class."""
    by_exact_class: tuple[Any, ...] = (gym_vector.iterate, gym_vector.batch_differing_spaces)
    for cls in (Box, Discrete, MultiDiscrete, MultiBinary, Tuple, Dict, MaskedBox, Sequence):
        gym_vector.batch_space.register(cls, batch_space.dispatch(cls))
        for function in by_exact_class:
            function.register(cls, function.dispatch(cls))


_register_with_gymnasium()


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
    if isinstance(space, gym.Sequence):
        raise ValueError(f"{space} has no fixed size, so it cannot be flattened: use PadSequenceObservation")
    if isinstance(space, gym.Dict | gym.Tuple):
        for part in space.values() if isinstance(space, gym.Dict) else space:
            yield from _leaves(part)
    else:
        yield space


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
