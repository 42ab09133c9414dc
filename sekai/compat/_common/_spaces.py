"""Spaces, as sekai's classes or as Gymnasium's own."""

import copy
from typing import Any

from gymnasium import spaces as gym

from sekai import spaces


def space_to_gymnasium(space: gym.Space) -> gym.Space:
    """An equal space made of Gymnasium's own classes, with keys in the same order.

    A MaskedBox becomes a Dict, and a Sequence loses its `max_length`. A class of your own is copied.
    """
    _check(space)
    if isinstance(space, gym.Dict):
        return gym.Dict({key: space_to_gymnasium(part) for key, part in space.items()}, sort_keys=False)
    if isinstance(space, gym.Tuple):
        return gym.Tuple(map(space_to_gymnasium, space.spaces))
    if isinstance(space, gym.Sequence):
        return gym.Sequence(space_to_gymnasium(space.feature_space), stack=space.stack)
    if isinstance(space, gym.Discrete):
        return gym.Discrete(space.n, start=space.start, dtype=space.dtype)
    return _array_space(space, gym)


def space_from_gymnasium(space: gym.Space) -> Any:
    """An equal space made of sekai's classes. One that sekai has no class for, such as Text, is copied."""
    _check(space)
    if isinstance(space, spaces.Space):
        return copy.deepcopy(space)
    if isinstance(space, gym.Dict):
        return spaces.Dict({key: space_from_gymnasium(part) for key, part in space.items()})
    if isinstance(space, gym.Tuple):
        return spaces.Tuple(map(space_from_gymnasium, space.spaces))
    if isinstance(space, gym.Sequence):
        return spaces.Sequence(space_from_gymnasium(space.feature_space), stack=space.stack)
    if isinstance(space, gym.Discrete):
        return spaces.Discrete(int(space.n), start=int(space.start))
    return _array_space(space, spaces)


def _array_space(space: gym.Space, library: Any) -> Any:
    if isinstance(space, gym.Box):
        return library.Box(space.low.copy(), space.high.copy(), space.shape, space.dtype)
    if isinstance(space, gym.MultiDiscrete):
        return library.MultiDiscrete(space.nvec, space.dtype, start=space.start)
    if isinstance(space, gym.MultiBinary):
        return library.MultiBinary(space.n)
    return copy.deepcopy(space)


def _check(space: Any) -> None:
    if not isinstance(space, gym.Space):
        raise TypeError(f"space must be one of sekai's or Gymnasium's spaces, got {space!r:.80}")
