"""Which rows of a history a market's episodes use, and giving each new episode its window."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sekai._tensors.portable import filled
from sekai._tensors.trees import Tree
from sekai.dynamics._opener import Opener, Restart
from sekai.finance._data._market_data import MarketData, start_row
from sekai.finance._data._tables import column_names
from sekai.finance._prices._samplers import (
    EpisodeSampler,
    FixedStart,
    RandomStart,
    SequentialStart,
    as_sampler,
    checked_offset,
    in_sequence,
)
from sekai.utils import _checks as check
from sekai.utils._host import HostPart

MAX_HOST_ENVS = 2**20  # where each env's restart is a call in Python


class TooFewRows(ValueError):
    """A history is shorter than one episode and what comes before it, which take `needed` rows."""

    needed: int


class WindowOpener(Opener):
    """Gives each new episode the row of its first decision. This one runs samplers that have no memory."""

    pure = True
    varying = ("_first", "_rows", "_count", "_fixed", "_stride")
    _unused_in_graphs = ("episode_length", "_num_envs")

    def __init__(self, windows: "EpisodeWindows", device: torch.device) -> None:
        self.windows, self.starts, self.option_names = windows, windows.starts, windows._option_names
        self.sampler = windows.sampler
        self.episode_length = windows.episode_length
        self._first, self._count = int(self.starts[0]), len(self.starts)
        has_gaps = self.starts[-1] - self._first >= self._count
        self._rows = torch.tensor(self.starts, device=device) if has_gaps else None
        self._fixed = self.sampler.start if type(self.sampler) is FixedStart else None

    def read_options(self, options: Mapping[str, Any]) -> Sequence[int] | None:
        super().read_options(options)
        return self.windows._rows_asked_for(options)

    def open(self, restart: Restart) -> Tensor:
        return self._open(restart, None)[0]

    def _open(self, restart: Restart, memory: Tree) -> tuple[Tensor, Tree]:
        if restart.options is None:
            offsets, memory = self._offsets(restart, restart.wanted, memory)
            return self._rows_at(offsets), memory
        device, asked = restart.rows.device, [[-1] if rows is None else rows for rows in restart.options]
        samples = torch.tensor([rows[0] < 0 or len(rows) > 1 for rows in asked], device=device)
        offsets, memory = self._offsets(restart, restart.wanted & samples, memory)
        picks = [0] * len(asked)
        if any(len(rows) > 1 for rows in asked):
            # An offset among all starts would favour the first of the rows that were asked for.
            picks = (restart.integers(2**62) if type(self.sampler) is RandomStart else offsets).tolist()
        rows = torch.tensor(
            [int(rows[pick % len(rows)]) for rows, pick in zip(asked, picks, strict=True)], device=device
        )
        return torch.where(rows >= 0, rows, self._rows_at(offsets)), memory

    def _rows_at(self, offsets: Tensor) -> Tensor:
        return self._first + offsets if self._rows is None else self._rows[offsets]

    def _offsets(self, restart: Restart, used: Tensor, memory: Tree) -> tuple[Tensor, Tree]:
        """([M] offsets, the next memory). Only the samplers of the rows in `used` [M] may advance."""
        if self._fixed is not None:
            return filled(restart.rows, self._fixed), memory
        return restart.integers(self._count), memory


class _SequentialOpener(WindowOpener):
    """Each env's next offset is part of its state, on the device."""

    pure = True

    def __init__(self, windows: "EpisodeWindows", device: torch.device, num_envs: int) -> None:
        super().__init__(windows, device)
        self._stride = self.sampler.stride or self.episode_length
        self._num_envs, self._device = num_envs, device

    def _first_memory(self) -> dict[str, Tensor]:
        return {"upcoming": torch.full((self._num_envs,), self.sampler.start, device=self._device)}

    def _offsets(self, restart: Restart, used: Tensor, memory: Tree) -> tuple[Tensor, Tree]:
        offsets, after = in_sequence(memory["upcoming"], self._count, self._stride)
        return offsets, {"upcoming": torch.where(used, after, memory["upcoming"])}


