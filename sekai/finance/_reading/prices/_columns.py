"""What a sheet's columns hold: finding one by name, and the ones with times and with tickers."""

import re
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import chain, filterfalse, islice
from typing import Any

import pandas as pd

from sekai.finance._reading.prices import _calendar, _numbers, _times, _vocabulary
from sekai.finance._reading.prices._sheet import ReadOptions, Sheet
from sekai.finance._reading.prices._vocabulary import FIELDS, NAMES_DATES, PRICES, TIMES, best, plain, role

_SAMPLE = 20
_COUNTERS = ("step", "t", "period", "day", "year")
_LIKE_A_TIME = re.compile(r"(?<![\d.])(?:19|20)\d\d|\d:\d\d|\d[-/.]\d+[-/.]\d")
_YEAR = re.compile(r"(?:18|19|20)\d\d(?:[.,]\d+)?")


class Evidence(IntEnum):
    """How sure it is that a column's numbers are times."""

    NONE = 0
    WEAK = 1  # whole minutes apart
    STRONG = 2  # on whole minutes, too often for chance
    NAMED = 3  # in order or on whole minutes, under a name for times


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


def is_whole(cell: object) -> bool:
    return str(cell).removesuffix(".0").isdecimal()


def holds_numbers(sheet: Sheet, column: int) -> bool:
    """Whether the column has any number, or nothing at all."""
    cells = [] if sheet.is_numeric[column] else sample(sheet, column)
    return not cells or any(map(_numbers.is_number, cells))


def evidence(sheet: Sheet, column: int, *, is_needed: bool = False) -> Evidence:
    """Small numbers, such as a spreadsheet's days or 202403, count only if a column of times `is_needed`."""
    label = sheet.labels[column]
    names_dates = role(label) in TIMES or NAMES_DATES.search(label)
    if role(label) in FIELDS or (sheet.largest.get(column, 1e7) < 1e7 and not (is_needed and names_dates)):
        return Evidence.NONE
    cells = sheet.cells[column].head(100_000).dropna().drop_duplicates().head(_SAMPLE)
    stamps = pd.Series(_times.from_numbers(cells, label)).dropna()
    if stamps.dtype.kind != "M" or 2 * len(stamps) <= len(cells) or not stamps.between("1900", "2100").all():
        return Evidence.NONE

    def all_on(unit: str, values: pd.Series = stamps) -> bool:
        return bool((values == values.dt.floor(unit)).all())

    if (names_dates or _vocabulary.NAMES_TIMES.search(label)) and (all_on("min") or _is_ordered(stamps)):
        return Evidence.NAMED
    # Rounded amounts, such as 1,590,000,000 shares, fall on whole minutes by chance.
    if len(stamps) < 2 or all_on("10000s") or not all_on("min", stamps - stamps.iloc[0]):
        return Evidence.NONE
    return Evidence.STRONG if all_on("min" if len(stamps) >= 5 else "30min") else Evidence.WEAK


def _is_ordered(values: pd.Series) -> bool:
    return values.nunique() > 1 and (values.is_monotonic_increasing or values.is_monotonic_decreasing)


def times(sheet: Sheet, options: ReadOptions) -> list[int]:
    """No column, one, a date and a time of day, or a year, a month and a day."""
    if len(options.time) == 2:
        return [named(sheet, "time", name)[0] for name in options.time]
    columns = range(len(sheet.labels))
    labelled = best(sheet.labels, columns, *TIMES)
    given = named(sheet, "time", options.time[0]) if options.time else []
    first = [0] if not role(sheet.labels[0]) and mostly(_calendar.is_numeric_date, sample(sheet, 0)) else []
    if (date := next(chain(given, _dates(sheet, labelled), first, labelled), None)) is None:
        parts = [found[0] for name in ("year", "month", "day") if (found := matching(sheet, name, columns))]
        return parts if len(parts) == 3 else _counter(sheet)
    if not given:
        _note_a_guess(sheet, date)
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
                _note_a_guess(sheet, column)
                return finer[column]
    return [date]


