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
from sekai._tensors.internals import Unavailable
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

        step, everyone = self._step, self.everyone
        self._step_all = join(lambda state, action: step(state, everyone, action))
        self._step_others = join(partial(step_others, step, partial(self.in_torch, stack.view)))
        self._restart_where: Program = partial(self.in_torch, restart.restart_where, stack, opener)
        self._after_a_step: Program = self._restart_where
        self._step_and_restart: Program | None = None
        self._uncaptured_step_and_restart: Program | None = None
        if opener.pure is True:
            where = self._prepared(restart.restart_where, stack, opener)
            # Joined twice, so that the second can read a step's results where they lie.
            self._restart_where, self._after_a_step = join(where), join(where)
            self._uncaptured_step_and_restart = partial(_step_and_restart, step, where, everyone)
            self._step_and_restart = join(self._uncaptured_step_and_restart)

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
        clock, finished = self._after_the_next_step(state)
        # Restarting every env is quicker than counting the finished ones, unless that simulates a lookback.
        counts = restarts and finished == _SOME and self._is_worth_a_read()
        if restarts and finished and not counts and self._step_and_restart:
            state, frame, first = self._step_and_restart(state, *self._own(given))
            return self._noted(state, None if finished == _SOME else 0), frame, Status(0, restarted=first)
        state, frame, status = self._step_all(state, *self._own(given))
        finished = status.finished.tolist() if counts else finished
        return self._noted(state, clock), frame, Status(finished)

    def step_others(self, state: EnvState, given: tuple[Tree, ...]) -> tuple[EnvState, Frame, Status]:
        self._check(state, given[0])
        state, frame, _ = self._step_others(state, *self._own(given))
        return self._noted(state, None), frame, Status(_SOME)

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
        self.report_invalid()
        return self._graphs.copied((frame, first)) if self._graphs else (frame, first)

    def report_invalid(self) -> None:
        """Send the count of invalid actions to the host, where it arrives some time later."""
        if self.settings.device.type != "meta":
            self._invalid.copy_(self._owner.state.invalid, non_blocking=True)

    def captured_around(self, body: Program) -> Program:
        """`body(step, state, own) -> (state, own)` as one launch, and as a function of the last two.

        `step(state, action)` gives the next state, its frame, and the frame after any restart or None.
        Where the count of steps shows that no env finishes, the launch is of a graph without the restart.
        """
        if not is_pure(self.stack) or self._uncaptured_step_and_restart is None:
            raise Unavailable("an env with a part that is not pure cannot be captured as a CUDA graph")

        def only_step(state: EnvState, action: Tree) -> Tree:
            return *self._step(state, self.everyone, action)[:2], None

        graphs = CudaGraphs()
        plain = graphs.join(lambda both: (body(only_step, *both),))
        restarting = graphs.join(lambda both: (body(self._uncaptured_step_and_restart, *both),))

        def run(state: EnvState, own: Tree) -> tuple[EnvState, Tree]:
            self._check(state, own)
            clock, finished = self._after_the_next_step(state)
            ((state, own),) = (restarting if finished else plain)((state, own))
            if finished:
                clock = None if finished == _SOME else 0
            return self._noted(state, clock), own

        return run

    def _after_the_next_step(self, state: EnvState) -> tuple[int | None, int]:
        """(the clock, how many envs will have finished or `_SOME`)."""
        clock = self._clock if state.market is self._clocked else common_step(state)
        if clock is None or self._ends_early:
            return None if clock is None else clock + 1, _SOME
        is_last = self._horizon is not None and clock + 1 >= self._horizon
        return clock + 1, len(self.indices) if is_last else 0

    def _is_worth_a_read(self) -> bool:
        return any(self.stack.dynamics.start_draws) and self.settings.device.type != "meta"

    def _noted(self, state: EnvState, clock: int | None) -> EnvState:
        self._clocked, self._clock = state.market, clock
        return state


def _step_and_restart(step: Any, restart_where: Any, everyone: Tensor, state: EnvState, action: Tree) -> Tree:
    state, frame, _ = step(state, everyone, action)
    state, first = restart_where(state, frame.done, Frame(*frame[:3]))
    return state, frame, first
