"""The time limit, which every native vector env has and `TimeLimit` gives the other kinds."""

from typing import Any

import torch
from torch import Tensor

from sekai._engine.layer import Layer
from sekai._engine.state import Frame
from sekai.utils import _checks as check

NO_LIMIT = 2**62


def is_cut_short(steps: Any, limit: Any, terminated: Any) -> Any:
    """[N] bool, for tensors or arrays: where a time limit truncates the episodes that have taken `steps`."""
    return (steps >= limit) & ~terminated


class Counter(Layer):
    """Its state is the number of steps taken in each env's episode."""

    def start(self, shared: None, frame: Frame, counted: Tensor) -> tuple[Tensor, None, Frame]:
        return torch.zeros_like(counted, dtype=torch.int64), None, frame

    def step(self, own: Tensor, shared: None, frame: Frame, counted: Tensor) -> tuple[Tensor, None, Frame]:
        return own + 1, None, frame


class Limit(Counter):
    """Truncates an episode on its step number `horizon`, unless that step terminates it."""

    varying = ("horizon",)
    _unused_in_graphs = ("_asked",)

    def __init__(self, max_episode_steps: int) -> None:
        self.max_episode_steps = max_episode_steps

    @property
    def max_episode_steps(self) -> int:
        """As it was given. `horizon` is the same, unless that would not fit in a tensor."""
        return self._asked

    @max_episode_steps.setter
    def max_episode_steps(self, limit: int) -> None:
        self._asked = check.count("max_episode_steps", limit)
        self.horizon = min(self._asked, NO_LIMIT)

    def step(self, own: Tensor, shared: None, frame: Frame, counted: Tensor) -> tuple[Tensor, None, Frame]:
        cut = is_cut_short(own + 1, self.horizon, frame.terminated)
        return own + 1, None, frame._replace(truncated=frame.truncated | cut)
