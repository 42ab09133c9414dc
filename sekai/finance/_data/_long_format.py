"""A frame with a row for each time and asset, turned into tables with a column for each asset."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from sekai.finance._data import _alignment, _tables, _timestamps
from sekai.utils import _checks


def widen(
    frame: pd.DataFrame, time: str, asset: str, price: str, fields: Iterable[str]
) -> tuple[np.ndarray, list[Any], dict[str, np.ndarray | pd.DataFrame]]:
    """The sorted bars `(T,)`, the `N` sorted assets, and the tables. A field may have rows between bars."""
    if not isinstance(fields, Iterable):
        raise ValueError(f"fields must be a list of column names, got {fields!r}")
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"frame must be a DataFrame, got {type(frame).__name__}")
    if frame.empty:
        raise ValueError("frame has no rows")
    times, rows = np.unique(
        _timestamps.as_times(f"column {time!r}", _column(frame, time)), return_inverse=True
    )
    columns, assets = pd.factorize(_column(frame, asset).to_numpy(), sort=True)
    if (columns < 0).any():
        raise ValueError(f"column {asset!r} must have no missing value, got one in row {columns.argmin()}")
    repeated = pd.Index(rows * len(assets) + columns).duplicated()
    if repeated.any():
        row = repeated.argmax()
        raise ValueError(f"frame has duplicate rows for {str(assets[columns[row]])!r} at {times[rows[row]]}")
    _checks.elements("times by assets", len(times), len(assets))
    tables = {}
    for name in (price, *([fields] if isinstance(fields, str) else fields)):
        table = tables[str(name)] = np.full((len(times), len(assets)), np.nan)
        table[rows, columns] = _tables.as_numbers("frame", _column(frame, name))
    if (stamps := _alignment.bar_stamps(times, tables[str(price)])) is not None:
        times = _timestamps.as_times(time, pd.Index(np.unique(stamps)))
        tables = _alignment.by_stamp(tables, stamps)
    prices = tables.pop(str(price))
    is_bar = _alignment.are_bars(times, prices, tables)
    frames = {name: pd.DataFrame(table, times) for name, table in tables.items()}
    bars = times if is_bar.all() else _timestamps.as_times(time, pd.Index(times[is_bar]))
    return bars, list(assets), {str(price): prices[is_bar]} | frames


def _column(frame: pd.DataFrame, name: Any) -> pd.Series:
    """The column, or else the level of the index, called `name`."""
    labels = list(frame.columns)
    if labels.count(name) > 1:
        raise ValueError(f"frame has more than one column {name!r}")
    if name in labels:
        return frame[name]
    if name is not None and name in frame.index.names:
        return frame.index.get_level_values(name).to_series()
    raise ValueError(f"frame has no column {name!r}; it has {labels!r:.200}")
