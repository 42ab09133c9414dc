"""Sets of arrays, held in a fixed number of slots beside a mask."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from sekai.spaces._box import Box, bound_text, repeated_box
from sekai.spaces._composite import Dict
from sekai.spaces._discrete import MultiBinary
from sekai.spaces._space import Seed, as_array, as_mask
from sekai.utils import _checks

# torch 2.11 cannot select among wide unsigned integers, but can among the same bits with a sign.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


class MaskedBox(Dict):
    """Up to `max_size` elements of `Box(low, high, shape, dtype)`.

    A member is a dict of `"values"` `(max_size, *shape)` and `"mask"` `(max_size,)`, which is 1 where a slot
    is occupied. Empty slots hold `fill_value`, by default the in-bounds value nearest 0.
    """

    def __init__(
        self,
        low: ArrayLike,
        high: ArrayLike,
        shape: Any = None,
        *,
        max_size: int,
        dtype: DTypeLike = np.float32,
        fill_value: ArrayLike | None = None,
        seed: Seed = None,
    ) -> None:
        self.max_size = _checks.count("max_size", max_size)
        self.element_space = Box(low, high, shape, dtype)
        self.element_shape = self.element_space.shape
        self.value_dtype = self.element_space.dtype
        _checks.elements("a MaskedBox", self.max_size, *self.element_shape, at_most=_checks.MAX_ELEMENT_SIZE)
        self.fill_value = _fill_value(fill_value, self.element_space)
        self._fill = torch.from_numpy(np.array(self.fill_value))
        # A number needs no copy to the device.
        self._fill_number = self.fill_value.item() if self.fill_value.ndim == 0 else None
        values = repeated_box(self.element_space, self.max_size)
        super().__init__({"values": values, "mask": MultiBinary(self.max_size)}, seed)

    def pack(self, values: object, slots: Any = None, *, counts: Any = None) -> dict[str, Any]:
        """Put the rows `values` `(K, *shape)` in `slots` `(K,)`, or else the first, whatever the bounds.

        A tensor may be a batch `[N, K, *shape]`, with either `slots` `[N, K]`, negative where a row is no
        element, or `counts` `[N]`, the number of leading rows that are elements. It gives tensors on the same
        device, with a bool mask; floats keep their precision. Slots and counts are checked only where that
        is free: on the CPU, outside compiled code. A batch of this space packs NumPy batches in the same way.
        """
        if isinstance(values, Tensor):
            return self._pack_tensor(values, slots, counts)
        rows = self._rows(values)
        packed = self._pack_tensor(torch.from_numpy(rows), slots, counts)
        return {"values": packed["values"].numpy(), "mask": packed["mask"].numpy().astype(np.int8)}

    def unpack(self, x: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """The elements `(K, *shape)` of one member and their slots `(K,)`, in slot order."""
        slots = np.flatnonzero(as_mask(x["mask"], (self.max_size,)))
        return np.asarray(x["values"])[slots], slots

    def empty(self) -> dict[str, np.ndarray]:
        """The member with no slot occupied."""
        return self.pack(np.zeros((*self._batch_shape, 0, *self.element_shape), self.value_dtype))

    def sample(self, mask: Any = None, probability: object = None) -> dict[str, Any]:
        """A random member. It occupies exactly the slots in `mask`, or else each with probability 1/2."""
        if probability is not None:
            raise ValueError("a MaskedBox is sampled with a mask, not with probabilities")
        occupied = as_mask(self["mask"].sample() if mask is None else mask, self["mask"].shape)
        by_entry = occupied.reshape(*occupied.shape, *[1] * len(self.element_shape))
        values = np.where(by_entry, self["values"].sample(), self.fill_value)
        return {"values": values, "mask": occupied.astype(np.int8)}

    def __eq__(self, other: object) -> bool:
        if isinstance(other, MaskedBox) and not np.array_equal(self.fill_value, other.fill_value):
            return False
        return super().__eq__(other)

    def __repr__(self) -> str:
        bounds = f"{bound_text(self.element_space.low)}, {bound_text(self.element_space.high)}"
        batch = f", batch_shape={self._batch_shape}" if self._batch_shape else ""
        return (
            f"MaskedBox({bounds}, {self.element_shape}, max_size={self.max_size}, {self.value_dtype}{batch})"
        )

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return tuple(self["mask"].shape or ())[:-1]

    def _rows(self, values: object) -> np.ndarray:
        """A copy of `values` in this space's dtype."""
        rows = as_array(values)
        if rows is None or rows.dtype.kind not in "biuf":
            raise ValueError(f"values must be an array of numbers, got {values!r:.80}")
        if rows.shape == (0,):
            rows = rows.reshape(0, *self.element_shape)
        shape = (*self._batch_shape, "K", *self.element_shape)
        if rows.ndim != len(shape):
            raise ValueError(f"values must have shape ({', '.join(map(str, shape))}), got {rows.shape}")
        return rows.astype(self.value_dtype, order="C")

    def _pack_tensor(self, values: Tensor, slots: Any, counts: Any) -> dict[str, Tensor]:
        axes = values.ndim - len(self.element_shape)
        if axes < 1 or values.shape[axes:] != self.element_shape:
            raise ValueError(f"values must be rows of shape {self.element_shape}, got {tuple(values.shape)}")
        if slots is not None and counts is not None:
            raise ValueError("pass slots or counts, not both")
        rows, device = values.shape[:axes], values.device
        readable = device.type == "cpu" and not torch.compiler.is_compiling()
        if slots is not None:
            slots = _indices("slots", slots, rows, device)
            if readable:
                check_slots(slots, self.max_size)
        elif counts is not None:
            counts = _indices("counts", counts, rows[:-1], device)
            if readable:
                check_counts(counts, rows[-1], self.max_size)
            places = torch.arange(rows[-1], device=device)
            slots = torch.where(places < counts[..., None], places, -1)
        elif rows[-1] > self.max_size:
            raise ValueError(f"{rows[-1]} rows are too many for max_size={self.max_size}")
        else:
            slots = torch.arange(rows[-1], device=device).expand(rows)

        if not (values.is_floating_point() and self._fill.is_floating_point()):
            values = values.to(self._fill.dtype)
        fill = self._fill.to(values) if self._fill_number is None else self._fill_number
        padded, mask = pad(values, slots, self.max_size, fill)
        return {"values": padded, "mask": mask}


