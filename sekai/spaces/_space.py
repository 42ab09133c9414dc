"""The base of all spaces, and the reading of the values and masks that they are given."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from sekai.utils import _checks

Seed = int | np.random.Generator | None


class Space(gymnasium.spaces.Space[Any]):
    """A set of values. A subclass implements `sample(mask=None)` and `contains(x)`."""

    def seed(self, seed: int | None = None) -> int:
        """Seed the sampler, from fresh entropy if `seed` is None, and return the seed used."""
        return super().seed(None if seed is None else _checks.seed(seed))


def as_array(value: object) -> np.ndarray | None:
    """`value` as an array, or None if it cannot be one, as when it is ragged."""
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return None


def numbers_in(space: Any) -> int:
    """How many numbers one element of `space` holds."""
    parts = getattr(space, "spaces", None)
    if parts is None:
        return math.prod(space.shape or ())
    return sum(map(numbers_in, parts.values() if isinstance(parts, Mapping) else parts))


def as_shape(name: str, shape: Any, *, at_least: int, at_most: int = _checks.MAX_ELEMENTS) -> tuple[int, ...]:
    """A validated shape from one size or several."""
    sizes = tuple(_checks.count(name, size, at_least=at_least) for size in np.atleast_1d(shape).tolist())
    _checks.elements(name, *sizes, at_most=at_most)
    return sizes


def as_mask(mask: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """A mask of zeros and ones as a bool array, which must have `shape` if that is given."""
    array = as_array(mask)
    if array is None or array.dtype.kind not in "biuf" or not ((array == 0) | (array == 1)).all():
        raise ValueError(f"mask must be an array of zeros and ones, got {mask!r:.80}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"mask must have shape {shape}, got {array.shape}")
    return array.astype(bool)
