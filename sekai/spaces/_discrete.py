"""Spaces of whole numbers."""

import copy
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from sekai.spaces._space import Seed, Space, as_array, as_mask, as_shape
from sekai.utils import _checks

_INT64 = np.iinfo(np.int64)


class Discrete(gymnasium.spaces.Discrete, Space):
    """The integers `start, ..., start + n - 1`."""

    def __init__(self, n: int, seed: Seed = None, start: int = 0) -> None:
        n = _checks.count("n", n, at_most=_INT64.max)
        super().__init__(n, seed, _checks.count("start", start, at_least=_INT64.min, at_most=_INT64.max - n))

    def sample(self, mask: Any = None, probability: Any = None) -> np.int64:
        """A random element, among those where `mask`, of shape `(n,)`, is 1."""
        if mask is not None:
            mask = as_mask(mask, (int(self.n),)).astype(np.int8)
            if not mask.any():
                raise ValueError("mask allows no action: it is all zeros")
        return super().sample(mask, probability)

    def contains(self, x: Any) -> bool:
        """Whether `x` is an integer in range. Floats and bools are not integers."""
        return _holds_integers(x, (), self.start, self.n)


class MultiDiscrete(gymnasium.spaces.MultiDiscrete, Space):
    """Integer arrays of the shape of `nvec`, whose entry `i` takes `nvec[i]` values from `start[i]` up."""

    def __init__(
        self, nvec: ArrayLike, dtype: Any = np.int64, seed: Seed = None, start: ArrayLike | None = None
    ) -> None:
        first = None if start is None else _whole_numbers("start", start)
        super().__init__(_whole_numbers("nvec", nvec, at_least=1), dtype, seed, first)

    def sample(self, mask: Any = None, probability: Any = None) -> np.ndarray:
        """A random element. `mask` is one array per entry, or one array of shape `(*shape, max(nvec))`."""
        if mask is None or probability is not None:
            return super().sample(mask, probability)
        width = int(self.nvec.max())
        allowed = padded_mask(mask, self.nvec, width) & (np.arange(width) < self.nvec[..., None])
        n_allowed = allowed.sum(axis=-1)
        if not n_allowed.all():
            raise ValueError(f"mask allows no action for entry {np.argwhere(n_allowed == 0)[0].tolist()}")
        rank = self.np_random.integers(n_allowed)
        return (allowed.cumsum(axis=-1) > rank[..., None]).argmax(axis=-1).astype(self.dtype) + self.start

    def contains(self, x: Any) -> bool:
        """Whether `x` holds integers in range. Floats and bools are not integers."""
        return _holds_integers(x, self.shape, self.start, self.nvec)

    def __getitem__(self, index: Any) -> "Discrete | MultiDiscrete":
        nvec, start, rng = self.nvec[index], self.start[index], copy.deepcopy(self.np_random)
        return MultiDiscrete(nvec, self.dtype, rng, start) if nvec.ndim else Discrete(nvec, rng, start)


class MultiBinary(gymnasium.spaces.MultiBinary, Space):
    """int8 arrays of zeros and ones; `n` is a length or a shape."""

    def __init__(self, n: Any, seed: Seed = None) -> None:
        shape = as_shape("n", n, at_least=1)
        super().__init__(shape[0] if len(shape) == 1 else shape, seed)

    def sample(self, mask: Any = None, probability: Any = None) -> np.ndarray:
        """A random element. As in Gymnasium, a 0 or 1 in `mask` fixes that entry and a 2 leaves it random."""
        if mask is not None:
            array = as_array(mask)
            if array is None or array.shape != self.shape or not np.isin(array, (0, 1, 2)).all():
                raise ValueError(f"mask must have shape {self.shape} and hold 0, 1 or 2, got {mask!r:.80}")
            mask = array.astype(np.int8)
        return super().sample(mask, probability)

    def contains(self, x: Any) -> bool:
        return super().contains(as_array(x))


def _whole_numbers(name: str, values: ArrayLike, at_least: int | None = None) -> np.ndarray:
    array = _checks.reals(name, values, at_least=at_least, max_ndim=32)
    if array.ndim == 0 or (array != np.floor(array)).any():
        raise ValueError(f"{name} must be an array of whole numbers, got {values!r:.80}")
    return np.asarray(values)


def _holds_integers(x: Any, shape: tuple[int, ...], start: Any, n: Any) -> bool:
    array = as_array(x)
    if array is None or array.shape != shape or array.dtype.kind not in "iu":
        return False
    return bool(((array >= start) & (array <= start + (n - 1))).all())


def padded_mask(mask: Any, nvec: np.ndarray, width: int) -> np.ndarray:
    """Either form of a MultiDiscrete mask as a bool array `(*nvec.shape, width)`."""
    if not isinstance(mask, tuple | list):
        return as_mask(mask, (*nvec.shape, width))
    if len(mask) != len(nvec):
        raise ValueError(f"mask must have {len(nvec)} entries, got {len(mask)}")
    padded = np.zeros((*nvec.shape, width), dtype=bool)
    for row, entry, n in zip(padded, mask, nvec, strict=True):
        if n.ndim:
            row[:] = padded_mask(entry, n, width)
        else:
            size = width if np.size(entry) == width else int(n)
            row[:size] = as_mask(entry, (size,))
    return padded
