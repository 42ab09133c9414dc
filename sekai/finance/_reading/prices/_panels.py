"""Grids of times by assets: collected from a sheet's checked rows, joined on time, and trimmed."""

import unicodedata
from typing import NamedTuple

import numpy as np
import pandas as pd

from sekai.finance._data._alignment import bar_stamps, by_stamp
from sekai.finance._data._gaps import some
from sekai.finance._data._timestamps import shown
from sekai.finance._reading.prices import _calendar, _columns, _fields, _numbers, _times, _vocabulary
from sekai.finance._reading.prices._layouts import Layout
from sekai.finance._reading.prices._sheet import NoTable, ReadOptions, Sheet, refuse_beyond_limit

_JUMP = 50  # a hundredfold, with room for the price's own move


class Panel(NamedTuple):
    title: str
    columns: str  # the labels of its table, for an error
    times: np.ndarray  # (T,), increasing
    is_bar: np.ndarray  # (T,); false where only a field has a value
    assets: list[str]
    tables: dict[str, np.ndarray]  # each (T, N); "close" is the price


def collect(sheet: Sheet, layout: Layout, options: ReadOptions, title: str) -> Panel:
    """Rows that repeat each other count once, and rows that contradict each other are refused."""
    steps = np.arange(len(sheet.cells))
    times = _times.read(sheet, layout.times, options.dayfirst) if layout.times else _times.Times(steps, steps)
    if (undated := pd.isna(times.local)[times.codes]).any():
        _refuse_undated_prices(sheet, layout, undated)
        sheet.cells, times = sheet.cells[~undated], times._replace(codes=times.codes[~undated])
    prices, priced = _prices(sheet, layout, options)
    if not (kept := priced | _fields.rows_with_any(sheet, options)).all():
        sheet.cells, prices, priced = sheet.cells[kept], prices[kept], priced[kept]
        times = times._replace(codes=times.codes[kept])
    columns, assets = pd.factorize(np.array([series.name for series in layout.series], object))
    owners = np.zeros(len(prices), int)  # each row's position among the tickers
    if layout.asset is not None:
        assets, owners = _tickers(sheet, layout.asset)
    axis, rows = _times.axis(sheet, times, owners) if layout.times else (steps[: len(prices)],) * 2
    refuse_beyond_limit(len(axis), len(assets))

    def grid(values: np.ndarray, kind: str) -> np.ndarray:
        if layout.asset is None and values.shape == (len(axis), len(assets)):
            return values if (np.diff(rows) > 0).all() else values[np.argsort(rows)]
        places, known = (rows * len(assets) + owners)[:, None] + columns, ~np.isnan(values)
        cells = np.full(len(axis) * len(assets), np.nan)
        cells[places[known]] = values[known]
        if not (overwritten := known & (cells[places] != values)).any():
            return cells.reshape(len(axis), len(assets))
        row, series = np.argwhere(overwritten)[0]
        other = np.argwhere(known & (places == places[row, series]) & (values != values[row, series]))[0, 0]
        name, line = assets[owners[row] + columns[series]], sheet.cells.index[other]
        if other == row:
            raise ValueError(f"two columns share the name {name!r} but differ in row {line}; give names=")
        what = f"but row {line} is a duplicate with another {kind} for {name!r} at {shown(axis[rows[row]])}"
        advice = "; if a column tells assets apart, name it with asset=" if layout.asset is None else ""
        raise sheet.fault(layout.series[series].price, row, what + advice)

    keys = np.stack([rows, owners])
    is_bar = np.bincount(rows[priced], minlength=len(axis)) > 0
    tables = {"close": grid(prices, "price")}
    found = []  # the fields of each series
    for series, own_prices in zip(layout.series, prices.T, strict=True):
        tickers = [series.name] if layout.asset is None else list(assets)
        volume = _fields.volume(sheet, series, own_prices, keys, tickers)
        found.append({"volume": volume} | _fields.read(sheet, series, own_prices, options))
    absent = np.full(len(prices), np.nan)
    for name in ("volume", *options.fields):
        if any(name in fields and not np.isnan(fields[name]).all() for fields in found):
            tables[name] = grid(np.array([fields.get(name, absent) for fields in found]).T, name)
    return Panel(title, _columns.listed(sheet), axis, is_bar, list(assets), tables)


