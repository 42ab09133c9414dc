"""The windows of a recorded book that episodes are played on."""

from typing import Any

import numpy as np

from sekai.dynamics._episode_windows import EpisodeWindows
from sekai.finance._book.recorded.data import BookData
from sekai.finance._book.recorded.decisions import Decisions, halt, obstacle, shown, waits_for_a_first_trade
from sekai.utils._warnings import warn


class RecordedWindows(EpisodeWindows):
    """Rows are `decisions`, `interval` nanoseconds apart, and `starts` is an array, since it has gaps."""

    _times: np.ndarray

    def __init__(
        self, data: BookData, decisions: Decisions, interval: int, n_steps: int, sampler: Any
    ) -> None:
        self._data, self._interval, self._times = data, interval, decisions.time.view("M8[ns]")
        self.episode_length, self.lookback = n_steps, 0
        self.starts = np.flatnonzero(decisions.steps_left >= n_steps)
        if not len(self.starts):
            longest = decisions.steps_left.max() * interval / 1e9
            raise ValueError(
                f"session_length is {n_steps * interval / 1e9:g} seconds, but the longest stretch of "
                f"{data._title} without a night, a halt, or a crossed or one-sided book is {longest:g}"
            )
        self._take_sampler(sampler)
        self._warn_of_time_before_the_open(decisions.time[self.starts])

    def __repr__(self) -> str:
        return f"<{len(self.starts):,} windows of {self.episode_length} steps, by {self.sampler!r}>"

    def _row_of(self, start: Any) -> int:
        """The first decision at or after the time `start`."""
        time, times = self._data._nanoseconds("start", start), self._times.view(np.int64)
        row = int(times.searchsorted(time))
        place = int(self.starts.searchsorted(row))
        recording, has_a_next = self._data._recording, place < len(self.starts)
        is_next = has_a_next and self.starts[place] == row and times[row] - time < self._interval
        if is_next and not halt(recording, time, time):
            return row
        which, valid = ("next", self.starts[place]) if has_a_next else ("last", self.starts[-1])
        ending = f"in {self._data._title}; the {which} valid start is {shown(times[valid])}"
        if cause := obstacle(recording, time, time):
            raise ValueError(f"start {shown(time)} lies in {cause}, {ending}")
        cause = obstacle(recording, time, time + (self.episode_length + 1) * self._interval)
        raise ValueError(f"an episode from start {shown(time)} would run into {cause}, {ending}")

    def _warn_of_time_before_the_open(self, start_times: np.ndarray) -> None:
        """The feeds do not tell a market that is not open yet from a quiet one, so the user must choose."""
        waits = waits_for_a_first_trade(self._data._recording, start_times)
        if not len(waits):
            return
        count = np.diff(start_times.searchsorted(waits)).sum()
        since, until = map(shown, waits[0])
        others = f", the first of {len(waits)} such sessions" if len(waits) > 1 else ""
        warn(
            f"{count:,} of the {len(start_times):,} windows of {self._data._title} start before their "
            f"session has had a trade: nothing trades from {since} to {until}{others}. The agent's market "
            "orders fill there even if the market was not open; to leave that time out, pass a part such "
            f"as data.between({until!r})"
        )

    def _has_the_rows_of(self, other: EpisodeWindows) -> bool:
        return self.episode_length == other.episode_length and np.array_equal(self._times, other._times)  # type: ignore[arg-type]
