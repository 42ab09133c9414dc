"""The windows of recorded books that episodes are played on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sekai.dynamics._windows import EpisodeWindows
from sekai.finance._book.recorded.clock import shown
from sekai.finance._book.recorded.data import BookData
from sekai.finance._book.recorded.decisions import Decisions, halt, is_before_the_open, obstacle
from sekai.utils import _checks as check
from sekai.utils._warnings import warn

_LONG_SILENCE = 600 * 10**9


class Starts:
    """Where episodes of `n_steps` can begin in one recording. Rows are those of its `decisions`.

    Args:
        interval: nanoseconds between decisions.
        has_features: (R,) bool, whether a row of features is known at each decision; None without features.

    Attributes:
        sampled: the rows that a sampler picks from. One that the user names may also lie before the open.
    """

    def __init__(
        self,
        data: BookData,
        decisions: Decisions,
        interval: int,
        n_steps: int,
        has_features: np.ndarray | None,
    ) -> None:
        self.data, self.times, self.interval, self.n_steps = data, decisions.time, interval, n_steps
        self._has_features = np.ones(len(self.times), bool) if has_features is None else has_features
        has_room = decisions.steps_left >= n_steps
        if not has_room.any():
            longest = decisions.steps_left.max() * interval / 1e9
            raise ValueError(
                f"session_length is {n_steps * interval / 1e9:g} seconds, but the longest stretch of "
                f"{data._title} without a night, a halt, or a crossed or one-sided book is {longest:g}"
            )
        self._valid = np.flatnonzero(has_room & self._has_features)
        if not len(self._valid):
            raise ValueError(
                f"features has no row in a session of {data._title} that leaves room for an episode. Its "
                f"times must be in that recording's zone, in which it runs from {data.start} to {data.end}"
            )
        self.sampled = self._after_the_open(self._valid)

    def row_of(self, start: Any) -> int:
        """The first decision at or after the time `start`."""
        time, times, valid = self.data._nanoseconds("start", start), self.times, self._valid
        row = int(times.searchsorted(time))
        place = int(valid.searchsorted(row))
        recording, has_a_next = self.data._recording, place < len(valid)
        is_next = has_a_next and valid[place] == row and times[row] - time < self.interval
        if is_next and not halt(recording, time, time):
            return row
        which, other = ("next", valid[place]) if has_a_next else ("last", valid[-1])
        ending = f"in {self.data._title}; the {which} valid start is {shown(times[other])}"
        if cause := obstacle(recording, time, time):
            raise ValueError(f"start {shown(time)} lies in {cause}, {ending}")
        if row < len(times) and not self._has_features[row]:
            raise ValueError(f"start {shown(time)} is before its session's first row of features, {ending}")
        cause = obstacle(recording, time, time + (self.n_steps + 1) * self.interval)
        raise ValueError(f"an episode from start {shown(time)} would run into {cause}, {ending}")

    def _after_the_open(self, rows: np.ndarray) -> np.ndarray:
        """Those of `rows` at which the exchange had opened."""
        recording, title = self.data._recording, self.data._title
        trades = recording.trades.time
        if not len(trades):
            if np.diff(recording.sessions).max() > _LONG_SILENCE:
                warn(f"{title} has no trade, so its market may not have been open; market orders fill anyway")
            return rows
        rows = rows[~is_before_the_open(recording.sessions, trades, self.times[rows])]
        if not len(rows):
            raise ValueError(
                f"session_length is {self.n_steps * self.interval / 1e9:g} seconds, but {title} has "
                f"room for that only before the open; its first trade is at {shown(trades[0])}"
            )
        return rows


class RecordedWindows(EpisodeWindows):
    """Each recording's rows follow those of the one before. `starts` is an array, since it has gaps."""

    _option_names = ("start", "recording")
    _times: np.ndarray
    _first_rows: np.ndarray

    def __init__(self, recordings: Sequence[Starts], sampler: object) -> None:
        self._recordings, self.episode_length, self.lookback = recordings, recordings[0].n_steps, 0
        self._times = np.concatenate([one.times for one in recordings]).view("M8[ns]")
        self._first_rows = np.cumsum([0, *(len(one.times) for one in recordings[:-1])])
        self._sampled = [first + one.sampled for first, one in zip(self._first_rows, recordings, strict=True)]
        self.starts = np.concatenate(self._sampled)
        self._take_sampler(sampler)

    def __repr__(self) -> str:
        return f"<{len(self.starts):,} windows of {self.episode_length} steps, by {self.sampler!r}>"

    def _rows_asked_for(self, options: Mapping[str, Any]) -> Any:
        """A start alone may be in any recording that has it, and a recording alone may begin at any start."""
        start, numbers = options.get("start"), range(len(self._recordings))
        if options.get("recording") is not None:
            number = check.count("recording", options["recording"], at_least=0)
            if number not in numbers:
                raise ValueError(f"recording must be a place in data, from 0 to {numbers[-1]}, got {number}")
            if start is None:
                return self._sampled[number]
            numbers = range(number, number + 1)
        if start is None:
            return None
        rows, errors = [], []
        for number in numbers:
            try:
                rows.append(self._first_rows[number] + self._recordings[number].row_of(start))
            except ValueError as error:
                errors.append(error)
        if not rows:
            raise errors[0]
        return rows

    def _has_the_rows_of(self, other: EpisodeWindows) -> bool:
        return self.episode_length == other.episode_length and np.array_equal(self._times, other._times)  # type: ignore[arg-type]
