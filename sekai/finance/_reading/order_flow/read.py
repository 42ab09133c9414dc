"""`read_book`: find out what a source holds, and hand it to the reader of that kind."""

import math
import os
from collections.abc import Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any

import pandas as pd

from sekai.finance._book.recorded import clock, parts, storage
from sekai.finance._book.recorded.building import MAX_LEVELS
from sekai.finance._book.recorded.data import BookData
from sekai.finance._book.recorded.recording import Recording
from sekai.finance._book.recorded.storage import Description
from sekai.finance._data._timestamps import is_date
from sekai.finance._reading import files
from sekai.finance._reading.order_flow import databento, layouts, lobster, streams, updates
from sekai.finance._reading.order_flow.request import Progress, Request, of_one_symbol
from sekai.finance._reading.order_flow.sheets import FrameSheet, Sheet, sheet_of
from sekai.utils import _checks as check
from sekai.utils._warnings import warn

_READERS: dict[str | None, Any] = {
    layouts.LOBSTER_MESSAGES: lobster.read,
    layouts.LOBSTER_BOOK: lobster.read,
    layouts.MBO: databento.read,
    layouts.MBP: databento.read,
    layouts.BEST_LEVELS: updates.read,
    layouts.UPDATES: updates.read,
    layouts.TRADES: updates.read,
}
_SMALLEST_STEP = 1e-18


def read_book(
    source: Any,
    *,
    tick_size: float | None = None,
    lot_size: float | None = None,
    levels: int = 10,
    symbol: str | None = None,
    date: Any = None,
    accept_partial_book: bool = False,
    progress: bool = True,
) -> BookData:
    """Read the recorded order flow of one instrument, over one day or many.

    Args:
        source: LOBSTER's message and orderbook files; Databento's mbo, mbp-10 or mbp-1; trades with depth
            updates, book snapshots or quotes in Tardis's layouts; or what `BookData.save` wrote. A path or
            an open file of CSV, Parquet or DBN, a folder, an archive, a DataFrame, or a list of those.
        tick_size: in currency; inferred from the prices by default.
        lot_size: in units; by default 1, or inferred from the sizes of depth updates and trades.
        levels: the occupied prices to keep on each side, as far as the source has them.
        symbol: the instrument to read from a source that has several.
        date: the day of LOBSTER files whose names have none, or the one day to read of those that do.
        accept_partial_book: whether to read Databento's records that begin without a snapshot, and so lack
            most orders. The depth is then too thin, and the spread too wide.
        progress: whether a read that takes more than two seconds shows a bar.

    Raises:
        ValueError: for bad input, with the file, the row and the cause.

    LOBSTER's types:
        1: an order joins the back of its queue.
        2, 3: lots leave their order's place.
        4: a displayed order is filled, and those lots leave.
        5: a hidden trade, which may lie between ticks. Its direction is ignored.
        6: an auction, which fills nobody.
        7: a halt.

    Databento's actions:
        A: an order joins the back of its queue. One with no price is left out, with a warning.
        C: lots leave their order's place. A C of an order that was never added changes nothing.
        M at the same price: the order keeps its place, unless it grows or all that it showed has traded, as
            when an iceberg is refreshed. It then goes to the back, but is no new arrival.
        M to another price: the order moves. One that is unknown is added.
        F: a displayed order is filled; the C or M that follows changes the book. Ignored if it has the order
            id of the latest T, which makes it the aggressor's own.
        T with a side: nothing if F records follow. Otherwise it fills the orders, at its price or better,
            that the next C or M records reduce within a second. In a crossed book it removes the better
            orders that it passed over, whose deletion was lost.
        T with side N: a hidden trade, unless its F records name displayed orders, as those of an implied
            trade do. An auction in a crossed book counts as one hidden trade.
        R: every order leaves.
        a snapshot: replaces the book. Orders that were known keep their places, and the others count as older
            than every other.

    Depth updates and trades:
        a trade: fills the queue at its price from the front, and takes those lots and every better price out
            of the book at once. What exceeds the queue fills an order that has just arrived. At equal times,
            trades come before updates.
        a trade of side `unknown`: at a best price, a trade with that queue. Elsewhere a hidden trade, as is
            any between ticks.
        a rise in size: one new order at the back.
        a fall in size: cancellations from the back.
        an update that crosses older levels of the other side: those levels have gone.
        a run of snapshot rows: one snapshot, at the time of its last row, until a level is listed again. A
            later snapshot acts as the updates that it implies.

    Where those overtake each other, by the number of clocks:
        one, or two that are equal; a fall in size, and within a second a trade at that price: the fall was
            that trade, up to its size.
        two; a fall, and within 10 seconds a trade whose `timestamp` is no later: the same. The trade spares
            better levels with a `timestamp` as late as its own.
        two; a trade, and then an update with an earlier `timestamp`: the update, less what the trade took.
    """
    if isinstance(symbol, bool) or not isinstance(symbol, str | int | None):
        raise ValueError(f"symbol must be the name of one instrument, got {symbol!r:.80}")
    request = Request(
        None if tick_size is None else check.real("tick_size", tick_size, above=0, at_least=_SMALLEST_STEP),
        None if lot_size is None else check.real("lot_size", lot_size, above=0, at_least=_SMALLEST_STEP),
        check.count("levels", levels, at_most=MAX_LEVELS),
        None if symbol is None else str(symbol),
        None if date is None else _midnight(date),
        check.flag("accept_partial_book", accept_partial_book),
        "",
        Progress(check.flag("progress", progress)),
    )
    saved, sheets = _sorted_out(source, request.progress)
    if saved and not sheets:
        return BookData._of(*_read_saved(saved, request._replace(title=_title(saved))))
    if not sheets:
        raise ValueError(f"no order flow was found in {source!r:.200}; expected {layouts.EXPECTED}")
    for file in saved:
        if file.was_named:  # one that was only found was most likely saved from the files beside it
            raise ValueError(f"{file.title} is a saved BookData, which can only join others of its kind")
    reader = _READERS[sheets[0].layout]
    for sheet in sheets:
        if _READERS[sheet.layout] is not reader:
            raise ValueError(
                f"{sheets[0].title} holds {sheets[0].layout} and {sheet.title} holds {sheet.layout}; "
                "pass the files of one source"
            )
    request = request._replace(title=_title([getattr(sheet, "file", sheet) for sheet in sheets]))
    if reader is not lobster.read:
        _refuse_date(request)
    with closing(request.progress):
        recording, description = reader(sheets, request)
    if not recording.depth.levels.any():
        raise ValueError(f"{request.title} never has an order in its book")
    return BookData._of(recording, description)


