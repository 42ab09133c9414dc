"""Databento's market-by-order records."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from sekai.finance._book.recorded.building import stretches
from sekai.finance._book.recorded.clock import SECOND
from sekai.finance._book.recorded.level_queues import SNAPSHOT, TRADE, UPDATE, LevelQueues
from sekai.finance._book.recorded.order_queues import (
    ADDED,
    CANCELLED,
    CLEARED,
    FILLED,
    MODIFIED,
    NOTHING,
    TRADED,
    OrderQueues,
)
from sekai.finance._book.recorded.recording import Recording
from sekai.finance._book.recorded.storage import Description
from sekai.finance._book.rules import ASK, BID
from sekai.finance._reading.order_flow import layouts, streams
from sekai.finance._reading.order_flow.cells import Cells, Columns, Origin, gathered
from sekai.finance._reading.order_flow.grid import Grid, infer_tick
from sekai.finance._reading.order_flow.request import OneInstrument, Request
from sekai.finance._reading.order_flow.sheets import Sheet

_ACTIONS = {"A": ADDED, "C": CANCELLED, "M": MODIFIED, "R": CLEARED, "T": TRADED, "F": FILLED, "N": NOTHING}
_CHANGES = (ADDED, CANCELLED, MODIFIED)
_SIDES = {"B": BID, "A": ASK, "N": 0}
_MAYBE_BAD_BOOK, _BAD_TIME, _LEVEL, _SNAPSHOT, _TOP_OF_BOOK = 4, 8, 16, 32, 64  # bits of `flags`
# The publishers that Databento's client names *_XOFF. Their block trades meet no order in the book.
_OFF_MARKET = (84, 85, 98, 100, 103, 104, 106)
_COLUMNS = (*layouts.MBO_COLUMNS, "rtype", "flags", "symbol", "instrument_id", "publisher_id")

_LEAST_TIME = 10**17  # 1973 in nanoseconds, and far in the future in any coarser unit
_JUDGED, _ENOUGH_ORDERS = 10_000, 10  # the first records, and the orders in them, that show a partial book


def read(sheets: list[Sheet], request: Request) -> tuple[Recording, Description]:
    """The files are one stream of records."""
    progress, instrument = request.progress, OneInstrument(request, "publisher_id")
    progress.begin("reading", sum(sheet.size for sheet in sheets), "B")
    on_market = (map(_on_market, sheet.blocks(_COLUMNS, progress)) for sheet in sheets)
    read_tables = [gathered(instrument.rows(blocks), _columns) for blocks in on_market]
    tables = streams.in_order(_tidied(table) for table in read_tables if table is not None)
    if not tables:
        raise instrument.refuse_no_rows()
    breaks = _mark_breaks(tables)
    holds_levels = _holds_levels(tables)
    if not (holds_levels or request.accept_partial_book):
        for table in tables:
            _refuse_partial_book(table)
    tick_size = request.tick_size or infer_tick(map(_resting_prices, tables), request.title)
    grid = Grid(tick_size, request.lot_size or 1.0)

    times = np.concatenate([table.arrays["time"] for table in tables])
    progress.begin("rebuilding the book", len(times), " messages")
    records = chain.from_iterable(streams.rows(_records(table, grid), progress) for table in tables)
    book = LevelQueues(request.levels, has_one_clock=False) if holds_levels else OrderQueues(request.levels)
    for message in _as_depth_updates(records) if holds_levels else records:
        book.apply(*message)
    book.finish()
    sessions = _sessions(times, breaks)
    recording = Recording(book.events.events(), book.depth.depth(), sessions, stretches())
    return recording, Description(*grid, instrument.symbol, "UTC", request.title)


def _on_market(cells: Cells) -> Cells:
    if "publisher_id" not in cells.frame:
        return cells
    publisher = pd.to_numeric(cells.frame["publisher_id"], errors="coerce")
    return cells.take(~publisher.isin(_OFF_MARKET).to_numpy(bool))


def _columns(cells: Cells) -> dict[str, np.ndarray]:
    if "rtype" in cells.frame:
        _refuse_other_schemas(cells)
    action, side = cells.coded("action", _ACTIONS), cells.coded("side", _SIDES)
    flags = cells.integers("flags") if "flags" in cells.frame else np.zeros(len(action), np.int64)
    refuse = cells.origin.refuse
    refuse(flags & _TOP_OF_BOOK > 0, flags, "flags is {}, which marks a feed of best prices, not of orders")
    refuse(np.isin(action, (ADDED, MODIFIED)) & (side == 0), side, "an order has the side N, not B or A")
    ids = cells.numbers("instrument_id", may_be_empty=True) if "instrument_id" in cells.frame else np.nan
    return {
        "instrument": np.broadcast_to(ids, len(action)),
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
    table.arrays["price"] = layouts.in_currency(table.arrays["price"])
    time = table.arrays["time"]
    is_unreliable = table.arrays["flags"] & _BAD_TIME > 0
    time[is_unreliable] = np.maximum.accumulate(time)[is_unreliable]
    return table


def _resting_prices(table: Columns) -> np.ndarray:
    """`(N,)`, with NaN for the records that rest no order."""
    return np.where(np.isin(table.arrays["action"], (ADDED, MODIFIED)), table.arrays["price"], np.nan)


def _mark_breaks(tables: list[Columns]) -> np.ndarray:
    """The times of rolls and of gaps. Adds the column "starts_anew": the book before no longer holds."""
    breaks, last_time, last_instrument = [], 0, np.nan
    for columns, origin in tables:
        time, instrument = columns["time"], pd.Series(np.append(last_instrument, columns["instrument"]))
        is_roll = instrument.ffill().diff().abs().to_numpy()[1:] > 0
        rolls = np.flatnonzero(is_roll)
        cause = "instrument_id changes back and forth, to {}; choose one with symbol="
        origin.take(rolls[1:]).refuse(np.diff(time[rolls]) < SECOND, columns["instrument"][rolls[1:]], cause)
        has_a_gap = columns["flags"] & _MAYBE_BAD_BOOK > 0
        cause = "flags is {}: Databento lost records (F_MAYBE_BAD_BOOK), so no episode spans this gap"
        origin.warn(has_a_gap, columns["flags"], cause)
        breaks.append(time[is_roll | has_a_gap])
        columns["starts_anew"] = is_roll
        columns["starts_anew"][0] |= not last_time or streams.is_another_day(last_time, int(time[0]))
        last_time, last_instrument = int(time[-1]), instrument.iloc[-1]
    return np.concatenate(breaks)


def _sessions(times: np.ndarray, breaks: np.ndarray) -> np.ndarray:
    """`(K, 2)` from the sorted `times` of records. A session ends at a night, or before one of `breaks`."""
    after_nights = streams.sessions(times)[:, 0]
    firsts = np.union1d(after_nights, breaks)
    lasts = times[np.append(times.searchsorted(firsts[1:]), len(times)) - 1]
    return np.stack([firsts, lasts], axis=1)[(firsts < lasts) | np.isin(firsts, after_nights)]


def _holds_levels(tables: list[Columns]) -> bool:
    """Whether the records give the whole size at a price, and not orders."""
    if not any((table.arrays["flags"] & _LEVEL > 0).any() for table in tables):
        return False
    for columns, origin in tables:
        is_order = np.isin(columns["action"], _CHANGES) & (columns["flags"] & _LEVEL == 0)
        cause = "flags is {}, an order's, and other records are price levels (F_MBP); keep one kind"
        origin.refuse(is_order, columns["flags"], cause)
    return True


def _refuse_partial_book(table: Columns) -> None:
    """A file that begins in mid-session mostly cancels orders that it never added, until those have gone."""
    columns, origin = table
    for first in np.flatnonzero(columns["starts_anew"]).tolist():
        rows = slice(first, first + _JUDGED)
        action, order, flags = columns["action"][rows], columns["order"][rows], columns["flags"][rows]
        has_had_a_snapshot = np.logical_or.accumulate((action == CLEARED) | (flags & _SNAPSHOT > 0))
        changed = pd.unique(order[np.isin(action, (CANCELLED, MODIFIED)) & ~has_had_a_snapshot])
        unknown, so_far = np.cumsum(~np.isin(changed, order[action == ADDED])), np.arange(len(changed)) + 1
        if len(counts := so_far[(so_far >= _ENOUGH_ORDERS) & (2 * unknown > so_far)]):
            raise ValueError(
                f"{origin.at(first)}: the book begins without a snapshot, so it lacks most orders: of the "
                f"first {counts[-1]} that change, {unknown[counts[-1] - 1]} were never added. Get the "
                "records from midnight UTC on, or pass accept_partial_book=True"
            )


def _records(table: Columns, grid: Grid) -> list[np.ndarray]:
    """The arguments of `OrderQueues.apply`, each `(N,)`."""
    columns, origin = table
    action, side, price = columns["action"], columns["side"], columns["price"]
    is_displayed = np.isin(action, _CHANGES) | ((action == FILLED) & (side != 0))
    is_trade = (action == TRADED) & ~np.isnan(price) & (price != 0)  # one with no price is left out
    # Some venues list market orders before an auction, so this is no error. It may be a lost cell, though.
    lacks_a_price = is_displayed & (action != CANCELLED) & np.isnan(price)
    origin.warn(lacks_a_price, price, "an order with no price is left out")
    # A cancellation is found by its id, so some feeds leave its price at 0.
    has_price = is_displayed & ~((action == CANCELLED) & (price == 0))
    ticks = grid.ticks(np.where(has_price, price, np.nan), origin, action == FILLED).astype(np.float64)
    ticks[is_trade] = grid.trade_ticks(price[is_trade], origin.take(is_trade))
    lots = grid.lots(np.where(is_displayed | is_trade | (action == FILLED), columns["size"], 0), origin)
    is_snapshot = columns["flags"] & _SNAPSHOT > 0
    return [columns["time"], action, side, ticks, lots, columns["order"], is_snapshot, columns["starts_anew"]]


def _as_depth_updates(records: Iterable[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """The arguments of `LevelQueues.apply`. Records are in the exchange's order, so a count stamps them."""
    sizes: dict[tuple[int, float], int] = {}
    was_snapshot = False
    for stamp, (time, action, side, price, lots, _, is_snapshot, starts_anew) in enumerate(records):
        if starts_anew or action == CLEARED or (is_snapshot and not was_snapshot):
            sizes = {}
            yield time, stamp, SNAPSHOT, 0, 0, 0, True
        was_snapshot = is_snapshot
        if action == TRADED:
            yield time, stamp, TRADE, -side, price, lots, False
        elif action in _CHANGES and side:
            if action == CANCELLED and lots:
                lots = max(sizes.get((side, price), 0) - lots, 0)
            sizes[side, price] = lots
            yield time, stamp, SNAPSHOT if is_snapshot else UPDATE, side, price, lots, False
