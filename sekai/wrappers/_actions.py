"""Wrappers that map a Box of actions onto the env's."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sekai._layers.actions import Clip, Rescale
from sekai.core import ActionWrapper
from sekai.spaces._actions import checked_action
from sekai.vector import VecActionWrapper


class MapsActions:
    """`action` takes one action, or a batch of them on a vector env."""

    action_space: Any
    _action_in_order: Any
    _layer: Any
    _dtype: Any  # of the wrapped env's actions

    def action(self, action: Any) -> np.ndarray:
        rows = getattr(self, "num_envs", None)
        if type(action) is not np.ndarray:
            action = self._action_in_order(action, rows)
        checked = checked_action(self.action_space, action, rows)
        return self._layer.action(checked).astype(self._dtype)


class _Rescales(MapsActions):
    def _take_range(self, space: Any, min_action: ArrayLike, max_action: ArrayLike) -> None:
        self._layer, self._dtype = Rescale(space, min_action, max_action), space.dtype
        self.action_space = self._layer.action_space

    def _action_in_order(self, action: Any, rows: int | None) -> Any:
        """Weights by name are the weights to hold, whatever the range of the agent's actions."""
        entries = super()._action_in_order(action, rows)
        return action if entries is action else self._layer.reverse(np.asarray(entries))

    def reverse_action(self, action: Any) -> np.ndarray:
        """The agent's action that is mapped to the env's `action`."""
        return self._layer.reverse(np.asarray(action, np.float64)).astype(self.action_space.dtype)


class ClipAction(MapsActions, ActionWrapper):
    """Clips every action to the bounds of the action space."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._layer, self._dtype = Clip(env.action_space), env.action_space.dtype


class VecClipAction(MapsActions, VecActionWrapper):
    """`ClipAction` for a vector env."""

    def __init__(self, venv: Any) -> None:
        super().__init__(venv)
        self._layer, self._dtype = Clip(venv.action_space), venv.action_space.dtype


class RescaleAction(_Rescales, ActionWrapper):
    """Takes actions in [`min_action`, `max_action`] and maps them linearly onto the env's bounds."""

    def __init__(self, env: Any, min_action: ArrayLike, max_action: ArrayLike) -> None:
        super().__init__(env)
        self._take_range(env.action_space, min_action, max_action)


class VecRescaleAction(_Rescales, VecActionWrapper):
    """`RescaleAction` for a vector env."""

    def __init__(self, venv: Any, min_action: ArrayLike, max_action: ArrayLike) -> None:
        super().__init__(venv)
        self._take_range(venv.action_space, min_action, max_action)
