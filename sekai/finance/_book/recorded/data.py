"""`BookData`: recorded order flow, as users hold it."""

import hashlib
import os
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from sekai._tensors.trees import leaves
from sekai.finance._book.recorded import bars, clock, parts, simulation, storage
from sekai.finance._book.recorded.building import MAX_LEVELS
from sekai.finance._book.recorded.recording import Recording
from sekai.finance._book.recorded.storage import Description
from sekai.utils import _checks as check

_SIMULATED_TICK = 0.01
_DIGESTED_ROWS = 2**14  # at once, so that a digest never copies a whole array


class BookData:
    """The immutable order flow of one instrument, over one day or many.

    It comes from `read_book`, `BookData.simulate` or `BookData.load`. Prices are in ticks and sizes in lots.

    A time is ISO text, a datetime, a datetime64 or a Timestamp, or a number of seconds after the midnight
    before `start`. A naive time is on the source's clock: New York's for LOBSTER, and UTC for the others.
    A time with a zone is converted to that clock.
    """

    __slots__ = ("__weakref__", "_description", "_digest", "_recording")
    _recording: Recording
    _description: Description
    _digest: str | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a BookData comes from read_book(...), BookData.simulate() or BookData.load(path)")

    @classmethod
    def _of(cls, recording: Recording, description: Description) -> "BookData":
        """Take over the arrays of `recording`, which become read-only."""
        for array in leaves(recording):
            array.flags.writeable = False
        data = object.__new__(cls)
        object.__setattr__(data, "_recording", recording)
        object.__setattr__(data, "_description", description)
        object.__setattr__(data, "_digest", None)
        return data

    @classmethod
    def simulate(
        cls, flow: Any = None, duration: float = 3600.0, seed: int = 0, *, levels: int = 10
    ) -> "BookData":
        """Record `duration` seconds of `flow` in an `OrderBook`, from midnight on 2020-01-01.

        Args:
            flow: any object with `initialise` and `advance`; by default `ZeroIntelligenceFlow()`. It starts
                around a mid of 10,000 ticks of 0.01.
            seed: of the NumPy generator that the flow draws from.
            levels: the occupied prices to keep on each side.
        """
        levels = check.count("levels", levels, at_most=MAX_LEVELS)
        recording = simulation.record(flow, duration, seed, levels)
        return cls._of(recording, Description(_SIMULATED_TICK, 1.0, "", "", "the simulated recording"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "BookData":
        """Open a file that `save` wrote."""
        return cls._of(*storage.read(storage.as_path("path", path)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file under exactly this name. A file that is there is replaced whole or not at all."""
        storage.write(storage.as_path("path", path), self._recording, self._description)

    @property
    def tick_size(self) -> float:
        """One tick, in currency."""
        return self._description.tick_size

    @property
    def lot_size(self) -> float:
        """One lot, in units of the instrument."""
        return self._description.lot_size

    @property
    def symbol(self) -> str | None:
        """The instrument, if the source names it."""
        return self._description.symbol or None

    @property
    def levels(self) -> int:
        """How many occupied prices are kept on each side."""
        return int(self._recording.depth.levels.shape[1])

    @property
    def start(self) -> pd.Timestamp:
        """The first recorded moment, on the source's clock."""
        return pd.Timestamp(int(self._recording.sessions[0, 0]))

    @property
    def end(self) -> pd.Timestamp:
        """The last recorded moment, on the source's clock."""
        return pd.Timestamp(int(self._recording.sessions[-1, 1]))

    def depth(self, when: object, levels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Bid prices, bid sizes, ask prices and ask sizes, once every message up to `when` has acted.

        Each is int64 `(levels,)`, best first. Zeros stand for levels that are empty or were not kept, and for
        the whole book before `start`.
        """
        levels = check.count("levels", levels, at_most=MAX_LEVELS)
        history = self._recording.depth
        rows_so_far = np.searchsorted(history.time, self._nanoseconds("when", when), "right")
        table = np.zeros((4, levels), np.int64)
        if rows_so_far:
            table[:, : self.levels] = history.levels[rows_so_far - 1, :levels].T
        return table[0], table[1], table[2], table[3]

    def trades(self) -> pd.DataFrame:
        """Every trade but the auctions, by time: `price` in currency, `size` in units, `side` and `hidden`.

        `side` is +1 for a buyer's order, -1 for a seller's, and 0 if the source does not tell.
        """
        time, price, size, side, hidden = bars.without_auctions(self._recording)
        columns = {"price": price * self.tick_size, "size": size * self.lot_size, "side": side.astype(int)}
        return pd.DataFrame(columns | {"hidden": hidden}, pd.DatetimeIndex(time.view("M8[ns]"), name="time"))

    def bars(self, interval: float) -> pd.DataFrame:
        """A row at each multiple of `interval` seconds from midnight within a session, in currency and units.

        With the best prices b and a, their sizes B and A, and a prime for after a message:

        - as of the row's time, and NaN while a side is empty: `mid`, `spread`, `microprice`, which is
          (a B + b A) / (B + A), and `imbalance`, which is (B - A) / (B + A);
        - over (time - interval, time]: `volume`, `signed_volume`, `vwap` (NaN without a trade), the number of
          `trades`, and `order_flow_imbalance`, the sum of [b' >= b] B' - [b' <= b] B - [a' <= a] A' +
          [a' >= a] A over the messages.
        """
        interval = check.real("interval", interval, at_least=1e-6, at_most=86_400)
        return bars.bars(self._recording, round(interval * clock.SECOND), self.tick_size, self.lot_size)

    def between(self, start: Any = None, end: Any = None) -> "BookData":
        """The book as it stood at `start`, and the messages after that up to and including `end`."""
        first = self.start.value if start is None else self._nanoseconds("start", start)
        last = self.end.value if end is None else self._nanoseconds("end", end)
        if start is not None and end is not None and first >= last:
            raise ValueError(f"start must be before end, got {clock.shown(first)} and {clock.shown(last)}")
        return self._part(None if start is None else first, None if end is None else last)

    def split(self, *boundaries: Any) -> list["BookData"]:
        """Cut the recording into consecutive parts, one more than there are boundaries.

        Args:
            boundaries: increasing times, except that a float between 0 and 1 is a share of the recorded
                time, in which nights do not count. A message at a boundary goes to the earlier part.
        """
        if not boundaries:
            raise ValueError("split needs at least one boundary: a time or a fraction")
        times = [self._boundary(boundary) for boundary in boundaries]
        if times != sorted(set(times)):
            shown = ", ".join(map(clock.shown, times))
            raise ValueError(f"boundaries must be strictly increasing, but they fall at {shown}")
        return [self._part(first, last) for first, last in pairwise([None, *times, None])]

    def __repr__(self) -> str:
        events, _, sessions, halts, *_ = self._recording
        facts = [f"{self.start.floor('s')} to {self.end.floor('s')}", f"{len(events.time):,} events"]
        if len(sessions) > 1:
            facts.append(f"{len(sessions)} sessions")
        if len(halts):
            facts.append("1 halt" if len(halts) == 1 else f"{len(halts)} halts")
        facts += [f"{self.levels} levels", f"tick {self.tick_size:.12g}", f"lot {self.lot_size:.12g}"]
        return f"<BookData of {self.symbol or self._title}: {', '.join(facts)}>"

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a BookData is immutable, so {name} cannot be set")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a BookData is immutable, so {name} cannot be deleted")

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of, (self._recording, self._description)

    def __copy__(self) -> "BookData":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "BookData":
        return self

    @property
    def _title(self) -> str:
        return self._description.title

    def _nanoseconds(self, name: str, when: object) -> int:
        """`when` as the recording holds times. Errors call it `name`."""
        midnight = int(self._recording.sessions[0, 0]) // clock.DAY * clock.DAY
        return clock.nanoseconds(name, when, midnight, self._description.zone)

    def _identity(self) -> dict[str, Any]:
        """For a snapshot's fingerprint: the content, whatever file it came from."""
        if self._digest is None:
            object.__setattr__(self, "_digest", _digest(self._recording))
        return {"content": self._digest, "tick_size": self.tick_size, "lot_size": self.lot_size}

    def _boundary(self, boundary: Any) -> int:
        if isinstance(boundary, float | np.floating) and 0 < boundary < 1:
            return parts.time_at_share(self._recording.sessions, float(boundary))
        time = self._nanoseconds("boundary", boundary)
        # 1.0 is a slip for a fraction far more often than it means a second after midnight.
        is_whole_share = isinstance(boundary, float | np.floating) and boundary == 1
        if is_whole_share or not self.start.value < time < self.end.value:
            raise ValueError(
                f"a boundary must be a fraction between 0 and 1, or a time inside {self._title}, which runs "
                f"from {self.start} to {self.end}; got {boundary!r}"
            )
        return time

    def _part(self, first: int | None, last: int | None) -> "BookData":
        """From one nanosecond to another. None leaves that end as it is."""
        start = self.start.value - 1 if first is None else first
        end = self.end.value + 1 if last is None else last
        if (part := parts.cut(self._recording, start, end)) is None:
            since = "its start" if first is None else clock.shown(first)
            until = "its end" if last is None else clock.shown(last)
            raise ValueError(
                f"{self._title} has nothing from {since} to {until}; it runs from {self.start} to {self.end}"
            )
        return self._of(part, self._description)


def _digest(recording: Recording) -> str:
    """The same for equal values, whatever their width or byte order. Stored snapshots hold it."""
    digest = hashlib.sha256()
    for array in (*recording.events, *recording.depth, recording.sessions, recording.halts):
        digest.update(str(array.shape).encode())
        dtype = "<f8" if array.dtype.kind == "f" else "<i8"
        for first in range(0, len(array), _DIGESTED_ROWS):
            digest.update(array[first : first + _DIGESTED_ROWS].astype(dtype).tobytes())
    return digest.hexdigest()[:16]
