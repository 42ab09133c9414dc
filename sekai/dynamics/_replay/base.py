"""What the markets in a recorded book share: the recordings, their tables and their windows."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.portable import constant
from sekai.dynamics._base import fraction_left
from sekai.dynamics._order_book.base import MAX_INVENTORY, TradesInBook
from sekai.dynamics._replay.features import as_of, checked_features
from sekai.dynamics._replay.windows import RecordedWindows, Starts
from sekai.dynamics._windows import EpisodeWindows
from sekai.finance._book.recorded.clock import SECOND
from sekai.finance._book.recorded.data import BookData
from sekai.finance._book.recorded.fills import Activity, StepRecord, Wanted
from sekai.finance._book.recorded.tables import Tables, tables_of
from sekai.finance._book.rules import ASK, BID
from sekai.spaces import Box, Dict, MultiDiscrete
from sekai.utils import _checks as check
from sekai.utils._fingerprint import fingerprint

_MAX_QUOTE_SIZES = 1000
# The orders of a step: a quote in one phase, the action's market order, and the one that ends an episode.
QUOTE, MARKET_ORDER, CLOSING_ORDER = range(3)


@functools.cache
def _synthetic_recording() -> BookData:
    return BookData.simulate()


@dataclass(frozen=True, eq=False, kw_only=True)
class Replaying(TradesInBook):
    """Times are in seconds. A state has the fields `elapsed`, `row`, `report` and `time_left`."""

    data: Any = None
    features: Any = None
    max_improvement: int = 0
    quote_sizes: Sequence[int] | None = None
    maker_fee_per_lot: float = 0.0
    taker_fee_per_lot: float = 0.0
    recovery_time: float = 30.0
    sampler: Any = "random"

    _tables: ClassVar[Tables]
    _is_a_list: ClassVar[bool]  # whether `data` was given as one
    _has_latency: ClassVar[bool]
    _windows: ClassVar[RecordedWindows]
    _features: ClassVar[Tensor | None]  # [rows of the tables, F]
    _quote_lots: ClassVar[Tensor | None]  # [K] of each of `quote_sizes`
    _quoted_sides: ClassVar[int]
    _still_taken: ClassVar[float]  # the share of the lots that the agent took that is still gone a step later
    opener_parameters = ("sampler",)
    varying = (*TradesInBook.varying, "maker_fee_per_lot", "taker_fee_per_lot", "_still_taken", "_features")
    read_only = (*TradesInBook.read_only, "data", "features", "max_improvement", "quote_sizes")
    _same_for_all = {**TradesInBook._same_for_all, "latency": "it shapes the tables that all share"}
    _unused_in_graphs = (*TradesInBook._unused_in_graphs, "data", "features")

    def __post_init__(self) -> None:
        super().__post_init__()
        recovery = check.real("recovery_time", self.recovery_time, at_least=0)
        if not math.isclose(self.n_steps * self.decision_interval, self.session_length, rel_tol=1e-9):
            raise ValueError(
                f"session_length must be a whole number of steps of {self.decision_interval:g} seconds, "
                f"got {self.session_length:g}"
            )
        check.real("decision_interval", self.decision_interval, at_least=1e-6, at_most=86_400)
        data, sizes = _checked_data(self.data), _checked_sizes(self.quote_sizes, self.order_size)
        self.assign(
            data=data,
            features=None if self.features is None else checked_features(self.features, data),
            max_improvement=check.count("max_improvement", self.max_improvement, at_least=0, at_most=10_000),
            quote_sizes=sizes,
            maker_fee_per_lot=check.real("maker_fee_per_lot", self.maker_fee_per_lot),
            taker_fee_per_lot=check.real("taker_fee_per_lot", self.taker_fee_per_lot),
            recovery_time=recovery,
            _is_a_list=isinstance(data, tuple),
            _quote_lots=None if sizes is None else constant(sizes) * self.order_size,
            _still_taken=math.exp(-self.decision_interval / recovery) if recovery else 0.0,
        )
        self._build_tables()

    def _build_tables(self) -> None:
        interval = round(self.decision_interval * SECOND)
        latency = min(round(self.latency * SECOND), interval - 1)
        tables = tables_of(self._books(), interval, latency, self.levels, self.max_trades)
        starts, rows = [], []
        for place, (book, decisions) in enumerate(zip(self._books(), tables.own_decisions, strict=True)):
            has_features = None
            if self.features is not None:
                frame = self.features[place] if self._is_a_list else self.features
                values, has_features = as_of(frame, book, decisions.time)
                rows.append(values)
            starts.append(Starts(book, decisions, interval, self.n_steps, has_features))
        windows = RecordedWindows(starts, self.sampler)
        self.assign(_tables=tables, _windows=windows, sampler=windows.sampler, _has_latency=latency > 0)
        self.assign(_features=constant(np.concatenate([*rows, rows[-1][-1:]])) if rows else None)

    def _assign_spaces(self, seen: dict[str, Any], market_orders: int) -> None:
        """An action is a level for each quoted side, one of the `market_orders`, and any size."""
        if self._features is not None:
            seen = seen | {"features": Box(-math.inf, math.inf, self._features.shape[1:])}
        levels = [1 + self.max_quote_offset + self.max_improvement] * self._quoted_sides
        sizes = [] if self.quote_sizes is None else [len(self.quote_sizes)]
        self.assign(
            observation_space=Dict(**seen), action_space=MultiDiscrete([*levels, market_orders, *sizes])
        )

    def _derive_constants(self, recovery_time: Tensor, decision_interval: Tensor) -> dict[str, Tensor]:
        return {"_still_taken": torch.exp(-decision_interval / recovery_time)[..., 0]}

    def episode_windows(self) -> EpisodeWindows:
        return self._windows

    def moment(self, state: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Each [N]: the prices of the latest step's bid and ask, filled or not, or 0; and the inventory."""
        raise NotImplementedError

    def orders(self) -> tuple[int, ...]:
        """The kind of each order in a step's `StepRecord`."""
        quotes = (QUOTE,) * self._quoted_sides
        return (*quotes * self._has_latency, MARKET_ORDER, *quotes, CLOSING_ORDER)

    def fees(self, row: Tensor, is_passive: bool, lots: Tensor, value: Tensor) -> Tensor:
        """[N] float64, in ticks times lots, for trading `lots` that are worth `value`."""
        rate = self.maker_fee if is_passive else self.taker_fee
        per_lot = self.maker_fee_per_lot if is_passive else self.taker_fee_per_lot
        tick_value = self._tables.tick_values[self._tables.recording(row)]
        return rate * value.double() + per_lot * lots.double() / tick_value

    def _fees_of(self, row: Tensor, activity: Activity) -> Tensor:
        as_maker = self.fees(row, True, activity.passive_lots, activity.traded.made)
        return as_maker + self.fees(row, False, activity.lots - activity.passive_lots, activity.traded.taken)

    def _no_report(self, nothing: Tensor) -> StepRecord:
        each = (nothing,) * len(self.orders())
        return StepRecord(each, each, nothing, nothing, nothing)

    def _books(self) -> tuple[BookData, ...]:
        return self.data if self._is_a_list else (self.data,)

    def _column_names(self) -> dict[str, list[str]]:
        frame = self.features[0] if isinstance(self.features, tuple) else self.features
        return {} if frame is None else {"features": [str(name) for name in frame.columns]}

    def _fingerprints(self) -> dict[str, str]:
        """That of a DataFrame leaves out its times, so the features go by what is shown at each decision."""
        return super()._fingerprints() | {"features": fingerprint(self._features)}

    def _lots_asked(self, action: Tensor) -> Any:
        """The size of the action's quotes: [N], or `order_size` where there is no choice."""
        return self.order_size if self._quote_lots is None else self._quote_lots[action[:, -1]]

    def _wanted(self, side: Tensor | int, level: Tensor, lots: Any, row: Tensor) -> Wanted:
        """Levels up to `max_quote_offset` go back from the best price, and later ones into the spread."""
        seen = self._tables.best(self._tables.at_decision[row], side)
        ticks_better = torch.where(level > self.max_quote_offset, level - self.max_quote_offset, 1 - level)
        return Wanted(level, seen, seen + side * ticks_better, lots)

    def _features_at(self, row: Tensor) -> dict[str, Tensor]:
        return {} if self._features is None else {"features": self._features[row]}

    def _which_recording(self, row: Tensor) -> dict[str, Tensor]:
        return {"recording": self._tables.recording(row)} if self._is_a_list else {}

    def _touch(self, row: Tensor) -> tuple[Tensor, Tensor]:
        """[N] history's best bid and best ask."""
        book = self._tables.at_decision[row]
        return self._tables.best(book, BID), self._tables.best(book, ASK)

    def _doubled_mid(self, row: Tensor) -> Tensor:
        bid, ask = self._touch(row)
        return bid + ask

    def _depth(self, row: Tensor, first_side: Tensor | int = BID) -> Tensor:
        """[N, levels, 4] the price and size of `first_side`, and those of the other."""
        book = self._tables.at_decision[row]
        return torch.cat(
            [self._tables.side(book, side)[:, : self.levels] for side in (first_side, -first_side)], 2
        )

    def _time_left(self, state: Any) -> Tensor:
        """[N] after one more step."""
        return fraction_left(state.elapsed + 1, self.n_steps, torch.float64).to(state.time_left.dtype)

    def _times(self, state: Any, stepped: bool) -> tuple[Tensor, Tensor]:
        """[N] float64: the time since the first decision, and that which the step covered."""
        time = state.elapsed.double() * self.decision_interval
        return time, torch.zeros_like(time) + (self.decision_interval if stepped else 0.0)


def _checked_data(data: Any) -> BookData | tuple[BookData, ...]:
    if data is None:
        return _synthetic_recording()
    books = tuple(data) if isinstance(data, list | tuple) else (data,)
    if not (books and all(isinstance(book, BookData) for book in books)):
        raise ValueError(
            f"data must be a BookData, as from sekai.finance.read_book, or a list of them, got {data!r:.80}"
        )
    return data if isinstance(data, BookData) else books


def _checked_sizes(sizes: Any, order_size: int) -> tuple[int, ...] | None:
    if sizes is None:
        return None
    if np.ndim(sizes) != 1 or not len(sizes):
        raise ValueError(f"quote_sizes must be multiples of order_size, such as (1, 2, 5), got {sizes!r:.80}")
    check.length("quote_sizes", sizes, _MAX_QUOTE_SIZES)
    multiples = tuple(check.count("each of quote_sizes", size) for size in sizes)
    check.size("quote_sizes x order_size", max(multiples) * order_size, MAX_INVENTORY, "lots")
    return multiples
