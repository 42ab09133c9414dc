"""Where the data begins among the first rows of a file, and what its columns are called."""

import re
from itertools import zip_longest

from sekai.finance._reading.prices import _calendar, _numbers
from sekai.finance._reading.prices._sheet import NoTable
from sekai.finance._reading.prices._vocabulary import FIELDS, PRICES, TIMES, role

SAMPLE_ROWS = 200
_UNIT = re.compile(rf"[(\[].*[)\]]|{_numbers.CURRENCY}|(?i:[%-]|units?|shares|points|[ymd/.-]{{6,}})")

Row = list[str]


def find(rows: list[Row], names: tuple[str, ...]) -> tuple[int, Row, Row | None]:
    """The first row of data, the labels and any tickers. `rows` are stripped cells, of any length."""
    start, anchor = _first_data_row(rows)
    width = max(map(_length, rows[start : start + 5]))
    if names:
        above = max(map(_length, rows[max(start - 1, 0) : start]), default=0)
        if not width <= len(names) <= max(len(rows[start]), above):
            raise ValueError(f"names= has {len(names)} names, but row {start + 1} has {width} fields")
        return start, list(names), None

    above_rows = [row for row in rows[:start] if any(row)][-8:]
    full_width = max([width, *map(len, above_rows)])
    padded = [row + [""] * (full_width - len(row)) for row in above_rows]
    first = rows[start] + [""] * full_width
    is_value = [_numbers.is_missing(cell) or _numbers.is_number(cell) for cell in first]
    values = [column for column in range(full_width) if column != (anchor or 0) and is_value[column]]
    index_names = [""] * full_width  # pandas writes them in a row of their own
    if len(padded) > 1 and values and padded[-1][anchor or 0] and not any(padded[-1][c] for c in values):
        index_names = padded.pop()
    if len(padded) > 1 and (levels := _two_levels(padded[-2], padded[-1], anchor or 0, values)):
        return start, _overlaid(index_names, levels[0]), levels[1]

    candidates = [row for row in padded if _count(row) >= min(2, width - 1) and 2 * _count(row) >= width - 1]
    labels = max(reversed(candidates), key=_likeness_to_names, default=[])
    if not any(labels) or (not any(labels[1:]) and width > 1 and len(above_rows[-1]) > 1):
        if anchor is None and not any(len(row) > 1 or _numbers.is_number("".join(row)) for row in rows[:1]):
            raise NoTable("found no header above the numbers; name the columns with names=")
        raise _no_header(rows, start)
    if anchor == 0 and _length(labels) == width - 1 and labels[0] and role(labels[0]) not in TIMES:
        if width == 2 and not role(labels[0]) and " " in labels[0]:  # a title
            raise _no_header(rows, start)
        labels = ["", *labels]  # R leaves the column of row names out of the header
    return start, _overlaid(index_names, labels), None


def _two_levels(upper: Row, lower: Row, time: int, values: list[int]) -> tuple[Row, Row] | None:
    """The fields and the tickers, if the rows are those, in either order, over the columns `values`."""
    if "asset" in (role(upper[0]), role(lower[0])) and time == 1:  # the levels' names, over row numbers
        values = [column for column in values if column]
    spread = list(upper)
    for column in values:
        if not spread[column] and lower[column] and column - 1 in values:  # a merged cell
            spread[column] = spread[column - 1]
    used = [column for column in values if spread[column] and lower[column]]
    known = [sum(role(row[column]) in FIELDS for column in used) for row in (spread, lower)]
    fields, tickers = (spread, lower) if known[0] > known[1] else (lower, spread)
    field_names, ticker_names = ({row[column] for column in used} for row in (fields, tickers))
    if not used or (len(ticker_names) == 1 and all(map(_UNIT.fullmatch, ticker_names))):
        return None
    repeats = len(field_names) < len(used)
    if not any(role(name) in (*PRICES, "open") for name in field_names):
        if not (repeats and len(ticker_names) < len(used) == len(field_names) * len(ticker_names)):
            return None
        if role(upper[time]) != "asset" and "asset" in (role(lower[time]), role(lower[0])):
            fields, tickers = spread, lower
    elif not (repeats or role(tickers[time]) == "asset"):
        # Over one asset's fields, only a name that heads every column is a ticker and not a title.
        written = {(upper if tickers is spread else lower)[column] for column in values if fields[column]}
        name = written.pop()
        if written or _numbers.is_number(name) or _calendar.is_written_date(name):
            return None
        if len(used) == 1 and upper[time] and lower[time]:
            return None
    labels = _overlaid(fields, tickers)
    labels[time] = next((row[time] for row in (lower, upper) if role(row[time]) in TIMES), "")
    return labels, [ticker if column in used else "" for column, ticker in enumerate(tickers)]


