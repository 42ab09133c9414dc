"""Observations as other libraries take them: new arrays of the declared dtype, under flat keys if asked."""

import copy
import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym

from sekai.compat._common._spaces import space_to_gymnasium
from sekai.spaces import MaskedBox
from sekai.utils import _checks

_Path = tuple[Any, ...]
_ROOT = "observation"


class Observations:
    """Converts elements of one of sekai's spaces, or batches of them, to elements of `space`."""

    def __init__(self, space: gym.Space, flatten_keys: bool) -> None:
        self.space = space_to_gymnasium(space)
        self._paths: dict[str, _Path] | None = None
        if _checks.flag("flatten_keys", flatten_keys) and isinstance(space, gym.Dict | gym.Tuple):
            self._paths = _flat_keys(space)
            self.space = gym.Dict(self._flat(self.space), sort_keys=False)

    def one(self, observation: Any) -> Any:
        """One observation, sharing nothing with the original."""
        return _copied(self.space, self._flat(observation))

    def batch(self, observations: Any) -> Any:
        """A batch of observations, sharing nothing with the original."""
        return _copied(self.space, self._flat(observations), batched=True)

    def _flat(self, nested: Any) -> Any:
        if self._paths is None:
            return nested
        return {key: functools.reduce(operator.getitem, path, nested) for key, path in self._paths.items()}


def _copied(space: gym.Space, value: Any, *, batched: bool = False) -> Any:
    if isinstance(space, gym.Dict):
        return {key: _copied(part, value[key], batched=batched) for key, part in space.items()}
    if isinstance(space, gym.Tuple):
        return tuple(_copied(*pair, batched=batched) for pair in zip(space.spaces, value, strict=True))
    if isinstance(space, gym.Box | gym.MultiDiscrete | gym.MultiBinary):
        return np.array(value, dtype=space.dtype)
    if isinstance(space, gym.Discrete):
        return np.array(value, dtype=space.dtype)[()]
    if not isinstance(space, gym.Sequence):
        return copy.deepcopy(value)
    if batched:
        return tuple(_copied(space, row) for row in value)
    if space.stack:
        return _copied(space.feature_space, value, batched=True)
    return tuple(_copied(space.feature_space, item) for item in value)


def _flat_keys(space: gym.Space) -> dict[str, _Path]:
    """Where each flat key's value is. Keys suit `torch.nn.ModuleDict`, in which policies use them."""
    reserved = dir(torch.nn.ModuleDict())
    paths: dict[str, _Path] = {}
    for path in _leaves(space):
        key = "_".join(map(str, path)).replace(".", "_")
        if isinstance(space, MaskedBox | gym.Tuple) or key in reserved:
            key = f"{_ROOT}_{key}"
        if key in paths:
            raise ValueError(f"the observation's entries {paths[key]} and {path} both flatten to {key!r}")
        paths[key] = path
    return paths


def _leaves(space: gym.Space, path: _Path = ()) -> Iterator[_Path]:
    if isinstance(space, gym.Dict | gym.Tuple):
        for key, part in space.items() if isinstance(space, gym.Dict) else enumerate(space.spaces):
            yield from _leaves(part, (*path, key))
    else:
        yield path
