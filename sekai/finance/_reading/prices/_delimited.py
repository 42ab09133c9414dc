"""Delimited text: the first lines show how it is laid out, and pandas reads the rest in one pass."""

import csv
import warnings
from contextlib import nullcontext
from functools import partial
from itertools import chain
from typing import Any

import pandas as pd

from sekai.finance._reading import files
from sekai.finance._reading.order_flow import layouts as order_flow
from sekai.finance._reading.prices import _calendar, _header, _numbers, _sheet, _vocabulary
from sekai.finance._reading.prices._sheet import NoTable, ReadOptions, Sheet

_SEPARATORS = ("\t", ";", "|", ",", " ")  # commas and spaces are last, as they also occur within cells
_SAMPLE_CHARACTERS = 100_000
_FEWEST_LINES = 40
_AS_WRITTEN = {"header": None, "index_col": False, "skip_blank_lines": False, "keep_default_na": False}
_AS_WRITTEN |= {"compression": None}


def read(file: files.File, options: ReadOptions) -> Sheet:
    # pandas reads in parallel only from a path.
    path = file.path if file.kind == files.TEXT else None

    def parse(**arguments: Any) -> pd.DataFrame:
        # A column that mixes numbers and text is read cell by cell later.
        quietly = warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning)
        with quietly, nullcontext(path) if path else file.open() as source:
            return pd.read_csv(source, encoding=file.encoding or options.encoding, **_AS_WRITTEN, **arguments)

    as_lines = {"sep": "\x1f", "names": [0], "quoting": csv.QUOTE_NONE, "dtype": object}
    lines = parse(nrows=_header.SAMPLE_ROWS, **as_lines)[0].tolist()
    if not lines:
        raise NoTable("it is empty")
    lines = lines[: max(_FEWEST_LINES, _SAMPLE_CHARACTERS // (len(lines[-1]) + 1))]
    separator = _separator(lines)
    rows, line_numbers = _records(lines, separator)
    if not options.names and (kind := order_flow.of_numbers(rows[0])[0]):
        raise NoTable(f"it holds {kind}, which read_book reads; if it does not, give names=")
    start, labels, tickers = _header.find(rows, options.names)
    sample = rows[start:]

    width = max(len(labels), *map(len, sample)) + 1  # room for a separator at the end of a later row
    decimal = options.decimal or _numbers.decimal_mark(chain.from_iterable(sample))
    texts = _text_columns(labels, sample, options)
    table = {
        "sep": r"\s+" if separator == " " else separator,
        "skiprows": start,
        "nrows": _rows_to_read(file, max(width - 2, 1)),
        "names": range(width),
        "skipinitialspace": any(' "' in line for line in lines),
        "decimal": decimal or ".",
        "na_values": _numbers.MISSING,
    }
    if texts:
        table["na_values"] = dict.fromkeys(range(width), _numbers.MISSING) | dict.fromkeys(texts, [""])
    cells = parse(**table)
    if any(pd.api.types.infer_dtype(cells[column]) != "string" for column in texts):
        cells = parse(dtype=dict.fromkeys(texts, str), **table)  # slower, so only where it matters
    _sheet.refuse_beyond_limit(len(cells), width - 2)
    if decimal is None and any(column.dtype.kind == "f" and column.count() for _, column in cells.items()):
        if separator != ",":  # 1.234 may be a thousand or so, which only the text can show
            cells = parse(dtype=object, **table)
        elif (cells.select_dtypes("float") % 1 > 0).any(axis=None):
            decimal = "."
    cells.index += line_numbers[start]
    return Sheet(cells, labels, tickers, decimal, is_comma_separated=separator == ",")


def _rows_to_read(file: files.File, assets: int) -> int | None:
    """A cap for a stream. A file on disk has its lines counted instead, as a cap would slow pandas down."""
    if not file.path or file.kind != files.TEXT:
        return _sheet.MAX_CELLS // assets + 1
    if file.size > _sheet.MAX_CELLS:  # a cell takes at least a byte
        with file.open() as stream:
            blocks = iter(partial(stream.read, 2**20), b"")
            _sheet.refuse_beyond_limit(
                sum(block.count(b"\n") or block.count(b"\r") for block in blocks), assets
            )
    return None


def _records(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """The rows, and the line on which each begins, since a quoted cell may span lines."""
    ended = ((line.strip() if separator == " " else line) + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True)
    try:
        found = [([cell.strip() for cell in row], reader.line_num + 1) for row in reader]
    except csv.Error as error:
        raise NoTable(f"it is not a table: {error}") from None
    return [row for row, _ in found], [1, *(next_line for _, next_line in found)]


def _separator(lines: list[str]) -> str:
    """The one that cuts the most dates and numbers free."""
    last = [line[:400] for line in lines if line.strip()][-30:]

    def score(separator: str) -> int:
        rows = [row[:12] for line in last if len(row := _records([line], separator)[0][0]) > 1]
        dates = sum(any(map(_calendar.is_written_date, row)) for row in rows)
        return 2 * dates + sum(any(map(_numbers.is_number, row)) for row in rows)

    scores = {separator: score(separator) for separator in _SEPARATORS}
    if any(2 * sum(mark in line for line in last) > len(last) and scores[mark] for mark in _SEPARATORS[:-1]):
        del scores[" "]
    return max(scores, key=scores.__getitem__) if any(scores.values()) else ","


def _text_columns(labels: list[str], sample: list[list[str]], options: ReadOptions) -> set[int]:
    """The columns that may hold tickers, where NA is not missing and 0700 is not 700."""
    named = _vocabulary.plain(options.asset) if options.asset else None
    texts = set()
    for column, label in enumerate(labels):
        cells = [row[column] for row in sample[:20] if column < min(len(row), 12)]
        words = {c[0].isalpha() and not _numbers.is_number(c) for c in cells if not _numbers.is_missing(c)}
        if words == {True} or _vocabulary.role(label) == "asset" or _vocabulary.plain(label) == named:
            texts.add(column)
    return texts
