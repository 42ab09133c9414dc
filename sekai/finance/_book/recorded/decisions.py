"""The times in a recording at which an agent can decide. Each is a row of the tables that replay it."""

from typing import NamedTuple

import numpy as np

from sekai.finance._book.recorded.clock import DAY, SECOND, shown
from sekai.finance._book.recorded.recording import Depth, Recording
from sekai.utils import _checks as check

MAX_DECISIONS = 50_000_000
_LONG_WAIT = 60 * SECOND  # for a session's first trade


class Decisions(NamedTuple):
    """Each (R,). They come in stretches, between which lies a night, a halt or a book that has no mid."""

    time: np.ndarray  # nanoseconds
    steps_left: np.ndarray  # to the last row of the stretch


def decisions_in(recording: Recording, interval: int) -> Decisions:
    """The multiples of `interval` nanoseconds from midnight at which the market is open and has a mid."""
    return multiples(_stretches(recording), interval, "decision_interval")


def multiples(spans: np.ndarray, interval: int, name: str) -> Decisions:
    """Of `interval` nanoseconds from midnight, within `(K, 2)` spans. An error calls the interval `name`."""
    first, last = spans.T
    midnight = first - first % DAY
    first = first + (midnight - first) % interval
    counts = np.maximum((last - first) // interval + 1, 0)
    check.size(f"the recorded time / {name}", counts.sum(), MAX_DECISIONS, "rows")
    steps_left = np.repeat(counts.cumsum() - 1, counts) - np.arange(counts.sum())
    return Decisions(np.repeat(first + (counts - 1) * interval, counts) - steps_left * interval, steps_left)


def obstacle(recording: Recording, first: int, last: int) -> str | None:
    """What keeps an episode from running between two times, as a phrase; None if nothing does."""
    sessions, depth = recording.sessions, recording.depth
    if not ((sessions[:, 0] <= first) & (last <= sessions[:, 1])).any():
        return "time that was not recorded"
    if cause := halt(recording, first, last):
        return cause
    rows = np.arange(depth.time.searchsorted(first, "right") - 1, depth.time.searchsorted(last, "right"))
    if rows[0] < 0:
        return "time before the first message"
    if len(bad := rows[~_has_a_mid(depth)[rows]]):
        kind = "crossed" if depth.levels[bad[0], 0, ::2].all() else "one-sided"
        return f"a book that is {kind}, from {shown(depth.time[bad[0]])}"
    return None


def halt(recording: Recording, first: int, last: int) -> str | None:
    """The first halt between two times, as a phrase; None if there is none."""
    halts = recording.halts
    met = halts[(halts[:, 0] <= last) & (first <= halts[:, 1])]
    return f"a halt, from {shown(met[0, 0])} to {shown(met[0, 1])}" if len(met) else None


def is_before_the_open(sessions: np.ndarray, trades: np.ndarray, times: np.ndarray) -> np.ndarray:
    """(N,) bool: whether each of `times` lies in a long wait for its session's first trade.

    An exchange takes orders well before it opens, and the feeds do not mark the open. `trades` are times.
    """
    starts, ends = sessions.T
    first_trades = np.minimum(np.append(trades, ends[-1] + 1)[trades.searchsorted(starts)], ends + 1)
    opens = np.where(first_trades - starts > _LONG_WAIT, first_trades, starts)
    return times < opens[starts.searchsorted(times, "right") - 1]


def _has_a_mid(depth: Depth) -> np.ndarray:
    bid, ask = depth.levels[:, 0, 0], depth.levels[:, 0, 2]
    return (bid > 0) & (ask > bid)


def _stretches(recording: Recording) -> np.ndarray:
    """(K, 2): the first and last nanosecond of each stretch in which the agent can trade."""
    depth, sessions, halts = recording.depth, recording.sessions, recording.halts
    has_a_mid = np.append(False, _has_a_mid(depth))
    changes = [
        depth.time[has_a_mid[1:] != has_a_mid[:-1]],
        *((spans + [0, 1]).ravel() for spans in (sessions, halts)),
    ]
    edges = np.unique(np.concatenate(changes))
    is_open = _within(sessions, edges) & ~_within(halts, edges)
    is_open &= has_a_mid[depth.time.searchsorted(edges, "right")]
    # Every edge changes something, so two open pieces never belong together.
    pieces = np.flatnonzero(is_open)
    return np.stack([edges[pieces], edges[pieces + 1] - 1], 1)


def _within(spans: np.ndarray, times: np.ndarray) -> np.ndarray:
    return spans[:, 0].searchsorted(times, "right") > spans[:, 1].searchsorted(times, "left")
