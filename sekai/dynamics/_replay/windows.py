"""The windows of a recorded book that episodes are played on."""

from typing import Any

import numpy as np

from sekai.dynamics._windows import EpisodeWindows
from sekai.finance._book.recorded.clock import shown
from sekai.finance._book.recorded.data import BookData
from sekai.finance._book.recorded.decisions import (
    Decisions,
    halt,
    is_before_the_open,
    obstacle,
    trade_times,
)
from sekai.utils._warnings import warn

_LONG_SILENCE = 600 * 10**9


class RecordedWindows(EpisodeWindows):
    """Rows are `decisions`, `interval` nanoseconds apart, and `starts` is an array, since it has gaps.

    A start that the user names may also lie before the open, which `starts` leaves out.
    """

    _times: np.ndarray

    def __init__(
        self, data: BookData, decisions: Decisions, interval: int, n_steps: int, sampler: Any
    ) -> None:
        self._data, self._interval, self._times = data, interval, decisions.time.view("M8[ns]")
        self.episode_length, self.lookback = n_steps, 0
        self._rows_with_room = np.flatnonzero(decisions.steps_left >= n_steps)
        if not len(self._rows_with_room):
            longest = decisions.steps_left.max() * interval / 1e9
            raise ValueError(
                f"session_length is {n_steps * interval / 1e9:g} seconds, but the longest stretch of "
                f"{data._title} without a night, a halt, or a crossed or one-sided book is {longest:g}"
            )
        self.starts = self._after_the_open(self._rows_with_room)
        self._take_sampler(sampler)

    def __repr__(self) -> str:
        return f"<{len(self.starts):,} windows of {self.episode_length} steps, by {self.sampler!r}>"

    def _row_of(self, start: Any) -> int:
        """The first decision at or after the time `start`."""
        time, times = self._data._nanoseconds("start", start), self._times.view(np.int64)
        row, with_room = int(times.searchsorted(time)), self._rows_with_room
        place = int(with_room.searchsorted(row))
        recording, has_a_next = self._data._recording, place < len(with_room)
        is_next = has_a_next and with_room[place] == row and times[row] - time < self._interval
        if is_next and not halt(recording, time, time):
            return row
        which, valid = ("next", with_room[place]) if has_a_next else ("last", with_room[-1])
        ending = f"in {self._data._title}; the {which} valid start is {shown(times[valid])}"
        if cause := obstacle(recording, time, time):
            raise ValueError(f"start {shown(time)} lies in {cause}, {ending}")
        cause = obstacle(recording, time, time + (self.episode_length + 1) * self._interval)
        raise ValueError(f"an episode from start {shown(time)} would run into {cause}, {ending}")

    def _after_the_open(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` at which the exchange had opened."""
        recording, title = self._data._recording, self._data._title
        trades = trade_times(recording)
        if not len(trades):
            if np.diff(recording.sessions).max() > _LONG_SILENCE:
                warn(f"{title} has no trade, so its market may not have been open; market orders fill anyway")
            return rows
        rows = rows[~is_before_the_open(recording.sessions, trades, self._times[rows].view(np.int64))]
        if not len(rows):
            raise ValueError(
                f"session_length is {self.episode_length * self._interval / 1e9:g} seconds, but {title} has "
                f"room for that only before the open; its first trade is at {shown(trades[0])}"
            )
        return rows

    def _has_the_rows_of(self, other: EpisodeWindows) -> bool:
        return self.episode_length == other.episode_length and np.array_equal(self._times, other._times)  # type: ignore[arg-type]
