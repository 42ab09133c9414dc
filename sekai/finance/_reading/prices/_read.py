"""The way from a source to a `MarketData`."""

import codecs
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from sekai.finance._data import _gaps
from sekai.finance._data._market_data import MarketData
from sekai.finance._data._timestamps import as_times
from sekai.finance._reading.prices import _fields, _panels, _sources
from sekai.finance._reading.prices._sheet import ReadOptions
from sekai.utils import _checks
from sekai.utils._warnings import warn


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
    if not (panels := list(_sources.panels(source, options))):
        raise ValueError("; ".join([f"found no table of dated prices in {source!s:.200}", *notes[:3]]))
    panel = _panels.trim(_panels.on_shared_bars(_panels.join(panels)), notes)
    for name in wanted:
        if name != "close":
            _require_field(panel, name, f"{panels[0].title} has the columns {panels[0].columns}", notes)
    for note in [*notes, *_panels.about_jumps(panel)]:
        warn(note)
    times, prices, tables = panel.times, panel.prices, panel.fields
    if not panel.is_bar.all():  # MarketData puts the fields' other rows on the bars, given their times
        own_rows = {name: pd.DataFrame(tables[name], times) for name in options.fields}
        tables = {name: table[panel.is_bar] for name, table in tables.items()} | own_rows
        times, prices = times[panel.is_bar], prices[panel.is_bar]
    times = as_times("times", pd.Index(times))  # whole days, if all fall on midnight
    _gaps.warn_of_gaps(prices, times, panel.assets, of_any_length=True)
    with _gaps.already_reported():
        return MarketData(prices, fields=tables, timestamps=times, assets=panel.assets)


def _field_names(fields: Any) -> list[str]:
    """The usual fields in lower case, however they were asked for, and any others as given."""
    usual = (*_fields.BAR_PRICES, "close", "volume")
    names = (name.lower() if name.lower() in usual else name for name in _checks.names("fields", fields))
    return list(dict.fromkeys(names))


def _require_field(panel: _panels.Panel, name: str, columns: str, notes: list[str]) -> None:
    """Refuse a field that no asset has, and note the assets that lack one that others have."""
    if name not in panel.fields or (lacking := np.isnan(panel.fields[name]).all(axis=0)).all():
        raise ValueError(f"fields= asks for {name!r}, but no asset has any; {columns}")
    if lacking.any():
        assets = [repr(asset) for asset, lacks in zip(panel.assets, lacking, strict=True) if lacks]
        notes.append(f"found no {name!r} for {_gaps.some(assets)}, which is left as NaN")
