"""Recordings as tables that all envs share, laid out so that a step is a few look-ups.

A step from row r has one *phase*, or with latency two: up to the action's arrival, and from then to row
r + 1. An order of the agent's is known by its price and by the row `since` on whose arrival it came to rest.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.portable import Portable, constant
from sekai.finance._book.recorded.bars import without_auctions
from sekai.finance._book.recorded.building import narrowed
from sekai.finance._book.recorded.data import BookData
from sekai.finance._book.recorded.decisions import MAX_DECISIONS, Decisions, decisions_in
from sekai.finance._book.recorded.recording import ADD, FILL, HIDDEN, MOVE, REMOVE, Recording
from sekai.finance._book.rules import ASK, BID
from sekai.utils import _checks as check

# A key is a signed price times this, plus or minus a row, so that one comparison covers both.
_ROWS = 2**31
_PARTS_OF_A_TICK = 10_000  # hidden trades lie between ticks
_built: weakref.WeakValueDictionary[Any, "Tables"] = weakref.WeakValueDictionary()


class _Unsorted(NamedTuple):
    """Each (E,): what `SortedEvents` is made from."""

    group: np.ndarray
    key: np.ndarray
    lots: np.ndarray


class _Part(NamedTuple):
    """The tables of one recording of R rows. Books, trades and rows are numbered on from the one before."""

    depth: np.ndarray  # (2 S, L, 2) of the few states of the book that are ever seen
    books: np.ndarray  # (2, R) the number of that state at each decision, and on arrival
    trades: np.ndarray  # (T, 3)
    trades_shown: np.ndarray  # (R, 2) the number of the first of the latest trades, and of the next one
    volume: np.ndarray  # (R,) the lots traded so far
    fills: list[_Unsorted]
    removals: _Unsorted


class SortedEvents(Portable):
    """The events of each (row, phase, side), sorted by key, with running totals of their lots."""

    varying = ("bounds", "keys", "totals")

    def __init__(self, parts: Sequence[_Unsorted], n_groups: int) -> None:
        group, key, lots = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((key, group))
        group, key, totals = group[order], key[order], lots[order].cumsum()
        # Of equal keys the last stands for all.
        is_last = np.append((group[1:] != group[:-1]) | (key[1:] != key[:-1]), True)[: len(key)]
        bounds = group[is_last].searchsorted(np.arange(n_groups + 1))
        # Entry i is at place i + 1, so that `totals[bounds[g]]` is the total before group g.
        self.bounds = torch.from_numpy(bounds)
        self.keys, self.totals = (torch.from_numpy(np.pad(x[is_last], 1)) for x in (key, totals))
        # Rounded up, so that recordings which are about as busy share a compiled step.
        self.halvings = -(-int(np.diff(bounds).max()).bit_length() // 2) * 2

    def lots_below(self, group: Tensor, key: Tensor) -> Tensor:
        """[N]: the lots in each `group` [N] whose key is below `key` [N]. It is a binary search."""
        before, last = self.bounds[group], self.bounds[group + 1]
        place = before
        for power in reversed(range(self.halvings)):
            probe = torch.minimum(place + 2**power, last)
            place = torch.where(self.keys[probe] < key, probe, place)
        return self.totals[place] - self.totals[before]


class Tables(Portable):
    """Rows are the `decisions` of each recording in turn, and one more for an env whose episode is over."""

    varying = (
        *("depth", "at_decision", "on_arrival", "trades", "trades_shown"),
        *("volume", "recordings", "tick_values"),
    )
    _unused_in_graphs = ("decisions", "own_decisions", "latency")

    def __init__(
        self, books: Sequence[BookData], interval: int, latency: int, levels: int, max_trades: int
    ) -> None:
        self.latency, self.phases, self.max_trades = latency, 2 if latency else 1, max_trades
        self.own_decisions = [decisions_in(book._recording, interval) for book in books]
        counts = [len(decisions.time) for decisions in self.own_decisions]
        if not all(counts):
            title = books[counts.index(0)]._title
            raise ValueError(f"{title} has no decision time at which the market is open and has a mid")
        check.size("the recorded time / decision_interval", sum(counts), MAX_DECISIONS, "rows")
        self.decisions = Decisions(*map(np.concatenate, zip(*self.own_decisions, strict=True)))
        self.recordings = _by_row([np.arange(len(books)).repeat(counts)]) if len(books) > 1 else None
        self.tick_values = constant([book.tick_size * book.lot_size for book in books])  # a lot's, in money

        levels = max(levels, *(book.levels for book in books))
        parts: list[_Part] = []
        for book, decisions in zip(books, self.own_decisions, strict=True):
            parts.append(self._part(book._recording, decisions, levels, parts))
        self.depth = torch.from_numpy(np.concatenate([part.depth for part in parts]))
        self.at_decision = _by_row([part.books[0] for part in parts])
        self.on_arrival = _by_row([part.books[1] for part in parts])
        trades = np.concatenate([part.trades for part in parts])
        self.trades = torch.from_numpy(np.pad(trades, ((0, max_trades + 1), (0, 0))))
        self.trades_shown = _by_row([part.trades_shown for part in parts])
        self.volume = _by_row([part.volume for part in parts])
        n_groups = 2 * self.phases * sum(counts)
        self.fills = SortedEvents([events for part in parts for events in part.fills], n_groups)
        self.removals = SortedEvents([part.removals for part in parts], n_groups)

    def _part(self, recording: Recording, decisions: Decisions, levels: int, earlier: list[_Part]) -> _Part:
        arrivals = np.where(decisions.steps_left > 0, decisions.time + self.latency, decisions.time)
        moments = np.stack([decisions.time, arrivals])
        seen, books = np.unique(recording.depth.time.searchsorted(moments, "right") - 1, return_inverse=True)
        times, trades = _trades(recording)
        stop, reported = times.searchsorted(decisions.time, "right"), without_auctions(recording)
        shown = np.stack([np.maximum(stop - self.max_trades, 0), stop], 1)
        first_row = sum(len(part.volume) for part in earlier)
        return _Part(
            _by_side(recording.depth.levels[seen], levels),
            books.reshape(moments.shape) + sum(len(part.depth) for part in earlier) // 2,
            trades,
            shown + sum(len(part.trades) for part in earlier),
            np.append(0, reported.size.cumsum())[reported.time.searchsorted(decisions.time, "right")],
            *_events(recording, decisions, arrivals, self.phases, first_row),
        )

    def to(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Accounts are kept in float64 whatever the env's dtype, and so is the value of a tick."""
        return super().to(device, torch.float64)

    def recording(self, row: Tensor) -> Tensor:
        """[N] the place of each row's recording."""
        return torch.zeros_like(row) if self.recordings is None else self.recordings[row]

    def side(self, book: Tensor, side: Tensor | int) -> Tensor:
        """[N, levels, 2] of the books numbered `book` [N]: price and lots."""
        return self.depth[_with_side(book, side)].long()

    def best(self, book: Tensor, side: Tensor | int) -> Tensor:
        """[N] the best price."""
        return self.depth[:, 0, 0][_with_side(book, side)].long()

    def latest_trades(self, row: Tensor) -> Tensor:
        """[N, max_trades, 3] float64: price, lots and the taker's side, oldest first, and then zeros."""
        first, stop = self.trades_shown[row].unbind(1)
        places = first[:, None] + torch.arange(self.max_trades, device=row.device)
        found = torch.where((places < stop[:, None])[:, :, None], self.trades[places], 0).double()
        return torch.where(torch.arange(3, device=row.device) == 0, found / _PARTS_OF_A_TICK, found)

    def lots_offered(
        self, row: Tensor, phase: int, side: Tensor | int, price: Tensor, since: Tensor
    ) -> Tensor:
        """[N] the lots of the events in one phase that would fill the agent's order."""
        group, key = _with_side(row * self.phases + phase, side), side * price * _ROWS
        return self.fills.lots_below(group, key - since)

    def lots_removed(
        self, row: Tensor, phase: int, side: Tensor | int, price: Tensor, since: Tensor
    ) -> Tensor:
        """[N] the lots that leave the queue ahead of the agent's order in one phase."""
        group, key = _with_side(row * self.phases + phase, side), side * price * _ROWS
        return self.removals.lots_below(group, key + since + 1) - self.removals.lots_below(group, key)


