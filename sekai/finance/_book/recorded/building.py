"""The arrays of a `Recording`, gathered one message at a time."""

import itertools
import struct
from array import array
from bisect import bisect_left, bisect_right

import numpy as np

from sekai.finance._book.recorded.recording import Depth, Events, Flow, Recording
from sekai.finance._book.rules import ASK, BID
from sekai.utils import _checks as check

MAX_MESSAGES = 500_000_000
MAX_LEVELS = 1000

EVENT_TYPES = np.dtype(
    [("time", "i8"), ("kind", "i1"), ("side", "i1"), ("price", "f8"), ("size", "i8"), ("entered", "i8")]
)
_EVENT = struct.Struct("=qbbdqq")  # the bytes of one entry of `EVENT_TYPES`
TRADE_TYPES = np.dtype([("time", "i8"), ("price", "f8"), ("size", "i8"), ("side", "i1"), ("hidden", "?")])
# Python objects take several times the memory of arrays, so no more than this many are left waiting.
_WAITING = 2**16


class EventLog:
    """Events, in the order in which they are noted."""

    def __init__(self) -> None:
        self._bytes = bytearray()

    def note(self, time: int, kind: int, side: int, price: float, size: int, entered: int) -> None:
        """Append one event. The arguments are the fields of `Events`."""
        self._bytes += _EVENT.pack(time, kind, side, price, size, entered)

    def events(self) -> Events:
        """All that were noted."""
        table = np.frombuffer(self._bytes, EVENT_TYPES)
        return Events(*(table[field].copy() for field in Events._fields))


class DepthLog:
    """The lots at every price of a book, and the history of its best `levels` prices on each side."""

    def __init__(self, levels: int) -> None:
        self._levels = levels
        # For each side, best first: -side * price, which ascends and so can be searched, and beside it the
        # flat list of price, lots, price, lots. That ends in zeros, so that its head is a finished row.
        self._keys: dict[int, list[int]] = {BID: [], ASK: []}
        self._shown = {BID: [0] * (2 * levels), ASK: [0] * (2 * levels)}
        self._changed_at: int | None = None  # the time of a change to the best levels that has no row yet
        self._times: list[int] = []
        self._waiting: list[int] = []
        self._packed: list[Depth] = []
        self._numbers = 0
        self._touch = (0, 0, 0, 0)  # the best bid, its lots, the best ask and its lots
        self._touches = array("q")  # a time and those four, for each message that changed them

    def change(self, time: int, side: int, price: int, lots: int) -> None:
        """Add `lots`, which may be negative but not 0, at a price in ticks. Times must not fall."""
        if time != self._changed_at:
            self._finish_row()
        keys, shown, key = self._keys[side], self._shown[side], -side * price
        level = bisect_left(keys, key)
        place = 2 * level
        if shown[place] != price:
            keys.insert(level, key)
            shown[place:place] = price, lots
        elif shown[place + 1] + lots:
            shown[place + 1] += lots
        else:
            del keys[level], shown[place : place + 2]
        if level < self._levels:
            self._changed_at = time

    def end_message(self, time: int) -> None:
        """The changes so far are those of whole messages."""
        bids, asks = self._shown[BID], self._shown[ASK]
        if (touch := (bids[0], bids[1], asks[0], asks[1])) != self._touch:
            self._touch = touch
            self._touches.extend((time, *touch))

    def lots_to(self, side: int, worst: int) -> dict[int, int]:
        """The lots at each of `prices_to`."""
        lots = itertools.islice(self._shown[side], 1, None, 2)
        return dict(zip(self.prices_to(side, worst), lots, strict=False))

    def prices_to(self, side: int, worst: float) -> list[int]:
        """The occupied prices of a side, from the best to `worst`."""
        return self._shown[side][: 2 * bisect_right(self._keys[side], -side * worst) : 2]

    def is_crossed(self) -> bool:
        """Whether the best bid reaches the best ask."""
        return self._shown[BID][0] >= self._shown[ASK][0] > 0

    def depth(self) -> Depth:
        """The history so far."""
        self._finish_row()
        self._pack()
        times, levels = zip(*self._packed, strict=True)
        self._packed = []
        return Depth(np.concatenate(times), np.concatenate(levels)).without_repeats()

    def flow(self) -> Flow:
        """Of the messages so far."""
        touches = np.array(self._touches, np.int64).reshape(-1, 5)
        return Flow.of_touches(touches[:, 0], touches[:, 1:])

    def _finish_row(self) -> None:
        if self._changed_at is None:
            return
        self._times.append(self._changed_at)
        self._changed_at = None
        self._waiting += self._shown[BID][: 2 * self._levels]
        self._waiting += self._shown[ASK][: 2 * self._levels]
        if len(self._waiting) >= _WAITING:
            self._pack()

    def _pack(self) -> None:
        self._numbers += len(self._waiting)
        check.elements("changes of the book x levels x 4", self._numbers)
        by_side = np.fromiter(self._waiting, np.int64, len(self._waiting)).reshape(-1, 2, self._levels, 2)
        levels = narrowed(by_side).transpose(0, 2, 1, 3).reshape(-1, self._levels, 4)
        self._packed.append(Depth(np.array(self._times, np.int64), levels))
        self._times, self._waiting = [], []


def recording_of(events: EventLog, depth: DepthLog, sessions: np.ndarray) -> Recording:
    """What the logs hold. It has no halts."""
    noted = events.events()
    return Recording(noted, depth.depth(), sessions, stretches(), noted.trades(), depth.flow())


def narrowed(values: np.ndarray) -> np.ndarray:
    """Whole numbers as int32 where they fit, since depth takes most of a recording's memory."""
    bounds = np.iinfo(np.int32)
    fits = bounds.min <= values.min(initial=0) and values.max(initial=0) <= bounds.max
    return values.astype(np.int32 if fits else np.int64, copy=False)


def stretches(pairs: object = ()) -> np.ndarray:
    """`(K, 2)` int64 from pairs of a first and a last nanosecond, of which there may be none."""
    return np.array(pairs, np.int64).reshape(-1, 2)
