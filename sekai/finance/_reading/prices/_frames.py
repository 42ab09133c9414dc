"""Tables whose cells have types already: DataFrames, Parquet, Feather, JSON and worksheets."""

import json
import re
import zipfile

import pandas as pd

from sekai.finance._reading import files
from sekai.finance._reading.prices import _header, _sheet, _vocabulary
from sekai.finance._reading.prices._sheet import NoTable, ReadOptions, Sheet
from sekai.utils._extras import require

_ARROW_READERS = {files.PARQUET: pd.read_parquet, files.FEATHER: pd.read_feather}


def read(file: files.File, options: ReadOptions) -> Sheet:
    """From a Parquet, Feather or JSON file. Other kinds are refused."""
    if file.kind in _ARROW_READERS:
        require("pyarrow", "files")
        with file.seekable() as stream:
            return from_frame(_ARROW_READERS[file.kind](stream), options)
    if file.kind != files.JSON:
        raise NoTable(f"it is {file.kind}; save its table as CSV, or load it and pass the DataFrame")
    with file.open() as stream:
        text = stream.read().decode(file.encoding or options.encoding).strip()
    # JSON lines become a list, with each record still on its line for an error to name.
    is_list = text.startswith("[")
    records = json.loads(text if is_list else "[" + re.sub(r"}(?=\s*[\r\n]\s*{)", "},", text) + "]")
    if len(set(map(type, records))) > 1:
        raise NoTable("its list mixes records with other values")
    if len(records) == 1 and not is_list:
        raise NoTable("it is one JSON object, not a list of records or JSON lines; pass a DataFrame")
    frame = pd.DataFrame(records)
    if "hd" in frame:  # where Databento keeps the time and the instrument
        frame = pd.DataFrame(frame.pop("hd").tolist()).join(frame)
    is_flat = [not column.map(type).isin([list, dict]).any() for _, column in frame.items()]
    return from_frame(frame.loc[:, is_flat], options)


def worksheets(file: files.File) -> dict[str, pd.DataFrame]:
    """The cells of each sheet that has any, by its name."""
    require("openpyxl", "files")
    try:
        with file.seekable() as stream:
            grids = pd.read_excel(stream, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        raise ValueError(f"{file.title} is not an xlsx workbook: {error}") from error
    return {name: grid for name, grid in grids.items() if not grid.empty}


def from_grid(grid: pd.DataFrame, options: ReadOptions) -> Sheet:
    """From a worksheet's cells, with the header somewhere among them."""
    used = grid.ne("").any()
    grid = grid.loc[:, used.cummax()]
    rows = [[_text(cell) for cell in row] for row in grid.head(_header.SAMPLE_ROWS).to_numpy(object)]
    start, labels, tickers = _header.find(rows, options.names)
    cells = grid.iloc[start:].set_axis(range(grid.shape[1]), axis=1)
    cells = cells.mask(cells.eq("")).infer_objects()
    cells.index += 1
    return Sheet(cells, labels, tickers, options.decimal)


def from_frame(frame: pd.DataFrame, options: ReadOptions) -> Sheet:
    """An index that is more than row numbers becomes columns. Rows count from 0."""
    if frame.empty:
        raise NoTable("it is empty")
    if frame.columns.nlevels > 2:
        raise ValueError(f"its columns have {frame.columns.nlevels} levels; keep the field and the ticker")
    _sheet.refuse_beyond_limit(*frame.shape)
    index = frame.index
    numbers_rows = index.dtype.kind in "iu" and index.name is None and index.max() < 10**7
    leading = [] if numbers_rows else [index.get_level_values(level) for level in range(index.nlevels)]
    index_names = [_text(level.name) for level in leading]
    columns = [*leading, *(column for _, column in frame.items())]
    cells = pd.DataFrame({position: column.array for position, column in enumerate(columns)}, copy=False)

    if options.names:
        if len(options.names) not in (frame.shape[1], len(columns)):
            raise ValueError(f"names= has {len(options.names)} names for {frame.shape[1]} columns")
        return Sheet(cells, [*index_names, *options.names][-len(columns) :], None, options.decimal)
    levels = [list(map(_text, frame.columns.get_level_values(n))) for n in range(frame.columns.nlevels)]
    if len(levels) == 1:
        if levels[0] == list(map(str, range(frame.shape[1]))):
            levels[0] = [f"asset_{position}" for position in levels[0]]
        return Sheet(cells, index_names + levels[0], None, options.decimal)
    known = [sum(_vocabulary.role(label) in _vocabulary.FIELDS for label in level) for level in levels]
    fields, tickers = levels if known[0] >= known[1] else levels[::-1]
    labels = [field or ticker for field, ticker in zip(fields, tickers, strict=True)]
    tickers = [ticker if field else "" for field, ticker in zip(fields, tickers, strict=True)]
    return Sheet(cells, index_names + labels, [""] * len(leading) + tickers, options.decimal)


def _text(cell: object) -> str:
    return "" if pd.isna(cell) is True else str(cell).strip()
