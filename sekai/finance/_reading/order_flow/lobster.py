"""LOBSTER: for each day a file of messages, and a file with the book after each message."""

import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from sekai.finance._book.recorded import clock, parts, recording
from sekai.finance._book.recorded.building import narrowed, stretches
from sekai.finance._book.recorded.recording import Depth, Events, Flow, Recording
from sekai.finance._book.recorded.storage import Description
from sekai.finance._reading.order_flow import best_levels, layouts, streams
from sekai.finance._reading.order_flow.cells import Cells, Columns, Origin, gathered
from sekai.finance._reading.order_flow.grid import Grid, infer_tick
from sekai.finance._reading.order_flow.request import Request, of_one_symbol
from sekai.finance._reading.order_flow.sheets import StoredSheet

_SUBMISSION, _CANCELLATION, _DELETION, _EXECUTION, _HIDDEN_EXECUTION, _AUCTION, _HALT = range(1, 8)
_RESUMES = 1  # the price of a halt message that ends the halt; -1 begins one, and 0 allows quotes only
_PRICE_SCALE = 10_000
_CENT = 0.01
_QUIET_END = 60 * clock.SECOND
_DATE = re.compile(r"(?<!\d)\d{4}-\d\d-\d\d(?!\d)")
_VENDORS_NAME = re.compile(r"(?P<symbol>[^_]+)_\d{4}-\d\d-\d\d_\d+_(?P<close>\d{1,8})_")
_ROLE = re.compile(r"messages?|order_?books?", re.IGNORECASE)


class _Pair(NamedTuple):
    messages: StoredSheet
    book: StoredSheet
    midnight: int


class _Day(NamedTuple):
    """A day in the vendor's units."""

    messages: Columns
    depth: Depth  # after the last message at each time, with zeros for empty levels
    depth_origin: Origin
    flow: Flow
    end: int


def read(sheets: list[StoredSheet], request: Request) -> tuple[Recording, Description]:
    """Each pair of files is one session."""
    chosen = of_one_symbol([symbol_in_name(sheet) for sheet in sheets], request)
    sheets = [sheet for sheet, is_chosen in zip(sheets, chosen, strict=True) if is_chosen]
    pairs = _dated(_paired(sheets), request)
    request.progress.begin("reading", sum(pair.messages.size + pair.book.size for pair in pairs), "B")
    days = sorted((_read_day(pair, request) for pair in pairs), key=_start)
    for earlier, later in pairwise(days):
        if _start(later) <= (end := earlier.messages.arrays["time"][-1]):
            raise streams.overlap(
                later.messages.origin.at(0), _start(later), earlier.messages.origin.title, end
            )

    prices = (_in_currency(day.depth.levels[:, :, ::2]) for day in days)
    grid = Grid(request.tick_size or infer_tick(prices, request.title, _CENT), request.lot_size or 1.0)
    request.progress.begin("converting", len(days), "day")
    recordings: list[Recording] = []
    while days:  # each day's memory is freed as soon as it is converted
        day = days.pop(0)
        end = min(day.end, _start(days[0]) - 1) if days else day.end
        session = stretches([_start(day), end])
        events = _events(day.messages, grid)
        flow = day.flow._replace(lots=np.rint(day.flow.lots / grid.lot_size).astype(np.int64))
        recordings.append(
            Recording(events, _depth(day, grid), session, _halts(day, end), events.trades(), flow)
        )
        request.progress.advance(1)
    symbol = max(map(symbol_in_name, sheets))
    description = Description(*grid, symbol, "America/New_York", request.title)
    return parts.joined(recordings, request.levels), description


def symbol_in_name(sheet: StoredSheet) -> str:
    match = _VENDORS_NAME.match(sheet.name)
    return match["symbol"] if match else ""


def _start(day: _Day) -> int:
    return int(day.messages.arrays["time"][0])


