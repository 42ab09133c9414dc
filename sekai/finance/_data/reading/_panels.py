"""Prices put on a grid of times by assets, and grids joined on time."""

from typing import NamedTuple

import numpy as np

from sekai.finance._data.reading import _sheet
from sekai.finance._data.reading._quotes import PriceRows


class Panel(NamedTuple):
    title: str
    times: np.ndarray  # (T,), increasing
    assets: list[str]
    prices: np.ndarray  # (T, N)
    volumes: np.ndarray | None


def build(quotes: PriceRows, title: str) -> Panel:
    """Rows that repeat each other count once, and rows that contradict each other are refused."""
    assets = list(dict.fromkeys(quotes.assets))
    _sheet.refuse_beyond_limit(len(quotes.times), len(assets))
    prices = _grid(quotes, assets, quotes.prices, "price")
    volumes = None if quotes.volumes is None else _grid(quotes, assets, quotes.volumes, "volume")
    return Panel(title, quotes.times, assets, prices, volumes)


def _grid(quotes: PriceRows, assets: list[str], values: np.ndarray, field: str) -> np.ndarray:
    shape = (len(quotes.times), len(assets))
    if quotes.columns is None and values.shape == shape:
        return values if (np.diff(quotes.rows) > 0).all() else values[np.argsort(quotes.rows)]
    position = {name: index for index, name in enumerate(assets)}
    columns = (
        [[position[name] for name in quotes.assets]] if quotes.columns is None else quotes.columns[:, None]
    )
    known = ~np.isnan(values)
    places = quotes.rows[:, None] * len(assets) + columns
    grid = np.full(shape[0] * shape[1], np.nan)
    if known.all():
        grid[places] = values
    else:
        grid[places[known]] = values[known]
    overwritten = known & (grid[places] != values)
    if overwritten.any():
        row, series = np.argwhere(overwritten)[0]
        other = np.argwhere(known & (places == places[row, series]) & (values != values[row, series]))[0, 0]
        if other == row:
            raise ValueError(
                f"two columns share the name {quotes.assets[series]!r} but differ in row "
                f"{quotes.sheet.cells.index[row]}; tell them apart with names="
            )
        when, which = divmod(places[row, series], len(assets))
        advice = "; if a column tells assets apart, name it with asset=" if quotes.columns is None else ""
        raise quotes.sheet.fault(
            getattr(quotes.layout.series[series], field),
            row,
            f"but row {quotes.sheet.cells.index[other]} is a conflicting duplicate "
            f"for {assets[which]!r} at {shown(quotes.times[when])}{advice}",
        )
    return grid.reshape(shape)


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
    volumes = prices.copy() if any(panel.volumes is not None for panel in panels) else None
    for panel in panels:
        block = np.ix_(np.searchsorted(times, panel.times), np.array([position[n] for n in panel.assets]))
        for grid, values in ((prices, panel.prices), (volumes, panel.volumes)):
            if grid is None or values is None:
                continue
            conflicts = np.abs(grid[block] - values) > 0
            if conflicts.any():
                row, column = np.argwhere(conflicts)[0]
                raise ValueError(
                    f"{panel.title}: {panel.assets[column]!r} at {shown(panel.times[row])} is a conflicting "
                    "duplicate of a row in an earlier table"
                )
            grid[block] = np.fmax(grid[block], values)
    return Panel("the source", times, assets, prices, volumes)


def trim(panel: Panel) -> Panel:
    """Without assets that have no price, and with whole days for times that all fall on midnight."""
    if len(panel.times) < 2:
        raise ValueError(f"{panel.title}: a history needs at least 2 rows with prices, but it has 1")
    if panel.times.dtype.kind == "M":
        days = panel.times.astype("datetime64[D]")
        panel = panel._replace(times=days if (days == panel.times).all() else panel.times)
    kept = ~np.isnan(panel.prices).all(axis=0)
    if kept.all():
        return panel
    return panel._replace(
        assets=[name for name, keep in zip(panel.assets, kept, strict=True) if keep],
        prices=panel.prices[:, kept],
        volumes=None if panel.volumes is None else panel.volumes[:, kept],
    )


def shown(time: np.generic) -> str:
    return str(np.datetime_as_string(time, unit="auto") if isinstance(time, np.datetime64) else time)
