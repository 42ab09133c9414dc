"""The last few observations at once."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.layer import Layer
from sekai._engine.state import Frame
from sekai._tensors.trees import Tree, slide, tree_map
from sekai.spaces import Box, MaskedBox, space_utils
from sekai.spaces._parts import Path, map_parts, part_at, parts_of, require_arrays
from sekai.tensor._wrapper import TensorWrapper
from sekai.utils import _checks as check
from sekai.vector import VecEnv
from sekai.wrappers._layered import Layered, LayeredVecWrapper, LayeredWrapper, Setting


class FrameStack(Layer):
    """The last `num_stack` observations of the episode, oldest first, on a new axis after the envs'."""

    def __init__(self, space: gym.Space, num_stack: int, padding: str, num_envs: int) -> None:
        require_arrays("FrameStackObservation", space)
        self.num_stack = check.count("num_stack", num_stack, at_most=10**6)
        self.padding = check.choice("padding", padding, ("reset", "zeros"))
        sizes = self.num_stack, space_utils.flatdim(space)
        check.elements("a stack of observations", *sizes, at_most=check.MAX_ELEMENT_SIZE)
        check.elements("num_envs x a stack of observations", num_envs, *sizes)
        padded = map_parts(_with_zero, space) if self.padding == "zeros" else space
        self.space = map_parts(lambda part: space_utils.batch_space(part, self.num_stack), padded)
        for path, _ in parts_of(space):
            if is_padded(space, path):
                part_at(self.space, path[:-1])["mask"]._marks_occupied_slots = True

    def start(self, shared: None, frame: Frame, counted: Tensor) -> tuple[Tree, None, Frame]:
        def padded(first: Tensor) -> Tensor:
            earlier = first if self.padding == "reset" else torch.zeros_like(first)
            return torch.cat(
                [earlier[:, None].expand(-1, self.num_stack - 1, *first.shape[1:]), first[:, None]], 1
            )

        return tree_map(padded, frame.observation), None, frame

    def step(self, own: Tree, shared: None, frame: Frame, counted: Tensor) -> tuple[Tree, None, Frame]:
        return tree_map(slide, own, frame.observation), None, frame

    def view(self, own: Tree, shared: None, frame: Frame) -> Frame:
        return frame._replace(observation=own)


class _Stacks(Layered):
    num_stack = Setting()
    padding = Setting()

    def __init__(self, env: Any, num_stack: int, *, padding: str = "reset") -> None:
        super().__init__(env)
        self._add(FrameStack(env.observation_space, num_stack, padding, getattr(env, "num_envs", 1)))


class FrameStackObservation(_Stacks, LayeredWrapper):
    """The episode's last `num_stack` observations, oldest first, on a new leading axis.

    Before there are enough, `padding` repeats the first ("reset") or fills with "zeros". A MaskedBox becomes
    a plain Dict.
    """


class VecFrameStackObservation(_Stacks, LayeredVecWrapper):
    """`FrameStackObservation` for a vector env."""

    def __init__(self, venv: VecEnv, num_stack: int, *, padding: str = "reset") -> None:
        super().__init__(venv, num_stack, padding=padding)


class TensorFrameStackObservation(_Stacks, TensorWrapper):
    """The episode's last observations [N, num_stack, ...], oldest first.

    Before there are enough, `padding` repeats the first ("reset") or fills with "zeros".
    """


def is_padded(space: gym.Space, path: Path) -> bool:
    """Whether the part at `path` holds the values of a MaskedBox, or of a stack of them."""
    if path[-1:] != ("values",):
        return False
    parent = part_at(space, path[:-1])
    return isinstance(parent, MaskedBox) or hasattr(parent.get("mask"), "_marks_occupied_slots")


def _with_zero(space: Any) -> gym.Space:
    """`space`, widened if need be to hold zeros."""
    if isinstance(space, gym.Box):
        return Box(np.minimum(space.low, 0), np.maximum(space.high, 0), space.shape, space.dtype)
    if isinstance(space, gym.MultiBinary):
        return space
    start = np.minimum(space.start, 0)
    sizes = np.maximum(space.start + (space.n if isinstance(space, gym.Discrete) else space.nvec), 1) - start
    return type(space)(sizes, start=start)
