"""Telling the rounding of an account from its risk, so that no ratio divides by the former."""

from typing import Any

import numpy as np
import pandas as pd
import torch

# A change this small, relative to the totals that it is a difference of, is float64's rounding error.
ROUNDING = 64 * float(np.finfo(np.float64).eps)
# The same for float32. A change lies between two totals, and each is off by up to one last place.
FLOAT32_ROUNDING = 2 * float(np.finfo(np.float32).eps)


def has_float32_dtype(values: Any) -> Any:
    """Whether an array, tensor, list or pandas object holds float32; `(N,)` bool for a DataFrame."""
    if isinstance(values, torch.Tensor):
        return values.dtype == torch.float32
    if isinstance(values, pd.DataFrame):
        return (values.dtypes == np.float32).to_numpy()
    return np.asarray(values).dtype == np.float32


def came_from_float32(totals: np.ndarray) -> np.ndarray:
    """For each column of float64 `totals`, whether they are float32 numbers that were widened, as by `item`.

    Whole numbers fit any format, and so prove nothing.
    """
    with np.errstate(over="ignore"):
        fits = (totals.astype(np.float32) == totals).all(axis=0)
    return fits & (totals != totals.round()).any(axis=0)


def steadied(changes: np.ndarray, is_float32: Any, scale: Any) -> np.ndarray:
    """`changes`, with their mean in each float32 column that only rounding keeps from being constant.

    `scale` is the size of the totals that they are differences of: 1 for returns. Rounding never makes a
    rising total fall, so a column with both gains and losses is left alone, however small they are.
    """
    lowest, highest = changes.min(axis=0), changes.max(axis=0)
    rounding = FLOAT32_ROUNDING * np.maximum(scale, np.maximum(-lowest, highest))
    steady = is_float32 & (highest - lowest <= 2 * rounding) & ((lowest >= 0) | (highest <= 0))
    return np.where(steady, changes.mean(axis=0), changes) if np.any(steady) else changes
