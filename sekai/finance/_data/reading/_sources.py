"""A panel for each table in a source: a file, a worksheet or a DataFrame."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from sekai.finance._book.recorded.reading import layouts as order_flow
from sekai.finance._data.reading import _delimited, _fields, _frames, _layouts, _quotes, _vocabulary
from sekai.finance._data.reading._panels import Panel
from sekai.finance._data.reading._sheet import NoTable, ReadOptions, Sheet
from sekai.finance._reading import files

_PARTITION = re.compile(r"(?i)\b(?:symbol|ticker|asset)=([^/\\]+)[/\\]")  # the folder of one asset's rows


def panels(source: Any, options: ReadOptions, notes: list[str]) -> Iterator[Panel]:
    """A file without dated prices is refused if it was named, and else left out. `notes` gets warnings."""
    found = list(files.find(source))
    for position, item in enumerate(found):
        name, is_joined = f"asset_{position}", len(found) > 1
        if isinstance(item, pd.DataFrame):
            with _errors_in("the DataFrame"):
                yield _panel(
                    _frames.from_frame(item, options), "the DataFrame", name, is_joined, options, notes
                )
            continue
        name = partition[1] if (partition := _PARTITION.search(item.title)) else item.stem or name
        is_joined = is_joined or not item.was_named
        try:
            if item.kind == files.XLSX:
                yield from _of_workbook(item, name, is_joined, options, notes)
                continue
            with _errors_in(item.title):
                yield _panel(_sheet(item, options), item.title, name, is_joined, options, notes)
        except NoTable as error:
            if item.was_named:
                raise
            if not item.may_be_notes:
                notes.append(f"left out {error}")


@contextmanager
def _errors_in(title: str) -> Iterator[None]:
    """Puts `title` before the message of an error."""
    try:
        yield
    except files.DamagedFile:
        raise
    except UnicodeError as error:
        advice = "give its encoding=, like 'cp1252' or 'utf-16'"
        raise ValueError(f"{title} cannot be decoded ({error}); {advice}") from error
    except ValueError as error:
        kind = NoTable if isinstance(error, NoTable) else ValueError
        raise kind(f"{title}: {str(error).strip()}") from error


def _sheet(file: files.File, options: ReadOptions) -> Sheet:
    if file.kind in (files.TEXT, files.DBN):
        return _delimited.read(file, options)
    return _frames.from_frame(_frames.load(file, options.encoding), options)


def _panel(
    sheet: Sheet, title: str, name: str, is_joined: bool, options: ReadOptions, notes: list[str]
) -> Panel:
    """`name` is for an asset that the sheet does not name."""
    if (kind := order_flow.of_header(sheet.labels)[0]) in (order_flow.MBO, order_flow.UPDATES):
        raise NoTable(f"it holds {kind}, which read_book reads")
    layout = _layouts.find(sheet, options, name)
    if is_joined and not layout.times:
        raise NoTable("found no column of dates to join on; name it with time=")
    panel = _quotes.collect(sheet, layout, options, title)
    notes.extend(f"{title}: {note}" for note in sheet.notes)
    return panel


def _of_workbook(
    file: files.File, name: str, is_joined: bool, options: ReadOptions, notes: list[str]
) -> Iterator[Panel]:
    """Its sheets are joined like files, unless it has a sheet for each field."""
    grids = _frames.worksheets(file)
    of_prices = _vocabulary.best(labels := list(grids), range(len(grids)), *_vocabulary.PRICES)
    roles = [_vocabulary.role(labels[place]) for place in of_prices]
    chosen = of_prices[: roles.count(roles[0])] if roles else range(len(grids))

    @cache
    def panel_at(place: int) -> Panel:
        label, are_several = labels[place], len(chosen) > 1
        with _errors_in(title := f"{file.title}, sheet {label!r}"):
            sheet = _frames.from_grid(grids[label], options)
            return _panel(
                sheet, title, label if are_several else name, is_joined or are_several, options, notes
            )

    for place in chosen:
        try:
            panel = panel_at(place)
        except NoTable:
            if len(chosen) == 1:
                raise
            continue
        yield _with_bars(panel, labels[place], labels, panel_at, options, notes) if of_prices else panel


def _with_bars(
    panel: Panel,
    price: str,
    labels: list[str],
    panel_at: Callable[[int], Panel],
    options: ReadOptions,
    notes: list[str],
) -> Panel:
    """`panel`, of the sheet `price`, with any open, high and low that are asked for from the other sheets."""

    def values_at(place: int) -> np.ndarray:
        table = pd.DataFrame((other := panel_at(place)).prices, other.times, other.assets)
        return table.reindex(index=panel.times, columns=panel.assets).to_numpy()

    for name in options.fields:
        if name in _fields.BAR_PRICES and (source := _fields.find(name, labels, price)):
            panel.fields[name] = _fields.on_the_scale_of(panel.prices, source, values_at)
            notes.extend(filter(None, [_fields.doubt(name, source, labels, price)]))
    return panel
