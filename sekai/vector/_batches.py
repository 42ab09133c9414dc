"""Batches, which are arrays with one entry for each sub-env or dicts and tuples of them, and their parts."""

from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces as gym

from sekai._tensors.trees import tree_map
from sekai.errors import InvalidAction
from sekai.spaces._actions import checked_action, checked_nested_action
from sekai.spaces._parts import ARRAYS
from sekai.utils import _checks


def is_batch(value: object, n: int) -> bool:
    """Whether every part of `value` is an array of `n` entries."""
    if isinstance(value, dict | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return len(parts) > 0 and all(is_batch(part, n) for part in parts)
    return isinstance(value, np.ndarray) and value.shape[:1] == (n,)


def copy_batch(batch: Any, n: int, name: str) -> Any:
    """A copy of `batch`, which must have `n` entries; a scalar in it is repeated for each."""
    if isinstance(batch, dict):
        return {key: copy_batch(part, n, f"{name}[{key!r}]") for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(copy_batch(part, n, f"{name}[{i}]") for i, part in enumerate(batch))
    array = np.array(batch)
    if array.ndim == 0:
        return np.full(n, array)
    if len(array) != n:
        raise ValueError(f"{name} must have {n} entries, got shape {array.shape}")
    return array


def entry_of(batch: Any, index: int) -> Any:
    """A copy of one sub-env's. Scalars become Python's own, except times, which would turn into integers."""
    if isinstance(batch, dict):
        return {key: entry_of(part, index) for key, part in batch.items()}
    if isinstance(batch, tuple):
        return tuple(entry_of(part, index) for part in batch)
    if batch is None:
        return None
    if batch.ndim > 1:
        return batch[index].copy()
    return batch[index] if batch.dtype.kind in "mM" else batch.item(index)


def select_envs(mask: np.ndarray, chosen: Any, other: object) -> Any:
    """A new batch with the entries of `chosen` where `mask` `(n,)` is set, and of `other` elsewhere."""
    return tree_map(lambda a, b: np.where(mask.reshape(-1, *[1] * (a.ndim - 1)), a, b), chosen, other)


def make_seed_sequence(seed: int | None, n: int) -> list[Any]:
    """`n` independent seeds spawned from one, or `n` Nones. The first k are the same for every `n`."""
    n = _checks.count("n", n, at_least=0, at_most=_checks.MAX_ENVS)
    if seed is None:
        return [None] * n
    return [int(child.generate_state(1)[0]) for child in np.random.SeedSequence(_checks.seed(seed)).spawn(n)]


def split_actions(space: gym.Space, actions: Any, n: int) -> list[Any]:
    """Each sub-env's action, or an InvalidAction that names the first one at fault."""
    return _split(space, checked_nested_action(space, actions, n, _checked_part), n)


def _split(space: gym.Space, batch: Any, n: int) -> list[Any]:
    """As `space_utils.iterate`, which cannot tell how many elements an empty dict or tuple stands for."""
    if isinstance(space, gym.Dict):
        columns = {key: _split(part, batch[key], n) for key, part in space.items()}
        return [{key: column[index] for key, column in columns.items()} for index in range(n)]
    if isinstance(space, gym.Tuple):
        parts = [_split(part, column, n) for part, column in zip(space, batch, strict=True)]
        return [tuple(part[index] for part in parts) for index in range(n)]
    return list(batch)


def _checked_part(space: gym.Space, actions: Any, n: int) -> Any:
    if isinstance(space, ARRAYS):
        return _checked_array(space, actions, n)
    if not _has_one_each(actions, n):
        raise InvalidAction(actions, space, f"expected {n} actions, one per sub-env")
    for index, action in enumerate(actions):
        if action not in space:
            raise InvalidAction(action, space, f"the action of sub-env {index} is not in the space")
    return actions


def named_actions_by_env(actions: Any, n: int) -> list[Any] | None:
    """Each sub-env's action if they have labels.

    That is a Series for all, a dict of a number or an array (n,) for each name, a DataFrame with a row for
    each sub-env, or a list of Series or dicts.
    """
    if isinstance(actions, pd.Series):
        return [actions] * n
    if isinstance(actions, dict):
        # Anything but one value for each sub-env goes to all of them, which refuse what they cannot read.
        columns = {name: x if np.shape(x) == (n,) else [x] * n for name, x in actions.items()}
        return [{name: column[i] for name, column in columns.items()} for i in range(n)]
    if isinstance(actions, pd.DataFrame):
        actions = [one for _, one in actions.iterrows()] * (n if len(actions) == 1 else 1)
    is_list = isinstance(actions, list | tuple) and len(actions) == n
    return list(actions) if is_list and all(isinstance(one, pd.Series | dict) for one in actions) else None


def _checked_array(space: gym.Space, actions: Any, n: int) -> np.ndarray:
    try:
        clean = checked_action(space, actions, n)
    except InvalidAction:
        for index, action in enumerate(actions if _has_one_each(actions, n) else ()):
            try:
                checked_action(space, action)
            except InvalidAction as error:
                raise InvalidAction(action, space, f"in sub-env {index}, {error.reason}") from None
        raise
    if np.asarray(actions).dtype == np.float64 and np.dtype(space.dtype).kind == "f":
        return clean  # an env should go on computing with these in float64
    # The space's own dtype, unless that would round the action.
    with np.errstate(over="ignore", invalid="ignore"):
        cast = clean.astype(space.dtype)
    return cast if np.array_equal(cast, clean) else clean


def _has_one_each(actions: Any, n: int) -> bool:
    return (isinstance(actions, list | tuple) or getattr(actions, "ndim", 0) > 0) and len(actions) == n
