"""Numbers that are appended to an observation: the time, and the parameters that differ between envs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.layer import Layer
from sekai._engine.limit import Counter
from sekai._engine.state import Frame
from sekai.core import Env
from sekai.core._env import attribute_of
from sekai.spaces import Box, Tuple
from sekai.spaces._parts import with_entry, with_part
from sekai.tensor._env import TensorEnv
from sekai.tensor._wrapper import TensorWrapper
from sekai.utils import _checks as check
from sekai.vector import VecEnv
from sekai.wrappers._layered import Layered, LayeredVecWrapper, LayeredWrapper, Setting, layer_dtype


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


class _ShowsTime(Layered):
    normalize_time = Setting()
    dict_key = Setting()

    def __init__(
        self,
        env: Any,
        max_episode_steps: int | None = None,
        *,
        normalize_time: bool = True,
        dict_key: str = "time",
    ) -> None:
        super().__init__(env)
        limit = _step_limit(env) if max_episode_steps is None else max_episode_steps
        self._add(TimeAware(env.observation_space, limit, normalize_time, dict_key, layer_dtype(env)))


class TimeAwareObservation(_ShowsTime, LayeredWrapper):
    """Appends the steps taken to a Box, or adds them under `dict_key`; by default as a share of the limit."""


class VecTimeAwareObservation(_ShowsTime, LayeredVecWrapper):
    """`TimeAwareObservation` for a vector env."""

    def __init__(
        self,
        venv: VecEnv,
        max_episode_steps: int | None = None,
        *,
        normalize_time: bool = True,
        dict_key: str = "time",
    ) -> None:
        super().__init__(venv, max_episode_steps, normalize_time=normalize_time, dict_key=dict_key)


class TensorTimeAwareObservation(_ShowsTime, TensorWrapper):
    """Appends the steps taken to a Box, or adds them under `dict_key`; by default as a share of the limit."""


class ShowParameters(Layer):
    """The values of varied parameters side by side, placed as `TimeAware` places the time."""

    def __init__(self, env: Any, names: Sequence[str] | None, dict_key: str) -> None:
        self.sizes = attribute_of(env.unwrapped, "_parameter_sizes", {})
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


class _ShowsParameters(Layered):
    parameter_names = Setting()
    dict_key = Setting()

    def __init__(self, env: Any, names: Sequence[str] | None = None, *, dict_key: str = "parameters") -> None:
        super().__init__(env)
        self._add(ShowParameters(env, names, dict_key))


class ParameterObservation(_ShowsParameters, LayeredWrapper):
    """Shows the episode's values of the parameters that are a `Uniform`, `LogUniform` or `PerEnv`.

    They are appended to a Box, or added as one vector under `dict_key`, in the order of `names`. By default
    those are all the keys of `info["parameters"]`.
    """


class VecParameterObservation(_ShowsParameters, LayeredVecWrapper):
    """`ParameterObservation` for a vector env."""

    def __init__(
        self, venv: VecEnv, names: Sequence[str] | None = None, *, dict_key: str = "parameters"
    ) -> None:
        super().__init__(venv, names, dict_key=dict_key)


class TensorParameterObservation(_ShowsParameters, TensorWrapper):
    """Shows each env's values of the parameters that are a `Uniform`, `LogUniform` or `PerEnv`.

    They are appended to a Box, or added as one tensor [N, k] under `dict_key`, in the order of `names`. By
    default those are all the keys of `info["parameters"]`, which is there even with `info=False`.
    """


def _step_limit(env: Env | VecEnv | TensorEnv) -> int | None:
    """The `max_episode_steps` of `env`, if it has one."""
    limits = env.get_attr("max_episode_steps") if env.has_attr("max_episode_steps") else None
    if isinstance(limits, list) and len(set(limits)) > 1:
        raise ValueError("the sub-envs have different limits; wrap each in TimeAwareObservation")
    return attribute_of(env, "max_episode_steps", None)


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
