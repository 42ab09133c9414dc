"""`read_prices`: a panel for each file, worksheet or DataFrame of a source, joined into a `MarketData`."""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from json import JSONDecodeError
from typing import Any

import numpy as np
import pandas as pd

from sekai.finance._data import _gaps
from sekai.finance._data._market_data import MarketData
from sekai.finance._data._timestamps import as_times
from sekai.finance._reading import files
from sekai.finance._reading.order_flow import layouts as order_flow
from sekai.finance._reading.prices import _delimited, _fields, _frames, _layouts, _panels, _vocabulary
from sekai.finance._reading.prices._panels import Panel
from sekai.finance._reading.prices._sheet import NoTable, ReadOptions, Sheet
from sekai.utils import _checks
from sekai.utils._warnings import warn

_PARTITION = re.compile(r"(?i)\b(?:symbol|ticker|asset)=([^/\\]+)[/\\]")  # the folder of one asset's rows


def read_prices(
    source: Any,
    *,
    price: str | Sequence[str] | None = None,
    time: str | Sequence[str] | None = None,
    asset: str | None = None,
    names: Sequence[str] | None = None,
    dayfirst: bool | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
    nonpositive: str = "raise",
    fields: str | Sequence[str] | None = None,
) -> MarketData:
    """Read a history of prices, and of volumes where there are any.

    A table may hold a column for each asset, one asset's bars, a row for each time and asset, or fields and
    tickers in two header rows. Where it can be read in two ways, a ValueError names the argument to give.
    Rows times assets may be at most 250,000,000.

    Args:
        source: CSV, TSV, JSON records or lines, Parquet, Feather, xlsx or Databento's DBN. A path, an open
            file, a folder, an archive, a DataFrame, or a list of those, which are joined on time.
        price: the column of prices, or several that each hold an asset. By default the adjusted close, or
            else the close.
        time: the column of times, or a date column and a time-of-day column.
        asset: the column of tickers.
        names: a name for every column, in place of the header or for a file that has none.
        dayfirst: whether 01/02/2024 is in February.
        decimal: the decimal mark, `"."` or `","`.
        encoding: of text files.
        nonpositive: a zero or negative price is an error (`"raise"`) or no price (`"missing"`). With `"abs"`
            a minus sign is dropped, and zero is no price.
        fields: further fields to read. `"open"`, `"high"` and `"low"` are found under any usual name, and
            are adjusted as the price is. Any other name is that of a column, which is read as written.
    """
    if not isinstance(asset, str | None):
        raise ValueError(f"asset must be the name of a column, got {asset!r}")
    if len(time_columns := _checks.names("time", time)) > 2:
        raise ValueError(f"time must name one column, or a date and a time of day, got {time!r}")
    try:
        codecs.lookup(encoding)
    except (LookupError, TypeError):
        raise ValueError(f"encoding= must name an encoding such as 'cp1252', got {encoding!r}") from None
    wanted = _field_names(fields)
    notes: list[str] = []
    options = ReadOptions(
        _checks.names("price", price),
        time_columns,
        asset,
        _checks.names("names", names),
        None if dayfirst is None else _checks.flag("dayfirst", dayfirst),
        None if decimal is None else _checks.choice("decimal", decimal, (".", ",")),
        encoding,
        _checks.choice("nonpositive", nonpositive, ("raise", "abs", "missing")),
        tuple(name for name in wanted if name not in ("close", "volume")),  # which are read anyway
        notes,
    )
    if not (panels := list(_panels_in(source, options))):
        raise ValueError("; ".join([f"found no table of dated prices in {source!s:.200}", *notes[:3]]))
    panel = _panels.trim(_panels.on_shared_bars(_panels.join(panels)), notes)
    for name in wanted:
        _require_field(panel, name, f"{panels[0].title} has the columns {panels[0].columns}", notes)
    for note in [*notes, *_panels.about_jumps(panel)]:
        warn(note)
    tables = panel.tables
    if not panel.is_bar.all():  # MarketData puts the fields' other rows on the bars, given their times
        own_rows = {name: pd.DataFrame(tables[name], panel.times) for name in options.fields}
        tables = {name: table[panel.is_bar] for name, table in tables.items()} | own_rows
    times = as_times("times", pd.Index(panel.times[panel.is_bar]))  # whole days, if all fall on midnight
    _gaps.warn_of_gaps(tables["close"], times, panel.assets, of_any_length=True)
    with _gaps.already_reported():
        return MarketData(fields=tables, timestamps=times, assets=panel.assets)


