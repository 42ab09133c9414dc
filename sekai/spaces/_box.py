"""Arrays within bounds."""

import copy
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from sekai.spaces._space import Seed, Space, as_array, as_mask, as_shape
from sekai.utils._checks import MAX_ELEMENT_SIZE


class Box(gymnasium.spaces.Box, Space):
    """Arrays of one shape with `low <= x <= high`. The bounds broadcast to `shape`, or to each other."""

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        shape: Any = None,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
    ) -> None:
        if shape is None:
            try:
                shape = np.broadcast_shapes(np.shape(low), np.shape(high)) or (1,)
            except ValueError as error:
                raise ValueError(f"low and high must broadcast to one shape: {error}") from None
        shape = as_shape("shape", shape, at_least=0, at_most=MAX_ELEMENT_SIZE)
        kind: np.dtype[Any] = np.dtype(dtype)
        bounds = _bound("low", low, shape, kind), _bound("high", high, shape, kind)
        super().__init__(*bounds, shape, kind, seed)

    def sample(self, mask: Any = None, probability: None = None) -> np.ndarray:
        """A random element. Where `mask` (broadcast to the shape) is 0, it holds the value nearest 0."""
        allowed = None if mask is None else broadcast("mask", as_mask(mask), self.shape)
        if probability is None and self.dtype.kind == "f" and self.is_bounded():
            sample = self.np_random.uniform(self.low, self.high, self.shape).astype(self.dtype)
        else:
            sample = super().sample(probability=probability)
        if allowed is None:
            return sample
        return np.where(allowed, sample, np.clip(self.dtype.type(0), self.low, self.high))

    def contains(self, x: Any) -> bool:
        """Whether `x` is in bounds once rounded to this space's precision. An integer Box holds no floats."""
        array, is_float = as_array(x), self.dtype.kind == "f"
        kinds = "biuf" if is_float else "biu"
        if array is None or array.shape != self.shape or array.dtype.kind not in kinds:
            return False
        if is_float:
            with np.errstate(over="ignore"):
                array = array.astype(self.dtype, copy=False)
        return bool((array >= self.low).all() and (array <= self.high).all())

    def __repr__(self) -> str:
        return f"Box({bound_text(self.low)}, {bound_text(self.high)}, {self.shape}, {self.dtype})"


def repeated_box(box: gymnasium.spaces.Box, n: int) -> Box:
    """`box` with a leading axis of size `n`. Its bounds are read-only views, so they take no memory."""
    batch = Box(0, 0, (), box.dtype, copy.deepcopy(box.np_random))
    batch._shape = (n, *box.shape)
    for name in ("low", "high", "bounded_below", "bounded_above"):
        setattr(batch, name, np.broadcast_to(getattr(box, name), batch.shape))
    return batch


def bound_text(bound: np.ndarray) -> str:
    """One number if all entries are equal, and otherwise a list, abridged if it is long."""
    if bound.size and bound.min() == bound.max():
        return str(bound.flat[0])
    text = np.array2string(bound, separator=", ", formatter={"all": str}, threshold=64, edgeitems=2)
    return " ".join(text.split())


def broadcast(name: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`np.broadcast_to`, with an error that names the argument."""
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise ValueError(f"{name} of shape {array.shape} does not broadcast to shape {shape}") from None


def _bound(name: str, value: ArrayLike, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """A bound in a form that Gymnasium takes without a warning: a number, or a full array of its own."""
    array = as_array(value)
    if array is None or array.dtype.kind not in "biuf" or np.isnan(array).any():
        raise ValueError(f"{name} must hold numbers and no NaN, got {value!r:.80}")
    if array.ndim == 0:
        return int(array) if array.dtype.kind == "b" else array.item()
    full = broadcast(name, array, shape)
    try:
        with np.errstate(over="raise"):
            return full.astype(dtype if dtype.kind == "f" else array.dtype, order="C")
    except FloatingPointError:
        raise ValueError(f"{name} is beyond the range of {dtype}") from None
