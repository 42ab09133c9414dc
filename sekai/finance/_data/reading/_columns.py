"""What a sheet's columns hold: finding one by name, and the ones with times and with tickers."""

from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

from sekai.finance._data.reading import _calendar, _numbers, _vocabulary
from sekai.finance._data.reading._sheet import ReadOptions, Sheet

_SAMPLE = 20


def matching(sheet: Sheet, name: str, columns: Iterable[int]) -> list[int]:
    """The columns called `name`: exactly, or else whatever the case and punctuation."""
    columns, plain = list(columns), _vocabulary.plain(name)
    exact = [column for column in columns if sheet.labels[column] == name]
    return exact or [column for column in columns if _vocabulary.plain(sheet.labels[column]) == plain]


def named(sheet: Sheet, argument: str, name: str) -> list[int]:
    if found := matching(sheet, name, range(len(sheet.labels))):
        return found
    raise ValueError(f"{argument}={name!r} is not among the columns {listed(sheet)}")


def listed(sheet: Sheet) -> str:
    return f"{[label for label in dict.fromkeys(sheet.labels) if label]!r:.200}"


def sample(sheet: Sheet, column: int) -> list[Any]:
    """The first cells that are not missing."""
    cells = sheet.cells[column]
    for part in (cells.iloc[: 5 * _SAMPLE], cells):
        if found := [cell for cell in part.dropna().iloc[: 5 * _SAMPLE] if not _numbers.is_missing(cell)]:
            break
    return found[:_SAMPLE]


def mostly(test: Callable[[Any], bool], cells: list[Any]) -> bool:
    return bool(cells) and 2 * sum(map(test, cells)) >= len(cells)


def holds_numbers(sheet: Sheet, column: int) -> bool:
    """Whether the column has any number, or nothing at all."""
    if sheet.is_numeric[column]:
        return True
    cells = sample(sheet, column)
    return not cells or any(map(_numbers.is_number, cells))


def times(sheet: Sheet, options: ReadOptions) -> list[int]:
    """No column, one, a date and a time of day, or a year, a month and a day."""
    if len(options.time) == 2:
        return [named(sheet, "time", name)[0] for name in options.time]
    columns = range(len(sheet.labels))
    date = named(sheet, "time", options.time[0])[0] if options.time else _date(sheet)
    if date is None:
        parts = [found[0] for name in ("year", "month", "day") if (found := matching(sheet, name, columns))]
        return parts if len(parts) == 3 else _counter(sheet)
    dates = [str(cell).strip() for cell in sample(sheet, date)]
    if all(_calendar.split(text)[1] in ("", "00:00:00") and _is_day(text) for text in dates):
        for column in (*_vocabulary.best(sheet.labels, columns, "clock"), date + 1):
            if column in columns and column != date and _holds_clocks(sheet, column):
                return [date, column]
    return [date]


def _is_day(text: str) -> bool:
    return _calendar.day(_calendar.split(text.removesuffix(".0"))[0]) is not None


def _holds_clocks(sheet: Sheet, column: int) -> bool:
    texts = [str(cell).strip().removeprefix("0 days ") for cell in sample(sheet, column)]
    if _vocabulary.role(sheet.labels[column]) == "clock":
        wholes = [text.removesuffix(".0") for text in texts]
        if mostly(lambda text: text.isdecimal() and len(text) <= 6, wholes):
            return True
    return mostly(lambda text: ":" in text and _calendar.clock(text) is not None, texts)


def _date(sheet: Sheet) -> int | None:
    columns = range(len(sheet.labels))
    labelled = _vocabulary.best(sheet.labels, columns, *_vocabulary.TIMES)
    unknown = [column for column in columns if not _vocabulary.role(sheet.labels[column])]
    texts = (column for column in unknown if not sheet.is_numeric[column])
    for candidates, is_date in (
        (labelled, lambda cell: _calendar.is_written_date(cell) or _calendar.is_numeric_date(cell)),
        (texts, _calendar.is_written_date),
        (unknown[:1] if 0 in unknown else [], _calendar.is_numeric_date),
    ):
        for column in candidates:
            if mostly(is_date, sample(sheet, column)):
                return column
    return labelled[0] if labelled else None


def _counter(sheet: Sheet) -> list[int]:
    """The first column, if it counts steps."""
    if _vocabulary.plain(sheet.labels[0]) in ("", "step", "t", "index", "period", "day", "year", "unnamed0"):
        cells = sample(sheet, 0)
        if cells and all(str(cell).removesuffix(".0").isdecimal() for cell in cells):
            return [0]
    first = sheet.cells[0].dropna()
    is_whole = first.dtype.kind in "iuf" and not (first % 1).any() and len(first) > 2
    if is_whole and not _vocabulary.role(sheet.labels[0]) and first.min() > 20_000:
        steps = first.diff().dropna()
        if ((steps > 0).all() or (steps < 0).all()) and any(sheet.labels[1:]):
            raise ValueError(f"{sheet.title(0)} may hold times or prices; name it with time= or price=")
    return []


def asset(sheet: Sheet, options: ReadOptions, time: list[int]) -> int | None:
    """The column of tickers: by its name, or else the text that tells rows of one time apart."""
    if options.asset is not None:
        return named(sheet, "asset", options.asset)[0]
    others = [column for column in range(len(sheet.labels)) if column not in time]
    for column in _vocabulary.best(sheet.labels, others, "asset"):
        cells = [str(cell).removesuffix(".0") for cell in sample(sheet, column)]
        # A fraction shows the prices of a ticker such as COIN.
        is_priced = any(_numbers.is_number(cell) and not cell.isdecimal() for cell in cells)
        if not is_priced and (cells or sheet.cells[column].count()):
            return column
    texts = [column for column in others if not holds_numbers(sheet, column)]
    if not (time and texts):
        return None
    keys: pd.DataFrame = sheet.cells[time + texts].dropna(subset=time)
    repeats = keys.duplicated(time).sum()
    left = {column: keys.duplicated([*time, column]).sum() for column in texts}
    return next((column for column in texts if left[column] == min(left.values()) < repeats / 2), None)
