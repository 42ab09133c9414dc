"""Trades with depth updates, book snapshots or quotes, in Tardis's layouts."""

from functools import partial

import numpy as np

from sekai.finance._book.recorded import clock
from sekai.finance._book.recorded.level_queues import SNAPSHOT, TRADE, UPDATE, LevelQueues
from sekai.finance._book.recorded.recording import Recording
from sekai.finance._book.recorded.storage import Description
from sekai.finance._book.rules import ASK, BID
from sekai.finance._reading.order_flow import best_levels, layouts, streams
from sekai.finance._reading.order_flow.cells import Cells, Columns, Origin, gathered
from sekai.finance._reading.order_flow.grid import Grid, infer_lot, infer_tick
from sekai.finance._reading.order_flow.request import OneInstrument, Request
from sekai.finance._reading.order_flow.sheets import Sheet

_IS_SNAPSHOT = {"true": SNAPSHOT, "false": UPDATE, "1": SNAPSHOT, "0": UPDATE}
_BOOK_SIDES = {"bid": BID, "ask": ASK}
_HIT_SIDES = {"buy": ASK, "sell": BID, "unknown": 0}  # a trade names the side of its aggressor
_COLUMNS = ("exchange", "symbol", "is_snapshot", "side", "price", "amount")
_LATEST_MICROSECOND = 9 * 10**15  # that nanoseconds in int64 can hold
_MILLISECONDS = (10**12, 4 * 10**12)  # 2001 to 2096; as microseconds, a few weeks of 1970


def read(sheets: list[Sheet], request: Request) -> tuple[Recording, Description]:
    """The updates are one stream and the trades another, however many files each comes in."""
    _refuse_half_a_pair(sheets)
    progress, instrument = request.progress, OneInstrument(request, "exchange")
    # The time of arrival is when a trader could know, and unlike the exchange's stamps it never falls.
    has_arrivals = all("local_timestamp" in one.columns for one in sheets)
    time_column = "local_timestamp" if has_arrivals else "timestamp"
    # The exchange's stamps then tell which trades an update has overtaken.
    stamp_column = "timestamp" if all("timestamp" in one.columns for one in sheets) else time_column
    progress.begin("reading", sum(sheet.size for sheet in sheets), "B")
    wanted = {time_column, stamp_column, *_COLUMNS, *best_levels.columns_to_read(sheets, request)}
    of_book: list[Columns | None] = []
    of_trades: list[Columns | None] = []
    for sheet in sheets:
        if time_column not in sheet.columns:
            raise ValueError(f"{sheet.title} has no column timestamp, and the others have no local_timestamp")
        blocks = instrument.rows(sheet.blocks(wanted, progress))
        table = gathered(blocks, partial(_columns, sheet.layout, time_column, stamp_column))
        (of_trades if sheet.layout == layouts.TRADES else of_book).append(table)
    updates, trades = streams.in_order(of_book), streams.in_order(of_trades)
    if not updates:
        raise instrument.refuse_no_rows()
    if len(trades) == len(of_trades):  # an empty table may be that of any day
        _refuse_days_without_trades(updates, trades)

    grid = Grid(
        request.tick_size or infer_tick((table.arrays["price"] for table in updates), request.title),
        request.lot_size or infer_lot((table.arrays["amount"] for table in updates + trades), request.title),
    )
    description = Description(*grid, instrument.symbol, "UTC", request.title)
    return _rebuilt(updates, trades, grid, request), description


def _rebuilt(updates: list[Columns], trades: list[Columns], grid: Grid, request: Request) -> Recording:
    messages = _merged(updates, trades, grid)
    sessions = streams.sessions(messages[0])
    has_one_clock = all(np.array_equal(one.arrays["time"], one.arrays["stamp"]) for one in updates + trades)
    if "kind" not in updates[0].arrays:
        rows = [best_levels.on_grid(one["price"], one["amount"], grid, origin) for one, origin in updates]
        return best_levels.rebuilt(messages, np.concatenate(rows), sessions, has_one_clock, request)
    request.progress.begin("rebuilding the book", len(messages[0]), " messages")
    book = LevelQueues(request.levels, has_one_clock)
    for message in streams.rows(messages, request.progress):
        book.apply(*message)
    return book.recording(sessions)


