"""How a market says which rows of a history its episodes use."""

from typing import Any

import numpy as np
import pandas as pd

from sekai._tensors.portable import is_built_in
from sekai.dynamics._windows import first_decisions
from sekai.finance._data._market_data import MarketData, start_row
from sekai.finance._data._tables import column_names
from sekai.finance._prices._samplers import FixedStart, SequentialStart, as_sampler, checked_offset
from sekai.utils import _checks as check


class EpisodeWindows:
    """The windows of a history that episodes are played on. `Dynamics.episode_windows` returns it.

    An episode that starts on row `r` looks back as far as row `r - lookback`, and its last step arrives at
    row `r + episode_length`.

    Args:
        data: a `MarketData`, or any table with time on axis 0. Its values are not read: only its length,
            its warm-up, and the dates and asset names that a pandas object has as its labels.
        episode_length: the rows that a whole episode moves forward, one with each step.
        lookback: the rows before the first decision that an episode reads.
        sampler: what picks the windows: "random", "sequential", a fixed offset or an `EpisodeSampler`.

    Attributes:
        starts: the range of rows on which an episode can make its first decision.
    """

    starts: Any
    _times: np.ndarray | None = None  # of each row, where the option "start" takes only times

    def __init__(self, data: Any, episode_length: int, *, lookback: int = 0, sampler: Any = "random") -> None:
        self._calendar = _calendar_of(data)
        self._columns = data.assets if isinstance(data, MarketData) else column_names(data)  # None if unnamed
        self.episode_length = check.count("episode_length", episode_length, at_most=check.MAX_STEPS)
        self.lookback = check.count("lookback", lookback, at_least=0)
        self.starts = first_decisions(self._calendar, self.lookback, self.episode_length)
        self._take_sampler(sampler)

    def __repr__(self) -> str:
        return f"<EpisodeWindows of {self.episode_length} rows, from {self.starts}, by {self.sampler!r}>"

    def _take_sampler(self, sampler: Any) -> None:
        self.sampler = as_sampler(sampler)
        if isinstance(self.sampler, FixedStart | SequentialStart) and is_built_in(type(self.sampler)):
            checked_offset(self.sampler, self.sampler.start, len(self.starts))

    def _row_of(self, start: Any) -> int:
        """The one of `starts` that the reset option "start" names."""
        row = start_row(self._calendar, start)
        if row not in self.starts:
            first, last = (self._calendar.timestamps[end] for end in (self.starts[0], self.starts[-1]))
            dates = f" ({first} to {last})" if self._calendar.is_datetime else ""
            raise ValueError(
                f"start {start} leaves no room for the lookback and the episode; "
                f"it must lie in rows {self.starts[0]} to {self.starts[-1]}{dates}"
            )
        return row

    def _has_the_rows_of(self, other: "EpisodeWindows") -> bool:
        """Whether both offer the same windows, whichever of them their samplers pick."""
        return (self.starts, self.episode_length) == (other.starts, other.episode_length) and np.array_equal(
            self._calendar.timestamps, other._calendar.timestamps
        )


def checked_windows(market: Any) -> EpisodeWindows | None:
    """What a market, or a NumPy env, declares about its history."""
    windows = market.episode_windows() if callable(getattr(market, "episode_windows", None)) else None
    if not isinstance(windows, EpisodeWindows | None):
        raise ValueError(
            f"{type(market).__name__}.episode_windows must return EpisodeWindows or None, got {windows!r:.80}"
        )
    return windows


def _calendar_of(data: Any) -> MarketData:
    """A MarketData with the rows and dates of `data`, whose values need not be prices."""
    if isinstance(data, MarketData):
        return data
    if isinstance(data, pd.DataFrame | pd.Series):
        return MarketData(pd.Series(1.0, data.index))
    if not (isinstance(data, list | tuple) or getattr(data, "ndim", 0) > 0):
        raise ValueError(f"data must be a MarketData or a table with time on axis 0, got {data!r:.80}")
    return MarketData(np.ones(len(data)))
