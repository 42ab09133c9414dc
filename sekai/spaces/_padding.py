"""The placing of rows in slots, for any number of leading batch axes."""

import torch
from torch import Tensor

# torch 2.11 cannot select among wide unsigned integers, but can among the same bits with a sign.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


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


def leading_slots(counts: Tensor, n_rows: int) -> Tensor:
    """Slots `[..., n_rows]` that keep the first `counts` `[...]` rows in place and leave out the rest."""
    rows = torch.arange(n_rows, device=counts.device)
    return torch.where(rows < counts.unsqueeze(-1), rows, -1)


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
