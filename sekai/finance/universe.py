"""Stable slots for a universe whose members come and go.

An instrument keeps its slot for as long as it is present, and newcomers take the lowest free slots in order.
`SlotMap` applies that rule to names, and `assign_slots` to batches of tensors.
"""

from collections.abc import Hashable, Iterable

import numpy as np
import torch
from torch import Tensor

from sekai.utils import _checks

__all__ = ["SlotMap", "assign_slots"]

_MAX_SLOTS = 2**24


class SlotMap:
    """Gives each of up to `max_slots` instruments, named by any hashable value, a slot that does not move."""

    def __init__(self, max_slots: int) -> None:
        self._max_slots = _checks.count("max_slots", max_slots, at_most=_MAX_SLOTS)
        self.reset()

    @property
    def max_slots(self) -> int:
        """The number of slots."""
        return self._max_slots

    @property
    def assets(self) -> tuple[Hashable, ...]:
        """The instrument in each slot, or None where it is empty."""
        return self._owners

    @property
    def mask(self) -> np.ndarray:
        """int8 `(max_slots,)`: 1 where a slot is occupied."""
        return np.array([owner is not None for owner in self._owners], dtype=np.int8)

    @property
    def changed(self) -> np.ndarray:
        """bool `(max_slots,)`: the slots that the last `update` filled, emptied or handed over."""
        return self._changed.copy()

    def reset(self) -> None:
        """Empty every slot."""
        self._slots: dict[Hashable, int] = {}
        self._owners: tuple[Hashable, ...] = (None,) * self._max_slots
        self._changed = np.zeros(self._max_slots, dtype=bool)

    def update(self, present: Iterable[Hashable]) -> np.ndarray:
        """Free the slots of those who left, seat the newcomers, and return the slot of each of `present`."""
        names = self._checked(present)
        kept = {self._slots[name] for name in names if name in self._slots}
        free = (slot for slot in range(self._max_slots) if slot not in kept)
        slots = {name: self._slots[name] if name in self._slots else next(free) for name in names}
        owners = {slot: name for name, slot in slots.items()}

        self._changed = np.zeros(self._max_slots, dtype=bool)
        self._changed[list({*self._slots.values(), *owners} - kept)] = True
        self._slots, self._owners = slots, tuple(owners.get(slot) for slot in range(self._max_slots))
        return np.array(list(slots.values()), dtype=np.int64)

    def slot_of(self, asset: Hashable) -> int | None:
        """The slot of `asset`, or None if it is absent."""
        return self._slots.get(asset)

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, asset: Hashable) -> bool:
        return asset in self._slots

    def __repr__(self) -> str:
        return f"SlotMap(max_slots={self._max_slots}, occupied={len(self)})"

    def _checked(self, present: Iterable[Hashable]) -> list[Hashable]:
        if isinstance(present, str | bytes):
            raise ValueError(f"expected a collection of instruments, got the one name {present!r:.80}")
        # The elements of a tensor hash by identity, so no two would ever be the same instrument.
        names = present.tolist() if isinstance(present, Tensor) else list(present)
        if len(names) > self._max_slots:
            raise ValueError(f"{len(names)} instruments are too many for max_slots={self._max_slots}")
        seen = set()
        for name in names:
            if name is None:
                raise ValueError("None marks an empty slot, so it cannot name an instrument")
            if name in seen:
                raise ValueError(f"instruments must be distinct, but {name!r:.80} is a duplicate")
            seen.add(name)
        return names


def assign_slots(owners: Tensor, listed: Tensor) -> Tensor:
    """The next owners of the slots, computed on the tensors' device without reading from it.

    `owners` is int64 `[N, S]`: distinct asset indices, or -1 for an empty slot. `listed` is bool `[N, A]`.
    Owners that are still listed stay put. The other listed assets take the lowest free slots in column
    order, and any that are left over wait.
    """
    if owners.dtype != torch.int64 or listed.dtype != torch.bool:
        raise ValueError(f"owners must be int64 and listed bool, got {owners.dtype} and {listed.dtype}")
    if min(owners.ndim, listed.ndim) == 0 or owners.shape[:-1] != listed.shape[:-1]:
        raise ValueError(
            f"owners must be [N, S] and listed [N, A], got {list(owners.shape)} and {list(listed.shape)}"
        )
    batch, n_slots = owners.shape[:-1], owners.shape[-1]
    # A first column that is never listed stands for nobody, so that an empty slot needs no special case.
    listed = torch.cat([listed.new_zeros((*batch, 1)), listed], dim=-1)
    kept = listed.gather(-1, owners + 1)
    waiting = listed.scatter(-1, owners + 1, False)

    # Places in the queue count from 1. Place 0 collects the assets that get no slot, and is never used.
    place = waiting.cumsum(-1)
    place = torch.where(waiting & (place <= n_slots), place, 0)
    assets = torch.arange(-1, listed.shape[-1] - 1, device=owners.device).expand_as(place)
    queue = owners.new_full((*batch, n_slots + 1), -1).scatter(-1, place, assets)
    return torch.where(kept, owners, queue.gather(-1, (~kept).cumsum(-1)))
