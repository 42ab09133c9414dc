"""Which columns of a sheet hold whose prices."""

import dataclasses
from itertools import chain, permutations
from typing import NamedTuple

import numpy as np

from sekai.finance._data._gaps import some
from sekai.finance._reading.order_flow import layouts as order_flow
from sekai.finance._reading.prices import _columns, _numbers, _vocabulary
from sekai.finance._reading.prices._sheet import NoTable, ReadOptions, Sheet
from sekai.finance._reading.prices._vocabulary import PRICES, role

_MOST_BAR_COLUMNS = 16
_BAR_ROWS = 500  # that show whether columns are one asset's bars
_SHARE_INSIDE = 0.97  # vendors' highs and lows have a few errors


class Series(NamedTuple):
    name: str
    price: int
    others: list[int]  # the columns of the asset's fields


class Layout(NamedTuple):
    times: list[int]
    asset: int | None  # the column of tickers, which then name the assets
    series: list[Series]
    has_prices: bool = True  # or else only fields, such as payments, for another table's prices


def find(sheet: Sheet, options: ReadOptions) -> Layout:
    _fit_header(sheet)
    _adapt_databento(sheet)
    times = _columns.times(sheet, options)
    if options.is_joined and not times:
        raise NoTable("found no column of dates to join on; name it with time=")
    asset = None if sheet.tickers else _columns.asset(sheet, options, times)
    columns = [column for column in range(len(sheet.labels)) if column not in (*times, asset)]
    _settle_decimal(sheet, columns)
    asked = [column for field in options.fields for column in _columns.matching(sheet, field, columns)]
    asked = [c for c in asked if role(sheet.labels[c]) not in PRICES and sheet.labels[c] not in options.price]
    if asked and not any(_holds_values(sheet, column) for column in columns if column not in asked):
        return Layout(times, asset, [Series(options.name, asked[0], columns)], has_prices=False)
    if asset is None and not sheet.tickers:
        _split_labels(sheet, columns, options)
    if sheet.tickers:
        return Layout(times, None, _by_ticker(sheet, sheet.tickers, columns, options))
    return Layout(times, asset, (_chosen if options.price else _unchosen)(sheet, columns, options, asset))


def _unchosen(sheet: Sheet, columns: list[int], options: ReadOptions, asset: int | None) -> list[Series]:
    """The series where `price=` does not say."""
    roles = {role(sheet.labels[column]) for column in columns}
    values = [column for column in columns if _holds_values(sheet, column)]
    is_bars = asset is not None or bool(roles & {"adjusted", "close", "high", "volume"})
    if (price := _prices(sheet, columns)) and (is_bars or set(values) <= set(price)):
        return [Series(options.name, price[0], columns)]
    if not values:
        raise NoTable(f"found no prices among the columns {_columns.listed(sheet)}; name them with price=")
    texts = [sheet.labels[column] for column in columns if not _columns.holds_numbers(sheet, column)]
    if asset is None and (unread := [repr(text) for text in texts if not _vocabulary.is_descriptive(text)]):
        sheet.notes.append(f"left out columns that hold text instead of prices: {some(unread)}")
    if len(values) == 1 and (asset is not None or not role(sheet.labels[values[0]])):
        return [Series(sheet.labels[values[0]] or options.name, values[0], columns)]
    # A few words for fields, such as LOW, OPEN and VOL, are tickers too.
    words = [sheet.labels[c] for c in columns if role(sheet.labels[c]) in set(_vocabulary.FIELDS) - {"other"}]
    is_mostly_words = 2 * len(words) > len(values) and not {"open", "low", ""} >= roles
    if asset is not None or is_mostly_words or any(len(word) > 4 and role(word) != "open" for word in words):
        raise _unsure(sheet, "it is not clear which column holds the price")
    values = sorted({*values, *(column for column in columns if sheet.labels[column] in words)})
    for column in values:
        if not sheet.labels[column]:
            raise ValueError(f"{sheet.title(column)} has no name in the header; name the columns with names=")
    if _behave_like_bars(sheet, values):
        raise _unsure(sheet, "the columns behave like one asset's open, high, low and close")
    return [Series(sheet.labels[column], column, []) for column in values]


def _unsure(sheet: Sheet, cause: str) -> ValueError:
    advice = f"choose among {_columns.listed(sheet)} with price=, or list there one column for each asset"
    return ValueError(f"{cause}; {advice}")


