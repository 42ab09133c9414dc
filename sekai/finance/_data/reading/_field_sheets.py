"""The fields of a workbook that has a sheet for each."""

from functools import cache

import numpy as np
import pandas as pd

from sekai.finance._data.reading import _fields, _layouts, _quotes
from sekai.finance._data.reading._panels import Panel
from sekai.finance._data.reading._sheet import ReadOptions
from sekai.finance._data.reading._sources import SheetSource


def with_fields(panel: Panel, part: SheetSource, options: ReadOptions, notes: list[str]) -> Panel:
    """`panel`, which is that of `part`, with any open, high and low that are asked for from other sheets."""
    sheets, price, name = part.field_sheets, part.price_sheet, part.name
    labels, fields = list(sheets), dict(panel.fields)

    @cache
    def values_at(place: int) -> np.ndarray:
        try:
            sheet = sheets[labels[place]]()
            other = _quotes.collect(sheet, _layouts.find(sheet, options, name), options, panel.title)
        except ValueError as error:
            raise ValueError(f"sheet {labels[place]!r}: {error}") from error
        table = pd.DataFrame(other.prices, other.times, other.assets)
        return table.reindex(index=panel.times, columns=panel.assets).to_numpy()

    for field in options.fields:
        if field in _fields.BAR_PRICES and (source := _fields.find(field, labels, price)):
            values = _fields.on_the_scale_of(panel.prices, source, values_at)
            fields[field] = np.where(np.isnan(panel.prices), np.nan, values)
            notes.extend(filter(None, [_fields.doubt(field, source, labels, price)]))
    return panel._replace(fields=fields)