def _prices(sheet: Sheet, layout: Layout, options: ReadOptions) -> tuple[np.ndarray, np.ndarray]:
    """`(rows, series)`, positive or NaN, and the rows that have a price or a mark in place of one."""
    if not layout.has_prices:
        return np.full((len(sheet.cells), 1), np.nan), np.zeros(len(sheet.cells), bool)
    columns = [series.price for series in layout.series]
    prices = _numbers.table(sheet, columns)
    priced = ~np.isnan(prices).all(axis=1)
    prices = _numbers.as_prices(sheet, columns, prices, options.nonpositive)
    if np.isnan(prices).all():
        raise NoTable(f"{sheet.title(columns[0])} has no prices")
    for column, values in zip(columns, prices.T, strict=True):
        # An index of total returns is a price, and far above any return in percent.
        if not options.price and _vocabulary.RETURNS.search(sheet.labels[column]) and (values < 10).any():
            sheet.notes.append(f"{sheet.title(column)} seems to hold returns; confirm prices with price=")
    return prices, priced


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


def _tickers(sheet: Sheet, column: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted names, each as it is most often spelled, and every row's position among them."""
    codes, distinct = pd.factorize(sheet.cells[column], use_na_sentinel=False)
    names = pd.Series(["" if pd.isna(cell) else _name(cell) for cell in distinct], dtype=object)
    sheet.refuse([column], (names == "").to_numpy()[codes], "where a ticker is needed")
    uses = pd.Series(np.bincount(codes)).groupby(names).transform("sum")
    usual = uses.groupby(names.str.casefold()).transform("idxmax")
    assets, positions = np.unique(names[usual].to_numpy(), return_inverse=True)
    return assets, positions[codes]


def _name(cell: object) -> str:
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return unicodedata.normalize("NFKC", text).replace("\0", "").strip()


def join(panels: list[Panel]) -> Panel:
    """Over all their times and assets. Two that share an asset must agree where both have it."""
    if len(panels) == 1:
        return panels[0]
    if len({panel.times.dtype.kind == "M" for panel in panels}) > 1:
        undated = next(panel for panel in panels if panel.times.dtype.kind != "M")
        raise ValueError(f"{undated.title} has numbers for times, which cannot be joined with dates")
    times = np.unique(np.concatenate([panel.times for panel in panels]))
    assets = list(dict.fromkeys(name for panel in panels for name in panel.assets))
    refuse_beyond_limit(len(times), len(assets))
    position = {name: index for index, name in enumerate(assets)}
    names = dict.fromkeys(name for panel in panels for name in panel.tables)
    tables = {name: np.full((len(times), len(assets)), np.nan) for name in names}
    for panel in panels:
        block = np.ix_(np.searchsorted(times, panel.times), np.array([position[n] for n in panel.assets]))
        for name, values in panel.tables.items():
            if (conflicts := np.abs(tables[name][block] - values) > 0).any():
                row, column = np.argwhere(conflicts)[0]
                what = f"{panel.assets[column]!r} at {shown(panel.times[row])}"
                raise ValueError(f"{panel.title}: {what} is a conflicting duplicate of an earlier table's")
            tables[name][block] = np.fmax(tables[name][block], values)
    is_bar = np.isin(times, np.concatenate([panel.times[panel.is_bar] for panel in panels]))
    return Panel("the source", "", times, is_bar, assets, tables)


def on_shared_bars(panel: Panel) -> Panel:
    """With one row for each bar that the assets stamp a moment apart."""
    if (stamps := bar_stamps(panel.times, panel.tables["close"])) is None:
        return panel
    times = np.unique(stamps)
    is_bar = np.isin(times, stamps[panel.is_bar])
    return panel._replace(times=times, is_bar=is_bar, tables=by_stamp(panel.tables, stamps))


def trim(panel: Panel, notes: list[str]) -> Panel:
    """Without assets that have no price."""
    if (rows := panel.is_bar.sum()) < 2:
        raise ValueError(f"{panel.title}: a history needs at least 2 rows with prices, but it has {rows}")
    if (kept := ~np.isnan(panel.tables["close"]).all(axis=0)).all():
        return panel
    assets = np.array(panel.assets, object)
    notes.append(f"left out assets that have no price at all: {some(sorted(map(repr, assets[~kept])))}")
    tables = {name: table[:, kept] for name, table in panel.tables.items()}
    return panel._replace(assets=list(assets[kept]), tables=tables)


def about_jumps(panel: Panel) -> list[str]:
    """One message, or none."""
    jumps, prices = [], panel.tables["close"]
    for column in np.flatnonzero(np.nanmax(prices, axis=0) / _JUMP >= np.nanmin(prices, axis=0)):
        rows = np.flatnonzero(~np.isnan(prices[:, column]))
        known = prices[rows, column]
        for at in np.flatnonzero((known[1:] / _JUMP >= known[:-1]) | (known[:-1] / _JUMP >= known[1:]))[:1]:
            when = shown(panel.times[rows[at + 1]])
            jumps.append(f"{panel.assets[column]!r} ({known[at]:g} to {known[at + 1]:g} at {when})")
    message = f"there is a jump of about a hundredfold or more in {some(jumps)}; look for a change of unit"
    return [message] if jumps else []
