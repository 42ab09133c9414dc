"""Short, stable descriptions of parameters, by which a snapshot recognises its env."""

import hashlib
from typing import Any

import numpy as np
import torch

_MAX_DEPTH = 8


def fingerprint(value: Any, depth: int = 0) -> str:
    """Describe `value` the same way in every process. Arrays shrink to a digest.

    An object is described by its `_identity()` if it has one, and else by its public attributes.
    Stored snapshots hold these strings, so they must not change from one release to the next.
    """
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, np.ndarray | np.generic):
        return _array(np.asarray(value))
    if value is None or isinstance(value, bool | int | float | str):
        return repr(value)
    if hasattr(value, "__qualname__"):
        return value.__qualname__
    if depth > _MAX_DEPTH:
        return type(value).__name__
    if isinstance(value, list | tuple):
        return f"({', '.join(fingerprint(item, depth + 1) for item in value)})"
    if isinstance(value, dict):
        return ", ".join(sorted(f"{key}={fingerprint(item, depth + 1)}" for key, item in value.items()))
    if hasattr(value, "_identity"):
        described = value._identity()
    else:
        described = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
    return f"{type(value).__name__}({fingerprint(described, depth + 1)})"


def _array(array: np.ndarray) -> str:
    if array.ndim == 0:
        return repr(array.item())
    if array.dtype.kind == "f":
        # Single precision, so that the last bit of another machine's arithmetic is no mismatch.
        with np.errstate(over="ignore"):
            array = np.where(np.isnan(array), np.nan, array).astype("<f4")
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return f"array{array.shape}#{hashlib.sha256(content).hexdigest()[:16]}"