def _paired(sheets: list[StoredSheet]) -> list[tuple[StoredSheet, StoredSheet]]:
    """Messages and their book. Two files are a pair whatever their names, and more go by their names."""
    groups: dict[str, list[StoredSheet]] = {}
    for sheet in sheets:
        key = "" if len(sheets) == 2 else _ROLE.sub("", sheet.title).lower().partition(".csv")[0]
        groups.setdefault(key, []).append(sheet)
    pairs = []
    for group in groups.values():
        messages = [sheet for sheet in group if sheet.layout == layouts.LOBSTER_MESSAGES]
        books = [sheet for sheet in group if sheet.layout == layouts.LOBSTER_BOOK]
        if not (messages and books):
            missing = "orderbook" if messages else "message"
            raise ValueError(
                f"{group[0].title} comes without its {missing} file; pass both, or their folder. Among "
                "several days, the paths of a pair must differ only in 'message' and 'orderbook'"
            )
        if len(group) > 2:
            raise ValueError(f"one day comes twice, in {', '.join(sheet.title for sheet in group)}")
        pairs.append((messages[0], books[0]))
    return pairs


def _dated(pairs: list[tuple[StoredSheet, StoredSheet]], request: Request) -> list[_Pair]:
    """The pairs with their dates. `date=` dates a pair whose names do not, and chooses among the others."""
    dated = []
    for messages, book in pairs:
        dates = {_date_in_name(messages), _date_in_name(book)} - {None}
        if len(dates) > 1:
            raise ValueError(f"{messages.title} and {book.title} are not of the same day")
        midnight = dates.pop() if dates else request.midnight
        if midnight is None:
            raise ValueError(f"{messages.title} has no date in its name; pass one, as in date='2012-06-21'")
        if request.midnight in (None, midnight):
            dated.append(_Pair(messages, book, midnight))
    if not dated:
        date = pd.Timestamp(request.midnight).date()
        raise ValueError(f"date is {date}, but the names in {request.title} give other dates")
    return dated


def _date_in_name(sheet: StoredSheet) -> int | None:
    match = _DATE.search(sheet.name) or _DATE.search(sheet.file.outer_name)
    return clock.nanoseconds(f"the date of {sheet.title}", match[0], 0, "") if match else None


