"""The backend of a device that the host must not wait for. It counts steps where it would otherwise read."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sekai._engine import restart
from sekai._engine.backends.cuda_graph import CudaGraphs
from sekai._engine.backends.eager import Backend, Program, Restarted
from sekai._engine.stack import Stack, step_others
from sekai._engine.state import EnvState, Frame, Status, common_step
from sekai._tensors.portable import is_pure
from sekai._tensors.trees import Tree

_SOME = -1  # in place of a count of finished envs that the host does not know


class Accelerator(Backend):
    """An invalid action is replaced with a harmless one, and raises once its count has reached the host."""

    def __init__(self, runner: Any, stack: Stack) -> None:
        stack.actions, stack.reports_later = runner.actions, True
        super().__init__(runner, stack)
        settings, opener = self.settings, self.opener
        self.steps_in_place = bool(settings.compile) and is_pure(stack) and not settings.differentiable
        self._graphs = CudaGraphs() if self.steps_in_place else None
        join = self._graphs.join if self._graphs else lambda program: program
        self._ends_early = stack.dynamics.ends_early or any(layer.ends_early for layer in runner.layers)
        horizons = [stack.dynamics.horizon, *(layer.horizon for layer in runner.layers)]
        self._horizon = min((horizon for horizon in horizons if horizon is not None), default=None)
        self._clock: int | None = None  # the steps since all envs began together
        self._clocked: Any = None  # the market's state that `_clock` is about
        with torch.inference_mode(False):
            pinned = settings.device.type == "cuda"
            self._invalid = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self._arrived = self._invalid.numpy()

        step = self._step
        self._step_all = join(lambda state, action: step(state, self.everyone, action))
        self._step_others = join(partial(step_others, step, partial(self.in_torch, stack.view)))
        self._restart_where: Program = partial(self.in_torch, restart.restart_where, stack, opener)
        self._after_a_step: Program = self._restart_where
        self._step_and_restart: Program | None = None
        if opener.pure is True:
            where = self._prepared(restart.restart_where, stack, opener)
            # Joined twice, so that the second can read a step's results where they lie.
            self._restart_where, self._after_a_step = join(where), join(where)
            self._step_and_restart = join(partial(_step_and_restart, step, where, self.everyone))

    def _check(self, state: EnvState, action: Tensor) -> None:
        if self._arrived[0]:
            if self.settings.device.type != "cpu":
                torch.accelerator.synchronize(self.settings.device)  # more copies may be on their way
            with torch.inference_mode():  # in which any tensor may be written to
                self._invalid.zero_(), state.invalid.zero_()
            raise self.actions.replaced_earlier()

    def step(
        self, state: EnvState, given: tuple[Tree, ...], restarts: bool = False
    ) -> tuple[EnvState, Frame, Status]:
        self._check(state, given[0])
        count = len(self.indices)
        clock = self._clock if state.market is self._clocked else common_step(state)
        clock = None if clock is None else clock + 1
        on_the_clock = clock is not None and not self._ends_early
        finished = _SOME
        if on_the_clock:
            finished = count if self._horizon is not None and clock >= self._horizon else 0  # type: ignore[operator]
        # Restarting every env is quicker than counting the finished ones, unless that simulates a lookback.
        counts = restarts and finished == _SOME and self._is_worth_a_read()
        if restarts and finished and not counts and self._step_and_restart:
            state, frame, first = self._step_and_restart(state, *self._own(given))
            return self._noted(state, 0 if on_the_clock else None), frame, Status(True, 0, restarted=first)
        state, frame, status = self._step_all(state, *self._own(given))
        finished = status.finished.tolist() if counts else finished
        return self._noted(state, clock), frame, Status(True, finished)

    def step_others(self, state: EnvState, given: tuple[Tree, ...]) -> tuple[EnvState, Frame, Status]:
        self._check(state, given[0])
        state, frame, _ = self._step_others(state, *self._own(given))
        return self._noted(state, None), frame, Status(True, _SOME)

    def restart(
        self, state: EnvState, mask: Tensor | None, around: Any, options: restart.Options
    ) -> Restarted:
        if around is None:
            state, first, _ = super().restart(state, mask, around, options)
        else:
            where = self._after_a_step if around.done is not None else self._restart_where
            if options is not None:  # they are Python objects, which no graph takes
                with_options = partial(restart.restart_where, options=options)
                where = partial(self.in_torch, with_options, self.stack, self.opener)
            state, first = where(state, around.done if mask is None else mask, Frame(*around[:3]))
        return self._noted(state, 0 if mask is None else None), first, None

    def hand_out(self, frame: Frame, first: Frame | None) -> tuple[Frame, Frame | None]:
        if self.settings.device.type != "meta":  # it arrives some time later
            self._invalid.copy_(self._owner.state.invalid, non_blocking=True)
        return self._graphs.copied((frame, first)) if self._graphs else (frame, first)

    def _is_worth_a_read(self) -> bool:
        return any(self.stack.dynamics.start_draws) and self.settings.device.type != "meta"

    def _noted(self, state: EnvState, clock: int | None) -> EnvState:
        self._clocked, self._clock = state.market, clock
        return state


def _step_and_restart(step: Any, restart_where: Any, everyone: Tensor, state: EnvState, action: Tree) -> Tree:
    state, frame, _ = step(state, everyone, action)
    state, first = restart_where(state, frame.done, Frame(*frame[:3]))
    return state, frame, first
