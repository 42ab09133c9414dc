"""What a sheet's columns hold: finding one by name, and the ones with times and with tickers."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, filterfalse, islice
from typing import Any

import pandas as pd

from sekai.finance._data.reading import _calendar, _numbers, _times
from sekai.finance._data.reading._sheet import ReadOptions, Sheet
from sekai.finance._data.reading._vocabulary import FIELDS, NAMES_DATES, TIMES, best, plain, role

_SAMPLE = 20
_COUNTERS = ("step", "t", "period", "day", "year")
_LIKE_A_TIME = re.compile(r"(?<![\d.])(?:19|20)\d\d|\d:\d\d|\d[-/.]\d+[-/.]\d")


def matching(sheet: Sheet, name: str, columns: Sequence[int]) -> list[int]:
    """The columns called `name`: exactly, or else whatever the case and punctuation."""
    exact = [column for column in columns if sheet.labels[column] == name]
    return exact or [column for column in columns if plain(sheet.labels[column]) == plain(name)]


def named(sheet: Sheet, argument: str, name: str) -> list[int]:
    if found := matching(sheet, name, range(len(sheet.labels))):
        return found
    raise ValueError(f"{argument}={name!r} is not among the columns {listed(sheet)}")


def listed(sheet: Sheet) -> str:
    return f"{[label for label in dict.fromkeys(sheet.labels) if label]!r:.200}"


def sample(sheet: Sheet, column: int) -> list[Any]:
    """The first cells that are not missing."""
    cells = sheet.cells[column]
    cells = cells.dropna() if cells.iloc[:_SAMPLE].hasnans else cells  # spares a copy of a long column
    return list(islice(filterfalse(_numbers.is_missing, cells), _SAMPLE))


def mostly(test: Callable[[Any], Any], cells: list[Any]) -> bool:
    return bool(cells) and 2 * sum(bool(test(cell)) for cell in cells) >= len(cells)


def is_whole(cell: Any) -> bool:
    return str(cell).removesuffix(".0").isdecimal()


def holds_numbers(sheet: Sheet, column: int) -> bool:
    """Whether the column has any number, or nothing at all."""
    cells = [] if sheet.is_numeric[column] else sample(sheet, column)
    return not cells or any(map(_numbers.is_number, cells))


def holds_stamps(sheet: Sheet, column: int, *, is_needed: bool = False) -> bool:
    """Whether the numbers are times: on whole minutes, or else in order, if a column of times `is_needed`."""
    label = sheet.labels[column]
    may_be_small = is_needed and NAMES_DATES.search(label)  # a spreadsheet's days, or months such as 202403
    if role(label) in FIELDS or (sheet.largest.get(column, 1e7) < 1e7 and not may_be_small):
        return False
    stamps = pd.Series(_times.from_numbers(pd.Series(sample(sheet, column)), label)).dropna()
    if stamps.dtype.kind != "M" or stamps.empty or not stamps.between("1900", "2100").all():
        return False
    return bool((stamps == stamps.dt.floor("min")).all() or (is_needed and _is_ordered(stamps)))


def _is_ordered(values: pd.Series) -> bool:
    return values.nunique() > 1 and (values.is_monotonic_increasing or values.is_monotonic_decreasing)


def times(sheet: Sheet, options: ReadOptions) -> list[int]:
    """No column, one, a date and a time of day, or a year, a month and a day."""
    if len(options.time) == 2:
        return [named(sheet, "time", name)[0] for name in options.time]
    columns = range(len(sheet.labels))
    labelled = best(sheet.labels, columns, *TIMES)
    given = named(sheet, "time", options.time[0]) if options.time else []
    if (date := next(chain(given, _dates(sheet, labelled), labelled), None)) is None:
        parts = [found[0] for name in ("year", "month", "day") if (found := matching(sheet, name, columns))]
        return parts if len(parts) == 3 else _counter(sheet)
    halves = [_calendar.split(str(cell).strip().removesuffix(".0")) for cell in sample(sheet, date)]
    if not all(_calendar.day(day) and clock in ("", "00:00:00") for day, clock in halves):
        return [date]
    for column in (*best(sheet.labels, columns, "clock"), date + 1):
        if column in columns and column != date and _holds_clocks(sheet, column):
            return [date, column]
    head = sheet.cells.head(1000).dropna(subset=date)
    if head.duplicated(date).any():  # Another column of times may tell an asset's rows of one day apart.
        finer = {column: [column] for column in _dates(sheet, labelled) if column != date and not given}
        finer |= {column: [date, column] for column in columns if _holds_clocks(sheet, column)}
        keys = [date, *(c for c in columns if c not in finer and not holds_numbers(sheet, c))]
        keys += best(sheet.labels, columns, "asset") + matching(sheet, options.asset or "ticker", columns)
        for column in finer:
            if head.duplicated([*keys, column]).sum() < head.duplicated(keys).sum() / 2:
                return finer[column]
    return [date]


def _holds_clocks(sheet: Sheet, column: int) -> bool:
    texts = [str(cell).strip().removeprefix("0 days ") for cell in sample(sheet, column)]
    if role(sheet.labels[column]) == "clock" and mostly(re.compile(r"\d{1,6}(\.0)?").fullmatch, texts):
        return True
    return mostly(
        lambda text: re.search(r"(?i)\d(?::|h\d|[- ]?[ap]m)", text) and _calendar.clock(text), texts
    )


def _dates(sheet: Sheet, labelled: list[int]) -> Iterator[int]:
    """The columns that hold dates, the likeliest first."""
    columns = sorted(range(len(sheet.labels)), key=lambda column: bool(role(sheet.labels[column])))
    for candidates, is_date in (
        (labelled, lambda cell: _calendar.is_written_date(cell) or _calendar.is_numeric_date(cell)),
        ((column for column in columns if not sheet.is_numeric[column]), _calendar.is_written_date),
        ([] if role(sheet.labels[0]) else [0], _calendar.is_numeric_date),
    ):
        yield from (column for column in candidates if mostly(is_date, sample(sheet, column)))
    yield from (column for column in [*labelled, *columns] if holds_stamps(sheet, column, is_needed=True))


def _counter(sheet: Sheet) -> list[int]:
    """The column that counts steps, if any does. Without one, whatever might be times is pointed out."""
    for column, label in enumerate(sheet.labels):
        names = _COUNTERS if column else (*_COUNTERS, "", "index", "unnamed0")
        is_named = plain(label) in names and (column == 0 or label != "T")  # T is a ticker too
        if is_named and set(map(is_whole, sample(sheet, column))) == {True}:
            return [column]
    for column, label in enumerate(sheet.labels):
        doubt = f"{sheet.title(column)} may hold times; name it with time=, or the prices with price="
        if sheet.largest.get(column, 0) > 20_000 and not role(label):
            cells = sheet.cells[column].dropna()
            counts = len(cells) > 2 and ((cells > 20_000) & (cells % 1 == 0)).all() and _is_ordered(cells)
            if counts and column == 0 and cells.is_unique and any(sheet.labels[1:]):
                raise ValueError(doubt)
            is_doubtful = counts or mostly(_calendar.is_numeric_date, sample(sheet, column))
        else:
            texts = [] if holds_numbers(sheet, column) else list(map(str, sample(sheet, column)))
            is_doubtful = mostly(_LIKE_A_TIME.search, texts)
        if is_doubtful:
            sheet.notes.append(f"the rows are taken in the order given, but {doubt}")
    return []


def asset(sheet: Sheet, options: ReadOptions, time: list[int]) -> int | None:
    """The column of tickers: by its name, or else the text that tells rows of one time apart."""
    if options.asset is not None:
        return named(sheet, "asset", options.asset)[0]
    others = [column for column in range(len(sheet.labels)) if column not in time]
    for column in best(sheet.labels, others, "asset"):
        cells = sample(sheet, column)
        # A fraction shows the prices of a ticker such as COIN.
        is_priced = any(_numbers.is_number(cell) and not is_whole(cell) for cell in cells)
        if not is_priced and (cells or sheet.cells[column].count()):
            return column
    texts = [column for column in others if not holds_numbers(sheet, column)]
    if not (time and texts):
        return None
    keys: pd.DataFrame = sheet.cells[time + texts].dropna(subset=time)
    repeats = keys.duplicated(time).sum()
    left = {column: keys.duplicated([*time, column]).sum() for column in texts}
    return next((column for column in texts if left[column] == min(left.values()) < repeats / 2), None)
