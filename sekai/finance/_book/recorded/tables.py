"""A recording as tables that all envs share, laid out so that a step is a few look-ups.

A step from row r has one *phase*, or with latency two: up to the action's arrival, and from then to row
r + 1. An order of the agent's is known by its price and by the row `since` on whose arrival it came to rest.
"""

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.portable import Portable
from sekai.finance._book.recorded.building import narrowed
from sekai.finance._book.recorded.decisions import Decisions, decisions_in
from sekai.finance._book.recorded.recording import ADD, FILL, HIDDEN, MOVE, REMOVE, Recording
from sekai.finance._book.rules import ASK, BID

# A key is a signed price times this, plus or minus a row, so that one comparison covers both.
_ROWS = 2**31
_PARTS_OF_A_TICK = 10_000  # hidden trades lie between ticks, and a float table would be narrowed to float32
_built: weakref.WeakKeyDictionary[Any, weakref.WeakValueDictionary[Any, "Tables"]] = (
    weakref.WeakKeyDictionary()
)


class SortedEvents(Portable):
    """The events of each (row, phase, side), sorted by key, with running totals of their lots."""

    varying = ("bounds", "keys", "totals")

    def __init__(self, group: np.ndarray, key: np.ndarray, lots: np.ndarray, n_groups: int) -> None:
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
    """Rows are those of `decisions`, and one more that only an env whose episode is over can read."""

    varying = ("depth", "at_decision", "on_arrival", "trades", "trades_so_far")

    def __init__(
        self, recording: Recording, interval: int, latency: int, levels: int, max_trades: int
    ) -> None:
        self.decisions = decisions = decisions_in(recording, interval)
        if not len(decisions.time):
            raise ValueError("the recording has no decision time at which the market is open and has a mid")
        self.phases, self.max_trades = 2 if latency else 1, max_trades
        arrivals = np.where(decisions.steps_left > 0, decisions.time + latency, decisions.time)

        # The book at a decision and on arrival, as numbers of the few states of it that are ever seen.
        moments = np.pad(np.stack([decisions.time, arrivals]), ((0, 0), (0, 1)), "edge")
        seen, numbers = np.unique(
            recording.depth.time.searchsorted(moments, "right") - 1, return_inverse=True
        )
        self.at_decision, self.on_arrival = map(torch.tensor, numbers.reshape(moments.shape))
        self.depth = torch.from_numpy(_by_side(recording.depth.levels[seen], levels))

        times, trades = _trades(recording)
        self.trades = torch.from_numpy(np.pad(trades, ((0, max_trades + 1), (0, 0))))
        self.trades_so_far = torch.from_numpy(times.searchsorted(moments[0], "right"))
        self.fills, self.removals = _sorted_events(recording, decisions, arrivals, self.phases)

    def side(self, book: Tensor, side: Any) -> Tensor:
        """[N, levels, 2] of the books numbered `book` [N]: price and lots."""
        return self.depth[_with_side(book, side)].long()

    def best(self, book: Tensor, side: int) -> Tensor:
        """[N] the best price."""
        return self.depth[:, 0, 0][_with_side(book, side)].long()

    def latest_trades(self, row: Tensor) -> Tensor:
        """[N, max_trades, 3] float64: price, lots and the taker's side, oldest first, and then zeros."""
        count = self.trades_so_far[row][:, None]
        places = (count - self.max_trades).clamp(min=0) + torch.arange(self.max_trades, device=row.device)
        found = torch.where((places < count)[:, :, None], self.trades[places], 0).double()
        return torch.where(torch.arange(3, device=row.device) == 0, found / _PARTS_OF_A_TICK, found)

    def lots_offered(self, row: Tensor, phase: int, side: int, price: Tensor, since: Tensor) -> Tensor:
        """[N] the lots of the events in one phase that would fill the agent's order."""
        return self.fills.lots_below(
            _with_side(row * self.phases + phase, side), side * price * _ROWS - since
        )

    def lots_removed(self, row: Tensor, phase: int, side: int, price: Tensor, since: Tensor) -> Tensor:
        """[N] the lots that leave the queue ahead of the agent's order in one phase."""
        group, key = _with_side(row * self.phases + phase, side), side * price * _ROWS
        return self.removals.lots_below(group, key + since + 1) - self.removals.lots_below(group, key)


