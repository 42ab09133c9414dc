"""Any market as a NumPy batch: the engine on the CPU, in float64, under the contract of a vector env."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from sekai._engine.backends import Settings, as_arrays
from sekai._engine.front import Front
from sekai._engine.limit import NO_LIMIT, Limit
from sekai._engine.runner import Runner
from sekai._engine.state import Flags, Frame, Waiting
from sekai._tensors.trees import tree_map
from sekai.core import VecResetResult, VecStepResult
from sekai.dynamics import Dynamics
from sekai.spaces import Box, Discrete
from sekai.utils import _checks as check
from sekai.vector._base import Options, Seeds, checked_seeds, options_per_env
from sekai.vector._infos import Autoreset, LazyInfos
from sekai.vector._native import NativeVecEnv


class DynamicsVecEnv(Front, NativeVecEnv):
    """Any market as a `VecEnv`. A seed gives the same episodes as it does in a tensor env."""

    # The engine steps and restarts the market, so the hooks of a `NativeVecEnv` have no part in it.
    _reset_envs = _reset_infos = _step = _observe = None  # type: ignore[assignment]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for hook in ("_reset_envs", "_reset_infos", "_step", "_observe"):
            if getattr(cls, hook) is not None:
                raise TypeError(
                    f"{cls.__name__} overrides {hook}, which a market's vector env never calls; override "
                    "step or reset, use a VecWrapper, or subclass the market's Dynamics"
                )

    def __init__(
        self,
        dynamics: Dynamics,
        num_envs: int,
        *,
        autoreset: bool = True,
        max_episode_steps: int | None = None,
        compile: bool | None = None,
    ) -> None:
        count = check.count("num_envs", num_envs, at_most=check.MAX_ENVS)
        settings = Settings(as_arrays, None if compile is None else check.flag("compile", compile))
        self._runner = Runner(dynamics, count, settings).under(Limit(NO_LIMIT))
        spaces = (dynamics.observation_space, dynamics.action_space)
        super().__init__(num_envs, *spaces, autoreset=autoreset, max_episode_steps=max_episode_steps)

    @property
    def elapsed_steps(self) -> np.ndarray:
        """(n,) the steps taken in each sub-env's episode, which the time limit applies to."""
        steps = self._runner.own_state
        return np.zeros(self.num_envs, np.int64) if steps is None else steps.numpy().copy()

    @elapsed_steps.setter
    def elapsed_steps(self, steps: np.ndarray) -> None:
        self._runner.own_state = torch.from_numpy(np.broadcast_to(steps, self.num_envs).astype(np.int64))

    @property
    def frozen(self) -> np.ndarray:
        """Bool (n,): the sub-envs that have finished, and wait for a reset."""
        return self._runner.waiting_flags().done.numpy().copy()

    @frozen.setter
    def frozen(self, chosen: np.ndarray) -> None:
        done = torch.from_numpy(np.zeros(self.num_envs, bool) | chosen)
        terminated = self._runner.waiting_flags().terminated & done
        waiting = Waiting(Flags(terminated, done & ~terminated, done)) if done.any() else None
        self._runner.commit(self._runner.state._replace(waiting=waiting))

    def reset(self, *, seed: Seeds = None, options: Options = None) -> VecResetResult:
        return self._reset_under(self._runner, seed, options)

    def step(self, actions: Any) -> VecStepResult:
        return self._step_under(self._runner, actions)[0]

    def _reset_under(self, runner: Runner, seed: Seeds, options: Options) -> VecResetResult:
        """`reset`, under the wrappers that `runner` runs."""
        self._require_open()
        seeds = checked_seeds(seed, self.num_envs)
        frame = runner.reset(None, seeds, runner.read_options(options_per_env(options, self.num_envs)))
        self._seed(seeds)
        self._final_masks = {}
        return VecResetResult(frame.observation, LazyInfos(self.num_envs, self._info_later(frame)))

    def _step_under(self, runner: Runner, actions: Any) -> tuple[VecStepResult, Any]:
        """`step`, under the wrappers that `runner` runs, and `Frame.episodes`."""
        self._require_open()
        waiting = runner.running_state().waiting
        actions, paused = torch.from_numpy(self._check_actions(actions)), self._paused
        # A wrapper that has not joined the step needs the masks from before the restart.
        asks_for_masks = self.autoreset and self._keeps_final_masks
        restarts = self.autoreset and not asks_for_masks
        frame, first = runner.step((actions,), None if paused is None else torch.from_numpy(paused), restarts)
        if paused is not None:  # NumPy parts have seen a step in these too, whose episode had just begun
            for part in runner.market._host_parts:
                part.restart(torch.from_numpy(paused))
        if asks_for_masks:
            self._keep_final_masks(np.flatnonzero(frame.done))
            first = runner.reset(torch.from_numpy(frame.done), around=frame) if frame.done.any() else None

        restart = None
        if first is not None:
            indices, first_info = np.flatnonzero(frame.done), self._info_later(first)
            first_infos = LazyInfos(len(indices), lambda: tree_map(itemgetter(indices), first_info()))
            restart = Autoreset(frame.done, indices, frame.observation, first_infos)
        blank = paused if waiting is None else waiting.flags.done.numpy()
        infos = LazyInfos(self.num_envs, self._info_later(frame), restart=restart, blank=blank)
        shown = (first or frame).observation
        return VecStepResult(shown, frame.reward, frame.terminated, frame.truncated, infos), frame.episodes

    def _check_actions(self, actions: Any) -> Any:
        # The usual forms of valid actions are recognised first, as the full check takes a tenth of a step.
        space = self.action_space
        if type(actions) is np.ndarray and actions.shape == (self.num_envs, *space.shape):
            if actions.dtype.kind == "f" and type(space) is Box:
                if np.count_nonzero(np.isfinite(actions)) == actions.size:
                    return actions.astype(np.float64)
            elif actions.dtype == np.int64 and type(space) is Discrete and not space.start:
                unsigned = actions.view(np.uint64)  # in which a negative index is a huge one
                if not np.count_nonzero(unsigned >= int(space.n)):
                    return actions.copy()
        return super()._check_actions(self._action_in_order(actions, self.num_envs))

    def _info_later(self, frame: Frame) -> Callable[[], dict[str, Any]]:
        """What looks up the labels in the info of `frame`, which most loops never read."""
        return partial(self._runner.market._label, frame.info)

    def _limit_changed(self) -> None:
        self._runner.set_limit(self._runner.layers[0], self._time_limit or NO_LIMIT)

    def _is_shared(self, name: str) -> bool:
        if self._runner.common.variation and name in self._shared_results:
            return False  # each env has an answer of its own
        return super()._is_shared(name) or self._shows(name)