def read_books(paths: Sequence[str | os.PathLike[str]], **options: Any) -> list[BookData]:
    """Read `paths` into a `BookData` for each instrument, in the order given. `options` are `read_book`'s.

    Each path is a file, folder or archive of one instrument. Those with the same symbol are read together.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    symbols = [_symbol_of(path) for path in paths] if len(paths) > 1 and not options.get("symbol") else []
    if len(set(symbols) - {""}) < 2:
        return [read_book(paths[0] if len(paths) == 1 else paths, **options)]
    if "" in symbols:
        raise ValueError(f"{paths[symbols.index('')]} names no symbol, so it fits none of the instruments")
    return [
        read_book([path for path, own in zip(paths, symbols, strict=True) if own == symbol], **options)
        for symbol in dict.fromkeys(symbols)
    ]


def _symbol_of(path: str | os.PathLike[str]) -> str:
    """The first that its files name, or ""."""
    silent = Progress(False)
    for file in files.find(path):
        if file.kind == files.SAVED_BOOK and file.path:
            return storage.read(file.path)[1].symbol
        sheet = sheet_of(file)
        if _READERS.get(sheet.layout) is lobster.read and not isinstance(sheet, FrameSheet):
            return lobster.symbol_in_name(sheet)
        if sheet.layout and "symbol" in sheet.columns:
            for block in sheet.blocks(["symbol"], silent):
                return next(filter(None, block.words("symbol")[1]), "")
    return ""


def _midnight(date: Any) -> int:
    day = pd.to_datetime(date, format="ISO8601", errors="coerce") if is_date(date) else pd.NaT
    if day is pd.NaT or day != day.normalize():
        raise ValueError(f"date must be a day such as '2012-06-21', got {date!r:.80}")
    return clock.nanoseconds("date", day.tz_localize(None), 0, "")


def _refuse_date(request: Request) -> None:
    if request.midnight is not None:
        raise ValueError(f"date is for LOBSTER files; {request.title} has dates, so choose with between()")


def _title(items: list[Any]) -> str:
    """A short name for files or sheets. The entries of a zip go by the zip's."""
    names = list(dict.fromkeys(getattr(item, "outer_name", item.name) or item.title for item in items))
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more files"


def _sorted_out(source: Any, progress: Progress) -> tuple[list[files.File], list[Sheet]]:
    """The saved files and the tables of order flow. Others are refused if they were named, or left out."""
    saved, sheets = [], []
    for item in files.find(source):
        if isinstance(item, files.File) and item.kind == files.SAVED_BOOK:
            saved.append(item)
        elif (sheet := sheet_of(item)).layout:
            sheets.append(sheet)
            progress.expect(sheet.title, sheet.layout, sheet.messages)
        elif isinstance(item, pd.DataFrame) or item.was_named:
            raise ValueError(f"{sheet.title} {sheet.fault}; expected {layouts.EXPECTED}")
        elif not item.may_be_notes:
            warn(f"{sheet.title} was left out, as it {sheet.fault}")
    return saved, sheets


def _read_saved(saved: list[files.File], request: Request) -> tuple[Recording, Description]:
    _refuse_date(request)
    if packed := [file.title for file in saved if not file.path]:
        raise ValueError(f"{packed[0]} is a saved BookData, which is read from a path of its own; unpack it")
    loaded = [storage.read(file.path) for file in saved if file.path]
    chosen = of_one_symbol([description.symbol for _, description in loaded], request)
    loaded = [one for one, is_chosen in zip(loaded, chosen, strict=True) if is_chosen]
    loaded.sort(key=lambda one: one[0].sessions[0, 0])
    first = loaded[0][1]
    for _, description in loaded:
        for name in ("tick_size", "lot_size"):
            stored, wanted = getattr(description, name), getattr(request, name) or getattr(first, name)
            if not math.isclose(stored, wanted):
                raise ValueError(f"{description.title} was saved with a {name} of {stored}, not {wanted}")
        if description.zone != first.zone:
            raise ValueError(f"{description.title} and {first.title} keep the time of different zones")
    for (earlier, before), (later, after) in pairwise(loaded):
        if later.sessions[0, 0] <= earlier.sessions[-1, 1]:
            raise streams.overlap(after.title, later.sessions[0, 0], before.title, earlier.sessions[-1, 1])
    recording = parts.joined([recording for recording, _ in loaded], request.levels)
    return recording, first._replace(title=request.title)