def with_parts(space: MaskedBox, parts: dict[str, gymnasium.Space]) -> MaskedBox:
    """A MaskedBox with the elements of `space`, around a batch of its values and of its mask."""
    batch = copy.copy(space)
    Dict.__init__(batch, parts, copy.deepcopy(space.np_random))
    return batch


def _fill_value(value: ArrayLike | None, element: Box) -> Any:
    """One number if it is the same for every entry, and otherwise an array of an element's shape."""
    if value is None:
        value = np.clip(element.dtype.type(0), element.low, element.high)
    try:
        fill = np.broadcast_to(value, element.shape)
    except ValueError:
        raise ValueError(f"fill_value must broadcast to shape {element.shape}, got {value!r:.80}") from None
    if fill not in element:
        raise ValueError(f"fill_value must lie in {element}, got {value!r:.80}")
    fill = fill.astype(element.dtype)
    return fill.flat[0] if np.unique(fill).size == 1 else fill


def _indices(name: str, value: object, shape: torch.Size, device: torch.device) -> Tensor:
    """`value` as an int64 tensor, which must have `shape`."""
    if not isinstance(value, Tensor):
        array = as_array(value)
        if array is None or (array.size and array.dtype.kind not in "iu"):
            raise ValueError(f"{name} must hold integers, got {value!r:.80}")
        value = torch.from_numpy(array.astype(np.int64))
    if value.is_floating_point() or value.dtype == torch.bool:
        raise ValueError(f"{name} must hold integers, got {value.dtype}")
    if value.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")
    return value.to(device, torch.int64)


def pad(values: Tensor, slots: Tensor, size: int, fill: Tensor | float) -> tuple[Tensor, Tensor]:
    """Rows `[..., K, *shape]` moved to `slots` `[..., K]`: values `[..., size, *shape]`, mask `[..., size]`.

    A row whose slot is out of range is left out, and empty slots hold `fill`.
    """
    *batch, n_rows = slots.shape
    shape = values.shape[slots.ndim :]
    rows = torch.arange(n_rows, device=slots.device).expand_as(slots)
    # The rows that are left out all land in one spare slot, which is then cut off.
    targets = torch.where((slots >= 0) & (slots < size), slots, size)
    sources = slots.new_full((*batch, size + 1), -1).scatter(-1, targets, rows)[..., :size]
    mask = sources >= 0
    if n_rows == 0:
        values = values.new_zeros((*batch, 1, *shape))
    members = [
        torch.arange(n, device=slots.device).reshape(n, *(1,) * (len(batch) - axis))
        for axis, n in enumerate(batch)
    ]
    moved = values[(*members, sources.clamp(min=0))]
    occupied = mask.reshape(*mask.shape, *(1,) * len(shape))
    if signed := _SIGNED.get(moved.dtype):
        blank = torch.as_tensor(fill, dtype=moved.dtype, device=moved.device)
        return torch.where(occupied, moved.view(signed), blank.view(signed)).view(moved.dtype), mask
    return torch.where(occupied, moved, fill), mask


def check_slots(slots: Tensor, size: int) -> None:
    """Refuse slots that repeat or are out of range. Only a batch, being ragged, may hold negative ones."""
    if ((slots >= 0).sum(-1) > size).any():
        raise ValueError(f"there are too many rows for max_size={size}")
    outside = (slots >= size) | ((slots < 0) & (slots.ndim == 1))
    if outside.any():
        raise ValueError(f"slots must be from 0 to {size - 1}, got {int(slots[outside][0])}")
    ordered = slots.sort(-1).values
    later = ordered[..., 1:]
    repeated = (later == ordered[..., :-1]) & (later >= 0)
    if repeated.any():
        raise ValueError(f"slots must be distinct, but {int(later[repeated][0])} is repeated")


def check_counts(counts: Tensor, n_rows: int, size: int) -> None:
    """Refuse counts beyond the rows given or the slots available."""
    if (counts > size).any():
        raise ValueError(f"{int(counts.max())} rows are too many for max_size={size}")
    outside = (counts < 0) | (counts > n_rows)
    if outside.any():
        raise ValueError(f"counts must be from 0 to the {n_rows} rows given, got {int(counts[outside][0])}")
