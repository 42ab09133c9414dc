"""The single front: a batch of one, in float64, that draws its noise from `rng`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._engine.front import Front, to_numpy
from sekai._engine.world import handed_over
from sekai.core import Env, ResetResult, StepResult
from sekai.dynamics import Dynamics
from sekai.errors import ResetRequired
from sekai.spaces._actions import checked_action
from sekai.utils._random import generator_noise
from sekai.utils._restart import Restart
from sekai.utils._trees import tree_map

_CPU = torch.device("cpu")


class DynamicsEnv(Front, Env):
    """Any market as an `Env`."""

    def __init__(self, dynamics: Dynamics) -> None:
        self._bind(dynamics)
        self._opener = self._bound.opener(None, _CPU)
        self._state: Any = None
        self._running = False

    @property
    def dynamics(self) -> Dynamics:
        return self._dynamics

    @property
    def elapsed_steps(self) -> int:
        """The steps taken in this episode."""
        return 0 if self._state is None else int(self._state.elapsed)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        if not (options is None or isinstance(options, Mapping)):
            raise ValueError(f"options must be a dict, got {options!r:.80}")
        asked = None if options is None else [self._opener.read_options(options)]
        self._set_rng(seed)
        row = torch.zeros(1, dtype=torch.int64, device=_CPU)
        opening = self._opener.open(Restart(row, row == 0, self.rng, asked))
        self._state = self._bound.start(generator_noise(self.rng, self._bound.start_draws, 1), opening)
        for part in self._bound.host_parts:
            part.restart(None)
        self._running = True
        return ResetResult(self._observation(), self._info(None))

    def step(self, action: Any) -> StepResult:
        if not self._running:
            raise ResetRequired
        batch = torch.from_numpy(checked_action(self.action_space, action)[None])
        noise = generator_noise(self.rng, self._bound.step_draws, 1)
        state, outcome = self._bound.step(self._state, batch, noise)
        self._bound.raise_for(outcome.faults)
        self._state = state
        terminated, truncated = bool(outcome.terminated), bool(outcome.truncated)
        self._running = not (terminated or truncated)
        info = self._info(outcome.details)
        return StepResult(self._observation(), float(outcome.reward), terminated, truncated, info)

    def _observation(self) -> Any:
        return tree_map(
            lambda batch: batch[0], to_numpy(self.observation_space, self._bound.observe(self._state))
        )

    def _info(self, details: Any) -> dict[str, Any]:
        return tree_map(
            _only_row, self._bound.label(tree_map(Tensor.numpy, self._bound.info(self._state, details)))
        )

    def __getattr__(self, name: str) -> Any:
        shown = vars(self)["_opener"].shown if "_opener" in vars(self) else {}
        return shown[name] if name in shown else super().__getattr__(name)

    def _adopt(self, dynamics: Dynamics, changed: str) -> None:
        old = self._bound
        if changed in dynamics.opener_parameters:
            self._opener = dynamics.opener(None, _CPU)
        self._bind(dynamics)
        if self._state is not None:
            self._state = handed_over(self._state, old, self._bound, changed)

    def _bind(self, dynamics: Dynamics) -> None:
        self._dynamics, self._bound = dynamics, dynamics.to(_CPU, torch.float64)
        for part in dynamics.host_parts:
            part.batched = False
        self._take_spaces(dynamics)

    def _current(self) -> tuple[Any, Any]:
        if self._state is None:
            raise ResetRequired("call reset() before using the env")
        return self._bound, self._state

    def _per_env(self, values: Tensor, *, action: bool = False) -> Any:
        return self._shared(values[0], action=action)


def _only_row(batch: np.ndarray) -> Any:
    """A Python number, a date, or an array of its own."""
    return batch[0].copy() if batch.ndim > 1 or batch.dtype.kind == "M" else batch.item()
