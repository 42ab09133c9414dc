"""Depth updates and trades in Tardis's layouts. They have no orders, so a queue is assumed at each price."""

from bisect import insort
from collections import defaultdict, deque
from functools import partial
from typing import NamedTuple

import numpy as np

from sekai.finance._book.recorded import clock
from sekai.finance._book.recorded.building import DepthLog, EventLog, stretches
from sekai.finance._book.recorded.reading import layouts, streams
from sekai.finance._book.recorded.reading.cells import Cells, Columns, Origin, gathered
from sekai.finance._book.recorded.reading.grid import Grid, infer_lot, infer_tick
from sekai.finance._book.recorded.reading.request import OneInstrument, Request
from sekai.finance._book.recorded.reading.sheets import Sheet
from sekai.finance._book.recorded.recording import ADD, FILL, HIDDEN, REMOVE, UNKNOWN, Recording
from sekai.finance._book.recorded.storage import Description
from sekai.finance._book.rules import ASK, BID

_UPDATE, _SNAPSHOT, _TRADE = range(3)
_IS_SNAPSHOT = {"true": _SNAPSHOT, "false": _UPDATE, "1": _SNAPSHOT, "0": _UPDATE}
_BOOK_SIDES = {"bid": BID, "ask": ASK}
_HIT_SIDES = {"buy": ASK, "sell": BID, "unknown": 0}  # a trade names the side of its aggressor
_COLUMNS = ("exchange", "symbol", "is_snapshot", "side", "price", "amount")
_LATEST_MICROSECOND = 9 * 10**15  # that nanoseconds in int64 can hold
_MILLISECONDS = (10**12, 4 * 10**12)  # 2001 to 2096; as microseconds, a few weeks of 1970
_LONGEST_LAG = 10 * clock.SECOND  # of a trade's arrival behind the update that shows it


def read(sheets: list[Sheet], request: Request) -> tuple[Recording, Description]:
    """The updates are one stream and the trades another, however many files each comes in."""
    _refuse_half_a_pair(sheets)
    progress, instrument = request.progress, OneInstrument(request, "exchange")
    # The time of arrival is when a trader could know, and unlike the exchange's stamps it never falls.
    time_column = (
        "local_timestamp" if all("local_timestamp" in one.columns for one in sheets) else "timestamp"
    )
    # The exchange's stamps then tell which trades an update has overtaken.
    stamp_column = "timestamp" if all("timestamp" in one.columns for one in sheets) else time_column
    progress.begin("reading", sum(sheet.size for sheet in sheets), "B")
    tables: dict[str | None, list[Columns | None]] = {layouts.UPDATES: [], layouts.TRADES: []}
    for sheet in sheets:
        if time_column not in sheet.columns:
            raise ValueError(f"{sheet.title} has no column timestamp, and the others have no local_timestamp")
        blocks = instrument.rows(sheet.blocks((time_column, stamp_column, *_COLUMNS), progress))
        tables[sheet.layout].append(gathered(blocks, partial(_columns, time_column, stamp_column)))
    updates, trades = streams.in_order(tables[layouts.UPDATES]), streams.in_order(tables[layouts.TRADES])
    if not updates:
        raise instrument.refuse_no_rows()
    if len(trades) == len(tables[layouts.TRADES]):  # an empty table may be that of any day
        _refuse_days_without_trades(updates, trades)

    grid = Grid(
        request.tick_size or infer_tick((table.arrays["price"] for table in updates), request.title),
        request.lot_size or infer_lot((table.arrays["amount"] for table in updates + trades), request.title),
    )
    messages = _merged(updates, trades, grid)
    progress.begin("rebuilding the book", len(messages[0]), " messages")
    book = _Book(request.levels)
    for message in streams.rows(messages, progress):
        book.apply(*message)
    book.finish_snapshot()
    recording = Recording(
        book.events.events(), book.depth.depth(), streams.sessions(messages[0]), stretches()
    )
    return recording, Description(*grid, instrument.symbol, "UTC", request.title)


def _refuse_half_a_pair(sheets: list[Sheet]) -> None:
    present = {sheet.layout for sheet in sheets}
    if layouts.TRADES not in present:
        raise ValueError(f"{sheets[0].title} holds depth updates; pass its trades too, as (updates, trades)")
    if layouts.UPDATES not in present:
        raise ValueError(
            f"{sheets[0].title} has no column is_snapshot, so it is taken for trades; pass depth updates "
            "too, as (updates, trades)"
        )