def tables_of(books: Sequence[BookData], interval: int, latency: int, levels: int, max_trades: int) -> Tables:
    """For times in nanoseconds. Markets that ask for the same tables share them."""
    key = (*map(weakref.ref, books), interval, latency, levels, max_trades)
    if (tables := _built.get(key)) is None:
        tables = _built[key] = Tables(books, interval, latency, levels, max_trades)
    return tables


def _by_row(parts: list[np.ndarray]) -> Tensor:
    """The rows of each recording, and the last one again."""
    return torch.from_numpy(np.concatenate([*parts, parts[-1][-1:]]))


def _with_side(number: Any, side: Any) -> Any:
    """The place of a side in a table that has two entries for each `number`, the bid's first."""
    return 2 * number + (1 - side) // 2


def _by_side(levels: np.ndarray, at_least: int) -> np.ndarray:
    """(2 S, L, 2) from (S, L, 4), in int32 where that fits, since a step's time goes into reading it."""
    levels = np.pad(narrowed(levels), ((0, 0), (0, max(at_least - levels.shape[1], 0)), (0, 0)))
    return levels.reshape(len(levels), -1, 2, 2).swapaxes(1, 2).reshape(2 * len(levels), -1, 2)


def _trades(recording: Recording) -> tuple[np.ndarray, np.ndarray]:
    """(their times, (T, 3) price, lots and the taker's side)."""
    (time, price, size, side, is_hidden), depth = recording.events.trades(), recording.depth
    before = depth.time.searchsorted(time, "left") - 1
    bid, ask = depth.levels[:, 0, ::2][before].astype(np.int64).T
    by_the_mid = np.where((before >= 0) & (bid > 0) & (ask > 0), np.sign(2 * price - bid - ask), 0)
    columns = (np.rint(price * _PARTS_OF_A_TICK), size, np.where(is_hidden, by_the_mid, side))
    return time, np.stack([column.astype(np.int64) for column in columns], 1)