def _refuse_half_a_pair(sheets: list[Sheet]) -> None:
    first, present = sheets[0], {sheet.layout for sheet in sheets}
    if present >= {layouts.UPDATES, layouts.BEST_LEVELS}:
        raise ValueError(
            f"{first.title} and the others hold depth updates and snapshots or quotes; pass one kind"
        )
    if layouts.TRADES not in present:
        raise ValueError(f"{first.title} holds {first.layout}; pass its trades too, as (updates, trades)")
    if present == {layouts.TRADES}:
        raise ValueError(
            f"{first.title} has no column is_snapshot, so it is taken for trades; pass depth updates "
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


def _columns(layout: str | None, time_column: str, stamp_column: str, cells: Cells) -> dict[str, np.ndarray]:
    """Rows of best levels have no kind and no side, and their prices and amounts are `(N, L, 2)`."""
    columns = {
        "time": cells.times(time_column, partial(_of_microseconds, cells.origin)),
        "stamp": cells.times(stamp_column, lambda microseconds: microseconds * 1000),
    }
    if layout == layouts.BEST_LEVELS:
        prices, amounts = best_levels.prices_and_sizes(cells)
        return columns | {"price": prices, "amount": amounts}
    if layout == layouts.UPDATES:
        kind, side = cells.coded("is_snapshot", _IS_SNAPSHOT), cells.coded("side", _BOOK_SIDES)
    else:
        kind, side = np.full(len(cells.frame), TRADE, np.int8), cells.coded("side", _HIT_SIDES)
    prices, amounts = cells.numbers("price"), cells.numbers("amount")
    return columns | {"kind": kind, "side": side, "price": prices, "amount": amounts}


def _of_microseconds(origin: Origin, times: np.ndarray) -> np.ndarray:
    is_other_unit = (times > _LATEST_MICROSECOND) | ((times >= _MILLISECONDS[0]) & (times < _MILLISECONDS[1]))
    cause = "the time {} is not in microseconds since 1970; convert the column to those, or to datetimes"
    origin.refuse(is_other_unit | (times < 0), times, cause)
    return times * 1000


def _merged(updates: list[Columns], trades: list[Columns], grid: Grid) -> list[np.ndarray]:
    """The arguments of `LevelQueues.apply`, each `(N,)`. A trade comes before the updates of its time."""
    of_updates = [_as_messages(table, grid) for table in updates]
    of_trades, update_times = [], np.concatenate([piece[0] for piece in of_updates])
    for columns, origin in trades:
        time, ticks = columns["time"], grid.trade_ticks(columns["price"], origin)
        lots, never = grid.lots(columns["amount"], origin), np.zeros(len(time), bool)
        updates_so_far = np.searchsorted(update_times, time, "right")
        has_a_book = (updates_so_far > 0) & (time - update_times[updates_so_far - 1] <= streams.NIGHT)
        piece = (time, columns["stamp"], columns["kind"], columns["side"], ticks, lots, never)
        of_trades.append([column[has_a_book] for column in piece])
    messages = [np.concatenate(column) for column in zip(*of_trades, *of_updates, strict=True)]
    by_time = np.argsort(messages[0], kind="stable")
    return [column[by_time] for column in messages]


def _as_messages(table: Columns, grid: Grid) -> list[np.ndarray]:
    columns, origin = table
    if "kind" not in columns:  # a message then only marks the place of a row
        zeros = np.zeros(len(origin.numbers), np.int8)
        return [
            columns["time"],
            columns["stamp"],
            zeros + UPDATE,
            zeros,
            zeros,
            zeros,
            columns["starts_anew"],
        ]
    ticks, lots = grid.ticks(columns["price"], origin), grid.lots(columns["amount"], origin)
    time, begins_snapshot = _with_whole_snapshots(columns["time"], columns["kind"], columns["side"] * ticks)
    starts_anew = columns["starts_anew"] | begins_snapshot
    return [time, columns["stamp"], columns["kind"], columns["side"], ticks, lots, starts_anew]


def _with_whole_snapshots(
    time: np.ndarray, kind: np.ndarray, level: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each `(N,)`: the times, with a snapshot's rows at that of its last, and whether a row begins one.

    A run of snapshot rows is one snapshot, until a night passes or a `level` is listed again.
    """
    time, begins, rows = time.copy(), np.zeros(len(time), bool), np.flatnonzero(kind == SNAPSHOT)
    if not len(rows):
        return time, begins
    snapshots: list[list[int]] = []  # the first and the last row of each
    listed: set[int] = set()
    for instant in np.split(rows, np.flatnonzero((np.diff(rows) > 1) | (np.diff(time[rows]) > 0)) + 1):
        first, levels = instant[0], set(level[instant].tolist()) - {0}
        follows = (
            snapshots and snapshots[-1][1] == first - 1 and time[first] - time[first - 1] <= streams.NIGHT
        )
        if not follows or levels & listed:
            snapshots.append([first, first])
            listed = set()
        snapshots[-1][1] = instant[-1]
        listed |= levels
    for first, last in snapshots:
        begins[first], time[first:last] = True, time[last]
    return time, begins
