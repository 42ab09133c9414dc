"""A cap on the length of episodes. A vector env has its own, `max_episode_steps`."""

from typing import Any

import torch

from sekai._engine.limit import Limit
from sekai.tensor._wrapper import TensorWrapper
from sekai.wrappers._layered import Layered, LayeredWrapper


class _Limits(Layered):
    _layer: Any
    _runner: Any

    def __init__(self, env: Any, max_episode_steps: int) -> None:
        super().__init__(env)
        self._add(Limit(max_episode_steps))

    @property
    def max_episode_steps(self) -> int:
        """The limit. A new one applies to running episodes too."""
        return self._layer.max_episode_steps

    @max_episode_steps.setter
    def max_episode_steps(self, limit: int) -> None:
        self._runner.set_limit(self._layer, limit)


class TimeLimit(_Limits, LayeredWrapper):
    """Truncates an episode at its `max_episode_steps`-th step, unless that step terminates it."""

    @property
    def _runner(self) -> Any:
        return self._route.runner

    @property
    def elapsed_steps(self) -> int:
        """The steps taken in this episode."""
        steps = self._runner.own_state
        return 0 if steps is None else int(steps)

    @elapsed_steps.setter
    def elapsed_steps(self, steps: int) -> None:
        self._runner.own_state = torch.tensor([int(steps)], device="cpu")


class TensorTimeLimit(_Limits, TensorWrapper):
    """Truncates an episode at its `max_episode_steps`-th step, unless that step terminates it."""
