"""Elements as flat vectors: parts in key order, and whole numbers one-hot."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from sekai.spaces._box import Box
from sekai.utils import _checks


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
