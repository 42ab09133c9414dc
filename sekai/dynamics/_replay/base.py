"""What the markets in a recorded book share: the recording, its tables and its windows."""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sekai.dynamics._base import fraction_left
from sekai.dynamics._order_book.base import TradesInBook
from sekai.dynamics._replay.windows import RecordedWindows
from sekai.dynamics._windows import EpisodeWindows
from sekai.finance._book.recorded.data import BookData
from sekai.finance._book.recorded.fills import Activity
from sekai.finance._book.recorded.tables import Tables, tables_of
from sekai.finance._book.rules import ASK, BID
from sekai.utils import _checks as check

_SECOND = 10**9


class Moment(NamedTuple):
    """Where N envs are after a step, and what they did in it, for reports and figures."""

    row: Tensor  # [N] of the tables
    quotes: tuple[Tensor, Tensor]  # [N] the prices of the step's bid and ask, filled or not, or 0
    inventory: Tensor
    activity: Activity


@functools.cache
def _synthetic_recording() -> BookData:
    return BookData.simulate()


@dataclass(frozen=True, eq=False, kw_only=True)
class Replaying(TradesInBook):
    """Times are in seconds. A state has the fields `elapsed`, `row` and `time_left`."""

    data: Any = None
    recovery_time: float = 30.0
    sampler: Any = "random"

    _tables: ClassVar[Tables]
    _has_latency: ClassVar[bool]
    _windows: ClassVar[RecordedWindows]
    _still_taken: ClassVar[float]  # the share of the lots that the agent took that is still gone a step later
    opener_parameters = ("sampler",)
    varying = (*TradesInBook.varying, "_still_taken")
    read_only = (*TradesInBook.read_only, "data")
    _same_for_all = {**TradesInBook._same_for_all, "latency": "it shapes the tables that all share"}

    def __post_init__(self) -> None:
        super().__post_init__()
        recovery = check.real("recovery_time", self.recovery_time, at_least=0)
        if not isinstance(self.data, BookData | None):
            raise ValueError(
                f"data must be a BookData, as from sekai.finance.read_book, got {self.data!r:.80}"
            )
        if not math.isclose(self.n_steps * self.decision_interval, self.session_length, rel_tol=1e-9):
            raise ValueError(
                f"session_length must be a whole number of steps of {self.decision_interval:g} seconds, "
                f"got {self.session_length:g}"
            )
        check.real("decision_interval", self.decision_interval, at_least=1e-6, at_most=86_400)
        data = _synthetic_recording() if self.data is None else self.data
        interval = round(self.decision_interval * _SECOND)
        latency = min(round(self.latency * _SECOND), interval - 1)
        tables = tables_of(data, interval, latency, self.levels, self.max_trades)
        windows = RecordedWindows(data, tables.decisions, interval, self.n_steps, self.sampler)
        self.assign(data=data, recovery_time=recovery, sampler=windows.sampler, _has_latency=latency > 0)
        self.assign(_tables=tables, _windows=windows)
        self.assign(_still_taken=math.exp(-self.decision_interval / recovery) if recovery else 0.0)

    def _derive_constants(self, recovery_time: Tensor, decision_interval: Tensor) -> dict[str, Tensor]:
        return {"_still_taken": torch.exp(-decision_interval / recovery_time)[..., 0]}

    def episode_windows(self) -> EpisodeWindows:
        return self._windows

    def moment(self, state: Any) -> Moment:
        """Of the step that led to `state`."""
        raise NotImplementedError

    def _touch(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """[N] history's best bid and best ask."""
        book = self._tables.at_decision[row]
        return self._tables.best(book, BID), self._tables.best(book, ASK)

    def _doubled_mid(self, row: Tensor) -> Tensor:
        bid, ask = self._touch(row)
        return bid + ask

    def _depth(self, row: Tensor) -> Tensor:
        """[N, levels, 4] bid price, bid size, ask price, ask size."""
        book = self._tables.at_decision[row]
        return torch.cat([self._tables.side(book, side)[:, : self.levels] for side in (BID, ASK)], 2)

    def _time_left(self, state: Any) -> Tensor:
        """[N] after one more step."""
        return fraction_left(state.elapsed + 1, self.n_steps, torch.float64).to(state.time_left.dtype)

    def _times(self, state: Any, stepped: bool) -> tuple[Tensor, Tensor]:
        """[N] float64: the time since the first decision, and that which the step covered."""
        time = state.elapsed.double() * self.decision_interval
        return time, torch.zeros_like(time) + (self.decision_interval if stepped else 0.0)
