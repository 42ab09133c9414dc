"""Tables in which each row shows the best levels of the book, translated into depth updates."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sekai.finance._book.recorded.building import narrowed
from sekai.finance._book.recorded.level_queues import REVEALED, SNAPSHOT, TRADE, UPDATE, LevelQueues
from sekai.finance._book.recorded.recording import MAX_PRICE, Depth, Flow, Recording
from sekai.finance._book.rules import ASK, BID
from sekai.finance._reading.order_flow import layouts, streams
from sekai.finance._reading.order_flow.cells import Cells, Origin
from sekai.finance._reading.order_flow.grid import Grid
from sekai.finance._reading.order_flow.request import Request
from sekai.finance._reading.order_flow.sheets import Sheet

# Fills do not depend on the levels that are kept, so this many are followed even if fewer are asked for.
_FOLLOWED = 10
_BEYOND_ALL = {BID: 0, ASK: MAX_PRICE + 1}


def columns_to_read(sheets: list[Sheet], request: Request) -> set[str]:
    """The four columns of each level that is followed. Only the levels that all tables show are."""
    shown = [levels for sheet in sheets if (levels := layouts.level_columns(sheet.columns))]
    count = min([max(request.levels, _FOLLOWED), *map(len, shown)])
    return {name for levels in shown for level in levels[:count] for name in level}


def prices_and_sizes(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Each (N, L, 2), for the bid and the ask. An empty level has the price NaN and the size 0."""
    levels = layouts.level_columns(cells.frame.columns)
    columns = [cells.numbers(name, may_be_empty=True) for level in levels for name in level]
    prices, sizes = np.moveaxis(np.stack(columns, axis=1).reshape(-1, len(levels), 2, 2), -1, 0)
    cells.origin.refuse(np.isnan(prices) & (sizes > 0), sizes, "a level has the size {} and no price")
    cells.origin.refuse(np.isnan(sizes) & (prices > 0), prices, "the level at {} has no size")
    return np.where(sizes > 0, prices, np.nan), np.nan_to_num(sizes)


def on_grid(prices: np.ndarray, sizes: np.ndarray, grid: Grid, origin: Origin) -> np.ndarray:
    """(N, L, 4) as in `Depth`."""
    sides = without_gaps(grid.ticks(prices, origin), grid.lots(sizes, origin))
    ticks = sides[..., ::2]
    is_misplaced = (ticks[:, 1:] > 0) & (np.diff(ticks, axis=1) * [BID, ASK] >= 0)
    origin.refuse(is_misplaced, prices[:, 1:], "the level at {} is out of order; the best comes first")
    return narrowed(sides)


def without_gaps(ticks: np.ndarray, lots: np.ndarray) -> np.ndarray:
    """(N, L, 4) from (N, L, 2) of each, with the levels that have a price first. A stub leaves a gap."""
    sides = np.stack([ticks, np.where(ticks > 0, lots, 0)], axis=-1)  # (rows, level, side, 2)
    if ((ticks[:, :-1] == 0) & (ticks[:, 1:] > 0)).any():
        occupied_first = np.argsort(ticks == 0, axis=1, kind="stable")
        sides = np.take_along_axis(sides, occupied_first[..., None], axis=1)
    return sides.reshape(len(ticks), -1, 4)


def rebuilt(
    messages: list[np.ndarray], rows: np.ndarray, sessions: np.ndarray, has_one_clock: bool, request: Request
) -> Recording:
    """`messages` are the arguments of `LevelQueues.apply`. All but the trades stand for `rows` (R, L, 4)."""
    request.progress.begin("rebuilding the book", len(messages[0]), " messages")
    levels = min(request.levels, rows.shape[1])
    book = LevelQueues(levels, has_one_clock)
    _play(book, streams.rows(messages, request.progress), rows)
    recording, times = book.recording(sessions), messages[0][messages[2] != TRADE]
    depth = _as_far_as_shown(recording.depth, Depth(times, rows[:, :levels]))
    return recording._replace(depth=depth, flow=Flow.of_touches(times, rows[:, 0]))


def _play(book: LevelQueues, messages: Iterable[tuple[Any, ...]], rows: np.ndarray) -> None:
    """Send each level in which a row differs from the book. Those past a row's last stay as they were."""
    upcoming = iter(rows)
    seen_to: dict[int, int] = {}  # for each side, the worst price that the row before could show
    for time, stamp, kind, hit_side, price, lots, starts_anew in messages:
        if starts_anew:
            book.apply(time, stamp, SNAPSHOT, 0, 0, 0, True)
            book.finish()
            seen_to = {BID: _BEYOND_ALL[ASK], ASK: _BEYOND_ALL[BID]}
        if kind == TRADE:
            book.apply(time, stamp, TRADE, hit_side, price, lots, False)
            continue
        bids, bid_lots, asks, ask_lots = next(upcoming).T.tolist()
        for side, prices, sizes in ((BID, bids, bid_lots), (ASK, asks, ask_lots)):
            worst = prices[-1] or _BEYOND_ALL[side]
            shown, known = dict(zip(prices, sizes, strict=True)), book.depth.lots_to(side, worst)
            shown.pop(0, None)
            for price in sorted({price for price, _ in shown.items() ^ known.items()}):
                kind = UPDATE if side * price >= side * seen_to[side] else REVEALED
                book.apply(time, stamp, kind, side, price, shown.get(price, 0), False)
            seen_to[side] = worst


def _as_far_as_shown(depth: Depth, shown: Depth) -> Depth:
    """`depth` without the levels past those of the latest row of `shown`, which are not known.

    Where trades have taken all the levels of a side, or the row is crossed, the row stands.
    """
    time = np.union1d(depth.time, shown.time)
    latest = shown.levels[shown.time.searchsorted(time, "right") - 1]
    is_crossed = (latest[:, 0, 0] >= latest[:, 0, 2]) & (latest[:, 0, 2] > 0)
    rebuilt = np.pad(depth.levels, ((1, 0), (0, 0), (0, 0)))[depth.time.searchsorted(time, "right")]
    for side, columns in ((BID, slice(0, 2)), (ASK, slice(2, 4))):
        own, row = rebuilt[..., columns], latest[..., columns]
        worst = row[:, -1:, 0]
        own[(worst > 0) & (side * own[..., 0] < side * worst)] = 0
        stands = is_crossed | (own[:, 0, 0] == 0)
        own[stands] = row[stands]
    return Depth(time, rebuilt).without_repeats()
