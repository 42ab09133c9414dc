"""Wrappers that map a Box of actions onto the env's."""

from typing import Any

import numpy as np
from gymnasium import spaces as gym
from numpy.typing import ArrayLike

from sekai.core import ActionWrapper
from sekai.spaces import Box
from sekai.spaces._actions import checked_action
from sekai.vector import VecActionWrapper


class _BoxActions:
    """`action` takes one action, or a batch of them on a vector env."""

    action_space: Any

    def _take_box(self, space: Any) -> None:
        if not isinstance(space, gym.Box):
            raise ValueError(f"{type(self).__name__} needs a Box action space, got {space}")
        self._inner = space

    def _checked(self, action: Any) -> np.ndarray:
        return checked_action(self.action_space, action, getattr(self, "num_envs", None))

    def _fitted(self, action: np.ndarray) -> np.ndarray:
        return np.clip(action, self._inner.low, self._inner.high).astype(self._inner.dtype)


class _Clip(_BoxActions):
    def action(self, action: Any) -> np.ndarray:
        return self._fitted(self._checked(action))


class _Rescale(_BoxActions):
    def _take_range(self, space: Any, min_action: ArrayLike, max_action: ArrayLike) -> None:
        self._take_box(space)
        if not space.is_bounded():
            raise ValueError(f"{type(self).__name__} needs an action space with finite bounds, got {space}")
        outer = Box(min_action, max_action, space.shape, np.result_type(space.dtype, np.float32))
        if not (outer.is_bounded() and (outer.low < outer.high).all()):
            raise ValueError("min_action and max_action must be finite, and min_action the smaller")
        self.action_space = outer
        self._gain = (space.high.astype(np.float64) - space.low) / (outer.high.astype(np.float64) - outer.low)

    def action(self, action: Any) -> np.ndarray:
        return self._fitted(self._inner.low + self._gain * (self._checked(action) - self.action_space.low))

    def reverse_action(self, action: Any) -> np.ndarray:
        """The agent's action that `action` maps to the env's."""
        offset = (np.asarray(action, np.float64) - self._inner.low) / np.where(self._gain > 0, self._gain, 1)
        return (self.action_space.low + offset).astype(self.action_space.dtype)


class ClipAction(_Clip, ActionWrapper):
    """Clips every action to the bounds of the action space."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._take_box(env.action_space)


class VecClipAction(_Clip, VecActionWrapper):
    """`ClipAction` for a vector env."""

    def __init__(self, venv: Any) -> None:
        super().__init__(venv)
        self._take_box(venv.action_space)


class RescaleAction(_Rescale, ActionWrapper):
    """Takes actions in [`min_action`, `max_action`] and maps them linearly onto the env's bounds."""

    def __init__(self, env: Any, min_action: ArrayLike, max_action: ArrayLike) -> None:
        super().__init__(env)
        self._take_range(env.action_space, min_action, max_action)


class VecRescaleAction(_Rescale, VecActionWrapper):
    """`RescaleAction` for a vector env."""

    def __init__(self, venv: Any, min_action: ArrayLike, max_action: ArrayLike) -> None:
        super().__init__(venv)
        self._take_range(venv.action_space, min_action, max_action)
