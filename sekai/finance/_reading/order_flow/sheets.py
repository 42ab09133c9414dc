"""One table of a source, be it a file or a DataFrame: its layout, and its rows in blocks."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from sekai.finance._reading import files
from sekai.finance._reading.order_flow import layouts
from sekai.finance._reading.order_flow.cells import Cells, Origin
from sekai.finance._reading.order_flow.request import Progress
from sekai.utils._extras import require
from sekai.utils._warnings import warn

_SAMPLE = 2**16  # characters that show a file's layout
_BLOCK = 2**22  # characters that are parsed at once
_FRAME_BLOCK = 2**18  # rows
_HEADER_WITHIN = 20  # lines
_SEPARATORS = ",;\t|"
_TEXT_COLUMNS = ("symbol", "exchange", "rtype", "action", "side", "is_snapshot")


class FrameSheet:
    """A DataFrame. Errors count its rows from 0, as `iloc` does."""

    size = 0  # bytes to read

    def __init__(self, frame: pd.DataFrame) -> None:
        in_index = [name for name in frame.index.names if name is not None and name not in frame.columns]
        frame = frame.reset_index(in_index) if in_index else frame
        self.layout, self.columns, self.fault = _recognised(frame)
        self.title = self.name = f"the DataFrame of {self.layout}" if self.layout else "the DataFrame"
        self.messages = float(len(frame))
        self._frame = frame

    def blocks(self, wanted: Collection[str], progress: Progress) -> Iterator[Cells]:
        """Those of the `wanted` columns that it has."""
        places = _places(self.columns, wanted, self.title)
        for first in range(0, len(self._frame), _FRAME_BLOCK):
            block = self._frame.iloc[first : first + _FRAME_BLOCK, list(places.values())]
            origin = Origin(self.title, "position", np.arange(first, first + len(block)))
            yield Cells(block.set_axis(list(places), axis=1), origin)


class ParquetSheet:
    """A Parquet file. Errors count its rows from 1."""

    def __init__(self, file: files.File) -> None:
        self.file, self.title, self.name, self.size = file, file.title, file.name, file.size
        with self._opened() as table:
            self.messages = float(table.metadata.num_rows)
            first = next(table.iter_batches(1), table.schema_arrow.empty_table())
            head = first.to_pandas(ignore_metadata=True)  # so that an index is a column like any other
        self.layout, self.columns, self.fault = _recognised(head, file.name)
        row = [str(cell) for cell in head.filter(regex="^(?!__index)").to_numpy(object).flat]
        if not self.layout and (of_lobster := layouts.of_numbers(row))[0]:
            self.layout, self.columns = of_lobster

    def blocks(self, wanted: Collection[str], progress: Progress) -> Iterator[Cells]:
        """Those of the `wanted` columns that it has."""
        places, rows_before = _places(self.columns, wanted, self.title), 0
        with self._opened() as table:
            for batch in table.iter_batches(_FRAME_BLOCK):
                frame = batch.select(list(places.values())).to_pandas(ignore_metadata=True)
                origin = Origin(self.title, "row", rows_before + 1 + np.arange(len(frame)))
                yield Cells(frame.set_axis(list(places), axis=1), origin)
                rows_before += len(frame)
                progress.advance(int(self.size * len(frame) / self.messages))

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        arrow = require("pyarrow", "files")
        try:
            with self.file.seekable() as stream:
                yield require("pyarrow.parquet", "files").ParquetFile(stream)
        except (arrow.ArrowException, OSError) as error:
            raise ValueError(f"{self.title} is cut off or damaged: {error}") from error


class FileSheet:
    """Delimited text. Errors count its lines from 1, as an editor does, or the records of a DBN file."""

    def __init__(self, file: files.File) -> None:
        self.file, self.title, self.name, self.size = file, file.title, file.name, file.size
        sample, used = next(file.text_blocks(_SAMPLE), ("", 1)) if file.is_text else ("", 1)
        lines = sample.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
        kind = "JSON, as an exchange's own stream is" if file.kind == files.JSON else file.kind
        self.fault = "is empty" if file.is_text else f"is {kind}, not CSV, Parquet or DBN"  # without a layout
        if first_row := next(filter(str.strip, lines), ""):
            self.fault = f"begins with {first_row!r:.200}"
        self.layout: str | None = None
        self.columns: list[str] = []
        self._find_layout(lines)
        self.messages = sample.count("\n") * self.size / used

    def blocks(self, wanted: Collection[str], progress: Progress) -> Iterator[Cells]:
        """Those of the `wanted` columns that it has."""
        places = _places(self.columns, wanted, self.title)
        lines_before, used_before, line_above = 0, 0, ""
        for text, used in self.file.text_blocks(_BLOCK):
            if not lines_before:
                text = "".join(text.split("\n", self._lines_above)[self._lines_above :])
                lines_before = self._lines_above
            if text and not text.endswith("\n"):
                self._check_last_line(line_above + text, lines_before + text.count("\n") + 1, wanted)
                text += "\n"
            numbers = np.arange(text.count("\n")) + lines_before + 1
            lines_before += len(numbers)
            line_above = text[text.rfind("\n", 0, -1) + 1 :]
            progress.expect(self.title, self.layout, lines_before * self.size / used)
            if not self._is_regular(text, len(numbers)):
                text, numbers = self._without_empty_lines(text, numbers)
            if text:
                yield self._parsed(text, numbers, places)
            progress.advance(used - used_before)
            used_before = used

    def _find_layout(self, lines: list[str]) -> None:
        """From the first line that is a known header or a row of LOBSTER's. Titles may stand above it."""
        for number, line in enumerate(lines):
            separator = max(_SEPARATORS, key=line.count)
            cells = _split(line, separator)
            layout, columns = layouts.of_header(cells)
            below = _split(next(filter(str.strip, lines[number + 1 :]), ""), separator)
            if other_kind := layouts.other_kind(columns, below, self.name):
                self.fault = f"has {other_kind}"
                return
            # Only a line of text can be a title. Skipping a row of numbers would hide its fault.
            if layout or sum(map(layouts.is_number, cells)) > 2:
                # If this row is faulty, a later one tells the layout, and reading then names the fault.
                later = (layouts.of_numbers(_split(row, separator)) for row in lines[number:])
                found = [(layout, columns)] if layout else [one for one in later if one[0]]
                self.layout, self.columns = found[0] if found else (None, [])
                self._separator, self._lines_above = separator, number + bool(layout)
                return

    def _check_last_line(self, text: str, number: int, wanted: Collection[str]) -> None:
        """Vendors end every line, and editors often do not. So look for other signs of a cut."""
        above, last = (_split(line, self._separator) for line in ["", *text.rsplit("\n", 2)][-2:])
        if not any(last):
            return
        where = f"{self.title}, row {number}"
        if len(last) < len(self.columns):
            raise ValueError(
                f"{where}: the last line is cut off, at field {len(last)} of {len(self.columns)}"
            )
        if self.columns[-1] not in wanted:
            return
        if above and above[-1] != last[-1] and above[-1].startswith(last[-1]) or last[-1] == "-":
            raise ValueError(
                f"{where}: the last line seems cut off, as it stops at {last[-1]!r} with no line break; "
                "if it is whole, add one"
            )
        if self.columns[-1] == "amount" or self.layout == layouts.LOBSTER_BOOK:
            warn(f"{where}: the last line has no line break, so its last number may be cut off")

    def _is_regular(self, text: str, lines: int) -> bool:
        """A quick test that no line is empty, short or long."""
        between = len(self.columns) - 1
        has_empty_cells = f"{self._separator * between}\n" in text
        return text.count(self._separator) == lines * between and not has_empty_cells

    def _without_empty_lines(self, text: str, numbers: np.ndarray) -> tuple[str, np.ndarray]:
        """The slow way through a block, which also finds a line with the wrong number of fields."""
        kept, kept_numbers, width = [], [], len(self.columns)
        filled_width = max(place for place, name in enumerate(self.columns) if name) + 1
        for number, line in zip(numbers.tolist(), text.split("\n"), strict=False):
            cells = _split(line, self._separator)
            if not any(cells):
                continue
            if len(cells) < filled_width or any(cells[width:]):
                fault = "is cut off" if len(cells) < width else "is too long"
                raise ValueError(
                    f"{self.title}, row {number}: the line {fault}, with {len(cells)} of {width} fields"
                )
            kept.append(line + self._separator * (width - len(cells)) + "\n")
            kept_numbers.append(number)
        return "".join(kept), np.array(kept_numbers, np.int64)

    def _parsed(self, text: str, numbers: np.ndarray, places: dict[str, int]) -> Cells:
        where = f"{self.title}, rows {numbers[0]} to {numbers[-1]}"
        try:
            frame = pd.read_csv(
                io.BytesIO(text.encode()),
                sep=self._separator,
                header=None,
                usecols=list(places.values()),
                dtype={place: "category" for name, place in places.items() if name in _TEXT_COLUMNS},
                keep_default_na=False,  # NA is a ticker
                na_values=[""],
                skipinitialspace=True,
                low_memory=False,
            )
        except ValueError as error:
            self._without_empty_lines(text, numbers)  # which names the row if it can
            raise ValueError(f"{where}: {error}") from error
        if len(frame) != len(numbers):
            raise ValueError(f"{where}: a quoted cell runs over the end of its line")
        frame = frame.rename(columns={place: name for name, place in places.items()})
        if self.file.kind == files.DBN:
            return Cells(frame, Origin(self.title, "record", numbers - 1))
        return Cells(frame, Origin(self.title, "row", numbers))


