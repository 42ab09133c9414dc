"""Databento's market-by-order records, from which the book is rebuilt order by order."""

from functools import partial
from typing import NamedTuple

import numpy as np

from sekai.finance._book.recorded.building import DepthLog, EventLog, stretches
from sekai.finance._book.recorded.reading import layouts, streams
from sekai.finance._book.recorded.reading.cells import Cells, Columns, Origin, gathered
from sekai.finance._book.recorded.reading.grid import Grid, infer_tick
from sekai.finance._book.recorded.reading.request import OneInstrument, Request
from sekai.finance._book.recorded.reading.sheets import Sheet
from sekai.finance._book.recorded.recording import ADD, FILL, HIDDEN, REMOVE, UNKNOWN, Recording
from sekai.finance._book.recorded.storage import Description
from sekai.finance._book.rules import ASK, BID

_ADD, _CANCEL, _MODIFY, _CLEAR, _TRADE, _FILL, _NOTHING = range(7)
_ACTIONS = {"A": _ADD, "C": _CANCEL, "M": _MODIFY, "R": _CLEAR, "T": _TRADE, "F": _FILL, "N": _NOTHING}
_SIDES = {"B": BID, "A": ASK, "N": 0}
_BAD_TIME, _SNAPSHOT, _TOP_OF_BOOK = 8, 32, 64  # bits of `flags`
_COLUMNS = (*layouts.MBO_COLUMNS, "rtype", "flags", "symbol", "instrument_id", "publisher_id")

_RAW_SCALE = 1e9
_NO_RAW_PRICE = 9e18  # the largest int64 stands for none
_LEAST_RAW_PRICE = 1e6  # 0.001 if raw, and dearer than anything that trades if not
_LEAST_TIME = 10**17  # 1973 in nanoseconds, and far in the future in any coarser unit


def read(sheets: list[Sheet], request: Request) -> tuple[Recording, Description]:
    """The files are one stream of records."""
    progress, instrument = request.progress, OneInstrument(request, "publisher_id")
    progress.begin("reading", sum(sheet.size for sheet in sheets), "B")
    read_tables = [gathered(instrument.rows(sheet.blocks(_COLUMNS, progress)), _columns) for sheet in sheets]
    tables = streams.in_order(_tidied(table) for table in read_tables if table is not None)
    if not tables:
        raise instrument.refuse_no_rows()
    tick_size = request.tick_size or infer_tick(map(_resting_prices, tables), request.title)
    grid = Grid(tick_size, request.lot_size or 1.0)

    times = np.concatenate([table.arrays["time"] for table in tables])
    progress.begin("rebuilding the book", len(times), " messages")
    book = _Book(request.levels)
    for table in tables:
        book.begin_file(int(table.arrays["time"][0]))
        for record in streams.rows(_records(table, grid), progress):
            book.apply(*record)
    book.finish_snapshot()
    recording = Recording(book.events.events(), book.depth.depth(), streams.sessions(times), stretches())
    return recording, Description(*grid, instrument.symbol, "UTC", request.title)


def _columns(cells: Cells) -> dict[str, np.ndarray]:
    if "rtype" in cells.frame:
        _refuse_other_schemas(cells)
    action, side = cells.coded("action", _ACTIONS), cells.coded("side", _SIDES)
    flags = cells.integers("flags") if "flags" in cells.frame else np.zeros(len(action), np.int64)
    refuse = cells.origin.refuse
    refuse(flags & _TOP_OF_BOOK > 0, flags, "flags is {}, which marks a feed of best prices, not of orders")
    refuse(np.isin(action, (_ADD, _MODIFY)) & (side == 0), side, "an order has the side N, not B or A")
    return {
        "time": cells.times("ts_recv", partial(_checked_nanoseconds, cells.origin)),
        "action": action,
        "side": side,
        "price": cells.numbers("price", may_be_empty=True),
        "size": cells.numbers("size"),
        "order": cells.integers("order_id"),
        "flags": flags.astype(np.uint8),
    }


def _refuse_other_schemas(cells: Cells) -> None:
    """The first record has been looked at, but tables of several schemas may have been joined."""
    indices, rtypes = cells.words("rtype")
    for index, rtype in enumerate(rtypes):
        if rtype and (schema := layouts.schema_of(rtype)) != "mbo":
            where = cells.origin.at(int((indices == index).argmax()))
            raise ValueError(f"{where}: the record has Databento's schema {schema}, not mbo")


def _checked_nanoseconds(origin: Origin, times: np.ndarray) -> np.ndarray:
    origin.refuse(times < _LEAST_TIME, times, "ts_recv is {}, which is not in nanoseconds since 1970")
    return times


def _tidied(table: Columns) -> Columns:
    """With prices in currency, and without the steps back in time that the vendor has flagged itself."""
    time, price = table.arrays["time"], table.arrays["price"]
    price[price > _NO_RAW_PRICE] = np.nan
    known = price[price > 0]
    if len(known) and np.median(known) >= _LEAST_RAW_PRICE and not (known % 1).any():
        price /= _RAW_SCALE
    is_unreliable = table.arrays["flags"] & _BAD_TIME > 0
    time[is_unreliable] = np.maximum.accumulate(time)[is_unreliable]
    return table


def _resting_prices(table: Columns) -> np.ndarray:
    """`(N,)`, with NaN for the records that rest no order."""
    return np.where(np.isin(table.arrays["action"], (_ADD, _MODIFY)), table.arrays["price"], np.nan)


