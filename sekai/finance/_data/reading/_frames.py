"""Tables whose cells have types already: DataFrames, Parquet files and worksheets."""

from typing import Any

import pandas as pd

from sekai.finance._data.reading import _header, _sheet, _vocabulary
from sekai.finance._data.reading._sheet import NoTable, ReadOptions, Sheet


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


def from_frame(frame: pd.DataFrame | pd.Series, options: ReadOptions) -> Sheet:
    """An index that is more than row numbers becomes columns. Rows count from 0."""
    if isinstance(frame, pd.Series):
        frame = frame.to_frame("close" if frame.name is None else frame.name)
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


def _text(cell: Any) -> str:
    return "" if pd.isna(cell) is True else str(cell).strip()
