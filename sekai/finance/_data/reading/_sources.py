"""The tables in a source: files, folders, lists, workbooks and DataFrames."""

import gzip
import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from sekai.finance._data.reading import _delimited, _frames, _vocabulary
from sekai.finance._data.reading._sheet import ReadOptions, Sheet
from sekai.utils._extras import require

_COMPRESSED = (".gz", ".bz2", ".xz", ".zip", ".zst", ".tar")
_PARQUET = (".parquet", ".pq")
_EXCEL = (".xlsx", ".xlsm")
_TABLES = _delimited.SUFFIXES + _PARQUET + _EXCEL + _COMPRESSED
_DAMAGED = (EOFError, gzip.BadGzipFile, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
# An open file has no suffix to go by.
_SIGNATURES = {b"PAR1": ".parquet", b"\x1f\x8b": "gzip", b"BZh9": "bz2", b"\xfd7zXZ": "xz", b"PK\x03": "zip"}


class SheetSource(NamedTuple):
    load: Callable[[], Sheet]
    title: str  # for errors
    name: str  # for an asset that the table does not name
    needs_times: bool = False
    may_be_stray: bool = False
    warn_if_stray: bool = False
    # Of a workbook with a sheet for each field: the name of this one, and all of them by name.
    price_sheet: str = ""
    field_sheets: Mapping[str, Callable[[], Sheet]] = {}


def parts(source: Any, options: ReadOptions) -> Iterator[SheetSource]:
    items = source if isinstance(source, list | tuple) else [source]
    if not items:
        raise ValueError("source is an empty list")
    for position, item in enumerate(items):
        for part in _tables(item, options, f"asset_{position}"):
            yield part._replace(needs_times=part.needs_times or len(items) > 1)


def _tables(source: Any, options: ReadOptions, unnamed: str) -> Iterable[SheetSource]:
    if isinstance(source, pd.DataFrame | pd.Series):
        return [SheetSource(partial(_frames.from_frame, source, options), "the DataFrame", unnamed)]
    if hasattr(source, "read") and not isinstance(source, os.PathLike):
        return _open_file(source, options, unnamed)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"source must be a path, a file, a DataFrame or a list of them, got {source!r:.80}")
    if (path := Path(source).expanduser()).is_dir():
        return _folder(path, options)
    return _file(lambda: path, path.suffix.lower(), "infer", str(path), _stem(path), options)


def _folder(folder: Path, options: ReadOptions) -> Iterator[SheetSource]:
    for path in sorted(folder.iterdir(), key=lambda path: (_stem(path), path.name)):
        suffix = path.suffix.lower()
        if suffix in _TABLES and path.is_file() and not path.name.startswith((".", "~$")):
            for part in _tables(path, options, ""):
                warn = not part.may_be_stray and suffix != ".txt"
                yield part._replace(needs_times=True, may_be_stray=True, warn_if_stray=warn)


def _open_file(file: Any, options: ReadOptions, unnamed: str) -> Iterable[SheetSource]:
    path = getattr(file, "name", None)
    title, name = (path, _stem(Path(path))) if isinstance(path, str) else ("the file", unnamed)
    try:
        content = file.read()
    except UnicodeError as error:
        raise ValueError(f"{title} cannot be decoded ({error}); open it with its encoding=") from error
    if isinstance(content, str):
        return _file(partial(io.StringIO, content), "", "infer", title, name, options)
    kind = next((kind for start, kind in _SIGNATURES.items() if content.startswith(start)), "infer")
    kind = ".xlsx" if kind == "zip" and b"xl/workbook.xml" in content else kind
    return _file(partial(io.BytesIO, content), kind, kind, title, name, options)


def _file(
    opened: Callable[[], Any], suffix: str, compression: str, title: str, name: str, options: ReadOptions
) -> Iterable[SheetSource]:
    def load() -> Sheet:
        if suffix in _PARQUET:
            require("pyarrow", "files")
            return _frames.from_frame(pd.read_parquet(opened()), options)
        try:
            return _delimited.read(opened, compression, options)
        except _DAMAGED as error:
            raise ValueError(f"it cannot be decompressed: {error}") from error

    return _workbook(opened(), title, name, options) if suffix in _EXCEL else [SheetSource(load, title, name)]


def _workbook(file: Any, title: str, name: str, options: ReadOptions) -> Iterator[SheetSource]:
    require("openpyxl", "files")
    try:
        grids = pd.read_excel(file, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except (*_DAMAGED, KeyError) as error:
        raise ValueError(f"{title} is not an xlsx workbook: {error}") from error
    grids = {sheet: grid for sheet, grid in grids.items() if not grid.empty}
    loads = {sheet: partial(_frames.from_grid, grid, options) for sheet, grid in grids.items()}
    for role in _vocabulary.PRICES:  # a sheet for each field
        if of_prices := [sheet for sheet in loads if _vocabulary.role(sheet) == role]:
            break
    several = len(of_prices or loads) > 1
    for sheet in of_prices or loads:
        part = SheetSource(
            loads[sheet], f"{title}, sheet {sheet!r}", sheet if several else name, several, several
        )
        yield part._replace(price_sheet=sheet, field_sheets=loads) if of_prices else part


def _stem(path: Path) -> str:
    """BRK.B for BRK.B.csv.gz."""
    while path.suffix.lower() in _TABLES:
        path = path.with_suffix("")
    return path.name
