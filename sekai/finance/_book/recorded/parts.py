"""Cutting a recording into parts, and joining recordings into one."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from sekai.finance._book.recorded.building import without_repeats
from sekai.finance._book.recorded.recording import Depth, Events, Flow, Recording, Trades

Series = TypeVar("Series", Events, Depth, Trades, Flow)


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
    depths = [_shallower(one.depth, levels) for one in recordings]
    if len(recordings) == 1:
        return recordings[0]._replace(depth=depths[0])
    return Recording(
        _in_a_row([one.events for one in recordings]),
        _in_a_row(depths),
        np.concatenate([one.sessions for one in recordings]),
        np.concatenate([one.halts for one in recordings]),
        _in_a_row([one.trades for one in recordings]),
        _in_a_row([one.flow for one in recordings]),
    )


def _in_a_row(parts: list[Series]) -> Series:
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


def _shallower(depth: Depth, levels: int) -> Depth:
    if depth.levels.shape[1] == levels:
        return depth
    return without_repeats(Depth(depth.time, depth.levels[:, :levels].copy()))


def _clipped(stretches: np.ndarray, start: int, end: int) -> np.ndarray:
    overlaps = (stretches[:, 1] >= start) & (stretches[:, 0] <= end)
    return stretches[overlaps].clip(start, end)
