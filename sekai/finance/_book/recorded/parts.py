"""Cutting a recording into parts, and joining recordings into one."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from sekai._tensors.trees import tree_map
from sekai.finance._book.recorded.recording import Depth, Events, Flow, Recording, Trades

Series = TypeVar("Series", Events, Trades, Flow)


def cut(recording: Recording, start: int, end: int) -> Recording | None:
    """The book at the nanosecond `start`, and what happened after it up to and including `end`.

    None if no time was recorded between them.
    """
    sessions = _clipped(recording.sessions, start, end)
    # A session that a bound merely touches belongs to the neighbouring part.
    is_touched = (sessions[:, 0] == sessions[:, 1]) & np.isin(sessions[:, 0], (start, end))
    sessions = sessions[~is_touched]
    if not len(sessions):
        return None
    depth, opening, closing = recording.depth, int(sessions[0, 0]), int(sessions[-1, 1])

    # What happened at the very start belongs to the part before, unless a session opens there.
    after = opening - 1 if opening in recording.sessions[:, 0] else opening

    def within(series: Series) -> Series:
        first, stop = series.time.searchsorted([after, closing], "right")
        return type(series)(*(column[first:stop] for column in series))

    rows_so_far, stop = np.searchsorted(depth.time, [opening, closing], "right")
    rows = slice(max(rows_so_far - 1, 0), stop)
    depth = Depth(np.maximum(depth.time[rows], opening), depth.levels[rows])
    halts, trades = _clipped(recording.halts, opening, closing), within(recording.trades)
    return Recording(within(recording.events), depth, sessions, halts, trades, within(recording.flow))


def time_at_share(sessions: np.ndarray, share: float) -> int:
    """The nanosecond by which `share` of the time within `(K, 2)` sessions has passed."""
    passed = np.cumsum(sessions[:, 1] - sessions[:, 0])
    wanted = min(round(share * int(passed[-1])), int(passed[-1]))
    session = np.searchsorted(passed, wanted)
    return int(sessions[session, 1] - (passed[session] - wanted))


def joined(recordings: Sequence[Recording], levels: int) -> Recording:
    """Recordings that are apart and in order, as one with at most `levels` levels."""
    levels = min(levels, *(one.depth.levels.shape[1] for one in recordings))
    parts = [one._replace(depth=_shallower(one.depth, levels)) for one in recordings]
    return parts[0] if len(parts) == 1 else tree_map(lambda *arrays: np.concatenate(arrays), *parts)


def _shallower(depth: Depth, levels: int) -> Depth:
    if depth.levels.shape[1] == levels:
        return depth
    return Depth(depth.time, depth.levels[:, :levels].copy()).without_repeats()


def _clipped(stretches: np.ndarray, start: int, end: int) -> np.ndarray:
    overlaps = (stretches[:, 1] >= start) & (stretches[:, 0] <= end)
    return stretches[overlaps].clip(start, end)
