"""The ways to run a pure function, and the table that says which is used when."""

import enum
from typing import Any

from sekai._engine.backends.ahead_of_time import AheadOfTime
from sekai._engine.backends.compiled import Compiled
from sekai._engine.backends.cuda_graph import CudaGraphs
from sekai._engine.backends.eager import Backend
from sekai._engine.backends.replay import Replay
from sekai._engine.world import World
from sekai._tensors.portable import is_pure


class Job(enum.Enum):
    """What a function is for."""

    STEP = enum.auto()
    START = enum.auto()  # every row begins an episode
    RESTART = enum.auto()  # some rows do
    VIEW = enum.auto()  # what a state shows, which should round as the step that led to it did
    RARE = enum.auto()  # too seldom called to be worth tracing


# By (device, compile, pure), the backend of each job. Whatever is not listed runs in eager torch.
_TABLE: dict[tuple[str, bool, bool], dict[Job, type[Backend]]] = {
    ("cpu", False, True): {Job.STEP: Replay, Job.VIEW: Replay},
    ("cpu", True, True): {Job.STEP: AheadOfTime, Job.START: Replay, Job.RESTART: AheadOfTime},
    ("cpu", True, False): {Job.STEP: Compiled},
    ("cuda", True, True): {Job.STEP: CudaGraphs, Job.RESTART: CudaGraphs},
    ("cuda", True, False): {Job.STEP: Compiled, Job.RESTART: Compiled},
}


def choose(world: World, job: Job, parts: Any, *, compile: bool, differentiable: bool) -> Backend:
    """The backend for a function of `parts`. Only torch's own backends keep gradients."""
    pure = is_pure(parts) and not differentiable
    if world.reads_are_free and not world.on_cpu:
        pure = False  # the host checks such a step and may drop it, so it must not be taken in place
    chosen = _TABLE.get((world.device.type, compile, pure), {}).get(job, Backend)
    opens = job in (Job.START, Job.RESTART)
    if world.dynamics.on_host or (opens and (world.opener.on_host or not world.opener.pure)):
        chosen = Backend
    return chosen(world, differentiable)