def _events(
    recording: Recording, decisions: Decisions, arrivals: np.ndarray, phases: int, first_row: int
) -> tuple[list[_Unsorted], _Unsorted]:
    """Those that can fill the agent, and those that can move it up its queue. Rows count from `first_row`."""
    edges = np.stack([decisions.time, arrivals], 1)[:, :phases].ravel()
    phase = edges.searchsorted(recording.events.time, "left") - 1
    in_a_step = (phase >= 0) & (decisions.steps_left[phase // phases] > 0)
    phase, (_, kind, side, price, size, entered) = phase[in_a_step], (x[in_a_step] for x in recording.events)
    # An order stands behind one of the agent's exactly if this is above the latter's `since`.
    entry_row = first_row + arrivals.searchsorted(entered, "left")
    phase += first_row * phases

    fills = []
    for own in (BID, ASK):
        displayed, moved = (kind == FILL) & (side == own), (kind == MOVE) & (side == -own)
        chosen = displayed | moved | (kind == HIDDEN) | ((kind == ADD) & (side == -own))
        # A lower signed price is a worse one, and a hidden trade between ticks reaches the better tick only.
        signed = np.ceil(own * price[chosen]).astype(np.int64)
        key = signed * _ROWS - np.where(displayed, entry_row, _ROWS - 1)[chosen]
        fills.append(_Unsorted(_with_side(phase[chosen], own), key, size[chosen]))
        # An order that moves has had its chance with the quotes that its earlier price reached as well.
        both_reach = np.maximum(own * price[moved], own * price[np.flatnonzero(moved) - 1]).astype(np.int64)
        fills.append(_Unsorted(_with_side(phase[moved], own), both_reach * _ROWS - (_ROWS - 1), -size[moved]))
    removed = kind == REMOVE
    sides = side[removed].astype(np.int64)
    key = sides * price[removed].astype(np.int64) * _ROWS + entry_row[removed]
    return fills, _Unsorted(_with_side(phase[removed], sides), key, size[removed])
