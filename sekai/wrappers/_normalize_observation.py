"""Observations in deviations from their running mean."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.layer import Layer
from sekai._engine.state import Frame
from sekai._tensors.trees import per_env
from sekai.core._env import attribute_of
from sekai.spaces import Box, Dict, MaskedBox
from sekai.spaces._parts import Path, map_parts, part_at, parts_of, with_part
from sekai.tensor._statistics import Statistics
from sekai.utils import _checks as check
from sekai.utils._moments import merged, moments_of, standardized
from sekai.vector import VecEnv
from sekai.wrappers._frame_stack import is_padded
from sekai.wrappers._layered import LayeredVecWrapper, LayeredWrapper, Setting, layer_dtype
from sekai.wrappers._statistics import HoldsStatistics, NumpyNormalizer, TensorNormalizer


class ScaleObservation(Layer):
    """Standardises every Box, and every MaskedBox over its occupied slots. Other parts pass through.

    A frame stack leaves of a MaskedBox a Box of values beside a mask. Each of its entries has statistics of
    its own, which count it only while its slot is occupied.
    """

    varying = ("epsilon", "clip")

    def __init__(
        self,
        space: gym.Space,
        epsilon: float,
        clip: float | None,
        keys: Sequence[str] | None,
        dtype: torch.dtype,
    ) -> None:
        self.epsilon = check.real("epsilon", epsilon, above=0)
        self.clip = None if clip is None else check.real("clip", clip, above=0)
        parts: dict[Path, Any] = {
            path: part for path, part in parts_of(space, sets=True) if isinstance(part, gym.Box | MaskedBox)
        }
        self._keys = None if keys is None else _checked_keys(keys, space, list(parts))
        if self._keys is not None:
            parts = {path: part for path, part in parts.items() if path[0] in self._keys}
        if not parts:
            raise ValueError(f"NormalizeObservation needs a Box or a MaskedBox to normalise, got {space}")
        self.shapes = {path: getattr(part, "element_shape", part.shape) for path, part in parts.items()}
        self.space = map_parts(self._widened, space, sets=True)
        if self._keys is not None:
            self.space = Dict({key: self.space[key] if key in self._keys else space[key] for key in space})  # type: ignore[attr-defined, index]
        self._paths, self._dtype = tuple(parts), dtype
        self._stacked = tuple(path for path in parts if is_padded(space, path))

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | ({} if self._keys is None else {"keys": sorted(self._keys)})

    def start(self, shared: Statistics, frame: Frame, counted: Tensor) -> tuple[None, Statistics, Frame]:
        counted, moments = counted & shared.learning, []
        for path, before in zip(self._paths, shared.moments, strict=True):
            values, occupied = self._values(frame, path)
            if occupied is not None and path in self._stacked:  # NaN is not counted
                values, occupied = torch.where(per_env(occupied, values), values, math.nan), None
            seen = moments_of(values, counted if occupied is None else counted[:, None] & occupied)
            moments.append(merged(before, seen))
        return None, Statistics(tuple(moments), shared.learning), frame

    def step(
        self, own: None, shared: Statistics, frame: Frame, counted: Tensor
    ) -> tuple[None, Statistics, Frame]:
        return self.start(shared, frame, counted)

    def view(self, own: None, shared: Statistics, frame: Frame) -> Frame:
        observation = frame.observation
        for path, moments in zip(self._paths, shared.moments, strict=True):
            values, occupied = self._values(frame, path)
            values = standardized(moments, values, self.epsilon)
            if self.clip is not None:
                values = values.clamp(-self.clip, self.clip)
            if occupied is not None:
                values = torch.where(per_env(occupied, values), values, 0.0)
                path = path if path in self._stacked else (*path, "values")
            observation = with_part(observation, path, values)
        return frame._replace(observation=observation)

    def _values(self, frame: Frame, path: Path) -> tuple[Tensor, Tensor | None]:
        part = part_at(frame.observation, path[:-1] if path in self._stacked else path)
        values, occupied = (part["values"], part["mask"]) if isinstance(part, dict) else (part, None)
        return values.to(self._dtype), occupied

    def _widened(self, part: Any) -> gym.Space:
        bound = self.clip or math.inf
        if isinstance(part, MaskedBox):
            return MaskedBox(
                -bound, bound, part.element_shape, max_size=part.max_size, dtype=_floating(part.value_dtype)
            )
        return Box(-bound, bound, part.shape, _floating(part.dtype)) if isinstance(part, gym.Box) else part


class HoldsObservationStatistics(HoldsStatistics):
    """What the observation normalisers of all kinds of env share."""

    _statistics_name = "obs_rms"
    clip = Setting()

    def __init__(
        self, env: Any, epsilon: float = 1e-8, *, clip: float | None = None, keys: Sequence[str] | None = None
    ) -> None:
        super().__init__(env)
        layer = ScaleObservation(env.observation_space, epsilon, clip, keys, layer_dtype(env))
        self._add_with_statistics(layer, layer.shapes)

    def _columns(self) -> dict[str, list[str]]:
        return attribute_of(self.unwrapped, "_column_names", {})

    @property
    def obs_rms(self) -> Any:
        """A RunningMeanStd, or a dict of them for a Dict observation."""
        return self._store.holders

    @obs_rms.setter
    def obs_rms(self, holders: Any) -> None:
        self._replace_holders(holders)


class NormalizeObservation(HoldsObservationStatistics, NumpyNormalizer, LayeredWrapper):
    """Updates running statistics with each observation, standardises it, and limits it to ±`clip`.

    Every Box has its own statistics, and other parts pass through. A MaskedBox has one set for its occupied
    slots, and its padding is exactly zero. An integer Box becomes float32. With `keys`, only those entries
    of a Dict are scaled.
    """


class VecNormalizeObservation(HoldsObservationStatistics, NumpyNormalizer, LayeredVecWrapper):
    """`NormalizeObservation` with one set of statistics for all sub-envs. A final observation counts once."""

    def __init__(
        self,
        venv: VecEnv,
        epsilon: float = 1e-8,
        *,
        clip: float | None = None,
        keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(venv, epsilon, clip=clip, keys=keys)


class TensorNormalizeObservation(HoldsObservationStatistics, TensorNormalizer):
    """Standardises each Box by running statistics over all envs, and limits it to ±`clip`.

    A MaskedBox has one set of statistics for its occupied slots, and its padding is exactly zero. With
    `keys`, only those entries of a Dict are scaled.
    """


def _checked_keys(keys: Sequence[str], space: gym.Space, scalable: list[Path]) -> tuple[str, ...]:
    if not isinstance(space, gym.Dict) or isinstance(space, MaskedBox):
        raise ValueError(f"keys picks entries of a Dict observation, but this one is {space}")
    names, known = check.names("keys", keys), list(dict.fromkeys(path[0] for path in scalable))
    if not names or not set(names) <= set(known):
        raise ValueError(f"keys must name some of the entries that can be scaled, {known}, got {list(names)}")
    return names


def _floating(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind == "f" else np.dtype(np.float32)
