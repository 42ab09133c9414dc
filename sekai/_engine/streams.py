"""Each env's place in its random stream."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.random import derive, seed_keys
from sekai.utils import _checks as check

Seed = int | Sequence[int | None] | np.ndarray | Tensor | None
# A stream's children: episodes count up from 0, and sampled actions down from -1.
_INTERRUPTED_EPISODE = -(2**62)


class Streams(NamedTuple):
    """Each int64 [N]."""

    stream: Tensor  # a hash of the seed and the env's index
    episode: Tensor  # counted from the last seeding; -1 before the first
    key: Tensor  # a hash of both, from which the episode's noise is made


def unseeded_streams(num_envs: int, env_offset: int, device: torch.device) -> Streams:
    """Streams from the system's entropy."""
    zero = torch.zeros(num_envs, dtype=torch.int64, device=device)
    return reseeded(Streams(zero, zero, zero), int(np.random.default_rng().integers(2**63)), env_offset)


def reseeded(streams: Streams, seed: Seed, env_offset: int) -> Streams:
    """Streams just before episode 0. Of one seed for each env, None leaves that env's stream alone."""
    if seed is None:
        return streams
    count, device = len(streams.stream), streams.stream.device
    seeds: Any = seed.tolist() if isinstance(seed, Tensor | np.ndarray) else seed
    if not isinstance(seeds, list | tuple | range):
        indices = torch.arange(env_offset, env_offset + count, device=device)
        stream = derive(seed_keys([check.seed(seeds)]).to(device), indices)
        return Streams(stream, torch.full_like(stream, -1), streams.key)
    if len(seeds) != count:
        raise ValueError(f"seed must be one number or one for each of the {count} envs, got {len(seeds)}")
    given = torch.tensor([one is not None for one in seeds], device=device)
    stream = derive(seed_keys([0 if one is None else check.seed(one) for one in seeds]).to(device), 0)
    return Streams(
        torch.where(given, stream, streams.stream), torch.where(given, -1, streams.episode), streams.key
    )


def next_episode(streams: Streams) -> Streams:
    """Every stream, one episode on."""
    episode = streams.episode + 1
    return Streams(streams.stream, episode, derive(streams.stream, episode))


def interrupted(streams: Streams) -> Streams:
    """Newly seeded streams, with noise for the episodes that are still running."""
    return streams._replace(key=derive(streams.stream, _INTERRUPTED_EPISODE))
