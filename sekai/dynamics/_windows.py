"""Giving each new episode its prices: a window of a history, or a path from the host."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sekai._tensors.portable import filled
from sekai._tensors.trees import Tree
from sekai.dynamics._opener import Opener
from sekai.dynamics._restart import Restart
from sekai.finance._data._market_data import MarketData, start_row
from sekai.finance._prices._samplers import (
    EpisodeSampler,
    FixedStart,
    RandomStart,
    SequentialStart,
    checked_offset,
    in_sequence,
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
        self.feed, self.on_host, self.pure = feed, feed is not None, feed is None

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
    pure = True
    varying = ("_first", "_count", "_fixed", "_stride")
    _unused_in_graphs = ("episode_length", "_num_envs")

    def __init__(self, data: MarketData, starts: range, episode_length: int, sampler: Any) -> None:
        self.data, self.starts, self.episode_length, self.sampler = data, starts, episode_length, sampler
        self._first, self._count = starts.start, len(starts)
        self._fixed = sampler.start if type(sampler) is FixedStart else None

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
        return self._open(restart, None)[0]

    def _open(self, restart: Restart, memory: Tree) -> tuple[Tensor, Tree]:
        if restart.options is None:
            offsets, memory = self._offsets(restart, restart.wanted, memory)
            return self._first + offsets, memory
        asked = [-1 if row is None else row for row in restart.options]
        rows = torch.tensor(asked, device=restart.rows.device)
        offsets, memory = self._offsets(restart, restart.wanted & (rows < 0), memory)
        return torch.where(rows >= 0, rows, self._first + offsets), memory

    def _offsets(self, restart: Restart, used: Tensor, memory: Tree) -> tuple[Tensor, Tree]:
        """([M] offsets, the next memory). Only the samplers of the rows in `used` [M] may advance."""
        if self._fixed is not None:
            return filled(restart.rows, self._fixed), memory
        return restart.integers(self._count), memory


class _SequentialOpener(WindowOpener):
    """Each env's next offset is part of its state, on the device."""

    pure = True

    def __init__(self, *arguments: Any, num_envs: int, device: torch.device) -> None:
        super().__init__(*arguments)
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
        return _SequentialOpener(*arguments, num_envs=num_envs, device=device)
    check.size("num_envs, with a sampler that runs on the host,", num_envs or 1, MAX_HOST_ENVS)
    host, remembers = _HostOpener(*arguments), type(sampler).reset is not EpisodeSampler.reset
    host.copies = [HostPart(sampler.spawn(), remembers=remembers) for _ in range(num_envs or 1)]
    if num_envs is None:
        host._shown = {"sampler": host.copies[0].part}
    return host
