"""The file that `BookData.save` writes: an uncompressed NumPy archive, without pickles."""

import os
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sekai.finance._book.recorded.building import EVENT_TYPES, TRADE_TYPES
from sekai.finance._book.recorded.recording import MOVE, Depth, Events, Flow, Recording, Trades
from sekai.utils._files import replacing

FORMAT = 2  # format 1 is the same without moves, negative removals, trades and flow
_FORMAT_ENTRY = "sekai_book_format"
# How a saved file begins, even if its end is missing: a zip's first entry, and then that entry's name.
SIGNATURE = rb"PK\x03\x04.{26}" + _FORMAT_ENTRY.encode()


class Description(NamedTuple):
    """What a recording's numbers mean, and where they came from."""

    tick_size: float
    lot_size: float
    symbol: str  # "" if the source names none
    zone: str  # whose time the clock keeps; "" for a simulation
    title: str  # names the source in errors


def as_path(name: str, path: object) -> Path:
    """A path that the user gave as the argument `name`."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"{name} must be a path, got {path!r:.80}")
    return Path(path).expanduser()


def write(path: Path, recording: Recording, description: Description) -> None:
    """Replace `path` in one move, so that an interrupted write leaves what was there."""
    entries: dict[str, Any] = {
        _FORMAT_ENTRY: FORMAT,  # first, which is where `SIGNATURE` looks
        **description._asdict(),
        **{f"event_{name}": column for name, column in recording.events._asdict().items()},
        **{f"depth_{name}": column for name, column in recording.depth._asdict().items()},
        **{f"trade_{name}": column for name, column in recording.trades._asdict().items()},
        **{f"flow_{name}": column for name, column in recording.flow._asdict().items()},
        "sessions": recording.sessions,
        "halts": recording.halts,
    }
    with replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, **entries)


def read(path: Path) -> tuple[Recording, Description]:
    """The content of a saved file, whose title is then the file's name."""
    with path.open("rb") as file:
        head = file.read(100)
    if not re.match(SIGNATURE, head, re.DOTALL):
        raise ValueError(f"{path} was not written by BookData.save; read_book reads vendors' files")
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as entries:
            version = int(entries[_FORMAT_ENTRY])
            if 1 <= version <= FORMAT:
                return _recording(entries, version), _description(entries, path.name)
    except (zipfile.BadZipFile, EOFError, LookupError, NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is cut off or damaged ({error}); save it again from its source") from error
    raise ValueError(
        f"{path} has format {version}, and this sekai reads formats 1 to {FORMAT}; upgrade sekai"
    )


def _description(entries: Mapping[str, np.ndarray], title: str) -> Description:
    tick_size, lot_size = float(entries["tick_size"]), float(entries["lot_size"])
    if not (tick_size > 0 and lot_size > 0):
        raise ValueError("its tick or its lot is not positive")
    return Description(tick_size, lot_size, str(entries["symbol"]), str(entries["zone"]), title)


def _recording(entries: Mapping[str, np.ndarray], version: int) -> Recording:
    """The zip's checksums notice a changed byte, so these checks are for a file that other code rewrote."""

    def typed(name: str, dtype: np.dtype | type) -> np.ndarray:
        return entries[name].astype(dtype, casting="equiv", copy=False)

    events = Events(*(typed(f"event_{name}", EVENT_TYPES[name]) for name in Events._fields))
    levels = entries["depth_levels"]
    levels = levels.astype(np.int32 if levels.itemsize == 4 else np.int64, casting="equiv", copy=False)
    depth = Depth(typed("depth_time", np.int64), levels)
    sessions, halts = typed("sessions", np.int64), typed("halts", np.int64)
    if version == 1:  # all the messages of one instant then count as one
        trades, flow = events.trades(), Flow.of_touches(depth.time, levels[:, 0])
    else:
        trades = Trades(*(typed(f"trade_{name}", TRADE_TYPES[name]) for name in Trades._fields))
        flow = Flow(*(typed(f"flow_{name}", np.int64) for name in Flow._fields))

    shapes_agree = (
        all(column.shape == (len(series.time),) for series in (events, trades, flow) for column in series)
        and levels.shape[:1] == depth.time.shape
        and levels.shape[2:] == (4,)
        and sessions.shape[1:] == halts.shape[1:] == (2,)
        and len(sessions) > 0
    )
    if not shapes_agree:
        raise ValueError("the shapes of its arrays do not agree")
    all_times = (events.time, depth.time, trades.time, flow.time, sessions, halts)
    if any((np.diff(times.ravel()) < 0).any() for times in all_times):
        raise ValueError("its times run backwards")
    if ((events.kind < 0) | (events.kind > MOVE)).any():
        raise ValueError("it has an unknown kind of event")
    return Recording(events, depth, sessions, halts, trades, flow)