def _read_day(pair: _Pair, request: Request) -> _Day:
    messages = gathered(pair.messages.blocks(layouts.MESSAGE_COLUMNS, request.progress), _message_columns)
    levels = min(request.levels, sum(map(bool, pair.book.columns)) // 4)
    book = gathered(pair.book.blocks(layouts.book_columns(levels), request.progress), _book_columns)
    assert messages is not None and book is not None  # each was recognised by a row
    lengths = len(messages.origin.numbers), len(book.origin.numbers)
    if lengths[0] != lengths[1]:
        longer = messages if lengths[0] > lengths[1] else book
        raise ValueError(
            f"{longer.origin.at(min(lengths))}: the files are of unequal length, with {lengths[0]:,} rows in "
            f"{pair.messages.title} and {lengths[1]:,} in {pair.book.title}"
        )
    time = messages.arrays["time"]
    time += pair.midnight
    messages.origin.refuse_backward(time)
    is_last_at_its_time = np.append(time[1:] > time[:-1], True)
    depth = Depth(time[is_last_at_its_time], book.arrays["levels"][is_last_at_its_time])
    flow = Flow.of_touches(time, book.arrays["levels"][:, 0])
    return _Day(messages, depth, book.origin.take(is_last_at_its_time), flow, _end(pair, int(time[-1])))


def _end(pair: _Pair, last_message: int) -> int:
    """The close that the name gives, unless the messages stop well before it, as those of an excerpt do."""
    match = _VENDORS_NAME.match(pair.messages.name)
    close = pair.midnight + int(match["close"]) * 10**6 if match else last_message
    return close if 0 < close - last_message <= _QUIET_END else last_message


def _message_columns(cells: Cells) -> dict[str, np.ndarray]:
    refuse, seconds = cells.origin.refuse, cells.numbers("time")
    refuse((seconds < 0) | (seconds > 86_400), seconds, "the time {} is not in seconds after midnight")
    kind, direction, price = cells.integers("type"), cells.integers("direction"), cells.integers("price")
    refuse((kind < _SUBMISSION) | (kind > _HALT), kind, "unknown type {}; it must be 1 to 7")
    refuse((kind <= _EXECUTION) & (abs(direction) != 1), direction, "the direction {} is neither 1 nor -1")
    refuse((kind == _HALT) & (abs(price) > 1), price, "a halt has the price {}, not -1, 0 or 1")
    return {
        # Within a day, float64 is 60 times finer than a nanosecond, so rounding gives the digits as written.
        "time": np.rint(seconds * clock.SECOND).astype(np.int64),
        "type": kind.astype(np.int8),
        "order": cells.integers("order id"),
        "size": cells.integers("size"),
        "price": price,
        "side": direction.astype(np.int8),
    }


def _book_columns(cells: Cells) -> dict[str, np.ndarray]:
    table = np.stack([cells.integers(column) for column in cells.frame.columns], axis=1)
    sides = table.reshape(len(table), -1, 2, 2)[:, :, ::-1]  # (rows, level, bid then ask, price then size)
    prices, sizes = sides[..., 0], sides[..., 1]
    is_empty = (abs(prices) == layouts.NO_PRICE) | (sizes == 0)
    cells.origin.refuse(~is_empty & (prices <= 0), prices, "the price {} is not positive")
    sides[is_empty] = 0
    is_worse = np.diff(prices, axis=1) * np.array([-1, 1]) > 0
    is_in_order = is_empty[:, 1:] | (is_worse & ~is_empty[:, :-1])
    cells.origin.refuse(~is_in_order, prices[:, 1:], "the level at {} is out of order; the best comes first")
    return {"levels": narrowed(sides).reshape(len(table), -1, 4)}


def _in_currency(prices: np.ndarray) -> np.ndarray:
    """NaN for an empty level."""
    return np.where(prices == 0, np.nan, prices / _PRICE_SCALE)


def _depth(day: _Day, grid: Grid) -> Depth:
    given = day.depth.levels
    ticks = narrowed(grid.ticks(_in_currency(given[:, :, ::2]), day.depth_origin))
    lots = narrowed(grid.lots(given[:, :, 1::2], day.depth_origin))
    return Depth(day.depth.time, best_levels.without_gaps(ticks, lots)).without_repeats()


def _events(messages: Columns, grid: Grid) -> Events:
    columns, origin = messages
    kind, time = columns["type"], columns["time"]
    is_displayed, is_hidden = kind <= _EXECUTION, kind == _HIDDEN_EXECUTION
    in_currency = columns["price"] / _PRICE_SCALE
    displayed = np.where(is_displayed, in_currency, np.nan)
    price = grid.ticks(displayed, origin, kind == _EXECUTION).astype(np.float64)
    price[is_hidden] = grid.trade_ticks(in_currency[is_hidden], origin.take(is_hidden))
    size = grid.lots(np.where(is_displayed | is_hidden, columns["size"], 0), origin)
    entered = np.where(is_hidden, time, _entry_times(columns["order"], kind == _SUBMISSION, time))
    side = np.where(is_hidden, 0, columns["side"]).astype(np.int8)

    # An execution is two events: the fill, and then the removal of its lots. Auctions and halts are none.
    count = np.where(kind == _EXECUTION, 2, 1) * ((price > 0) & (size > 0))
    message = np.repeat(np.arange(len(kind)), count)
    event = np.full(len(message), recording.REMOVE, np.int8)
    event[(kind == _SUBMISSION)[message]] = recording.ADD
    event[is_hidden[message]] = recording.HIDDEN
    event[:-1][message[:-1] == message[1:]] = recording.FILL
    return Events(time[message], event, side[message], price[message], size[message], entered[message])


def _entry_times(order: np.ndarray, is_submission: np.ndarray, time: np.ndarray) -> np.ndarray:
    """For each message, the time of the latest submission of its order up to then, or `UNKNOWN`."""
    submitted = pd.Series(pd.arrays.IntegerArray(time, ~is_submission))
    return submitted.groupby(order, sort=False).ffill().to_numpy(np.int64, na_value=recording.UNKNOWN)


def _halts(day: _Day, end: int) -> np.ndarray:
    """`(K, 2)`: from each message that stops trading to just before the one that resumes it, or to `end`."""
    is_halt = day.messages.arrays["type"] == _HALT
    time, is_stopped = day.messages.arrays["time"][is_halt], day.messages.arrays["price"][is_halt] != _RESUMES
    turns = time[np.diff(is_stopped, prepend=False)].tolist()  # stops and resumptions, in turn
    spans = zip(turns[::2], [*turns[1::2], end + 1], strict=False)
    return stretches([(stop, resumption - 1) for stop, resumption in spans if resumption > stop])
