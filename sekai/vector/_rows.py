"""Batches: arrays with one row per sub-env, or dicts and tuples of them."""

from typing import Any

import numpy as np

from sekai._tensors.trees import tree_map


def is_batch(value: Any, n: int) -> bool:
    """Whether every part of `value` is an array of `n` rows."""
    if isinstance(value, dict | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return len(parts) > 0 and all(is_batch(part, n) for part in parts)
    return isinstance(value, np.ndarray) and value.shape[:1] == (n,)


def copy_batch(batch: Any, n: int, name: str) -> Any:
    """A copy of `batch`, which must have `n` rows; a scalar in it is repeated for each."""
    if isinstance(batch, dict):
        return {key: copy_batch(part, n, f"{name}[{key!r}]") for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(copy_batch(part, n, f"{name}[{i}]") for i, part in enumerate(batch))
    array = np.array(batch)
    if array.ndim == 0:
        return np.full(n, array)
    if len(array) != n:
        raise ValueError(f"{name} must have {n} rows, got shape {array.shape}")
    return array


def row_of(batch: Any, index: int) -> Any:
    """A copy of one row. Scalars become Python's own, except times, which would turn into integers."""
    if isinstance(batch, dict):
        return {key: row_of(part, index) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(row_of(part, index) for part in batch)
    if batch is None:
        return None
    if batch.ndim > 1:
        return batch[index].copy()
    return batch[index] if batch.dtype.kind in "mM" else batch.item(index)


def select_rows(mask: np.ndarray, chosen: Any, other: Any) -> Any:
    """A new batch with the rows of `chosen` where `mask` `(n,)` is set, and of `other` elsewhere."""
    return tree_map(lambda a, b: np.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, other)
