"""The pure functions of a batch, each handed to the backend that suits it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._engine import restart
from sekai._engine.actions import Actions, InvalidWatch
from sekai._engine.backends import AheadOfTime, Job, choose
from sekai._engine.layer import Layer
from sekai._engine.stack import Stack
from sekai._engine.state import EnvState, Flags, Frame, map_rows, with_info_keys
from sekai._engine.world import World
from sekai._tensors.trees import Tree, select_rows


class Settings(NamedTuple):
    """How a batch is run. `make_tensor` describes the first three."""

    info: bool = True
    compile: bool = False
    differentiable: bool = False
    env_offset: int = 0


class Programs:
    """Nothing is traced or compiled until it is first called. A change of parameters makes new programs."""

    def __init__(
        self,
        world: World,
        layers: tuple[Layer, ...],
        settings: Settings,
        actions: Actions | None,
        shown_dtypes: Tree,
    ) -> None:
        dynamics, opener, device = world.dynamics, world.opener, world.device
        pick = partial(choose, world, compile=settings.compile, differentiable=settings.differentiable)
        self.backend = backend = pick(Job.STEP, (dynamics, layers))
        self.everyone = torch.ones(world.num_envs, dtype=torch.bool, device=device)
        self.indices = torch.arange(world.num_envs, device=device)
        self.watch = None if world.reads_are_free else InvalidWatch(device)
        horizons = [dynamics.horizon, *(layer.horizon for layer in layers)]
        self.horizon = min((horizon for horizon in horizons if horizon is not None), default=None)

        guard = actions if backend.checks_actions or not world.reads_are_free else None
        # Packing needs the same info keys at a start as after a step, which a user's market may not have.
        packs = shown_dtypes is not None and type(backend) is AheadOfTime and dynamics._is_built_in()
        self.stack = stack = Stack(
            dynamics,
            world.variation,
            layers,
            device,
            world.dtype,
            settings.info,
            guard,
            shown_dtypes,
            self.watch is not None,
            packs,
        )
        self.eager = pick(Job.RARE, ()).prepare

        step = backend.prepare(Stack.step, stack)
        self.step = backend.join(partial(step, self.everyone))
        self.view = pick(Job.VIEW, stack).prepare(Stack.view, stack)
        self.step_others = backend.join(partial(_step_others, step, self.view))
        self.start = pick(Job.START, (stack, opener)).prepare(restart.start, stack, opener)
        restarting = pick(Job.RESTART, (stack, opener))
        self.restart_all = self.start
        if any(dynamics.start_draws) or dynamics._short_episodes:  # any other start would not repay a build
            self.restart_all = restarting.prepare(restart.start, stack, opener)
        self.restart_rows = restarting.prepare(restart.restart_rows, stack, opener)
        self.restart_where = restart_where = restarting.prepare(restart.restart_where, stack, opener)
        self.restart_finished, self.step_and_restart = restart_where, None
        if type(restarting) is type(backend):
            self.restart_where = backend.join(restart_where)
            # The same once more, so that it can read the step's results where they lie.
            self.restart_finished = backend.join(restart_where)
            self.step_and_restart = backend.join(
                partial(_step_and_restart, step, restart_where, self.everyone)
            )


def _step_others(
    step: Callable[..., Any],
    view: Callable[..., Frame],
    state: EnvState,
    action: Tree,
    held: Tensor,
    flags: Flags,
) -> tuple[EnvState, Frame, Tensor]:
    """Step the rows that are not `held` [N]. A held row shows its observation and `flags`, and earns 0."""
    after, frame, status = step(~held, state, action)
    after = map_rows(lambda new, old: select_rows(held, old, new), after, state)
    resting = Frame(*view(after)[:3], torch.zeros_like(frame.reward), *flags, frame.episodes)
    frame = select_rows(held, with_info_keys(resting, frame), frame)
    return after, frame, torch.cat([frame.done.sum(0, keepdim=True), status[1:]])


def _step_and_restart(
    step: Callable[..., Any],
    restart_where: Callable[..., Any],
    everyone: Tensor,
    state: EnvState,
    action: Tree,
) -> tuple[EnvState, Frame, Frame]:
    state, frame, _ = step(everyone, state, action)
    state, first = restart_where(state, frame.done, Frame(*frame[:3]))
    return state, frame, first