def _fit_header(sheet: Sheet) -> None:
    """Give labels and cells one width. A cell beyond the header means that its row has slipped."""
    width = min(len(sheet.labels), sheet.cells.shape[1])
    while width > 1 and not sheet.labels[width - 1] and _columns.holds_numbers(sheet, width - 1):
        width -= 1
    for column in range(width, sheet.cells.shape[1]):
        for row in np.flatnonzero(sheet.cells[column].notna()):
            if _numbers.is_number(sheet.cells[column].iloc[row]):
                raise ValueError(
                    f"row {sheet.cells.index[row]} has more fields than the header's {width}; "
                    "if a column lacks its name, give them all with names="
                )
    sheet.labels = _vocabulary.spelled_out(sheet.labels[:width])


def _adapt_databento(sheet: Sheet) -> None:
    """Databento writes prices in billionths unless asked not to, and may have ids in place of symbols."""
    labels, words = sheet.labels, list(map(_vocabulary.plain, sheet.labels))
    if "tsevent" not in words or {"instrumentid", "rtype"}.isdisjoint(words):
        return
    sheet.decimal = sheet.decimal or "."
    for column in _vocabulary.best(labels, range(len(labels)), *PRICES, "open", "high", "low"):
        sheet.cells[column] = order_flow.in_currency(_numbers.read(sheet, column))
    symbols = _vocabulary.best(labels, range(len(labels)), "asset")
    if "instrumentid" in words and not any(_columns.sample(sheet, column) for column in symbols):
        labels[words.index("instrumentid")] = "ticker"


def _settle_decimal(sheet: Sheet, columns: list[int]) -> None:
    if sheet.decimal is not None:
        return
    texts = [sheet.cells[column] for column in columns if sheet.cells[column].dtype.kind == "O"]
    distinct = [cells.dropna().unique() for cells in texts]
    sheet.decimal = _numbers.decimal_mark(chain.from_iterable(distinct))
    if sheet.decimal is None:
        cells = [cell for cell in chain.from_iterable(distinct) if isinstance(cell, str)]
        # A file that writes 1057 does not group its thousands.
        ungrouped = any(cell.isdecimal() and len(cell) > 3 and cell[0] != "0" for cell in cells)
        has_points = ungrouped and not any("," in cell and _numbers.is_number(cell) for cell in cells)
        if has_points or (sheet.is_comma_separated and any(map(_numbers.shows_thousands, texts))):
            sheet.decimal = "."


def _split_labels(sheet: Sheet, columns: list[int], options: ReadOptions) -> None:
    """Turn labels such as AAPL.Close into a two-level header."""
    if _vocabulary.best(sheet.labels, columns, "adjusted", "close") or set(options.price) & set(sheet.labels):
        return
    unknown = [column for column in columns if not role(sheet.labels[column])]
    pairs = {c: pair for c in unknown if (pair := _vocabulary.field_and_ticker(sheet.labels[c]))}
    priced = {ticker for field, ticker in pairs.values() if role(field) in PRICES}
    is_by_chance = len({field for field, _ in pairs.values()}) == 1 and len(pairs) < len(columns)
    if not priced or is_by_chance or 2 * len(pairs) <= len(columns):
        return
    if {_vocabulary.plain(ticker) for ticker in priced} & {"bid", "ask"}:
        raise _unsure(sheet, "it has both sides of the quote")
    sheet.tickers = [""] * len(sheet.labels)
    for column, (field, ticker) in pairs.items():
        if ticker in priced:
            sheet.labels[column], sheet.tickers[column] = field, ticker


def _by_ticker(sheet: Sheet, tickers: list[str], columns: list[int], options: ReadOptions) -> list[Series]:
    if len(options.price) > 1:
        raise ValueError("price= must name one field where the header has fields and tickers")
    for name in options.price:
        _columns.named(sheet, "price", name)
    groups: dict[str, list[int]] = {}
    for column in columns:
        if tickers[column]:
            groups.setdefault(tickers[column], []).append(column)
    known = {ticker: group for ticker, group in groups.items() if any(role(sheet.labels[c]) for c in group)}
    groups = known if known and not options.price else groups
    prices = {}
    for ticker, group in groups.items():
        chosen = _columns.matching(sheet, options.price[0], group) if options.price else _prices(sheet, group)
        if not chosen:
            raise ValueError(f"{ticker!r} has no close; choose among {_columns.listed(sheet)} with price=")
        prices[ticker] = chosen[0]
    if not prices:
        raise _unsure(sheet, "the header names no tickers")
    return [Series(name, prices[name], groups[name]) for name in sorted(prices, key=prices.__getitem__)]


