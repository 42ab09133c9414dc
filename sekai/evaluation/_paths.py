"""Choosing the window of a history that each path is played on."""

from typing import Any

import numpy as np
import torch

from sekai._tensors.random import derive, integers, seed_keys
from sekai.evaluation._conditions import Conditions, Sampling
from sekai.finance._prices._samplers import RandomStart, checked_offset
from sekai.utils._fingerprint import fingerprint

SIMULATED = -1  # the start of a path whose sub-env has no history


def first_rows(conditions: list[Conditions], episodes: int, width: int, seed: int) -> np.ndarray | None:
    """Each path's first decision row, for whole rounds of `width`; None if no env has a history.

    Path j belongs to entry `j % len(conditions)`. Sub-envs that sample alike share one new sampler.
    """
    groups: dict[object, tuple[Sampling, list[int]]] = {}
    for index, sampling in enumerate(one.sampling for one in conditions):
        if sampling is not None:
            starts = sampling.starts if isinstance(sampling.starts, range) else fingerprint(sampling.starts)
            key = starts, sampling.episode_length, fingerprint(sampling.sampler)
            groups.setdefault(key, (sampling, []))[1].append(index)
    if not groups:
        return None
    paths = np.arange(episodes + -episodes % width)
    rows = np.full(len(paths), SIMULATED)
    for sampling, members in groups.values():
        own = np.isin(paths % len(conditions), members)
        counted = paths[own & (paths < episodes)]
        rows[own] = sampling.starts[0]
        rows[counted] = np.asarray(sampling.starts)[_offsets(sampling, counted, seed)]
    return rows


def options_of(conditions: list[Conditions], path: int, row: int) -> dict[str, Any] | None:
    """The reset options that name `row` to the env that plays `path`; None if that is simulated."""
    sampling = conditions[path % len(conditions)].sampling
    if sampling is None:
        return None
    if sampling.times is None:
        return {"start": int(row)}
    recording = int(sampling.first_rows.searchsorted(row, "right")) - 1
    return {"start": sampling.times[row], "recording": recording}


def windows_of(conditions: list[Conditions], starts: np.ndarray) -> tuple[np.ndarray, int]:
    """The paths' first rows on one axis of time, and their length.

    Histories of different sub-envs or instruments are taken to move together, as assets on the same dates do.
    """
    length = max(
        min(one.sampling.episode_length, one.step_limit or one.sampling.episode_length)
        for one in conditions
        if one.sampling is not None
    )
    times = conditions[0].sampling.times if len(conditions) == 1 and conditions[0].sampling else None
    if times is not None:
        starts = np.unique(times).searchsorted(times[starts])  # the same for recordings of the same hours
    # A simulated path shares nothing, like a window of its own before the history begins.
    apart = -length * np.arange(1, len(starts) + 1)
    return np.where(starts == SIMULATED, apart, starts), length


def _offsets(sampling: Sampling, paths: np.ndarray, seed: int) -> np.ndarray:
    count = len(sampling.starts)
    if type(sampling.sampler) is RandomStart:
        # The windows that a seeded reset of a tensor env picks.
        streams = derive(seed_keys([seed]), torch.from_numpy(paths))
        return integers(derive(streams, 0), count).numpy()
    sampler, rng = sampling.sampler.spawn(), np.random.default_rng(seed)
    draws = (sampler.sample(rng, count, sampling.episode_length) for _ in paths)
    return np.array([checked_offset(sampler, offset, count) for offset in draws], np.int64)
