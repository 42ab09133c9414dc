"""The way from a source to a `MarketData`."""

import warnings
from collections.abc import Sequence
from typing import Any

from sekai.finance._data._market_data import MarketData
from sekai.finance._data.reading import _cautions, _layouts, _panels, _quotes, _sources
from sekai.finance._data.reading._sheet import NoTable, ReadOptions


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
) -> MarketData:
    """Read a history of prices, and of volumes where there are any.

    A table may hold a column for each asset, one asset's bars, a row for each time and asset, or fields and
    tickers in two header rows. Where it can be read in two ways, a ValueError names the argument to give.
    Rows times assets may be at most 250,000,000.

    Args:
        source: a CSV or TSV (compressed or not), Parquet or xlsx file, as a path or an open file; a folder
            or a list of those, joined on time; or a DataFrame.
        price: the column of prices, or several that each hold an asset. By default the adjusted close, or
            else the close.
        time: the column of times, or a date column and a time-of-day column.
        asset: the column of tickers.
        names: a name for every column, in place of the header or for a file that has none.
        dayfirst: whether 01/02/2024 is in February.
        decimal: the decimal mark, `"."` or `","`.
        encoding: of text files.
    """
    options = ReadOptions.checked(price, time, asset, names, dayfirst, decimal, encoding)
    panels = []
    notes: list[str] = []
    for part in _sources.parts(source, options):
        try:
            sheet = part.load()
            layout = _layouts.find(sheet, options, part.name)
            if part.needs_times and not layout.times:
                raise NoTable("found no column of dates to join on; name it with time=")
            panels.append(_panels.build(_quotes.collect(sheet, layout, options), part.title))
            notes.extend(_cautions.about_text(part.title, layout.unread))
        except ValueError as error:
            if not (isinstance(error, NoTable) and part.may_be_stray):
                raise _sources.explained(error, part.title, options) from error
            if part.warn_if_stray:
                notes.append(f"left out {part.title}: {error}")
    if not panels:
        raise ValueError("; ".join([f"found no table of dated prices in {source}", *notes[:3]]))

    joined = _panels.join(panels)
    panel = _panels.trim(joined)
    for note in [*notes, *_cautions.about(panel, joined.assets)]:
        warnings.warn(note, stacklevel=2)
    fields = {} if panel.volumes is None else {"volume": panel.volumes}
    return MarketData(panel.prices, fields=fields, timestamps=panel.times, assets=panel.assets)
