"""Layers that rescale by running statistics."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.layer import Layer
from sekai._engine.state import Frame
from sekai._tensors.trees import per_env
from sekai.spaces import Box, MaskedBox
from sekai.spaces._parts import Path, map_parts, part_at, parts_of, with_part
from sekai.utils import _checks as check
from sekai.utils._moments import Moments, deviation, merged, moments_of, standardized


class Statistics(NamedTuple):
    """What all envs share."""

    moments: tuple[Moments, ...]  # one for each entry of `Normalizer.shapes`
    learning: Tensor  # [] bool; a tensor, so that freezing builds no new graph


class Normalizer(Layer):
    """A layer whose `shared` is `Statistics`."""

    shapes: dict[Path, tuple[int, ...]]


class ScaleObservation(Normalizer):
    """Standardises every Box, and every MaskedBox over its occupied slots. Other parts pass through."""

    varying = ("epsilon", "clip")

    def __init__(self, space: gym.Space, epsilon: float, clip: float | None, dtype: torch.dtype) -> None:
        self.epsilon = check.real("epsilon", epsilon, above=0)
        self.clip = None if clip is None else check.real("clip", clip, above=0)
        parts: dict[Path, Any] = {
            path: part for path, part in parts_of(space, sets=True) if isinstance(part, gym.Box | MaskedBox)
        }
        if not parts:
            raise ValueError(f"NormalizeObservation needs a Box or a MaskedBox to normalise, got {space}")
        self.shapes = {path: getattr(part, "element_shape", part.shape) for path, part in parts.items()}
        self.space = map_parts(self._widened, space, sets=True)
        self._paths, self._dtype = tuple(parts), dtype

    def start(self, shared: Statistics, frame: Frame, counted: Tensor) -> tuple[None, Statistics, Frame]:
        counted, moments = counted & shared.learning, []
        for path, before in zip(self._paths, shared.moments, strict=True):
            values, occupied = self._values(frame, path)
            moments.append(
                merged(
                    before, moments_of(values, counted if occupied is None else counted[:, None] & occupied)
                )
            )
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
                path, values = (*path, "values"), torch.where(per_env(occupied, values), values, 0.0)
            observation = with_part(observation, path, values)
        return frame._replace(observation=observation)

    def _values(self, frame: Frame, path: Path) -> tuple[Tensor, Tensor | None]:
        part = part_at(frame.observation, path)
        values, occupied = (part["values"], part["mask"]) if isinstance(part, dict) else (part, None)
        return values.to(self._dtype), occupied

    def _widened(self, part: Any) -> gym.Space:
        bound = self.clip or math.inf
        if isinstance(part, MaskedBox):
            return MaskedBox(
                -bound, bound, part.element_shape, max_size=part.max_size, dtype=_floating(part.value_dtype)
            )
        return Box(-bound, bound, part.shape, _floating(part.dtype)) if isinstance(part, gym.Box) else part


class ScaleReward(Normalizer):
    """Divides rewards by the deviation of the discounted return, which is each env's state."""

    reads_reward = True
    varying = ("gamma", "epsilon")
    shapes = {(): ()}

    def __init__(self, gamma: float, epsilon: float, dtype: torch.dtype) -> None:
        self.gamma = check.real("gamma", gamma, at_least=0, at_most=1)
        self.epsilon, self._dtype = check.real("epsilon", epsilon, above=0), dtype

    def start(self, shared: Statistics, frame: Frame, counted: Tensor) -> tuple[Tensor, Statistics, Frame]:
        return torch.zeros_like(counted, dtype=self._dtype), shared, frame

    def step(
        self, own: Tensor, shared: Statistics, frame: Frame, counted: Tensor
    ) -> tuple[Tensor, Statistics, Frame]:
        reward = frame.reward.detach()
        finite = reward.abs() < math.inf
        returns = self.gamma * own + torch.where(finite, reward, 0.0)
        moments = merged(shared.moments[0], moments_of(returns, counted & finite & shared.learning))
        scaled = frame.reward / deviation(moments, self.epsilon, reward)
        return returns, Statistics((moments,), shared.learning), frame._replace(reward=scaled)


def _floating(dtype: Any) -> Any:
    return dtype if dtype.kind == "f" else np.float32