def _field_names(fields: Any) -> list[str]:
    """The usual fields in lower case, however they were asked for, and any others as given."""
    usual = (*_fields.BAR_PRICES, "close", "volume")
    names = (name.lower() if name.lower() in usual else name for name in _checks.names("fields", fields))
    return list(dict.fromkeys(names))


def _require_field(panel: Panel, name: str, columns: str, notes: list[str]) -> None:
    """Refuse a field that no asset has, and note the assets that lack one that others have."""
    if name not in panel.tables or (lacking := np.isnan(panel.tables[name]).all(axis=0)).all():
        raise ValueError(f"fields= asks for {name!r}, but no asset has any; {columns}")
    if lacking.any():
        assets = [repr(asset) for asset, lacks in zip(panel.assets, lacking, strict=True) if lacks]
        notes.append(f"found no {name!r} for {_gaps.some(assets)}, which is left as NaN")


def _panels_in(source: Any, options: ReadOptions) -> Iterator[Panel]:
    """A file without dated prices is refused if it was named, and else left out."""
    found = list(files.find(source))
    for position, item in enumerate(found):
        own = options._replace(name=f"asset_{position}", is_joined=len(found) > 1)
        if isinstance(item, pd.DataFrame):
            yield _panel("the DataFrame", partial(_frames.from_frame, item), own)
            continue
        name = partition[1] if (partition := _PARTITION.search(item.title)) else item.stem
        own = own._replace(name=name or own.name, is_joined=own.is_joined or not item.was_named)
        read = _delimited.read if item.is_text else _frames.read
        try:
            if item.kind == files.XLSX:
                yield from _of_workbook(item, own)
            else:
                yield _panel(item.title, partial(read, item), own)
        except NoTable as error:
            if item.was_named:
                raise
            if not item.may_be_notes:
                options.notes.append(f"left out {error}")


def _panel(title: str, load: Callable[[ReadOptions], Sheet], options: ReadOptions) -> Panel:
    """Its errors and notes begin with `title`."""
    try:
        sheet = load(options)
        if (kind := order_flow.of_header(sheet.labels)[0]) in (order_flow.MBO, order_flow.UPDATES):
            raise NoTable(f"it holds {kind}, which read_book reads")
        panel = _panels.collect(sheet, _layouts.find(sheet, options), options, title)
    except files.DamagedFile:
        raise
    except UnicodeError as error:
        advice = "give its encoding=, like 'cp1252' or 'utf-16'"
        raise ValueError(f"{title} is not {options.encoding} text ({error}); {advice}") from error
    except JSONDecodeError as error:
        raise ValueError(f"{title} is not valid JSON: {error}") from error
    except ValueError as error:
        fault = NoTable if isinstance(error, NoTable) else ValueError
        raise fault(f"{title}: {str(error).strip()}") from error
    options.notes.extend(f"{title}: {note}" for note in dict.fromkeys(sheet.notes))
    return panel


def _of_workbook(file: files.File, options: ReadOptions) -> Iterator[Panel]:
    """Its sheets are joined like files, unless it has a sheet for each field."""
    grids = _frames.worksheets(file)

    def panel(label: str, options: ReadOptions) -> Panel:
        return _panel(f"{file.title}, sheet {label!r}", partial(_frames.from_grid, grids[label]), options)

    by_role = ([label for label in grids if _vocabulary.role(label) == role] for role in _vocabulary.PRICES)
    labels = next(filter(None, by_role), list(grids))
    if len(labels) != 1:
        for label in labels:
            with suppress(NoTable):
                yield panel(label, options._replace(name=label, is_joined=True))
    elif len(needed := _fields.labels_needed(list(grids), labels[0], options)) == 1:
        yield panel(labels[0], options)
    else:  # side by side, the sheets are a table with a header of fields and tickers
        parts = {label: panel(label, options) for label in needed}
        tables = {label: pd.DataFrame(p.tables["close"], p.times, p.assets) for label, p in parts.items()}
        frame = pd.concat(tables, axis=1, sort=True)
        plain = options._replace(price=(labels[0],), time=(), asset=None, names=())
        yield _panel(file.title, partial(_frames.from_frame, frame), plain)
