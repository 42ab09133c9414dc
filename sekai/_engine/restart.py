"""Beginning new episodes, as pure functions.

`start` begins one in every row. There are two routes for when only some rows have finished:
`restart_rows` where the host knows which, and `restart_where` where asking the device would stall it.
"""

from typing import Any

import torch
from torch import Tensor

from sekai._engine.stack import Stack
from sekai._engine.state import (
    EnvState,
    Frame,
    map_rows,
    rows_that_carry_on,
    with_info_keys,
    without_episodes,
)
from sekai._engine.streams import next_episode
from sekai._tensors.trees import Tree, select_rows, tree_map
from sekai.dynamics import Noise, Opener, Restart

Options = list[Any] | None  # for each restarted row, what `Opener.read_options` returned


def start(
    stack: Stack, opener: Opener, state: EnvState, rows: Tensor, wanted: Tensor, options: Options = None
) -> tuple[EnvState, Frame]:
    """Begin the next episode in all M rows of `state`, whose indices in the batch are `rows` [M].

    Only the rows in `wanted` [M] will be kept.
    """
    streams = next_episode(state.streams)
    opening, memory = opener._open(Restart(rows, wanted, lambda: streams.key, options), state.opener)
    opening = tree_map(lambda x: x.to(rows.device, stack.dtype if x.is_floating_point() else None), opening)
    noise = stack.start_noise(streams.key, None, stack.dtype)
    parameters = stack.variation.parameters(stack.dynamics, stack.variation.from_keys(streams.key, rows))
    state = state._replace(streams=streams, opener=memory, parameters=parameters)
    state, frame = stack.begin(state, opening, noise, wanted)
    return state, stack.copied(frame)


def begin(stack: Stack, state: EnvState, opening: Tree, noise: Noise, values: Tree) -> tuple[EnvState, Frame]:
    """`start` for a single env, which has drawn its opening, noise and the `values` of varied parameters."""
    state = state._replace(parameters=stack.variation.parameters(stack.dynamics, values))
    state, frame = stack.begin(state, opening, noise, noise.normals.new_ones(1, dtype=torch.bool))
    return state, stack.copied(frame)


def restart_rows(
    stack: Stack, opener: Opener, state: EnvState, rows: Tensor, options: Options = None
) -> tuple[EnvState, Frame]:
    """Restart the rows with the indices `rows` [M]. The frame has only those rows."""
    picked = map_rows(lambda leaf: leaf[rows], without_episodes(state))
    fresh, frame = start(stack, opener, picked, rows, torch.ones_like(rows, dtype=torch.bool), options)
    return map_rows(lambda new, old: old.index_put((rows,), new), fresh, state), frame


def restart_where(
    stack: Stack, opener: Opener, state: EnvState, mask: Tensor, around: Frame, options: Options = None
) -> tuple[EnvState, Frame]:
    """Restart every row, and keep the result in `mask` [N]. The other rows go on showing `around`."""
    rows = torch.arange(mask.shape[0], device=mask.device)
    fresh, frame = start(stack, opener, without_episodes(state), rows, mask, options)
    state = map_rows(lambda new, old: select_rows(mask, new, old), fresh, state)
    shown = select_rows(mask, frame, with_info_keys(around, frame))
    # TorchRL needs these beside a restart, and outside a captured graph each would cost a launch.
    never = torch.zeros_like(mask)
    return state, shown._replace(
        terminated=never, truncated=never, done=never, carries_on=rows_that_carry_on(mask)
    )
