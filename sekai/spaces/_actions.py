"""The validation of actions that single and vector envs share."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from sekai.errors import InvalidAction
from sekai.spaces._space import as_array


def checked_action(space: gym.Space, action: Any, batch: int | None = None) -> np.ndarray:
    """A new array holding `action`: float64 for a Box, int64 for the discrete spaces.

    `space` describes one env, and `batch` is the size of a leading axis, if there is one. A Box's bounds are
    left to the env. A wrong shape or type, a non-finite number or an index out of range is an InvalidAction.
    """
    if batch is None and type(action) is int and isinstance(space, gym.Discrete):
        if 0 <= action - int(space.start) < int(space.n):
            return np.array(action, dtype=np.int64)
        raise InvalidAction(action, space, "it is out of range")

    array = as_array(action)
    shape = space.shape if batch is None else (batch, *(space.shape or ()))
    if array is None:
        raise InvalidAction(action, space, f"expected shape {shape}, got something that is not a NumPy array")
    if array.shape != shape:
        raise InvalidAction(action, space, f"expected shape {shape}, got {array.shape}")

    if isinstance(space, gym.Box):
        if array.dtype.kind not in "fiu":
            raise InvalidAction(action, space, f"expected finite numbers, got dtype {array.dtype}")
        clean = array.astype(np.float64)
        valid, fault = np.isfinite(clean), "is not finite"
    else:
        first, last = _index_range(space)
        if array.dtype.kind not in ("iub" if isinstance(space, gym.MultiBinary) else "iu"):
            raise InvalidAction(action, space, f"expected an integer dtype, got {array.dtype}")
        clean = array.astype(np.int64)
        valid, fault = (array >= first) & (array <= last), "is out of range"

    if np.count_nonzero(valid) == clean.size:
        return clean
    culprit = "it" if batch is None else f"the action of sub-env {np.argwhere(~valid)[0, 0]}"
    raise InvalidAction(action, space, f"{culprit} {fault}")


def checked_nested_action(
    space: gym.Space, action: Any, batch: int | None = None, check: Callable[..., Any] = checked_action
) -> Any:
    """`check(space, action, batch)` for each part of an action that may be a dict or a tuple."""
    if isinstance(space, gym.Dict):
        if not isinstance(action, Mapping) or action.keys() != space.spaces.keys():
            raise InvalidAction(action, space, f"expected a dict with the keys {list(space.spaces)}")
        return {key: checked_nested_action(part, action[key], batch, check) for key, part in space.items()}
    if isinstance(space, gym.Tuple):
        if not isinstance(action, tuple | list) or len(action) != len(space.spaces):
            raise InvalidAction(action, space, f"expected a tuple of {len(space.spaces)} parts")
        return tuple(checked_nested_action(*pair, batch, check) for pair in zip(space, action, strict=True))
    return check(space, action, batch)


def _index_range(space: gym.Space) -> tuple[Any, Any]:
    """The first and the last valid index."""
    if isinstance(space, gym.Discrete):
        return space.start, space.start + (space.n - 1)
    if isinstance(space, gym.MultiDiscrete):
        return space.start, space.start + (space.nvec - 1)
    if isinstance(space, gym.MultiBinary):
        return 0, 1
    raise TypeError(f"actions cannot be checked against {space}")