def _refuse_days_without_trades(updates: list[Columns], trades: list[Columns]) -> None:
    """With its trades missing, a day would read well and never fill a quote."""
    traded = [table.arrays["time"][[0, -1]] // clock.DAY for table in trades]
    for table in updates:
        first, last = table.arrays["time"][[0, -1]] // clock.DAY
        if not any(since <= last and first <= until for since, until in traded):
            start = clock.shown(table.arrays["time"][0])
            raise ValueError(f"{table.origin.title} starts at {start}, but no trades are of that day")


def _columns(time_column: str, stamp_column: str, cells: Cells) -> dict[str, np.ndarray]:
    if "is_snapshot" in cells.frame:
        kind, side = cells.coded("is_snapshot", _IS_SNAPSHOT), cells.coded("side", _BOOK_SIDES)
    else:
        kind, side = np.full(len(cells.frame), _TRADE, np.int8), cells.coded("side", _HIT_SIDES)
    return {
        "time": cells.times(time_column, partial(_of_microseconds, cells.origin)),
        "stamp": cells.times(stamp_column, lambda microseconds: microseconds * 1000),
        "kind": kind,
        "side": side,
        "price": cells.numbers("price"),
        "amount": cells.numbers("amount"),
    }


def _of_microseconds(origin: Origin, times: np.ndarray) -> np.ndarray:
    is_other_unit = (times > _LATEST_MICROSECOND) | ((times >= _MILLISECONDS[0]) & (times < _MILLISECONDS[1]))
    cause = "the time {} is not in microseconds since 1970; convert the column to those, or to datetimes"
    origin.refuse(is_other_unit | (times < 0), times, cause)
    return times * 1000


def _merged(updates: list[Columns], trades: list[Columns], grid: Grid) -> list[np.ndarray]:
    """The arguments of `_Book.apply`, each `(N,)`. A trade comes before the updates of its time."""
    update_times = np.concatenate([table.arrays["time"] for table in updates])
    pieces = []
    for columns, origin in trades:
        time, ticks = columns["time"], grid.trade_ticks(columns["price"], origin)
        lots = grid.lots(columns["amount"], origin)
        updates_so_far = np.searchsorted(update_times, time, "right")
        has_a_book = (updates_so_far > 0) & (time - update_times[updates_so_far - 1] <= streams.NIGHT)
        side = np.where(ticks % 1 == 0, columns["side"], 0)  # nothing is displayed between ticks
        piece = (time, columns["stamp"], columns["kind"], side, ticks, lots, np.zeros(len(time), bool))
        pieces.append([column[has_a_book] for column in piece])
    last_time = 0
    for columns, origin in updates:
        time, ticks = columns["time"], grid.ticks(columns["price"], origin)
        starts_anew = _begins_a_snapshot(time, columns["kind"])
        starts_anew[0] |= streams.is_another_day(last_time, int(time[0]))
        lots = grid.lots(columns["amount"], origin)
        pieces.append([time, columns["stamp"], columns["kind"], columns["side"], ticks, lots, starts_anew])
        last_time = int(time[-1])
    by_time = np.argsort(np.concatenate([piece[0] for piece in pieces]), kind="stable")
    return [np.concatenate(column)[by_time] for column in zip(*pieces, strict=True)]


def _begins_a_snapshot(time: np.ndarray, kind: np.ndarray) -> np.ndarray:
    """The rows of one snapshot are adjacent, and share their time."""
    begins = kind == _SNAPSHOT
    begins[1:] &= (kind[:-1] != _SNAPSHOT) | (time[1:] != time[:-1])
    return begins


class _Level:
    """One price on one side."""

    __slots__ = ("orders", "queued", "shown")

    def __init__(self) -> None:
        self.orders: deque[tuple[int, int]] = deque()  # (entered, lots), front first
        self.queued = 0  # their lots: those shown, less the trades since
        self.shown = 0  # by the latest update


class _Fall(NamedTuple):
    """Lots of one order that an update took out, and that no trade has explained yet."""

    time: int
    stamp: int
    entered: int
    lots: int


class _Book:
    """Applies messages, and notes the events and the depth that follow from them."""

    def __init__(self, levels: int) -> None:
        self.events, self.depth = EventLog(), DepthLog(levels)
        self._levels: dict[tuple[int, int], _Level] = {}  # by side and price
        self._falls: dict[tuple[int, int], deque[_Fall]] = defaultdict(deque)  # likewise; oldest first
        self._time = self._stamp = 0
        self._is_first_snapshot = False  # whose orders are older than the recording
        # While the book is being sent anew: the levels from before that have not been listed again.
        self._unconfirmed: set[tuple[int, int]] = set()

    def apply(
        self, time: int, stamp: int, kind: int, side: int, price: float, lots: int, starts_anew: bool
    ) -> None:
        """One message, in ticks and lots, that arrives at `time` with the exchange's `stamp`.

        `starts_anew` means that the book before it no longer holds.
        """
        if self._unconfirmed and (time != self._time or kind != _SNAPSHOT):
            self.finish_snapshot()
        self._time, self._stamp = time, stamp
        if starts_anew:
            self._is_first_snapshot = not self._levels
            self._unconfirmed = set(self._levels)
        if kind == _TRADE:
            self._trade(side, price, lots)
        elif price:
            self._unconfirmed.discard((side, int(price)))
            self._update(side, int(price), lots, is_old=kind == _SNAPSHOT and self._is_first_snapshot)

    def finish_snapshot(self) -> None:
        """Empty the levels that a snapshot left out."""
        for side, price in sorted(self._unconfirmed):
            self._update(side, price, 0, is_old=False)
        self._unconfirmed = set()

    def _update(self, side: int, price: int, lots: int, is_old: bool) -> None:
        time, level = self._time, self._levels.get((side, price))
        if level is None:
            level = self._levels[side, price] = _Level()
        if lots != level.shown:
            self.depth.change(time, side, price, lots - level.shown)
        if lots > level.queued:
            level.orders.append((UNKNOWN if is_old else time, lots - level.queued))
            if not is_old:
                self.events.note(time, ADD, side, price, lots - level.queued, time)
        unexplained, falls = level.queued - lots, []
        while unexplained > 0:
            entered, size = level.orders.pop()
            if size > unexplained:
                level.orders.append((entered, size - unexplained))
            self.events.note(time, REMOVE, side, price, min(size, unexplained), entered)
            falls.append(_Fall(time, self._stamp, entered, min(size, unexplained)))
            unexplained -= size
        if falls:  # of these, a late trade gives back those nearest the front first
            self._recent_falls(side, price).extend(reversed(falls))
        level.queued = level.shown = lots
        if not lots:
            del self._levels[side, price]

    def _trade(self, side: int, price: float, lots: int) -> None:
        """Fill from the front. The depth stays as shown until an update says otherwise."""
        time, level = self._time, self._levels.get((side, int(price))) or _Level()
        has_left = self._put_back(level, side, int(price), lots)  # lots whose removal is noted already
        while lots and level.orders:
            entered, size = level.orders.popleft()
            filled = min(size, lots)
            if size > filled:
                level.orders.appendleft((entered, size - filled))
            self.events.note(time, FILL, side, price, filled, entered)
            if filled > has_left:
                self.events.note(time, REMOVE, side, price, filled - has_left, entered)
            has_left = max(has_left - filled, 0)
            level.queued -= filled
            lots -= filled
        if lots:  # beyond the queue, it met an order that came after the latest update, or a hidden one
            self.events.note(time, FILL if side else HIDDEN, side, price, lots, time)

    def _put_back(self, level: _Level, side: int, price: int, lots: int) -> int:
        """Undo the cancellations that were in truth this trade of `lots`, and return how many lots they had.

        An update that is stamped no earlier than the trade shows it, even if the update arrived first.
        """
        falls, returned = self._recent_falls(side, price), 0
        while falls and returned < lots:
            fall = falls.popleft()
            if fall.stamp < self._stamp:
                continue
            size = min(fall.lots, lots - returned)
            if fall.lots > size:
                falls.appendleft(fall._replace(lots=fall.lots - size))
            insort(level.orders, (fall.entered, size), key=lambda order: order[0])
            returned += size
        level.queued += returned
        return returned

    def _recent_falls(self, side: int, price: int) -> deque[_Fall]:
        falls = self._falls[side, price]
        while falls and falls[0].time < self._time - _LONGEST_LAG:
            falls.popleft()
        return falls
