"""Databento's records: by order (MBO), or with the best levels after each (MBP)."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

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
from sekai.finance._reading.order_flow import best_levels, layouts, streams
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
    layout, wanted = sheets[0].layout, {*_COLUMNS, *best_levels.columns_to_read(sheets, request)}
    for sheet in sheets:
        if sheet.layout != layout:
            raise ValueError(
                f"{sheets[0].title} holds {layout} and {sheet.title} {sheet.layout}; pass one schema"
            )
    on_market = (map(_on_market, sheet.blocks(wanted, progress)) for sheet in sheets)
    read_tables = [gathered(instrument.rows(blocks), partial(_columns, layout)) for blocks in on_market]
    tables = streams.in_order(_tidied(table) for table in read_tables if table is not None)
    if not tables:
        raise instrument.refuse_no_rows()
    breaks = _mark_breaks(tables)
    sessions = _sessions(np.concatenate([table.arrays["time"] for table in tables]), breaks)
    tick_size = request.tick_size or infer_tick(map(_resting_prices, tables), request.title)
    grid = Grid(tick_size, request.lot_size or 1.0)
    rebuild = _from_best_levels if layout == layouts.MBP else _from_orders
    description = Description(*grid, instrument.symbol, "UTC", request.title)
    return rebuild(tables, grid, sessions, request), description


def _from_orders(tables: list[Columns], grid: Grid, sessions: np.ndarray, request: Request) -> Recording:
    progress, holds_levels = request.progress, _holds_levels(tables)
    if not (holds_levels or request.accept_partial_book):
        for table in tables:
            _refuse_partial_book(table)
    progress.begin("rebuilding the book", sum(len(table.origin.numbers) for table in tables), " messages")
    records = chain.from_iterable(streams.rows(_records(table, grid), progress) for table in tables)
    book = LevelQueues(request.levels, has_one_clock=False) if holds_levels else OrderQueues(request.levels)
    for message in _as_depth_updates(records) if holds_levels else records:
        book.apply(*message)
    return book.recording(sessions)


def _from_best_levels(tables: list[Columns], grid: Grid, sessions: np.ndarray, request: Request) -> Recording:
    """A record is a trade, a row of levels, or first the one and then the other."""
    time, action, side, starts_anew = (
        np.concatenate([table.arrays[name] for table in tables])
        for name in ("time", "action", "side", "starts_anew")
    )
    if (action == TRADED).all():
        raise ValueError(
            f"{request.title} has only trades, as Databento's schema tbbo has; get mbp-1 or mbp-10"
        )
    rows = np.concatenate(
        [best_levels.on_grid(one["prices"], one["sizes"], grid, origin) for one, origin in tables]
    )
    price, lots = map(np.concatenate, zip(*(_traded(table, grid) for table in tables), strict=True))
    before = np.concatenate([np.zeros_like(rows[:1]), rows[:-1]])
    # Some files name the resting side of a trade. At a best price, the book tells which side that is.
    at_the_best = (price == before[:, 0, 0]) * BID + (price == before[:, 0, 2]) * ASK
    hit_side = np.where((side != 0) & (at_the_best != 0), at_the_best, -side)
    is_trade = (lots > 0) & ~starts_anew
    # Databento's trades repeat the book before them, and the record that follows shows what they took.
    shows_the_book = ~(is_trade & (side != 0) & (rows == before).all(axis=(1, 2)))
    record, is_row = np.nonzero(np.stack([is_trade, shows_the_book], axis=1))
    time, hit_side, price, lots, starts_anew = (x[record] for x in (time, hit_side, price, lots, starts_anew))
    messages = [time, record, np.where(is_row, UPDATE, TRADE), hit_side, price, lots, starts_anew]
    return best_levels.rebuilt(messages, rows[shows_the_book], sessions, False, request)


def _traded(table: Columns, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Each `(N,)`: the ticks and lots of the trades that have a price, and 0 for other records."""
    columns, origin = table
    is_trade = (columns["action"] == TRADED) & (np.nan_to_num(columns["price"]) != 0)
    ticks = np.zeros(len(is_trade))
    ticks[is_trade] = grid.trade_ticks(columns["price"][is_trade], origin.take(is_trade))
    return ticks, grid.lots(np.where(is_trade, columns["size"], 0), origin)


