"""Layers that map a Box of actions onto the env's. They take NumPy arrays as well as tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces as gym
from numpy.typing import ArrayLike

from sekai._engine.layer import Layer
from sekai.spaces import Box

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


def _box(wrapper: str, space: gym.Space) -> gym.Box:
    if not isinstance(space, gym.Box):
        raise ValueError(f"{wrapper} needs a Box action space, got {space}")
    return space
