"""A panel for each table in a source: a file, a worksheet or a DataFrame."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from json import JSONDecodeError
from typing import Any

import pandas as pd

from sekai.finance._reading import files
from sekai.finance._reading.order_flow import layouts as order_flow
from sekai.finance._reading.prices import _delimited, _fields, _frames, _layouts, _panels, _vocabulary
from sekai.finance._reading.prices._panels import Panel
from sekai.finance._reading.prices._sheet import NoTable, ReadOptions, Sheet

_PARTITION = re.compile(r"(?i)\b(?:symbol|ticker|asset)=([^/\\]+)[/\\]")  # the folder of one asset's rows


def panels(source: Any, options: ReadOptions) -> Iterator[Panel]:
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
        tables = {label: pd.DataFrame(one.prices, one.times, one.assets) for label, one in parts.items()}
        frame = pd.concat(tables, axis=1, sort=True)
        plain = options._replace(price=(labels[0],), time=(), asset=None, names=())
        yield _panel(file.title, partial(_frames.from_frame, frame), plain)
