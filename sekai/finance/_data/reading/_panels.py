"""Grids of times by assets: joined on time, trimmed, and searched for jumps."""

from typing import NamedTuple

import numpy as np

from sekai.finance._data._gaps import some
from sekai.finance._data._timestamps import shown
from sekai.finance._data.reading import _sheet

_JUMP = 50  # a hundredfold, with room for the price's own move


class Panel(NamedTuple):
    title: str
    columns: str  # the labels of its table, for an error
    times: np.ndarray  # (T,), increasing
    is_bar: np.ndarray  # (T,); false where only a field has a value
    assets: list[str]
    prices: np.ndarray  # (T, N)
    fields: dict[str, np.ndarray]  # each (T, N)


def join(panels: list[Panel]) -> Panel:
    """Over all their times and assets. Two that share an asset must agree where both have it."""
    if len(panels) == 1:
        return panels[0]
    if len({panel.times.dtype.kind == "M" for panel in panels}) > 1:
        undated = next(panel for panel in panels if panel.times.dtype.kind != "M")
        raise ValueError(f"{undated.title} has numbers for times, which cannot be joined with dates")
    times = np.unique(np.concatenate([panel.times for panel in panels]))
    assets = list(dict.fromkeys(name for panel in panels for name in panel.assets))
    _sheet.refuse_beyond_limit(len(times), len(assets))
    position = {name: index for index, name in enumerate(assets)}
    prices = np.full((len(times), len(assets)), np.nan)
    names = dict.fromkeys(name for panel in panels for name in panel.fields)
    fields = {name: prices.copy() for name in names}
    for panel in panels:
        block = np.ix_(np.searchsorted(times, panel.times), np.array([position[n] for n in panel.assets]))
        for grid, values in [(prices, panel.prices), *((fields[n], panel.fields[n]) for n in panel.fields)]:
            if (conflicts := np.abs(grid[block] - values) > 0).any():
                row, column = np.argwhere(conflicts)[0]
                what = f"{panel.assets[column]!r} at {shown(panel.times[row])}"
                raise ValueError(f"{panel.title}: {what} is a conflicting duplicate of an earlier table's")
            grid[block] = np.fmax(grid[block], values)
    is_bar = np.isin(times, np.concatenate([panel.times[panel.is_bar] for panel in panels]))
    return Panel("the source", "", times, is_bar, assets, prices, fields)


def trim(panel: Panel, notes: list[str]) -> Panel:
    """Without assets that have no price."""
    if (rows := panel.is_bar.sum()) < 2:
        raise ValueError(f"{panel.title}: a history needs at least 2 rows with prices, but it has {rows}")
    if (kept := ~np.isnan(panel.prices).all(axis=0)).all():
        return panel
    assets = np.array(panel.assets, object)
    notes.append(f"left out assets that have no price at all: {some(sorted(map(repr, assets[~kept])))}")
    fields = {name: table[:, kept] for name, table in panel.fields.items()}
    return panel._replace(assets=list(assets[kept]), prices=panel.prices[:, kept], fields=fields)


def in_days(times: np.ndarray) -> np.ndarray:
    """Whole days, for times that all fall on midnight."""
    return days if times.dtype.kind == "M" and ((days := times.astype("M8[D]")) == times).all() else times


def about_jumps(panel: Panel) -> list[str]:
    """One message, or none."""
    jumps = []
    for column in np.flatnonzero(np.nanmax(panel.prices, axis=0) / _JUMP >= np.nanmin(panel.prices, axis=0)):
        rows = np.flatnonzero(~np.isnan(panel.prices[:, column]))
        known = panel.prices[rows, column]
        for at in np.flatnonzero((known[1:] / _JUMP >= known[:-1]) | (known[:-1] / _JUMP >= known[1:]))[:1]:
            when = shown(panel.times[rows[at + 1]])
            jumps.append(f"{panel.assets[column]!r} ({known[at]:g} to {known[at + 1]:g} at {when})")
    message = f"there is a jump of about a hundredfold or more in {some(jumps)}; look for a change of unit"
    return [message] if jumps else []
