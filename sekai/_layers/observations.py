"""Layers that reshape an observation or add to it. Each has the `space` of what it shows."""

import json
import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.layer import Layer
from sekai._engine.state import Frame
from sekai._tensors.trees import Tree, first_leaf, slide, tree_map
from sekai.spaces import Box, Tuple, space_utils
from sekai.spaces._parts import map_parts, part_at, parts_of, require_arrays, with_entry, with_part
from sekai.utils import _checks as check
from sekai.utils.masking import action_mask_space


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


class FrameStack(Layer):
    """The last `num_stack` observations of the episode, oldest first, on a new axis after the envs'."""

    def __init__(self, space: gym.Space, num_stack: int, padding: str, num_envs: int = 1) -> None:
        require_arrays("FrameStackObservation", space)
        self.num_stack = check.count("num_stack", num_stack, at_most=10**6)
        self.padding = check.choice("padding", padding, ("reset", "zeros"))
        sizes = self.num_stack, space_utils.flatdim(space)
        check.elements("a stack of observations", *sizes, at_most=check.MAX_ELEMENT_SIZE)
        check.elements("num_envs x a stack of observations", num_envs, *sizes)
        if self.padding == "zeros":
            space = map_parts(_with_zero, space)
        self.space = map_parts(lambda part: space_utils.batch_space(part, self.num_stack), space)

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


class Counter(Layer):
    """Its state is the number of steps taken in each env's episode."""

    def start(self, shared: None, frame: Frame, counted: Tensor) -> tuple[Tensor, None, Frame]:
        return torch.zeros_like(counted, dtype=torch.int64), None, frame

    def step(self, own: Tensor, shared: None, frame: Frame, counted: Tensor) -> tuple[Tensor, None, Frame]:
        return own + 1, None, frame


class TimeAware(Counter):
    """The time as the last entry of a Box, the last part of a Tuple, or else under `dict_key`."""

    varying = ("limit", "_end")

    def __init__(
        self, space: gym.Space, limit: int | None, normalize_time: bool, dict_key: str, dtype: torch.dtype
    ) -> None:
        self.limit: Any = None if limit is None else check.count("max_episode_steps", limit)
        self.normalize_time, self.dict_key = check.flag("normalize_time", normalize_time), dict_key
        if self.normalize_time and self.limit is None:
            raise ValueError("normalize_time needs max_episode_steps, or a TimeLimit inside this wrapper")
        end = 1.0 if self.normalize_time else math.inf if self.limit is None else float(self.limit)
        self._dtype, self._end = dtype, end
        self.space, self._nests = _with_numbers(space, dict_key, Box(0.0, end, (1,)))

    def view(self, own: Tensor, shared: None, frame: Frame) -> Frame:
        time = own.to(self._dtype)[:, None]
        time = (time / self.limit if self.normalize_time else time).clamp(max=self._end)
        return _showing(frame, time, self.dict_key, self._nests)


class ShowParameters(Layer):
    """The values of varied parameters side by side, placed as `TimeAware` places the time."""

    def __init__(self, env: Any, names: Any, dict_key: str) -> None:
        self.sizes = _parameter_sizes(env)
        self.parameter_names = tuple(self.sizes) if names is None else check.names("names", names)
        if unknown := [name for name in self.parameter_names if name not in self.sizes]:
            raise ValueError(f"{unknown[0]!r} does not differ between envs; these do: {list(self.sizes)}")
        if not self.parameter_names:
            raise ValueError(
                "ParameterObservation needs a parameter that is a Uniform, LogUniform or PerEnv; "
                "Uniform(x, x) shows a fixed x"
            )
        self.dict_key = dict_key
        # Without bounds, as a range may be widened while the env runs.
        entry = Box(-math.inf, math.inf, (sum(self.sizes[name] for name in self.parameter_names),))
        self.space, self._nests = _with_numbers(env.observation_space, dict_key, entry)

    def _identity(self) -> dict[str, Any]:
        return {"names": self.parameter_names, "dict_key": self.dict_key}

    def view(self, own: None, shared: None, frame: Frame) -> Frame:
        values = frame.info["parameters"]
        side_by_side = torch.cat([values[name][..., None].flatten(1) for name in self.parameter_names], 1)
        return _showing(frame, side_by_side, self.dict_key, self._nests)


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


def mask_of(frame: Frame, width: int) -> Tensor:
    """[N, width] bool: the frame's mask, spelled out even when nothing is masked."""
    if frame.mask is not None:
        return frame.mask
    like = first_leaf(frame.observation)
    return like.new_ones((like.shape[0], width), dtype=torch.bool)


def _with_numbers(space: gym.Space, dict_key: str, entry: Box) -> tuple[gym.Space, bool]:
    """`space` with the vector `entry`, and whether the rest moves under "observation" for that."""
    if isinstance(space, gym.Box):
        low, high = np.append(space.low, entry.low), np.append(space.high, entry.high)
        return Box(low, high, dtype=np.result_type(space.dtype, np.float32)), False
    if isinstance(space, gym.Tuple):
        return Tuple([*space, entry]), False
    return with_entry(space, dict_key, entry)


def _showing(frame: Frame, numbers: Tensor, dict_key: str, nests: bool) -> Frame:
    """`frame` with `numbers` [N, k] where `_with_numbers` has made room for them."""
    seen = {"observation": frame.observation} if nests else frame.observation
    if isinstance(seen, dict):
        return frame._replace(observation=with_part(seen, (dict_key,), numbers))
    if isinstance(seen, tuple):
        return frame._replace(observation=(*seen, numbers))
    return frame._replace(observation=torch.cat([seen[..., None].flatten(1).to(numbers.dtype), numbers], 1))


def _parameter_sizes(env: Any) -> dict[str, int]:
    """How many numbers each varied parameter of the market under `env` has in one env."""
    if not env.unwrapped.has_attr("_parameter_sizes"):
        return {}
    sizes = env.unwrapped.get_attr("_parameter_sizes")
    return json.loads(sizes if isinstance(sizes, str) else sizes[0])


def _choices(space: gym.Space) -> tuple[tuple[int, int], ...] | None:
    """(first value, number of values) for each entry of a space that is flattened one-hot."""
    if not isinstance(space, gym.Discrete | gym.MultiDiscrete):
        return None
    sizes = space.n if isinstance(space, gym.Discrete) else space.nvec
    return tuple(zip(np.ravel(space.start).tolist(), np.ravel(sizes).tolist(), strict=True))


def _with_zero(space: Any) -> gym.Space:
    """`space`, widened if need be to hold zeros."""
    if isinstance(space, gym.Box):
        return Box(np.minimum(space.low, 0), np.maximum(space.high, 0), space.shape, space.dtype)
    if isinstance(space, gym.MultiBinary):
        return space
    start = np.minimum(space.start, 0)
    sizes = np.maximum(space.start + (space.n if isinstance(space, gym.Discrete) else space.nvec), 1) - start
    return type(space)(sizes, start=start)