def _overlaid(top: Row, bottom: Row) -> Row:
    return [first or second for first, second in zip_longest(top, bottom, fillvalue="")]


def _first_data_row(rows: list[Row]) -> tuple[int, int | None]:
    """That row, and the column that holds dates, if any does."""
    width = max(map(len, rows), default=0)
    ends = [column for column in range(width) if column < 12 or column >= width - 3]
    filled = [row for row in rows if _count(row[:12]) > 1][-30:]
    for is_date in (_calendar.is_written_date, _calendar.is_numeric_date):
        counts = [sum(is_date(row[column]) for row in filled if column < len(row)) for column in ends]
        numeric = sum(any(map(_numbers.is_number, row[:12])) for row in filled)
        if not counts or not max(counts) or 2 * max(counts) < numeric:
            continue
        anchor = ends[counts.index(max(counts))]
        dated = [anchor < len(row) and is_date(row[anchor]) for row in rows]
        for start, row in enumerate(rows):
            others = row[:anchor] + row[anchor + 1 :]
            if dated[start] and any(map(_numbers.is_number, others)) and not row[0].endswith(":"):
                return _extended_upward(rows, start, anchor), anchor
        if sum(dated) > 1:
            return dated.index(True), anchor
    numeric_rows = [index for index, row in enumerate(rows) if _is_mostly_numbers(row)]
    if not numeric_rows:
        raise NoTable("found no rows of prices" if any(map(any, rows)) else "it is empty")
    return numeric_rows[0], None


def _extended_upward(rows: list[Row], start: int, anchor: int) -> int:
    """Rows without a price or with a broken date are data too, and must not pass for the header."""
    for index in reversed(range(start)):
        row = rows[index]
        when = row[anchor] if anchor < len(row) else ""
        others = row[:anchor] + row[anchor + 1 :]
        if _calendar.is_written_date(when) or _calendar.is_numeric_date(when):
            is_data = not row[0].endswith(":")
        else:
            # Whole numbers may be tickers, unless the row above names the times and every column once.
            above = rows[index - 1]
            is_under_header = len(set(above)) == len(row) > anchor and role(above[anchor]) in TIMES
            has_price = any(("." in cell or is_under_header) and _numbers.is_number(cell) for cell in others)
            is_data = index > 0 and has_price and len(row) == len(rows[start]) and not role(when)
        if is_data:
            start = index
        elif any(row):
            break
    return start


def _is_mostly_numbers(row: Row) -> bool:
    numbers = sum(map(_numbers.is_number, row[:12]))
    return numbers > 0 and 2 * numbers >= _count(row[:12]) and not row[0].endswith(":") and not role(row[0])


def _likeness_to_names(row: Row) -> tuple[bool, bool, int]:
    cells = [cell for cell in row if cell]
    names_time = any(role(cell) in TIMES for cell in cells) and not any(map(_calendar.is_written_date, cells))
    return names_time, not all(map(_UNIT.fullmatch, cells)), len(set(cells))


def _no_header(rows: list[Row], start: int) -> ValueError:
    cause = f"found no header above row {start + 1}, {rows[start]!r:.120}"
    return ValueError(f"{cause}; name the columns with names=")


def _count(row: Row) -> int:
    return sum(map(bool, row))


def _length(row: Row) -> int:
    """Without the empty cells at the end."""
    return next((index + 1 for index in reversed(range(len(row))) if row[index]), 0)