class _HostOpener(WindowOpener):
    """Each env calls a copy of the sampler."""

    on_host = True
    copies: list[HostPart]

    def _offsets(self, restart: Restart, used: Tensor, memory: Tree) -> tuple[Tensor, Tree]:
        offsets, count = [], len(self.starts)
        for row, rng, samples in zip(restart.rows.tolist(), restart.generators, used.tolist(), strict=True):
            sampler = self.copies[row].part
            offset = sampler.sample(rng, count, self.episode_length) if samples else 0
            offsets.append(checked_offset(sampler, offset, count))
        return torch.tensor(offsets, device=restart.rows.device), memory

    def state_dict(self) -> dict[str, Any]:
        return {"samplers": [one.state_dict() for one in self.copies]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for one, saved in zip(self.copies, state["samplers"], strict=True):
            one.load_state_dict(saved)


def window_opener(windows: "EpisodeWindows", num_envs: int | None, device: torch.device) -> WindowOpener:
    """The fastest opener that gives the windows that the sampler would."""
    sampler = windows.sampler
    if num_envs is not None and type(sampler) in (RandomStart, FixedStart):
        return WindowOpener(windows, device)
    if num_envs is not None and type(sampler) is SequentialStart:
        return _SequentialOpener(windows, device, num_envs)
    check.size("num_envs, with a sampler that runs on the host,", num_envs or 1, MAX_HOST_ENVS)
    host, remembers = _HostOpener(windows, device), type(sampler).reset is not EpisodeSampler.reset
    host.copies = [HostPart(sampler.spawn(), remembers=remembers) for _ in range(num_envs or 1)]
    if num_envs is None:
        host._shown = {"sampler": host.copies[0].part}
    return host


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
    sampler: Any
    _times: np.ndarray | None = None  # of each row, where the option "start" takes only times
    _first_rows: np.ndarray | None = None  # of each recording, where there is the option "recording"
    _option_names: tuple[str, ...] = ("start",)

    def __init__(
        self, data: Any, episode_length: int, *, lookback: int = 0, sampler: object = "random"
    ) -> None:
        self._calendar = _calendar_of(data)
        self._columns = data.assets if isinstance(data, MarketData) else column_names(data)  # None if unnamed
        self.episode_length = check.count("episode_length", episode_length, at_most=check.MAX_STEPS)
        self.lookback = check.count("lookback", lookback, at_least=0)
        first, n_rows = max(self.lookback, self._calendar.warmup), len(self._calendar)
        self.starts = range(first, n_rows - self.episode_length)
        if not self.starts:
            needed = first + self.episode_length + 1
            error = TooFewRows(
                f"the prices have {n_rows} rows, but a lookback of {self.lookback} and an episode_length of "
                f"{self.episode_length} need {needed}"
            )
            error.needed = needed
            raise error
        self._take_sampler(sampler)

    def __repr__(self) -> str:
        return f"<EpisodeWindows of {self.episode_length} rows, from {self.starts}, by {self.sampler!r}>"

    def _take_sampler(self, sampler: Any) -> None:
        self.sampler = as_sampler(sampler)
        if type(self.sampler) in (FixedStart, SequentialStart):
            checked_offset(self.sampler, self.sampler.start, len(self.starts))

    def _rows_asked_for(self, options: Mapping[str, Any]) -> Sequence[int] | None:
        """The rows among which one env's reset options leave the choice; None if they ask for nothing."""
        if (start := options.get("start")) is None:
            return None
        row = start_row(self._calendar, start)
        if row not in self.starts:
            first, last = (self._calendar.timestamps[end] for end in (self.starts[0], self.starts[-1]))
            dates = f" ({first} to {last})" if self._calendar.is_datetime else ""
            raise ValueError(
                f"start {start} leaves no room for the lookback and the episode; "
                f"it must lie in rows {self.starts[0]} to {self.starts[-1]}{dates}"
            )
        return [row]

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
