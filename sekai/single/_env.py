"""Any market as a single env: a batch of one, in float64, that draws its noise from `rng`."""

import math
import struct
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.backends import Settings, as_numbers
from sekai._engine.front import Front
from sekai._engine.runner import Runner
from sekai._engine.state import Frame
from sekai._tensors.portable import constant
from sekai.core import Env, ResetResult, StepResult
from sekai.dynamics import Draws, Dynamics, Noise, Restart
from sekai.errors import ResetRequired
from sekai.spaces._actions import checked_action
from sekai.utils import _checks as check

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))


class DynamicsEnv(Front, Env):
    """Any market as an `Env`. With `compile=False` it runs in plain torch, for debugging."""

    def __init__(self, dynamics: Dynamics, *, compile: bool | None = None) -> None:
        # Where there can be no kernel, torch.compile would take longer than so small a step.
        compile = None if compile is None or check.flag("compile", compile) else False
        self._runner = Runner(dynamics, None, Settings(as_numbers, compile))
        self._take_spaces(dynamics)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inputs": None}

    @property
    def elapsed_steps(self) -> int:
        """The steps taken in this episode."""
        state = self._runner.common.state.market
        return 0 if state is None else int(state.elapsed)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        return self._reset_under(self._runner, seed, options)

    def step(self, action: Any) -> StepResult:
        return self._step_under(self._runner, action)[0]

    def _reset_under(self, runner: Runner, seed: int | None, options: Any) -> ResetResult:
        """`reset`, under the wrappers that `runner` runs."""
        if not (options is None or isinstance(options, Mapping)):
            raise ValueError(f"options must be a dict, got {options!r:.80}")
        asked = None if options is None else runner.read_options([options])
        self._set_rng(seed)
        inputs, common, rng = self._inputs or self._new_inputs(), runner.common, self.rng
        opening = common.opener.open(Restart(inputs.index, inputs.wanted, rng, asked))
        values = common.variation.from_generator(rng, common.envs) if common.variation else {}
        inputs.draw_for_a_start(rng)
        frame = runner.begin((opening, inputs.start_noise, values))
        return ResetResult(frame.observation, inputs.labelled(frame))

    def _step_under(self, runner: Runner, action: Any) -> tuple[StepResult, Any]:
        """`step`, under the wrappers that `runner` runs, and `Frame.episodes`."""
        inputs, state = self._inputs or self._new_inputs(), runner.common.state
        if state.waiting is not None or state.market is None or (runner.layers and not runner.started):
            require_running(runner)
        # The usual forms of a valid action are recognised first, as the full check takes longer than a step.
        if type(action) is np.ndarray and action.shape == inputs.vector_shape and action.dtype in _FLOATS:
            numbers = action.tolist()
            is_valid = math.isfinite(sum(numbers))
        else:
            numbers = [action]
            is_valid = (type(action) is int or type(action) is np.int64) and int(action) in inputs.choices
        if is_valid:
            inputs.write_action(*numbers)
        else:
            inputs.action[...] = checked_action(self.action_space, self._action_in_order(action, None))
        inputs.draw_for_a_step(self.rng)
        frame = runner.step(inputs.of_a_step)[0]
        info = inputs.labelled(frame) if inputs.labels else frame.info
        fields = frame.observation, frame.reward, frame.terminated, frame.truncated, info
        return tuple.__new__(StepResult, fields), frame.episodes

    def __getattr__(self, name: str) -> Any:
        shown = vars(self)["_runner"].common.opener._shown if "_runner" in vars(self) else {}
        return shown[name] if name in shown else super().__getattr__(name)

    def _new_inputs(self) -> "_Inputs":
        self._inputs: _Inputs | None = _Inputs(self._runner.market)
        return self._inputs

    def _take_spaces(self, dynamics: Dynamics) -> None:
        super()._take_spaces(dynamics)
        self._inputs = None

    def _per_env(self, values: Tensor, *, action: bool = False) -> Any:
        return self._shared(values[0], action=action)


def require_running(runner: Runner) -> None:
    """Raise unless a single env may step. Beneath a time limit that has ended its episode, it may."""
    if not runner.started:
        raise ResetRequired
    if (waiting := runner.common.state.waiting) is not None:
        if waiting or any(layer.horizon for layer in runner.layers):
            raise ResetRequired
        runner.commit(runner.state._replace(waiting=None))


def _noise_for(draws: Draws) -> tuple[Noise, Callable[[np.random.Generator], None]]:
    """Noise for one env, and a function that draws it anew into the same memory."""
    uniforms, normals = (np.zeros((1, count)) for count in draws)
    (n_uniforms, n_normals), each_normal = draws, normals[0].data

    def draw(rng: np.random.Generator) -> None:
        if n_uniforms:
            rng.random(out=uniforms)
        if n_normals == 1:  # one number alone is drawn sooner
            each_normal[0] = rng.standard_normal()
        elif n_normals:
            rng.standard_normal(out=normals)

    return Noise(torch.from_numpy(uniforms), torch.from_numpy(normals)), draw


class _Inputs:
    """What the engine is given, in memory that each call fills anew. New tensors would take longer."""

    def __init__(self, market: Dynamics) -> None:
        space = market.action_space
        self.action = np.zeros(space.shape or (), np.float64 if isinstance(space, gym.Box) else np.int64)
        layout = struct.Struct(f"{self.action.size}{self.action.dtype.char}")  # quicker than NumPy for so few
        self.write_action = partial(layout.pack_into, self.action.data, 0)
        self.start_noise, self.draw_for_a_start = _noise_for(market.start_draws)
        step_noise, self.draw_for_a_step = _noise_for(market.step_draws)
        self.of_a_step = torch.from_numpy(self.action[None]), step_noise
        self.index, self.wanted, self.labels = constant([0]), constant([True]), market.labels()
        self.vector_shape = space.shape if isinstance(space, gym.Box) and len(space.shape) == 1 else None
        self.choices = range(space.start, space.start + space.n) if isinstance(space, gym.Discrete) else ()

    def labelled(self, frame: Frame) -> dict[str, Any]:
        """The frame's info, with a date or a Python value in place of each row number."""
        for key, table in self.labels.items():
            frame.info[key] = (
                table[frame.info[key]] if table.dtype.kind == "M" else table.item(frame.info[key])
            )
        return frame.info
