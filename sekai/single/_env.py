"""Any market as a single env: a batch of one, in float64, that draws its noise from `rng`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.backends.replay import UNROLLED
from sekai._engine.front import Front
from sekai.core import Env, ResetResult, StepResult
from sekai.dynamics import Dynamics
from sekai.dynamics._restart import Restart
from sekai.single._runner import SingleRunner, SingleWorld
from sekai.spaces._actions import checked_action

_CPU = torch.device("cpu")
_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


class DynamicsEnv(Front, Env):
    """Any market as an `Env`."""

    def __init__(self, dynamics: Dynamics) -> None:
        self._runner = SingleRunner(SingleWorld(dynamics))
        self._take_spaces(dynamics)
        self._row = torch.zeros(1, dtype=torch.int64, device=_CPU)
        self._wanted = self._row == 0

    @property
    def dynamics(self) -> Dynamics:
        return self._runner.world.original

    @property
    def elapsed_steps(self) -> int:
        """The steps taken in this episode."""
        state = self._runner.world.state.market
        return 0 if state is None else state.elapsed[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        return self._reset_under(self._runner, seed, options)

    def step(self, action: Any) -> StepResult:
        return self._runner.step(self._plain_action(action), self.rng)[0]

    def _reset_under(self, runner: SingleRunner, seed: int | None, options: Any) -> ResetResult:
        """`reset`, under the wrappers that `runner` runs."""
        if not (options is None or isinstance(options, Mapping)):
            raise ValueError(f"options must be a dict, got {options!r:.80}")
        asked = None if options is None else runner.read_options([options])
        self._set_rng(seed)
        return runner.start(
            runner.world.opener.open(Restart(self._row, self._wanted, self.rng, asked)), self.rng
        )

    def _plain_action(self, action: Any) -> Any:
        """The checked action, as a runner takes it."""
        # The usual forms of a valid action are recognised first, as the full check takes longer than a step.
        kind = type(action)
        if kind is np.ndarray and action.shape == self._vector_shape and action.dtype in _FLOATS:
            numbers = action.tolist()
            if math.isfinite(sum(numbers)):
                return numbers
        elif (kind is int or kind is np.int64) and int(action) in self._choices:
            return (int(action),)
        self._runner.require_running()
        checked = checked_action(self.action_space, self._action_in_order(action, None))
        return checked.ravel().tolist() if checked.size <= UNROLLED else checked[None]

    def __getattr__(self, name: str) -> Any:
        shown = vars(self)["_runner"].world.opener._shown if "_runner" in vars(self) else {}
        return shown[name] if name in shown else super().__getattr__(name)

    def _adopt(self, dynamics: Dynamics, changed: str) -> None:
        self._runner.adopt(dynamics, changed, self.rng)
        self._take_spaces(dynamics)

    def _take_spaces(self, dynamics: Dynamics) -> None:
        super()._take_spaces(dynamics)
        space = dynamics.action_space
        is_short_vector = isinstance(space, gym.Box) and len(space.shape) == 1 and space.shape[0] <= UNROLLED
        self._vector_shape = space.shape if is_short_vector else None
        self._choices = (
            range(space.start, space.start + space.n) if isinstance(space, gym.Discrete) else range(0)
        )

    def _current(self) -> tuple[Any, Any]:
        return self._runner.current()

    def _settings(self) -> Any:
        return self._runner.plain_markets()

    def _per_env(self, values: Tensor, *, action: bool = False) -> Any:
        return self._shared(values[0], action=action)