def tables_of(data: Any, interval: int, latency: int, levels: int, max_trades: int) -> Tables:
    """The tables of a `BookData`, for times in nanoseconds. Markets that ask for the same ones share them."""
    known, settings = (
        _built.setdefault(data, weakref.WeakValueDictionary()),
        (interval, latency, levels, max_trades),
    )
    if (tables := known.get(settings)) is None:
        tables = known[settings] = Tables(data._recording, *settings)
    return tables


def _with_side(number: Any, side: Any) -> Any:
    """The place of a side in a table that has two entries for each `number`, the bid's first."""
    return 2 * number + (1 - side) // 2


def _by_side(levels: np.ndarray, at_least: int) -> np.ndarray:
    """(2 S, L, 2) from (S, L, 4), in int32 where that fits, since a step's time goes into reading it."""
    levels = np.pad(narrowed(levels), ((0, 0), (0, max(at_least - levels.shape[1], 0)), (0, 0)))
    return levels.reshape(len(levels), -1, 2, 2).swapaxes(1, 2).reshape(2 * len(levels), -1, 2)


def _trades(recording: Recording) -> tuple[np.ndarray, np.ndarray]:
    """(their times, (T, 3) price, lots and the taker's side)."""
    events, depth = recording.events, recording.depth
    time, kind, side, price, size, _ = (x[(events.kind == FILL) | (events.kind == HIDDEN)] for x in events)
    before = depth.time.searchsorted(time, "left") - 1
    bid, ask = depth.levels[:, 0, ::2][before].astype(np.int64).T
    by_the_mid = np.where((before >= 0) & (bid > 0) & (ask > 0), np.sign(2 * price - bid - ask), 0)
    columns = (np.rint(price * _PARTS_OF_A_TICK), size, np.where(kind == HIDDEN, by_the_mid, -side))
    return time, np.stack([column.astype(np.int64) for column in columns], 1)


def _sorted_events(
    recording: Recording, decisions: Decisions, arrivals: np.ndarray, phases: int
) -> tuple[SortedEvents, SortedEvents]:
    """The events that can fill the agent, and those that can move it up its queue."""
    edges = np.stack([decisions.time, arrivals], 1)[:, :phases].ravel()
    phase = edges.searchsorted(recording.events.time, "left") - 1
    in_a_step = (phase >= 0) & (decisions.steps_left[phase // phases] > 0)
    phase, (_, kind, side, price, size, entered) = phase[in_a_step], (x[in_a_step] for x in recording.events)
    # An order stands behind one of the agent's exactly if this is above the latter's `since`.
    entry_row = arrivals.searchsorted(entered, "left")

    groups, keys, lots = [], [], []
    for own in (BID, ASK):
        displayed, moved = (kind == FILL) & (side == own), (kind == MOVE) & (side == -own)
        chosen = displayed | moved | (kind == HIDDEN) | ((kind == ADD) & (side == -own))
        # A lower signed price is a worse one, and a hidden trade between ticks reaches the better tick only.
        signed = np.ceil(own * price[chosen]).astype(np.int64)
        keys.append(signed * _ROWS - np.where(displayed, entry_row, _ROWS - 1)[chosen])
        groups.append(_with_side(phase[chosen], own))
        lots.append(size[chosen])
        # An order that moves has had its chance with the quotes that its earlier price reached as well.
        both_reach = np.maximum(own * price[moved], own * price[np.flatnonzero(moved) - 1]).astype(np.int64)
        keys.append(both_reach * _ROWS - (_ROWS - 1))
        groups.append(_with_side(phase[moved], own))
        lots.append(-size[moved])
    n_groups, removed = 2 * len(edges), kind == REMOVE
    fills = SortedEvents(np.concatenate(groups), np.concatenate(keys), np.concatenate(lots), n_groups)
    sides = side[removed].astype(np.int64)
    key = sides * price[removed].astype(np.int64) * _ROWS + entry_row[removed]
    return fills, SortedEvents(_with_side(phase[removed], sides), key, size[removed], n_groups)
