"""The files in a source, through any lists, folders, archives and compression, and the kind of each."""

import io
import lzma
import os
import re
import tarfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

import fsspec
import pandas as pd
from fsspec.compression import compr as decompressors

from sekai.finance._book.recorded import storage
from sekai.utils._extras import require

TEXT, JSON, DBN = "delimited text", "JSON", "DBN"
PARQUET, FEATHER, XLSX = "a Parquet file", "a Feather file", "an xlsx workbook"
SAVED_BOOK = "a saved BookData"

_ZIP_ENTRY = rb"PK\x03\x04.{26}"  # which the name of the first entry follows
# The endings of each kind's names, and a pattern for its first bytes. A file is of the first kind that fits.
_KINDS = {
    SAVED_BOOK: ((), storage.SIGNATURE),
    "an xls workbook": ((), rb"\xd0\xcf\x11\xe0"),
    "an OpenDocument file": ((), _ZIP_ENTRY + b"mimetype"),
    "a 7z or rar archive": ((), rb"7z\xbc\xaf|Rar!\x1a"),
    "an HDF5 file": ((), rb"\x89HDF"),
    "a NumPy array": ((), rb"\x93NUMPY"),
    "a pickle": ((), rb"\x80[\x02-\x05]"),
    "an SQLite database": ((), rb"SQLite format"),
    "a Stata file": ((), rb"<stata_dta>|[\x69-\x73][\x01\x02]\x01\x00"),
    "an ORC file": ((), rb"ORC[\x00-\x1f]"),
    "an LZ4 archive": ((), rb"\x04\x22\x4d\x18"),
    "an Arrow stream": ((), rb"\xff\xff\xff\xff...\x00"),
    "a PDF document": ((), rb"%PDF-"),
    "an HTML or XML page": ((), rb"(?i)\s*<(!doctype|html|table|\?xml)"),
    "a packet capture": ((), rb"(\xd4\xc3|\x4d\x3c)\xb2\xa1|\n\r\r\n.{4}\x4d\x3c"),
    "raw ITCH": ((), rb"\x00\x0cS\x00\x00"),
    "a log of FIX messages": ((), rb"[^\n]*8=FIXT?\.\d"),
    XLSX: ((".xlsx", ".xlsm"), _ZIP_ENTRY + rb"(\[Content_Types\]|_rels/|docProps/|xl/)"),
    "zip": ((), rb"PK(\x03\x04|\x05\x06)"),
    "tar": ((), rb".{257}ustar *\x00"),
    PARQUET: ((".parquet", ".pq"), rb"PAR1\x15"),
    FEATHER: ((".feather", ".arrow"), rb"ARROW1\x00"),
    DBN: ((".dbn",), rb"DBN[\x01-\x08]"),
    JSON: ((".json", ".jsonl", ".ndjson"), rb'(\xef\xbb\xbf)?\s*(\[\s*[\[{]|\{\s*")'),
    TEXT: ((".csv", ".tsv", ".tab", ".txt"), b""),
}
_COMPRESSIONS = {"gzip": b"\x1f\x8b", "bz2": rb"BZh\d1AY", "xz": b"\xfd7zXZ", "zstd": rb"\x28\xb5\x2f\xfd"}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_ARCHIVES = (".zip", ".tar", ".tgz")
_UNREAD = (".xls", ".ods", ".7z", ".rar", ".h5", ".hdf5", ".pkl")  # which still deserve a warning
_DATA_ENDINGS = {*_COMPRESSED, *_ARCHIVES, *_UNREAD}.union(*(endings for endings, _ in _KINDS.values()))
_HIDDEN = re.compile(r"(^|/)(\.(?!/)|~\$|__MACOSX)")  # ~$ is Excel's lock on an open workbook
_HEAD = 512  # bytes that show a file's kind
# zipfile raises RuntimeError for an entry that is encrypted, or packed by a method that it lacks.
_DAMAGED = (EOFError, OSError, RuntimeError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


class DamagedFile(ValueError):
    """Its message names the file already."""


class File(NamedTuple):
    """A file on disk, an entry of an archive, or what an open file held."""

    title: str  # for messages
    name: str  # without folders; "" for an open file that has none
    outer_name: str  # of the archive that it came in, or else its own
    stem: str  # BRK.B for BRK.B.csv.gz, and for the only file in BRK.B.zip
    size: int  # bytes, as stored
    stored: Callable[[], IO[bytes]]
    path: Path | None = None  # if it is on disk, and not compressed
    was_named: bool = True  # by the user, rather than found in a folder or an archive
    encoding: str | None = None  # if it came as text, which leaves no choice
    compression: str | None = None
    kind: str = TEXT

    @property
    def is_text(self) -> bool:
        return self.kind in (TEXT, DBN)

    @property
    def may_be_notes(self) -> bool:
        """Whether it is of the sort that vendors put beside their data, so that nobody would miss it."""
        return not self.was_named and self.name.lower().endswith((".txt", ".json"))

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The decompressed bytes. A DBN file comes as the CSV that Databento writes for it."""
        with _damage_named(self.title), self.stored() as stored:
            yield self._unpacked(stored)

    def seekable(self) -> IO[bytes]:
        """The same, for a reader that jumps about in the file."""
        if self.path:
            return self.stored()
        with self.open() as stream:
            return io.BytesIO(stream.read())

    def text_blocks(self, size: int) -> Iterator[tuple[str, int]]:
        """Whole lines of UTF-8, about `size` characters at a time, each with the stored bytes used so far."""
        errors = "replace" if self.may_be_notes else "strict"  # which must not stop the read
        with _damage_named(self.title), self.stored() as stored:
            text = io.TextIOWrapper(self._unpacked(stored), "utf-8-sig", errors)
            try:
                while block := text.read(size):
                    yield block if block.endswith("\n") else block + text.readline(size), stored.tell()
            except UnicodeError as error:
                raise DamagedFile(f"{self.title} is not UTF-8 text ({error}); save it as that") from error

    def _unpacked(self, stored: IO[bytes]) -> IO[bytes]:
        if self.compression == "zstd":  # for which fsspec would need one more package
            stream = require("pyarrow", "files").CompressedInputStream(stored, "zstd")
        else:
            stream = decompressors[self.compression](stored, mode="rb")
        return io.BufferedReader(_DbnAsCsv(stream, self.title)) if self.kind == DBN else stream


def find(source: Any) -> Iterator[File | pd.DataFrame]:
    """Every DataFrame of a source, and every file that may hold data."""
    if isinstance(source, pd.Series):
        yield source.to_frame("close" if source.name is None else source.name)
    elif isinstance(source, pd.DataFrame):
        yield source
    elif isinstance(source, str | os.PathLike):
        yield from _on_disk(Path(source).expanduser())
    elif hasattr(source, "read"):
        yield from _identified(_in_memory(source), lru_cache(2)(_mounted))
    elif isinstance(source, list | tuple | set | Iterator):
        for item in source:
            yield from find(item)
    else:
        raise ValueError(f"source must be a path, a file, a DataFrame or a list of them, got {source!r:.80}")


def _on_disk(source: Path) -> Iterator[File]:
    mount = lru_cache(2)(_mounted)  # a folder may have more archives than a process can keep open
    names = _listed(fsspec.filesystem("file"), source.absolute().as_posix()) if source.is_dir() else [""]
    for path in (source / name for name in names):
        stored, size = partial(io.FileIO, path), path.stat().st_size
        file = File(str(path), path.name, path.name, _stem(path.name), size, stored, path, path == source)
        if file.was_named or _may_hold_data(file):
            yield from _identified(file, mount)


def _in_memory(opened: Any) -> File:
    path = getattr(opened, "name", None)
    title, name = (path, PurePath(path).name) if isinstance(path, str) else ("the file", "")
    try:
        content = opened.read()
    except UnicodeError as error:
        raise ValueError(f"{title} cannot be decoded ({error}); open it with its encoding=") from error
    content, encoding = (content.encode(), "utf-8-sig") if isinstance(content, str) else (content, None)
    return File(title, name, name, _stem(name), len(content), partial(io.BytesIO, content), encoding=encoding)


def _identified(file: File, mount: Callable[[File], Any]) -> Iterator[File]:
    """`file` with its compression and kind, or the files in it if it is an archive."""
    head = _head(file)
    if compression := next((name for name, start in _COMPRESSIONS.items() if re.match(start, head)), None):
        file = file._replace(compression=compression, path=None)
        head = _head(file)
    endings = [ending for ending in PurePath(file.name.lower()).suffixes if ending not in _COMPRESSED]
    file = file._replace(kind=_kind(head, "".join(endings[-1:])))
    if file.kind not in ("zip", "tar"):
        yield file
        return
    names = _listed(mount(file), "")
    for name in names:
        own, size = PurePath(name).name, mount(file).size(name)
        stored = partial(lambda name: mount(file).open(name), name)
        entry = File(f"{name} in {file.title}", own, file.outer_name, _stem(own), size, stored, None, False)
        if len(names) == 1:  # which takes the archive's place, whatever its own name
            yield from _identified(entry._replace(stem=file.stem, was_named=file.was_named), mount)
        elif _may_hold_data(entry):
            yield from _identified(entry, mount)


def _may_hold_data(file: File) -> bool:
    return PurePath(file.name.lower()).suffix in _DATA_ENDINGS or _kind(_head(file), "") == SAVED_BOOK


def _head(file: File) -> bytes:
    with file.open() as stream:
        return stream.read(_HEAD)


def _kind(head: bytes, ending: str) -> str:
    return next(
        kind for kind, (ends, start) in _KINDS.items() if ending in ends or re.match(start, head, re.S)
    )


def _mounted(archive: File) -> Any:
    """The archive as a file system."""
    with _damage_named(archive.title):
        system = fsspec.filesystem(archive.kind, fo=(stream := archive.seekable()))
    weakref.finalize(system, stream.close)
    return system


def _listed(system: Any, folder: str) -> list[str]:
    """The paths, from `folder`, of the visible files under it. Links to folders are not followed."""
    paths = (path.removeprefix(folder).lstrip("/") for path in system.find(folder) if system.isfile(path))
    return sorted((path for path in paths if not _HIDDEN.search(path)), key=lambda path: (_stem(path), path))


def _stem(name: str) -> str:
    path = PurePath(name)
    while path.suffix.lower() in _DATA_ENDINGS:
        path = path.with_suffix("")
    return path.name


@contextmanager
def _damage_named(title: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except _DAMAGED as error:
        raise DamagedFile(f"{title} is cut off or damaged: {error}") from error


class _DbnAsCsv(io.RawIOBase):
    """A stream of CSV, which Databento's own package makes from a stream of DBN as it is read."""

    def __init__(self, stream: IO[bytes], title: str) -> None:
        self._dbn = dbn = require("databento_dbn", "dbn")
        self._stream, self._title, self._lines, self._csv = stream, title, 0, io.BytesIO()
        options = {"pretty_px": False, "pretty_ts": False, "map_symbols": True}
        self._transcoder = dbn.Transcoder(self._csv, dbn.Encoding.CSV, dbn.Compression.NONE, **options)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._csv.readinto(buffer)) and (block := self._stream.read(2**16)):
            self._csv.seek(0)
            self._csv.truncate()
            try:
                self._transcoder.write(block)
                self._transcoder.flush()
            except (self._dbn.DBNError, ValueError) as error:
                raise DamagedFile(f"{self._title} cannot be read as DBN: {error}") from error
            self._lines += self._csv.getvalue().count(b"\n")
            self._csv.seek(0)
        if not count and self._transcoder.buffer():
            where = f"record {self._lines}" if self._lines else "its header"  # the first line is no record
            raise DamagedFile(f"{self._title}, {where}: it is cut off")
        return count
