"""The single front: a batch of one, in float64, that draws its noise from `rng`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.front import Front
from sekai._engine.world import handed_over
from sekai.core import Env, ResetResult, StepResult
from sekai.dynamics import Dynamics
from sekai.dynamics._restart import Restart
from sekai.errors import ResetRequired
from sekai.single._runner import Runner
from sekai.spaces._actions import checked_action

_CPU = torch.device("cpu")
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


class DynamicsEnv(Front, Env):
    """Any market as an `Env`."""

    def __init__(self, dynamics: Dynamics) -> None:
        self._bind(dynamics)
        self._opener = self._runner.dynamics.opener(None, _CPU)
        self._row = torch.zeros(1, dtype=torch.int64, device=_CPU)
        self._wanted = self._row == 0

    @property
    def dynamics(self) -> Dynamics:
        return self._dynamics

    @property
    def elapsed_steps(self) -> int:
        """The steps taken in this episode."""
        return self._runner.elapsed

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        if not (options is None or isinstance(options, Mapping)):
            raise ValueError(f"options must be a dict, got {options!r:.80}")
        asked = None if options is None else [self._opener.read_options(options)]
        self._set_rng(seed)
        return self._runner.start(
            self._opener.open(Restart(self._row, self._wanted, self.rng, asked)), self.rng
        )

    def step(self, action: Any) -> StepResult:
        runner = self._runner
        if not runner.running:
            raise ResetRequired
        # The usual forms of a valid action are recognised first, as the full check takes longer than a step.
        kind = type(action)
        if kind is np.ndarray and action.shape == self._vector_shape and action.dtype in _FLOATS:
            numbers = action.tolist()
            if math.isfinite(sum(numbers)):
                return runner.step(numbers, self.rng)
        elif (kind is int or kind is np.int64) and int(action) in self._choices:
            return runner.step((int(action),), self.rng)
        return runner.step(checked_action(self.action_space, action).ravel().tolist(), self.rng)

    def __getattr__(self, name: str) -> Any:
        shown = vars(self)["_opener"]._shown if "_opener" in vars(self) else {}
        return shown[name] if name in shown else super().__getattr__(name)

    def _adopt(self, dynamics: Dynamics, changed: str) -> None:
        old = self._runner
        if changed in dynamics.opener_parameters:
            self._opener = dynamics.opener(None, _CPU)
        self._bind(dynamics)
        if old.state is not None:
            self._runner.keep(handed_over(old.tensors(), old.dynamics, self._runner.dynamics, changed))
            self._runner.running = old.running

    def _bind(self, dynamics: Dynamics) -> None:
        self._dynamics, self._runner = dynamics, Runner(dynamics.to(_CPU, torch.float64))
        for part in dynamics._host_parts:
            part.batched = False
        self._take_spaces(dynamics)
        space = dynamics.action_space
        self._vector_shape = space.shape if isinstance(space, gym.Box) and len(space.shape) == 1 else None
        self._choices = (
            range(space.start, space.start + space.n) if isinstance(space, gym.Discrete) else range(0)
        )

    def _current(self) -> tuple[Any, Any]:
        if self._runner.state is None:
            raise ResetRequired("call reset() before using the env")
        return self._runner.dynamics, self._runner.tensors()

    def _per_env(self, values: Tensor, *, action: bool = False) -> Any:
        return self._shared(values[0], action=action)
