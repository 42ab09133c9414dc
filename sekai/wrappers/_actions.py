"""Wrappers that map a Box of actions onto the env's. Their layers take NumPy arrays as well as tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._engine.actions import Actions
from sekai._engine.layer import Layer
from sekai.core import ActionWrapper, Env
from sekai.spaces import Box
from sekai.spaces._actions import checked_action
from sekai.tensor._env import TensorEnv
from sekai.tensor._wrapper import TensorWrapper
from sekai.vector import VecActionWrapper, VecEnv

Constant = Callable[[np.ndarray], Any]  # gives a float64 array the type that actions will have


class Clip(Layer):
    """Limits an action to the bounds of `space`."""

    def __init__(self, space: gym.Space, constant: Constant = np.asarray) -> None:
        box = _box("ClipAction", space)
        self._low, self._high = (constant(bound.astype(np.float64)) for bound in (box.low, box.high))

    def action(self, action: Any) -> Any:
        return action.clip(self._low, self._high)


class Rescale(Clip):
    """Maps an action linearly from `action_space` onto the bounds of `space`."""

    def __init__(
        self, space: gym.Space, min_action: ArrayLike, max_action: ArrayLike, constant: Constant = np.asarray
    ) -> None:
        box = _box("RescaleAction", space)
        if not box.is_bounded():
            raise ValueError(f"RescaleAction needs an action space with finite bounds, got {space}")
        super().__init__(box, constant)
        try:
            outer = Box(min_action, max_action, box.shape, np.result_type(box.dtype, np.float32))
        except ValueError as error:
            raise ValueError(f"min_action and max_action must be the bounds of a Box: {error}") from None
        if not (outer.is_bounded() and (outer.low < outer.high).all()):
            raise ValueError("min_action and max_action must be finite, and min_action the smaller")
        origin = outer.low.astype(np.float64)
        gain = (box.high.astype(np.float64) - box.low) / (outer.high - origin)
        self.action_space = outer
        self._origin, self._gain, self._divisor = map(constant, (origin, gain, np.where(gain > 0, gain, 1)))

    def _identity(self) -> dict[str, Any]:
        return {"min_action": self.action_space.low, "max_action": self.action_space.high}

    def action(self, action: Any) -> Any:
        return super().action(self._low + self._gain * (action - self._origin))

    def reverse(self, action: Any) -> Any:
        """The action that is mapped to `action`."""
        return self._origin + (action - self._low) / self._divisor


class MapsActions:
    """`action` takes one action, or a batch of them on a vector env."""

    action_space: Any
    _action_in_order: Any
    _layer: Any
    _inner_env: Callable[[], Any]
    _dtype: Any  # of the wrapped env's actions

    def action(self, action: Any) -> np.ndarray:
        num_envs = getattr(self, "num_envs", None)
        if type(action) is not np.ndarray:
            action = self._action_in_order(action, num_envs)
        checked = checked_action(self.action_space, action, num_envs)
        return self._layer.action(checked).astype(self._dtype)


class ClipAction(MapsActions, ActionWrapper):
    """Clips every action to the bounds of the action space."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._layer, self._dtype = Clip(env.action_space), env.action_space.dtype


class VecClipAction(MapsActions, VecActionWrapper):
    """`ClipAction` for a vector env."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self._layer, self._dtype = Clip(venv.action_space), venv.action_space.dtype


class TensorClipAction(TensorWrapper):
    """Clips every action to the bounds of the action space."""

    def __init__(self, env: TensorEnv) -> None:
        super().__init__(env)
        self._add(Clip(env.action_space, _constants_of(env)))


class _Rescales(MapsActions):
    def __init__(self, env: Any, min_action: ArrayLike, max_action: ArrayLike) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._layer, self._dtype = Rescale(env.action_space, min_action, max_action), env.action_space.dtype
        self.action_space = self._layer.action_space

    def _action_in_order(self, action: Any, num_envs: int | None) -> Any:
        """Weights by name are the weights to hold, whatever the range of the agent's actions."""
        entries = super()._action_in_order(action, num_envs)
        return action if entries is action else self._layer.reverse(np.asarray(entries))

    def reverse_action(self, action: Any) -> np.ndarray:
        """The agent's action that is mapped to the env's `action`."""
        return self._layer.reverse(np.asarray(action, np.float64)).astype(self.action_space.dtype)


class RescaleAction(_Rescales, ActionWrapper):
    """Takes actions in [`min_action`, `max_action`] and maps them linearly onto the env's bounds."""


class VecRescaleAction(_Rescales, VecActionWrapper):
    """`RescaleAction` for a vector env."""

    def __init__(self, venv: VecEnv, min_action: ArrayLike, max_action: ArrayLike) -> None:
        super().__init__(venv, min_action, max_action)


class TensorRescaleAction(TensorWrapper):
    """Takes actions in [`min_action`, `max_action`] and maps them linearly onto the env's bounds."""

    _layer: Rescale

    def __init__(self, env: TensorEnv, min_action: ArrayLike, max_action: ArrayLike) -> None:
        super().__init__(env)
        self._add(Rescale(env.action_space, min_action, max_action, _constants_of(env)))
        self.action_space = self._layer.action_space

    def reverse_action(self, action: Tensor) -> Tensor:
        """The agent's actions [N, ...] that are mapped to the env's `action`."""
        return self._layer.reverse(action)

    def _action_in_order(self, action: Any, num_envs: int | None) -> Any:
        """Weights by name are the weights to hold, whatever the range of the agent's actions."""
        entries = super()._action_in_order(action, num_envs)
        if entries is action:
            return action
        return self.reverse_action(torch.as_tensor(np.array(entries), dtype=self.dtype, device=self.device))

    def _idle_action(self, actions: Actions) -> Tensor:
        return self.reverse_action(self.env._idle_action(actions))


def _box(wrapper: str, space: gym.Space) -> gym.Box:
    if not isinstance(space, gym.Box):
        raise ValueError(f"{wrapper} needs a Box action space, got {space}")
    return space


def _constants_of(env: TensorEnv) -> Callable[[np.ndarray], Tensor]:
    return lambda array: torch.tensor(array, dtype=env.dtype, device=env.device)
