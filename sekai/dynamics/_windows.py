"""Choosing where in a history each episode begins."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sekai.dynamics._base import Opener
from sekai.finance._data import MarketData, start_row
from sekai.utils._restart import Restart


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
    """A simulated market has no rows to choose from."""

    def read_options(self, options: Mapping[str, Any]) -> None:
        if options.get("start") is not None:
            raise ValueError("the reset option 'start' needs a price history; this market is simulated")
        super().read_options({name: value for name, value in options.items() if name != "start"})


class WindowOpener(Opener):
    """Gives each new episode the row of its first decision."""

    option_names = ("start",)

    def __init__(self, data: MarketData, starts: range, sampler: str | int) -> None:
        self.data, self.starts, self.sampler = data, starts, sampler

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
        if isinstance(self.sampler, int):
            rows = torch.full_like(restart.rows, self.starts[self.sampler])
        else:
            rows = self.starts.start + restart.integers(len(self.starts))
        if restart.options is None:
            return rows
        asked = torch.tensor([-1 if row is None else row for row in restart.options], device=rows.device)
        return torch.where(asked >= 0, asked, rows)