def _chosen(sheet: Sheet, columns: list[int], options: ReadOptions, asset: int | None) -> list[Series]:
    chosen = [column for name in options.price for column in _columns.named(sheet, "price", name)]
    if len(options.price) > 1:
        if asset is not None:
            raise ValueError(f"price= must name one column, as {sheet.title(asset)} names the assets")
        return [Series(sheet.labels[column], column, []) for column in chosen]
    others = [column for column in columns if column not in chosen]
    label = sheet.labels[chosen[0]]
    fields = _vocabulary.best(sheet.labels, columns, "high", "volume", *PRICES)
    values = [column for column in columns[: _MOST_BAR_COLUMNS + 1] if _holds_values(sheet, column)]
    is_field = role(label) or fields or _behave_like_bars(sheet, values)
    return [Series(options.name if is_field else label, column, others) for column in chosen]


def _holds_values(sheet: Sheet, column: int) -> bool:
    label = sheet.labels[column]
    if role(label) in ("volume", "other") or not _columns.holds_numbers(sheet, column):
        return False
    names_times = role(label) in _vocabulary.TIMES and len(label) > 4
    if names_times or _columns.evidence(sheet, column) >= _columns.Evidence.STRONG:
        return False
    if _vocabulary.plain(label) in ("", "unnamed0", "index"):  # row numbers that pandas or R wrote
        cells = _columns.sample(sheet, column)
        return bool(cells) and not (column == 0 and all(map(_columns.is_whole, cells)))
    return True


def _prices(sheet: Sheet, columns: list[int]) -> list[int]:
    """The best kind of price that has values, if there is any."""
    found = _vocabulary.best(sheet.labels, columns, *PRICES)
    best = [column for column in found[:-1] if _columns.sample(sheet, column)][:1] or found[-1:]
    for column in (column for column in found if sheet.labels[column] == sheet.labels[best[0]]):
        if not sheet.cells[column].equals(sheet.cells[best[0]]):
            raise ValueError(f"{sheet.title(column)} is repeated; tell the columns apart with names=")
    return best


def _behave_like_bars(sheet: Sheet, columns: list[int]) -> bool:
    """Whether two of the `columns` are a high and a low: a narrow envelope that others move within."""
    if not 2 < len(columns) <= _MOST_BAR_COLUMNS:
        return False
    cells = sheet.cells[columns].head(_BAR_ROWS)
    if not all(sheet.is_numeric[column] for column in columns):
        cells = cells.where(cells.map(_numbers.is_number))  # without the words of a footer
    first_rows = dataclasses.replace(sheet, cells=cells)
    logs = np.log(np.column_stack([_numbers.positive_or_nan(first_rows, column) for column in columns]))
    return any(_is_envelope(logs, high, low) for high, low in permutations(range(len(columns)), 2))


def _is_envelope(logs: np.ndarray, high: int, low: int) -> bool:
    logs = logs[~np.isnan(logs[:, [high, low]]).any(axis=1)]
    if len(logs) < 2:
        return False
    top, bottom = logs[:, [high]], logs[:, [low]]
    span = np.median(top - bottom)
    inside = ((logs <= top) & (logs >= bottom)).mean(axis=0) >= _SHARE_INSIDE
    inside[[high, low]] = False
    if not inside.any() or not 0 <= span < 0.25 or (top == bottom).all():
        return False
    inner = logs[:, inside]
    # Separate assets seldom meet, while an open and a close often swap places or touch the high or low.
    swaps = (np.diff(inner[:, :1] > inner[:, 1:], axis=0)).sum(axis=0).max(initial=0)
    touches = min((inner == edge).any(axis=1).sum() for edge in (top, bottom))
    if max(swaps, touches) >= max(4, 0.15 * len(logs)):
        return True
    for opens, closes in permutations(inner.T[:4], 2):  # a bar opens near the last close
        overnight, by_day = np.abs(opens[1:] - closes[:-1]), np.abs(np.diff(closes))
        if len(logs) > 4 and np.median(overnight) < 0.25 * np.median(by_day):
            return True
    if inner.shape[1] < 2 or abs(high - low) > 1:
        return False
    moves = np.diff(np.column_stack([top, bottom, inner[:, -1]]), axis=0)
    in_step = (np.sign(moves[:, 0]) == np.sign(moves[:, 1])).mean() >= 0.7
    return bool(in_step and span < max(0.05, 4 * np.nanmedian(np.abs(moves[:, 2]))))
