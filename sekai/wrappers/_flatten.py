"""Observations as one vector."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym

from sekai._engine.layer import Layer
from sekai._engine.state import Frame
from sekai.spaces import space_utils
from sekai.spaces._parts import part_at, parts_of, require_arrays
from sekai.tensor._wrapper import TensorWrapper
from sekai.vector import VecEnv
from sekai.wrappers._layered import Layered, LayeredVecWrapper, LayeredWrapper, layer_dtype


class Flatten(Layer):
    """Every part in one vector, in key order, with integers one-hot."""

    def __init__(self, space: gym.Space, dtype: torch.dtype) -> None:
        require_arrays("FlattenObservation", space)
        self.space, self._dtype = space_utils.flatten_space(space), dtype
        self._parts = tuple((path, _choices(part)) for path, part in parts_of(space))

    def view(self, own: None, shared: None, frame: Frame) -> Frame:
        pieces = []
        for path, choices in self._parts:
            values = part_at(frame.observation, path)[..., None].flatten(1)
            if choices is None:
                pieces.append(values)
            for column, (start, n) in enumerate(choices or ()):
                pieces.append(values[:, column, None] == torch.arange(start, start + n, device=values.device))
        return frame._replace(observation=torch.cat([piece.to(self._dtype) for piece in pieces], 1))


class _Flattens(Layered):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._add(Flatten(env.observation_space, layer_dtype(env)))


class FlattenObservation(_Flattens, LayeredWrapper):
    """The observation as one vector, in key order, with integers one-hot."""


class VecFlattenObservation(_Flattens, LayeredVecWrapper):
    """`FlattenObservation` for a vector env."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)


class TensorFlattenObservation(_Flattens, TensorWrapper):
    """The observation as one vector [N, d], in key order, with integers one-hot."""


def _choices(space: gym.Space) -> tuple[tuple[int, int], ...] | None:
    """(first value, number of values) for each entry of a space that is flattened one-hot."""
    if not isinstance(space, gym.Discrete | gym.MultiDiscrete):
        return None
    sizes = space.n if isinstance(space, gym.Discrete) else space.nvec
    return tuple(zip(np.ravel(space.start).tolist(), np.ravel(sizes).tolist(), strict=True))