StoredSheet = FileSheet | ParquetSheet
Sheet = StoredSheet | FrameSheet


def sheet_of(item: files.File | pd.DataFrame) -> Sheet:
    if isinstance(item, pd.DataFrame):
        return FrameSheet(item)
    return ParquetSheet(item) if item.kind == files.PARQUET else FileSheet(item)


def _recognised(frame: pd.DataFrame, file_name: str = "") -> tuple[str | None, list[str], str]:
    """(its layout, the names of its columns as the readers spell them, its fault if it has no layout)."""
    layout, columns = layouts.of_header(list(frame.columns))
    first_cells = ["" if pd.isna(cell) is True else cell for cell in frame.head(1).to_numpy(object).flat]
    if other_kind := layouts.other_kind(columns, first_cells, file_name):
        return None, columns, f"has {other_kind}"
    return layout, columns, f"has the columns {', '.join(map(str, frame.columns)):.200}"


def _split(line: str, separator: str) -> list[str]:
    if '"' not in line or len(line) > csv.field_size_limit():
        return [cell.strip() for cell in line.split(separator)]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _places(columns: list[str], wanted: Collection[str], title: str) -> dict[str, int]:
    for name in wanted:
        if columns.count(name) > 1:
            raise ValueError(f"{title} has more than one column named {name}")
    return {name: place for place, name in enumerate(columns) if name in wanted}
