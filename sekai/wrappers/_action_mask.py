"""The action mask as a part of the observation."""

from typing import Any

from gymnasium import spaces as gym

from sekai._engine.layer import Layer
from sekai._engine.state import Frame
from sekai.spaces._parts import with_entry
from sekai.tensor._wrapper import TensorWrapper, mask_of
from sekai.utils.masking import action_mask_space
from sekai.vector import VecEnv
from sekai.wrappers._layered import Layered, LayeredVecWrapper, LayeredWrapper, Setting


class ShowMask(Layer):
    """The flat action mask under `key`; it allows everything if the env masks nothing."""

    reads_mask = True

    def __init__(self, space: gym.Space, action_space: gym.Space, key: str) -> None:
        entry = action_mask_space(action_space)
        self.space, self._nests = with_entry(space, key, entry)
        self.key, self._width = key, entry.shape[0]

    def view(self, own: None, shared: None, frame: Frame) -> Frame:
        seen = {"observation": frame.observation} if self._nests else frame.observation
        return frame._replace(observation={**seen, self.key: mask_of(frame, self._width)})


class _ShowsMask(Layered):
    key = Setting()

    def __init__(self, env: Any, *, key: str = "action_mask") -> None:
        super().__init__(env)
        self._add(ShowMask(env.observation_space, env.action_space, key))


class ActionMaskObservation(_ShowsMask, LayeredWrapper):
    """Adds the flat int8 action mask to the observation, under `key`; all ones if nothing is masked.

    An observation that is no Dict, or is a MaskedBox, moves under "observation".
    """


class VecActionMaskObservation(_ShowsMask, LayeredVecWrapper):
    """`ActionMaskObservation` for a vector env."""

    def __init__(self, venv: VecEnv, *, key: str = "action_mask") -> None:
        super().__init__(venv, key=key)


class TensorActionMaskObservation(_ShowsMask, TensorWrapper):
    """Adds the flat bool action mask [N, k] to the observation, under `key`.

    An observation that is no Dict, or is a MaskedBox, moves under "observation".
    """
