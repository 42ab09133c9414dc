"""How a batch's pure functions are run: compiled, replayed in NumPy, or as they are."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from sekai._engine.backends.compiler import Graph, piece
from sekai._engine.backends.cuda_graph import Captured
from sekai._engine.backends.replay import Replayed
from sekai._engine.stack import Layer, Stack, is_sekais_own
from sekai._engine.world import World


class Programs(NamedTuple):
    """The methods of a `Stack`, each in its fastest form."""

    stack: Stack  # eager, for what is called rarely
    step: Callable[..., Any]
    start: Callable[..., Any]
    restart_rows: Callable[..., Any] | None = None  # replaces `start` where it is one graph for any rows


def build_programs(
    world: World, layers: Sequence[Layer], *, info: bool, compile: bool, differentiable: bool, numpy: bool
) -> Programs:
    """With `numpy`, results are bound for NumPy, so the step is replayed there."""
    dynamics, device = world.dynamics, world.device
    if differentiable and dynamics._host_parts:
        raise ValueError(
            f"differentiable=True needs torch throughout, but {dynamics._host_parts[0].name} runs in NumPy"
        )
    sealed = not differentiable and is_sekais_own((dynamics, *layers))

    replayed = partial(Replayed, rows=world.num_envs)

    def stacked(market: Any, **settings: bool) -> Stack:
        return Stack(market, layers, device, world.dtype, info, **settings)

    def captured(function: Callable[..., Any]) -> Callable[..., Any]:
        return Captured(function) if compile and device.type == "cuda" else function

    if dynamics._loops_on_host:
        if compile:
            dynamics_in_pieces = dynamics._in_pieces(piece, captured)
        else:
            dynamics_in_pieces = dynamics._in_pieces(replayed, replayed) if device.type == "cpu" else dynamics
        fast = stacked(dynamics_in_pieces)
        return Programs(stacked(dynamics), fast.step, fast.start)
    stack = stacked(dynamics, for_numpy=numpy)
    if not compile:
        if not (numpy and sealed) or dynamics._host_parts:
            return Programs(stack, stack.step, stack.start)
        few_draws = world.num_envs * sum(dynamics.start_draws) <= 2**19
        start = replayed(stack.start) if few_draws else stack.start
        return Programs(stack, replayed(stack.step, as_arrays=(2, 3)), start)
    step: Callable[..., Any] = stack.step
    if not dynamics._host_parts:
        step = captured(Graph(stack.step, sealed=True)) if sealed else Graph(stack.step, sealed=False)
    if not world.reads_are_free or world.num_envs == 1:
        return Programs(stack, step, Graph(stack.start, sealed=sealed))
    stack.writes_in_place = not differentiable
    return Programs(stack, step, stack.start, Graph(stack.restart_rows, sealed=sealed, any_rows=(0, 1, 2)))
