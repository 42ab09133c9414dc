"""Spaces, observations and action masks in the forms that other libraries take."""

import copy
from types import ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym

from sekai import spaces
from sekai.spaces import MaskedBox
from sekai.spaces._parts import ARRAYS, Path, part_at, parts_of
from sekai.utils import _checks
from sekai.utils.masking import flatten_action_mask


def space_to_gymnasium(space: gym.Space) -> gym.Space:
    """An equal space made of Gymnasium's own classes, with keys in the same order.

    A MaskedBox becomes a Dict, and a Sequence loses its `max_length`. A class of your own is copied.
    """
    return _rebuilt(space, gym)


def space_from_gymnasium(space: gym.Space) -> Any:
    """An equal space made of sekai's classes. One that sekai has no class for, such as Text, is copied."""
    return _rebuilt(space, spaces)


def _rebuilt(space: gym.Space, library: ModuleType) -> Any:
    """`space` in the classes of `library`, which is Gymnasium's module of spaces or sekai's."""
    if not isinstance(space, gym.Space):
        raise TypeError(f"space must be one of sekai's or Gymnasium's spaces, got {space!r:.80}")
    if library is spaces and isinstance(space, spaces.Space):
        return copy.deepcopy(space)
    if isinstance(space, gym.Dict):
        parts = {key: _rebuilt(part, library) for key, part in space.items()}
        return gym.Dict(parts, sort_keys=False) if library is gym else spaces.Dict(parts)
    if isinstance(space, gym.Tuple):
        return library.Tuple([_rebuilt(part, library) for part in space])
    if isinstance(space, gym.Sequence):
        return library.Sequence(_rebuilt(space.feature_space, library), stack=space.stack)
    if isinstance(space, gym.Discrete):
        dtype = {"dtype": space.dtype} if library is gym else {}  # sekai's is always int64
        return library.Discrete(int(space.n), start=int(space.start), **dtype)
    if isinstance(space, gym.Box):
        return library.Box(space.low.copy(), space.high.copy(), space.shape, space.dtype)
    if isinstance(space, gym.MultiDiscrete):
        return library.MultiDiscrete(space.nvec, space.dtype, start=space.start)
    if isinstance(space, gym.MultiBinary):
        return library.MultiBinary(space.n)
    return copy.deepcopy(space)


class Observations:
    """Converts elements of one of sekai's spaces, or batches of them, to elements of `space`."""

    def __init__(self, space: gym.Space, flatten_keys: bool) -> None:
        self.space = space_to_gymnasium(space)
        self._paths: dict[str, Path] | None = None
        if _checks.flag("flatten_keys", flatten_keys) and isinstance(space, gym.Dict | gym.Tuple):
            self._paths = _flat_keys(space)
            self.space = gym.Dict(self.flat(self.space), sort_keys=False)

    def one(self, observation: Any) -> Any:
        """One observation, sharing nothing with the original."""
        return _copied(self.space, self.flat(observation))

    def batch(self, observations: Any) -> Any:
        """A batch of observations, sharing nothing with the original."""
        return _copied(self.space, self.flat(observations), batched=True)

    def flat(self, nested: Any) -> Any:
        """The same parts under the keys of `space`. That is all that a market's own results need."""
        if self._paths is None:
            return nested
        return {key: part_at(nested, path) for key, path in self._paths.items()}


def _copied(space: gym.Space, value: Any, *, batched: bool = False) -> Any:
    if isinstance(space, gym.Dict):
        return {key: _copied(part, value[key], batched=batched) for key, part in space.items()}
    if isinstance(space, gym.Tuple):
        return tuple(_copied(*pair, batched=batched) for pair in zip(space.spaces, value, strict=True))
    if isinstance(space, ARRAYS):
        array = np.array(value, dtype=space.dtype)
        return array[()] if isinstance(space, gym.Discrete) else array
    if not isinstance(space, gym.Sequence):
        return copy.deepcopy(value)
    if batched:
        return tuple(_copied(space, one) for one in value)
    if space.stack:
        return _copied(space.feature_space, value, batched=True)
    return tuple(_copied(space.feature_space, item) for item in value)


def _flat_keys(space: gym.Space) -> dict[str, Path]:
    """Where each flat key's value is. Keys suit `torch.nn.ModuleDict`, in which policies use them."""
    reserved = dir(torch.nn.ModuleDict())
    paths: dict[str, Path] = {}
    for path, _ in parts_of(space):
        key = "_".join(map(str, path)).replace(".", "_")
        if isinstance(space, MaskedBox | gym.Tuple) or key in reserved:
            key = f"observation_{key}"
        if key in paths:
            raise ValueError(f"the observation's entries {paths[key]} and {path} both flatten to {key!r}")
        paths[key] = path
    return paths


def sampling_mask(space: gym.Space, mask: Any) -> Any:
    """A mask, flat or not, as int8 in the form that `space` samples with."""
    if mask is None or not isinstance(space, gym.Discrete | gym.MultiDiscrete | gym.Box):
        return mask
    if isinstance(space, gym.MultiDiscrete):
        if len(mask) == space.nvec.sum() and np.ndim(mask[0]) == 0:
            mask = np.split(np.asarray(mask), space.nvec.cumsum()[:-1])
        return tuple(np.split(flatten_action_mask(space, mask), space.nvec.cumsum()[:-1]))
    if isinstance(space, gym.Box) and np.size(mask) == space.low.size:
        mask = np.reshape(mask, space.shape)
    return flatten_action_mask(space, mask).reshape(space.shape or -1)
