"""The checked times, tickers, prices and volumes in a sheet's rows."""

import unicodedata
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from sekai.finance._data.reading import _calendar, _layouts, _numbers, _times, _vocabulary
from sekai.finance._data.reading._layouts import Layout
from sekai.finance._data.reading._sheet import NoTable, ReadOptions, Sheet


class PriceRows(NamedTuple):
    """Row `i` of `sheet` is at `times[rows[i]]`; with a column of tickers, it is `assets[columns[i]]`."""

    sheet: Sheet
    layout: Layout
    times: np.ndarray  # sorted and distinct
    assets: list[str]
    rows: np.ndarray
    columns: np.ndarray | None
    prices: np.ndarray  # (sheet's rows, series)
    volumes: np.ndarray | None


def collect(sheet: Sheet, layout: Layout, options: ReadOptions) -> PriceRows:
    steps = np.arange(len(sheet.cells))
    times = _times.read(sheet, layout.times, options.dayfirst) if layout.times else None
    times = times or _times.Times(steps, steps, None)
    undated = pd.isna(times.local)[times.codes]
    if undated.any():
        _refuse_undated_prices(sheet, layout, undated)
        sheet, times = (
            replace(sheet, cells=sheet.cells[~undated]),
            times._replace(codes=times.codes[~undated]),
        )

    price_columns = [series.price for series in layout.series]
    prices = _table(sheet, price_columns)
    _layouts.refuse_bars(sheet, layout, prices)
    advice = "but a price must be positive and finite (price= chooses another column)"
    _refuse(sheet, price_columns, (prices <= 0) | (prices == np.inf), advice)
    priced = ~np.isnan(prices).all(axis=1)
    if not priced.any():
        raise NoTable(f"{sheet.title(price_columns[0])} has no prices")

    volumes = None
    volume_columns = [series.volume for series in layout.series]
    if any(column is not None for column in volume_columns):
        volumes = _table(sheet, volume_columns)
        _refuse(sheet, volume_columns, (volumes < 0) | (volumes == np.inf), "which cannot be a volume")
    if not priced.all():
        sheet, times = replace(sheet, cells=sheet.cells[priced]), times._replace(codes=times.codes[priced])
        prices, volumes = prices[priced], None if volumes is None else volumes[priced]

    assets, columns = [series.name for series in layout.series], None
    if layout.asset is not None:
        assets, columns = _tickers(sheet, layout.asset)
    axis, rows = _axis(times, columns) if layout.times else (steps[: len(prices)],) * 2
    return PriceRows(sheet, layout, axis, assets, rows, columns, prices, volumes)


def _table(sheet: Sheet, columns: list[int] | list[int | None]) -> np.ndarray:
    if all(column is not None and sheet.is_numeric[column] for column in columns):
        return sheet.cells[columns].to_numpy(np.float64, na_value=np.nan)
    table = np.empty((len(sheet.cells), len(columns)), order="F")
    for position, column in enumerate(columns):
        table[:, position] = np.nan if column is None else _numbers.read(sheet, column)
    return table


def _refuse(sheet: Sheet, columns: list[int] | list[int | None], bad: np.ndarray, what: str) -> None:
    if bad.any():
        row, position = np.unravel_index(bad.argmax(), bad.shape)
        raise sheet.fault(columns[position] or 0, int(row), what)


def _refuse_undated_prices(sheet: Sheet, layout: Layout, undated: np.ndarray) -> None:
    """Notes and a footer may go. A price whose time cannot be read may not."""
    time, prices = layout.times[0], [series.price for series in layout.series]
    footer = len(undated) - int(undated[::-1].argmin())
    positions = np.flatnonzero(undated)
    cells = sheet.cells.iloc[positions]
    written = cells.notna().any(axis=1).to_numpy()
    for position, row in zip(positions[written], cells[written].to_numpy(object), strict=True):
        texts = ["" if pd.isna(cell) else str(cell).strip() for cell in row[: len(sheet.labels)]]
        if any(_vocabulary.role(text) in _vocabulary.TIMES for text in texts) and not sheet.tickers:
            labels = [_vocabulary.plain(label) for label in sheet.labels]
            if list(map(_vocabulary.plain, texts)) == labels:
                continue
            if position < footer:
                raise sheet.fault(time, position, "which begins another table; give each its own file")
        is_summary = position >= footer and any(text[:1].isalpha() for text in (texts[time], texts[0]))
        is_summary = is_summary and not _calendar.is_written_date(texts[time])
        if is_summary and layout.asset == 0 and not texts[time][:1].isalpha():
            is_summary = (sheet.cells[0] == row[0]).sum() == 1
        if not is_summary and any(_numbers.is_number(texts[column]) for column in prices):
            if len(layout.times) == 2 and _calendar.is_written_date(texts[time]):
                time = time if _calendar.clock(texts[layout.times[1]]) else layout.times[1]
            raise sheet.fault(time, position, "which is not a date or time (see time= and dayfirst=)")


def _tickers(sheet: Sheet, column: int) -> tuple[list[str], np.ndarray]:
    """The sorted names, each as it is most often spelled, and every row's position among them."""
    codes, distinct = pd.factorize(sheet.cells[column], use_na_sentinel=False)
    names = ["" if pd.isna(cell) else _name(cell) for cell in distinct]
    if "" in names:
        raise sheet.fault(column, int((codes == names.index("")).argmax()), "where a ticker is needed")
    uses: Counter[str] = Counter()
    for name, count in zip(names, np.bincount(codes), strict=True):
        uses[name] += count
    spelling = {name.casefold(): name for name, _ in reversed(uses.most_common())}
    assets = sorted(spelling.values())
    position = {name.casefold(): index for index, name in enumerate(assets)}
    return assets, np.array([position[name.casefold()] for name in names])[codes]


def _name(cell: object) -> str:
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return unicodedata.normalize("NFKC", text).replace("\0", "").strip()


def _axis(times: _times.Times, columns: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Times with a zone become local dates if no asset has two on one day, and otherwise UTC."""
    stamps = times.local
    if times.utc is not None:
        days = stamps.astype("datetime64[D]")
        rows = pd.DataFrame({"day": days[times.codes], "at": stamps[times.codes]})
        rows["asset"] = 0 if columns is None else columns
        is_daily = not rows.drop_duplicates().duplicated(["day", "asset"]).any()
        stamps = days if is_daily and len(np.unique(rows["day"])) > 1 else times.utc
        stamps = days if (times.local[times.codes] == days[times.codes]).all() else stamps
    used = np.zeros(len(stamps), bool)
    used[times.codes] = True
    axis = np.unique(stamps[used])
    return axis, np.searchsorted(axis, stamps)[times.codes]
