"""Beginning new episodes, as pure functions.

`start` begins one in every env. There are two routes for when only some envs have finished:
`restart_envs` where the host knows which, and `restart_where` where asking the device would stall it.
"""

from typing import Any

import torch
from torch import Tensor

from sekai._engine.stack import Stack
from sekai._engine.state import (
    EnvState,
    Frame,
    envs_that_carry_on,
    map_envs,
    with_info_keys,
    without_episodes,
)
from sekai._engine.streams import next_episode
from sekai._tensors.trees import Tree, tree_map, where_envs
from sekai.dynamics import Noise, Opener, Restart

Options = list[Any] | None  # for each restarted env, what `Opener.read_options` returned


def start(
    stack: Stack, opener: Opener, state: EnvState, envs: Tensor, wanted: Tensor, options: Options = None
) -> tuple[EnvState, Frame]:
    """Begin the next episode in all M envs of `state`, whose indices in the batch are `envs` [M].

    Only the envs in `wanted` [M] will be kept.
    """
    streams = next_episode(state.streams)
    opening, memory = opener._open(Restart(envs, wanted, lambda: streams.key, options), state.opener)
    opening = tree_map(lambda x: x.to(envs.device, stack.dtype if x.is_floating_point() else None), opening)
    noise = stack.start_noise(streams.key, None, stack.dtype)
    parameters = stack.variation.parameters(stack.dynamics, stack.variation.from_keys(streams.key, envs))
    state = state._replace(streams=streams, opener=memory, parameters=parameters)
    state, frame = stack.begin(state, opening, noise, wanted)
    return state, stack.copied(frame)


def begin(stack: Stack, state: EnvState, opening: Tree, noise: Noise, values: Tree) -> tuple[EnvState, Frame]:
    """`start` for a single env, which has drawn its opening, noise and the `values` of varied parameters."""
    state = state._replace(parameters=stack.variation.parameters(stack.dynamics, values))
    state, frame = stack.begin(state, opening, noise, noise.normals.new_ones(1, dtype=torch.bool))
    return state, stack.copied(frame)


def restart_envs(
    stack: Stack, opener: Opener, state: EnvState, envs: Tensor, options: Options = None
) -> tuple[EnvState, Frame]:
    """Restart the envs with the indices `envs` [M]. The frame has only those envs."""
    picked = map_envs(lambda leaf: leaf[envs], without_episodes(state))
    fresh, frame = start(stack, opener, picked, envs, torch.ones_like(envs, dtype=torch.bool), options)
    return map_envs(lambda new, old: old.index_put((envs,), new), fresh, state), frame


def restart_where(
    stack: Stack, opener: Opener, state: EnvState, mask: Tensor, around: Frame, options: Options = None
) -> tuple[EnvState, Frame]:
    """Restart every env, and keep the result in `mask` [N]. The other envs go on showing `around`."""
    envs = torch.arange(mask.shape[0], device=mask.device)
    fresh, frame = start(stack, opener, without_episodes(state), envs, mask, options)
    state = map_envs(lambda new, old: where_envs(mask, new, old), fresh, state)
    shown = where_envs(mask, frame, with_info_keys(around, frame))
    # TorchRL needs these beside a restart, and outside a captured graph each would cost a launch.
    never = torch.zeros_like(mask)
    return state, shown._replace(
        terminated=never, truncated=never, done=never, carries_on=envs_that_carry_on(mask)
    )