def _note_a_guess(sheet: Sheet, column: int) -> None:
    """Numbers under an unknown name are a guess, unless they are clearly times and no others may be."""
    if role(sheet.labels[column]) in TIMES or not mostly(_numbers.is_number, sample(sheet, column)):
        return
    found = [evidence(sheet, other, is_needed=True) for other in range(len(sheet.labels))]
    rivals = sum(other >= min(found[column], Evidence.STRONG) for other in found) - 1
    if found[column] < Evidence.STRONG or (rivals and column > 0):
        sheet.notes.append(f"guessed that {sheet.title(column)} holds the times; name the column with time=")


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
    ):
        yield from (column for column in candidates if mostly(is_date, sample(sheet, column)))
    found = {column: evidence(sheet, column, is_needed=True) for column in [*labelled, *columns]}
    if found[0] >= Evidence.STRONG and not role(sheet.labels[0]):
        yield 0
    yield from sorted(filter(found.__getitem__, found), key=found.__getitem__, reverse=True)


def _counter(sheet: Sheet) -> list[int]:
    """The column that counts steps, if any does. Without one, whatever might be times is pointed out."""
    for column, label in enumerate(sheet.labels):
        names = _COUNTERS if column else (*_COUNTERS, "", "index", "unnamed0")
        is_named = plain(label) in names and (column == 0 or label != "T")  # T is a ticker too
        if is_named and set(map(is_whole, sample(sheet, column))) == {True}:
            return [column]
        if _vocabulary.NAMES_YEARS.fullmatch(plain(label)) and sheet.is_numeric[column]:
            keys = sheet.cells[[column, *best(sheet.labels, range(len(sheet.labels)), "asset")]].dropna()
            if _may_be_years(sheet, column) and not keys.duplicated().any():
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
        if is_doubtful or (not role(label) and _may_be_years(sheet, column)):
            sheet.notes.append(f"the rows are taken in the order given, but {doubt}")
    return []


def _may_be_years(sheet: Sheet, column: int) -> bool:
    texts = [str(cell).strip() for cell in sample(sheet, column)]
    if not (texts and all(map(_YEAR.fullmatch, texts))):
        return False
    return all(map(is_whole, texts)) or _is_ordered(pd.Series(texts).drop_duplicates())


def asset(sheet: Sheet, options: ReadOptions, time: list[int]) -> int | None:
    """The column of tickers: by its name, or else the text that tells rows of one time apart."""
    if options.asset is not None:
        return named(sheet, "asset", options.asset)[0]
    others = [column for column in range(len(sheet.labels)) if column not in time]
    for column in best(sheet.labels, others, "asset"):
        if sheet.cells[column].count() and not _holds_prices(sheet, column, time):
            return column
    texts = [column for column in others if not holds_numbers(sheet, column)]
    if not (time and texts):
        return None
    keys: pd.DataFrame = sheet.cells[time + texts].dropna(subset=time)
    repeats = keys.duplicated(time).sum()
    left = {column: keys.duplicated([*time, column]).sum() for column in texts}
    return next((column for column in texts if left[column] == min(left.values()) < repeats / 2), None)


def _holds_prices(sheet: Sheet, column: int, time: list[int]) -> bool:
    """Whether a name such as COIN is itself a ticker. Ids are whole, beside a price or repeated times."""
    numbers = list(filter(_numbers.is_number, cells := sample(sheet, column)))
    if not all(map(is_whole, numbers)):
        return True
    if numbers != cells or best(sheet.labels, range(len(sheet.labels)), *PRICES):
        return False
    repeats = time and sheet.cells.dropna(subset=time).drop_duplicates().duplicated(time).any()
    return not repeats and (sheet.cells[column].nunique() > 1 or sheet.labels[column] == "COIN")
