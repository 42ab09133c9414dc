"""Giving each new episode its prices: a window of a history, or a path from the host."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sekai.dynamics._base import Opener
from sekai.dynamics._restart import Restart
from sekai.finance._data._market_data import MarketData, start_row
from sekai.finance._prices._samplers import (
    EpisodeSampler,
    FixedStart,
    RandomStart,
    SequentialStart,
    checked_offset,
)
from sekai.finance._prices._table_feeds import HostModelFeed
from sekai.utils import _checks as check
from sekai.utils._host import HostPart

MAX_HOST_ENVS = 2**20  # where each env's restart is a call in Python


def first_decisions(data: MarketData, lookback: int, episode_length: int) -> range:
    """The rows on which an episode can make its first decision."""
    rows = range(max(lookback, data.warmup), len(data) - episode_length)
    if not rows:
        raise ValueError(
            f"the prices have {len(data)} rows, but a lookback of {lookback} and an episode_length of "
            f"{episode_length} need {rows.start + episode_length + 1}"
        )
    return rows


class SimulationOpener(Opener):
    """A simulated market has no rows to choose from, but its model may have to run on the host."""

    def __init__(self, feed: HostModelFeed | None) -> None:
        self.feed, self.on_host = feed, feed is not None

    def read_options(self, options: Mapping[str, Any]) -> None:
        if options.get("start") is not None:
            raise ValueError("the reset option 'start' needs a price history; this market is simulated")
        super().read_options({name: value for name, value in options.items() if name != "start"})

    def open(self, restart: Restart) -> Any:
        return None if self.feed is None else self.feed.simulate(restart.generators)

    def state_dict(self) -> dict[str, Any]:
        return {} if self.feed is None else {"model": self.feed.host.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.feed is not None:
            self.feed.host.load_state_dict(state["model"])


class WindowOpener(Opener):
    """Gives each new episode the row of its first decision. This one runs samplers that have no memory."""

    option_names = ("start",)

    def __init__(self, data: MarketData, starts: range, episode_length: int, sampler: Any) -> None:
        self.data, self.starts, self.episode_length, self.sampler = data, starts, episode_length, sampler

    def read_options(self, options: Mapping[str, Any]) -> int | None:
        super().read_options(options)
        if options.get("start") is None:
            return None
        row = start_row(self.data, options["start"])
        if row not in self.starts:
            first, last = (self.data.timestamps[end] for end in (self.starts[0], self.starts[-1]))
            dates = f" ({first} to {last})" if self.data.is_datetime else ""
            raise ValueError(
                f"start {options['start']} leaves no room for the lookback and the episode; "
                f"it must lie in rows {self.starts[0]} to {self.starts[-1]}{dates}"
            )
        return row

    def open(self, restart: Restart) -> Tensor:
        if restart.options is None:
            return self.starts.start + self._offsets(restart, restart.wanted)
        asked = [-1 if row is None else row for row in restart.options]
        rows = torch.tensor(asked, device=restart.rows.device)
        return torch.where(
            rows >= 0, rows, self.starts.start + self._offsets(restart, restart.wanted & (rows < 0))
        )

    def _offsets(self, restart: Restart, used: Tensor) -> Tensor:
        """[M]. Only the samplers of the rows in `used` [M] may advance."""
        if type(self.sampler) is FixedStart:
            return torch.full_like(restart.rows, self.sampler.start)
        return restart.integers(len(self.starts))


class _SequentialOpener(WindowOpener):
    """Each env's next offset stays on the device."""

    upcoming: Tensor  # [N]

    def _offsets(self, restart: Restart, used: Tensor) -> Tensor:
        before = self.upcoming[restart.rows]
        offsets, after = self.sampler._advance(before, len(self.starts), self.episode_length)
        self.upcoming = self.upcoming.index_copy(0, restart.rows, torch.where(used, after, before))
        return offsets

    def state_dict(self) -> dict[str, Any]:
        return {"upcoming": self.upcoming}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.upcoming = torch.empty_like(self.upcoming).copy_(state["upcoming"].reshape(self.upcoming.shape))


class _HostOpener(WindowOpener):
    """Each env calls a copy of the sampler."""

    on_host = True
    copies: list[HostPart]

    def _offsets(self, restart: Restart, used: Tensor) -> Tensor:
        offsets, count = [], len(self.starts)
        for row, rng, samples in zip(restart.rows.tolist(), restart.generators, used.tolist(), strict=True):
            sampler = self.copies[row].part
            offset = sampler.sample(rng, count, self.episode_length) if samples else 0
            offsets.append(checked_offset(sampler, offset, count))
        return torch.tensor(offsets, device=restart.rows.device)

    def state_dict(self) -> dict[str, Any]:
        return {"samplers": [one.state_dict() for one in self.copies]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for one, saved in zip(self.copies, state["samplers"], strict=True):
            one.load_state_dict(saved)


def window_opener(
    data: MarketData,
    starts: range,
    episode_length: int,
    sampler: EpisodeSampler,
    num_envs: int | None,
    device: torch.device,
) -> WindowOpener:
    """The fastest opener that gives the windows of `sampler`."""
    arguments = (data, starts, episode_length, sampler)
    if num_envs is not None and type(sampler) in (RandomStart, FixedStart):
        return WindowOpener(*arguments)
    if num_envs is not None and type(sampler) is SequentialStart:
        sequential = _SequentialOpener(*arguments)
        sequential.upcoming = torch.full((num_envs,), sampler.start, device=device)
        return sequential
    check.size("num_envs, with a sampler that runs on the host,", num_envs or 1, MAX_HOST_ENVS)
    host, remembers = _HostOpener(*arguments), type(sampler).reset is not EpisodeSampler.reset
    host.copies = [HostPart(sampler.spawn(), remembers=remembers) for _ in range(num_envs or 1)]
    if num_envs is None:
        host._shown = {"sampler": host.copies[0].part}
    return host
