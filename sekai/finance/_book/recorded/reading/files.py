"""The files that a source names, and their text."""

import bz2
import gzip
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pandas as pd

from sekai.finance._book.recorded import storage
from sekai.utils._extras import require

_DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DATA_SUFFIXES = {".csv", ".tsv", ".dbn"}
_UNREAD_SUFFIXES = (".7z", ".rar", ".tar", ".tar.gz", ".tgz", ".parquet", ".xlsx")
# zipfile raises the last for an entry that is encrypted, or packed by a method that it lacks.
_DAMAGED = (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, RuntimeError)


class File(NamedTuple):
    """A file on disk, or an entry of the zip at `path`."""

    path: Path
    entry: str | None
    size: int  # bytes; of an entry, once it is out of the zip
    was_named: bool  # by the user, rather than found in a folder or a zip

    @property
    def name(self) -> str:
        return self.path.name if self.entry is None else PurePosixPath(self.entry).name

    @property
    def title(self) -> str:
        return str(self.path) if self.entry is None else f"{self.entry} in {self.path}"

    @property
    def is_dbn(self) -> bool:
        return ".dbn" in _suffixes(self.name)[-2:]

    @property
    def is_saved(self) -> bool:
        return self.entry is None and storage.is_saved(self.path)


def found_in(source: Any) -> Iterator[File | pd.DataFrame]:
    """Every file and DataFrame of a source, through any lists, folders and zips."""
    if isinstance(source, pd.DataFrame):
        yield source
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        yield from _in_folder(path) if path.is_dir() else _in_file(path, was_named=True)
    elif isinstance(source, list | tuple | set | Iterator) and not isinstance(source, io.IOBase):
        for item in source:
            yield from found_in(item)
    else:
        raise ValueError(f"source must be a path, a DataFrame or a list of them, got {source!r:.80}")


def text_blocks(file: File, size: int) -> Iterator[tuple[str, int]]:
    """Whole lines, about `size` characters at a time, each with the bytes of the file that are used up.

    A DBN file comes as the CSV that Databento writes for it.
    """
    with ExitStack() as stack:
        if file.entry is None:
            stored: Any = stack.enter_context(file.path.open("rb"))
        else:
            archive = stack.enter_context(zipfile.ZipFile(file.path))
        lines = 0
        try:
            if file.entry is not None:
                stored = stack.enter_context(archive.open(file.entry))
            stream = stack.enter_context(_decompressed(stored, file.name))
            for text in _transcoded(stream, size, file.title) if file.is_dbn else _decoded(stream, size):
                lines += text.count("\n")
                yield text, stored.tell()
        except UnicodeError as error:
            raise ValueError(
                f"{file.title} is not UTF-8 text ({error}); save it as that, or if it is compressed or DBN, "
                "give its name the right ending"
            ) from error
        except _DAMAGED as error:
            where = f" somewhere after row {lines}" if lines else ""
            raise ValueError(f"{file.title} is cut off or damaged{where}: {error}") from error


def _suffixes(name: str) -> list[str]:
    return PurePosixPath(name.lower()).suffixes


def _may_hold_data(name: str) -> bool:
    return bool(_DATA_SUFFIXES.intersection(_suffixes(name)[-2:]))


def _in_folder(folder: Path) -> Iterator[File]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$", "__MACOSX")):
            continue
        if path.is_dir():
            if not path.is_symlink():  # a link could lead back here
                yield from _in_folder(path)
        elif path.is_file() and (
            _may_hold_data(path.name) or path.suffix.lower() == ".zip" or storage.is_saved(path)
        ):
            yield from _in_file(path, was_named=False)


def _in_file(path: Path, was_named: bool) -> Iterator[File]:
    file = File(path, None, path.stat().st_size, was_named)
    if file.is_saved:
        yield file
    elif path.name.lower().endswith(_UNREAD_SUFFIXES):
        raise ValueError(f"{path} is not CSV, DBN or a zip; unpack it, or pass its table as a DataFrame")
    elif path.suffix.lower() == ".zip":
        yield from _in_zip(path)
    else:
        yield file


def _in_zip(path: Path) -> list[File]:
    try:
        with zipfile.ZipFile(path) as archive:
            files = [File(path, entry.filename, entry.file_size, False) for entry in archive.infolist()]
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from error
    # macOS puts a hidden twin of each file into its zips.
    return [file for file in files if _may_hold_data(file.name) and not file.name.startswith(".")]


def _decompressed(stored: Any, name: str) -> Any:
    suffix = PurePosixPath(name.lower()).suffix
    if suffix in (".zst", ".zstd"):
        # Unlike the decoder of databento-dbn, this one also serves CSV, and notices a missing end.
        return require("pyarrow", "dbn").CompressedInputStream(stored, "zstd")
    return _DECOMPRESSORS[suffix](stored) if suffix in _DECOMPRESSORS else stored


def _decoded(stream: Any, size: int) -> Iterator[str]:
    with io.TextIOWrapper(stream, encoding="utf-8-sig") as text:
        while block := text.read(size):
            yield block if block.endswith("\n") else block + text.readline(size)


def _transcoded(stream: Any, size: int, title: str) -> Iterator[str]:
    dbn = require("databento_dbn", "dbn")
    written = io.BytesIO()
    transcoder = dbn.Transcoder(
        written, dbn.Encoding.CSV, dbn.Compression.NONE, pretty_px=False, pretty_ts=False, map_symbols=True
    )
    lines = 0
    while block := stream.read(size):
        try:
            transcoder.write(block)
            transcoder.flush()
        except (dbn.DBNError, ValueError) as error:
            raise ValueError(f"{title} cannot be read as DBN: {error}") from error
        if text := written.getvalue().decode():
            written.seek(0)
            written.truncate()
            lines += text.count("\n")
            yield text
    if transcoder.buffer():
        where = f"record {lines}" if lines else "its header"  # the CSV's first line is no record
        raise ValueError(f"{title}, {where}: it is cut off")
