"""The windows of a recorded book that episodes are played on."""

from typing import Any

import numpy as np

from sekai.dynamics._episode_windows import EpisodeWindows
from sekai.finance._book.recorded.data import BookData
from sekai.finance._book.recorded.decisions import Decisions, obstacle, shown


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

    def __repr__(self) -> str:
        return f"<{len(self.starts):,} windows of {self.episode_length} steps, by {self.sampler!r}>"

    def _row_of(self, start: Any) -> int:
        """The first decision at or after the time `start`."""
        time, times = self._data._nanoseconds("start", start), self._times.view(np.int64)
        row = int(times.searchsorted(time))
        place = int(self.starts.searchsorted(row))
        if place < len(self.starts) and self.starts[place] == row and times[row] - time < self._interval:
            return row
        recording = self._data._recording
        if cause := obstacle(recording, time, time):
            raise ValueError(f"start {shown(time)} lies in {cause}, in {self._data._title}")
        cause = obstacle(recording, time, time + (self.episode_length + 1) * self._interval)
        raise ValueError(
            f"an episode from start {shown(time)} would run into {cause}, in {self._data._title}"
        )

    def _has_the_rows_of(self, other: EpisodeWindows) -> bool:
        return self.episode_length == other.episode_length and np.array_equal(self._times, other._times)  # type: ignore[arg-type]