def _on_market(cells: Cells) -> Cells:
    if "publisher_id" not in cells.frame:
        return cells
    publisher = pd.to_numeric(cells.frame["publisher_id"], errors="coerce")
    return cells.take(~publisher.isin(_OFF_MARKET).to_numpy(bool))


def _columns(layout: str | None, cells: Cells) -> dict[str, np.ndarray]:
    if "rtype" in cells.frame:
        _refuse_other_schemas(cells, layouts.SCHEMAS_OF[layout])
    action, side = cells.coded("action", _ACTIONS), cells.coded("side", _SIDES)
    flags = cells.integers("flags") if "flags" in cells.frame else np.zeros(len(action), np.int64)
    if layout == layouts.MBP:
        own = dict(zip(("prices", "sizes"), best_levels.prices_and_sizes(cells), strict=True))
    else:
        refuse, own = cells.origin.refuse, {"order": cells.integers("order_id")}
        refuse(
            flags & _TOP_OF_BOOK > 0, flags, "flags is {}, which marks a feed of best prices; get its mbp-1"
        )
        refuse(np.isin(action, (ADDED, MODIFIED)) & (side == 0), side, "an order has the side N, not B or A")
    ids = cells.numbers("instrument_id", may_be_empty=True) if "instrument_id" in cells.frame else np.nan
    return own | {
        "instrument": np.broadcast_to(ids, len(action)),
        "time": cells.times("ts_recv", partial(_checked_nanoseconds, cells.origin)),
        "action": action,
        "side": side,
        "price": cells.numbers("price", may_be_empty=True),
        "size": cells.numbers("size"),
        "flags": flags.astype(np.uint8),
    }


def _refuse_other_schemas(cells: Cells, expected: tuple[str, ...]) -> None:
    """The first record has been looked at, but tables of several schemas may have been joined."""
    indices, rtypes = cells.words("rtype")
    for index, rtype in enumerate(rtypes):
        if rtype and (schema := layouts.schema_of(rtype)) not in expected:
            where = cells.origin.at(int((indices == index).argmax()))
            raise ValueError(
                f"{where}: the record has Databento's schema {schema}, not {' or '.join(expected)}"
            )


def _checked_nanoseconds(origin: Origin, times: np.ndarray) -> np.ndarray:
    origin.refuse(times < _LEAST_TIME, times, "ts_recv is {}, which is not in nanoseconds since 1970")
    return times


def _tidied(table: Columns) -> Columns:
    """With prices in currency, and without the steps back in time that the vendor has flagged itself."""
    for name in table.arrays.keys() & {"price", "prices"}:
        table.arrays[name] = layouts.in_currency(table.arrays[name])
    time = table.arrays["time"]
    is_unreliable = table.arrays["flags"] & _BAD_TIME > 0
    time[is_unreliable] = np.maximum.accumulate(time)[is_unreliable]
    return table


def _resting_prices(table: Columns) -> np.ndarray:
    """`(N, ...)`, with NaN where no order rests."""
    if "prices" in table.arrays:
        return table.arrays["prices"]
    return np.where(np.isin(table.arrays["action"], (ADDED, MODIFIED)), table.arrays["price"], np.nan)


def _mark_breaks(tables: list[Columns]) -> np.ndarray:
    """The times of rolls and of gaps. At a roll, the book also starts anew."""
    breaks, last_instrument = [], np.nan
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
        columns["starts_anew"] |= is_roll
        last_instrument = instrument.iloc[-1]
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
    # Some venues list market orders before an auction, so this is no error. It may be a lost cell, though.
    lacks_a_price = is_displayed & (action != CANCELLED) & np.isnan(price)
    origin.warn(lacks_a_price, price, "an order with no price is left out")
    # A cancellation is found by its id, so some feeds leave its price at 0.
    has_price = is_displayed & ~((action == CANCELLED) & (price == 0))
    ticks = grid.ticks(np.where(has_price, price, np.nan), origin, action == FILLED).astype(np.float64)
    lots = grid.lots(np.where(is_displayed | (action == FILLED), columns["size"], 0), origin)
    trade_ticks, trade_lots = _traded(table, grid)
    ticks, lots = ticks + trade_ticks, lots + trade_lots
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