def _records(table: Columns, grid: Grid) -> list[np.ndarray]:
    """The arguments of `_Book.apply`, each `(N,)`."""
    columns, origin = table
    action, side, price = columns["action"], columns["side"], columns["price"]
    is_displayed = np.isin(action, (_ADD, _MODIFY, _CANCEL)) | ((action == _FILL) & (side != 0))
    is_hidden = (action == _TRADE) & (side == 0)
    # Some venues list market orders before an auction, so this is no error. It may be a lost cell, though.
    lacks_a_price = is_displayed & (action != _CANCEL) & np.isnan(price)
    origin.warn(lacks_a_price, price, "an order with no price is left out")
    # A cancellation is found by its id, so some feeds leave its price at 0.
    has_price = is_displayed & ~((action == _CANCEL) & (price == 0))
    ticks = grid.ticks(np.where(has_price, price, np.nan), origin, action == _FILL).astype(np.float64)
    ticks[is_hidden] = grid.trade_ticks(price[is_hidden], origin.take(is_hidden))
    lots = grid.lots(np.where(is_displayed | is_hidden, columns["size"], 0), origin)
    return [columns["time"], action, side, ticks, lots, columns["order"], columns["flags"] & _SNAPSHOT > 0]


class _Order(NamedTuple):
    side: int
    price: int
    lots: int
    entered: int

    def keeps_its_place(self, side: int, price: int, lots: int) -> bool:
        return side == self.side and price == self.price and lots <= self.lots


class _Book:
    """Applies records, and notes the events and the depth that follow from them."""

    def __init__(self, levels: int) -> None:
        self.events, self.depth = EventLog(), DepthLog(levels)
        self._orders: dict[int, _Order] = {}
        self._time = 0
        self._aggressor = 0  # the order id of the latest trade, which is 0 if the feed does not tell
        self._is_in_snapshot = False
        # While the book is being sent anew: the orders from before that have not been listed again.
        self._unconfirmed: set[int] = set()

    def begin_file(self, time: int) -> None:
        if streams.is_another_day(self._time, time):
            self.finish_snapshot()
            self._time, self._unconfirmed = time, set(self._orders)

    def apply(
        self, time: int, action: int, side: int, price: float, lots: int, order_id: int, is_snapshot: bool
    ) -> None:
        """One record, in ticks and lots. A price of 0 means that it has none."""
        if self._unconfirmed and (time != self._time or not is_snapshot):
            self.finish_snapshot()
        self._time = time
        # Older files have no R before a snapshot.
        if action == _CLEAR or (is_snapshot and not self._is_in_snapshot):
            self._unconfirmed = set(self._orders)
        self._is_in_snapshot = is_snapshot

        if action == _ADD and is_snapshot:
            self._confirm(order_id, side, int(price), lots)
        elif action == _ADD:
            self._remove(order_id)
            self._rest(order_id, _Order(side, int(price), lots, time), is_add=True)
        elif action == _CANCEL:
            self._remove(order_id, lots)
        elif action == _MODIFY:
            self._modify(order_id, side, int(price), lots)
        elif action == _TRADE:
            self._aggressor = order_id
            if not side and lots:
                self.events.note(time, HIDDEN, 0, price, lots, time)
        elif action == _FILL and side and price and lots:  # one with no side repeats a hidden trade
            self._fill(order_id, side, price, lots)

    def finish_snapshot(self) -> None:
        """Remove the orders that an R cleared, or that a snapshot left out."""
        for order_id in sorted(self._unconfirmed):
            self._remove(order_id)
        self._unconfirmed = set()

    def _confirm(self, order_id: int, side: int, price: int, lots: int) -> None:
        """A snapshot lists an order that was resting already, so this is no arrival."""
        self._unconfirmed.discard(order_id)
        known = self._orders.get(order_id)
        if known and known.keeps_its_place(side, price, lots):
            self._remove(order_id, known.lots - lots)
        else:
            self._remove(order_id)
            self._rest(order_id, _Order(side, price, lots, UNKNOWN), is_add=False)

    def _modify(self, order_id: int, side: int, price: int, lots: int) -> None:
        known = self._orders.get(order_id)
        if known and known.keeps_its_place(side, price, lots):
            self._remove(order_id, known.lots - lots)
            return
        has_moved = known is None or (known.side, known.price) != (side, price)
        self._remove(order_id)
        self._rest(order_id, _Order(side, price, lots, self._time), is_add=has_moved)

    def _fill(self, order_id: int, side: int, price: float, lots: int) -> None:
        """The book does not change: a C or an M follows for that."""
        if order_id and order_id == self._aggressor:
            return
        known = self._orders.get(order_id)
        self.events.note(self._time, FILL, side, price, lots, known.entered if known else UNKNOWN)

    def _rest(self, order_id: int, order: _Order, is_add: bool) -> None:
        side, price, lots, entered = order
        if not (price and lots):
            return
        self._orders[order_id] = order
        self.depth.change(self._time, side, price, lots)
        if is_add:
            self.events.note(self._time, ADD, side, price, lots, entered)

    def _remove(self, order_id: int, lots: int | None = None) -> None:
        """Take out some lots, or all. An order that was never added is in no queue, so nothing moves up."""
        order = self._orders.get(order_id)
        if order is None or lots == 0:
            return
        side, price, resting, entered = order
        if lots is None or lots >= resting:
            lots = resting
            del self._orders[order_id]
        else:
            self._orders[order_id] = _Order(side, price, resting - lots, entered)
        self.depth.change(self._time, side, price, -lots)
        self.events.note(self._time, REMOVE, side, price, lots, entered)
