"""Short, stable descriptions of parameters, by which a snapshot recognises its env."""

import enum
import functools
import hashlib
import inspect
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from sekai._tensors.portable import is_built_in

_MAX_DEPTH = 8
_COMPREHENSION = re.compile(r"<(list|set|dict)comp>\.")  # in a qualified name up to Python 3.11


def fingerprint(value: object, depth: int = 0) -> str:
    """Describe `value` the same way in every process and on every machine. Arrays shrink to a digest.

    An object is described by its `_identity()` if it has one, and else by its public attributes.
    Stored snapshots hold these strings, so they must not change from one release to the next: a class that
    is renamed keeps its first name in `_stored_name`, and arguments at sekai's own defaults are left out, so
    that a class can gain one.
    """
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().numpy()
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, np.ndarray | np.generic):
        return _array(np.asarray(value))
    if isinstance(value, float):
        return repr(float(f"{value:.12g}") + 0.0)  # without the last bits, which differ between machines
    if value is None or isinstance(value, bool | int | str):
        return repr(value)
    if hasattr(value, "__qualname__"):
        return _COMPREHENSION.sub("", value.__qualname__)
    name = vars(type(value)).get("_stored_name", type(value).__name__)
    if depth > _MAX_DEPTH:
        return name
    if isinstance(value, list | tuple):
        return f"({', '.join(fingerprint(item, depth + 1) for item in value)})"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(fingerprint(item, depth + 1) for item in value))}}}"
    if isinstance(value, Mapping):
        return ", ".join(sorted(f"{key}={fingerprint(item, depth + 1)}" for key, item in value.items()))
    if hasattr(value, "_identity"):
        described, defaults = value._identity(), _defaults(type(value).__init__)
    elif hasattr(value, "to_numpy"):  # pandas, whose attributes say nothing of the content
        return _array(value.to_numpy())
    else:
        described = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}
        defaults = {}
    prints = {key: fingerprint(item, depth + 2) for key, item in described.items()}
    return f"{name}({', '.join(sorted(f'{k}={v}' for k, v in prints.items() if v != defaults.get(k)))})"


@functools.lru_cache(maxsize=256)
def _defaults(constructor: Any) -> dict[str, str]:
    """Fingerprints by argument. A user's class has none, as nothing promises that its defaults stay."""
    if not is_built_in(constructor):
        return {}
    arguments = inspect.signature(constructor).parameters.values()
    return {one.name: fingerprint(one.default) for one in arguments if one.default is not one.empty}


def _array(array: np.ndarray) -> str:
    if array.ndim == 0 and array.dtype.kind in "biufU":
        return fingerprint(array.item())
    return f"array{array.shape}#{hashlib.sha256(_content(array)).hexdigest()[:16]}"


def _content(array: np.ndarray) -> bytes:
    """The values, whatever their width, byte order or unit of time, which vary with the libraries."""
    kind = array.dtype.kind
    if kind == "f":
        # Single precision, so that the last bit of another machine's arithmetic is no mismatch.
        with np.errstate(over="ignore"):
            return (np.where(np.isnan(array), np.nan, array).astype("<f4") + 0).astype("<f4").tobytes()
    if kind in "biu":
        return array.astype("<i8").tobytes()
    if kind == "M":
        seconds = array.astype("<M8[s]")
        return seconds.tobytes() + (array - seconds).astype("<m8[ns]").tobytes()
    return "\0".join(map(str, array.ravel().tolist())).encode()
