"""A book that is rebuilt from the size at each price, and from trades. A queue is assumed at each price."""

from bisect import insort
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from sekai.finance._book.recorded.building import TRADE_TYPES, DepthLog, EventLog, recording_of
from sekai.finance._book.recorded.clock import SECOND
from sekai.finance._book.recorded.recording import ADD, FILL, HIDDEN, REMOVE, UNKNOWN, Recording, Trades
from sekai.finance._book.rules import ASK, BID

# What a message is. REVEALED updates a level that was out of sight, so what it adds is of unknown age.
UPDATE, SNAPSHOT, TRADE, REVEALED = range(4)
_LONGEST_LAG = 10 * SECOND  # of a trade's arrival behind the update that shows it
_ASSUMED_LAG = SECOND  # the same, where no second clock tells which came first
_REMEMBERED_TRADES = 1000


class _Level:
    """One price on one side."""

    __slots__ = ("lots", "orders", "stamp")

    def __init__(self) -> None:
        self.orders: deque[tuple[int, int]] = deque()  # (entered, lots), front first
        self.lots = 0  # of all orders
        self.stamp = 0  # of the latest update


class _Fall(NamedTuple):
    """Lots of one order that an update took out, and that no trade has explained yet."""

    time: int
    stamp: int
    entered: int
    lots: int


class LevelQueues:
    """Applies messages, and notes the events and the depth that follow from them.

    A message has the `time` of its arrival, and a `stamp` that tells in which order the exchange made them.
    With `has_one_clock`, the two are the same.
    """

    def __init__(self, levels: int, has_one_clock: bool) -> None:
        self.events, self.depth = EventLog(), DepthLog(levels)
        self._has_one_clock = has_one_clock
        self._levels: dict[tuple[int, int], _Level] = {}  # by side and price
        self._falls: dict[tuple[int, int], deque[_Fall]] = defaultdict(deque)  # likewise; oldest first
        # (stamp, side, price, lots), newest first
        self._trades: deque[tuple[int, int, float, int]] = deque(maxlen=_REMEMBERED_TRADES)
        self._reported: list[tuple[int, float, int, int, bool]] = []  # the fields of `Trades`
        self._time = self._stamp = 0
        self._is_first_snapshot = False  # whose orders are older than the recording
        # While the book is being sent anew: the levels from before that have not been listed again.
        self._unconfirmed: set[tuple[int, int]] = set()

    def apply(
        self, time: int, stamp: int, kind: int, side: int, price: float, lots: int, starts_anew: bool
    ) -> None:
        """One message, in ticks and lots. The `side` of a trade is that of the resting orders, or 0.

        `starts_anew` means that the book before it no longer holds.
        """
        if self._unconfirmed and (time != self._time or kind != SNAPSHOT):
            self.finish()
        self._time, self._stamp = time, stamp
        if starts_anew:
            self._is_first_snapshot = not self._levels
            self._unconfirmed = set(self._levels)
        if kind == TRADE:
            self._trade(side, price, lots)
        elif price:
            self._unconfirmed.discard((side, int(price)))
            if lots := self._less_later_trades(side, price, lots):
                self._remove_older_levels(-side, price)  # those that it crosses, whose deletion was lost
            is_old = kind == REVEALED or (kind == SNAPSHOT and self._is_first_snapshot)
            self._resize(side, int(price), lots, is_old)
        self.depth.end_message(time)

    def recording(self, sessions: np.ndarray) -> Recording:
        """Call it after the last message."""
        self.finish()
        reported = np.array(self._reported, TRADE_TYPES)
        trades = Trades(*(reported[field].copy() for field in Trades._fields))
        return recording_of(self.events, self.depth, sessions)._replace(trades=trades)

    def finish(self) -> None:
        """Empty the levels that a snapshot left out."""
        for side, price in sorted(self._unconfirmed):
            self._resize(side, price, 0)
        self._unconfirmed = set()
        self.depth.end_message(self._time)

    def _less_later_trades(self, side: int, price: float, lots: int) -> int:
        """What is left of an update's `lots` after the trades that overtook it on its way."""
        for stamp, hit_side, hit_price, traded in self._trades:
            if stamp <= self._stamp:
                break
            if hit_side == side and side * price >= side * hit_price:
                lots = max(lots - traded, 0) if price == hit_price else 0
        return lots

    def _remove_older_levels(self, side: int, worst: float) -> None:
        """Those at the price `worst` or better, unless an update as recent as this message has shown them."""
        for price in self.depth.prices_to(side, worst):
            if self._levels[side, price].stamp < self._stamp:
                self._resize(side, price, 0)

    def _resize(self, side: int, price: int, lots: int, is_old: bool = False) -> None:
        """A rise is one new order at the back, and a fall is cancellations from the back."""
        time, level = self._time, self._levels.get((side, price))
        if level is None:
            level = self._levels[side, price] = _Level()
        level.stamp = self._stamp
        if (rise := lots - level.lots) > 0:
            level.orders.append((UNKNOWN if is_old else time, rise))
            level.lots = lots
            self.depth.change(time, side, price, rise)
            if not is_old:
                self.events.note(time, ADD, side, price, rise, time)
        falls = []
        while level.lots > lots:
            entered, size = level.orders.pop()
            cancelled = min(size, level.lots - lots)
            if size > cancelled:
                level.orders.append((entered, size - cancelled))
            self._note_removal(level, side, price, cancelled, entered)
            falls.append(_Fall(time, self._stamp, entered, cancelled))
        if falls:  # of these, a late trade gives back those nearest the front first
            self._recent_falls(side, price).extend(reversed(falls))
        if not lots:
            del self._levels[side, price]

    def _side_with_best_price(self, price: float) -> int:
        """The side whose best price this is, or was until an update that may have shown the trade; or 0."""
        leading = [side for side in (BID, ASK) if self.depth.prices_to(side, price) in ([], [price])]
        for side in leading:
            if (side, price) in self._levels:
                return side
        return next((side for side in leading if price % 1 == 0 and self._recent_falls(side, int(price))), 0)

    def _trade(self, named_side: int, price: float, lots: int) -> None:
        if not lots:
            return
        side = named_side or self._side_with_best_price(price)
        is_hidden = not side or price % 1 != 0  # nothing is displayed between ticks
        self._reported.append((self._time, price, lots, -named_side, is_hidden))
        if side:
            self._trades.appendleft((self._stamp, side, price, lots))
            self._remove_older_levels(side, side * (side * price // 1 + 1))  # from the next better tick on
        if is_hidden:
            self.events.note(self._time, HIDDEN, 0, price, lots, self._time)
        else:
            self._fill(side, int(price), lots)

    def _fill(self, side: int, price: int, lots: int) -> None:
        """From the front of the queue."""
        level = self._levels.get((side, price)) or _Level()
        self._put_back(level, side, price, lots)
        while lots and level.orders:
            entered, size = level.orders.popleft()
            filled = min(size, lots)
            if size > filled:
                level.orders.appendleft((entered, size - filled))
            self.events.note(self._time, FILL, side, price, filled, entered)
            self._note_removal(level, side, price, filled, entered)
            lots -= filled
        if lots:  # beyond the queue, it met an order that came after the latest update
            self.events.note(self._time, FILL, side, price, lots, self._time)
        if not level.lots:
            self._levels.pop((side, price), None)

    def _put_back(self, level: _Level, side: int, price: int, lots: int) -> None:
        """Undo the cancellations that were in truth this trade of `lots`.

        An update that is stamped no earlier than the trade shows it, even if the update arrived first.
        """
        falls = self._recent_falls(side, price)
        while falls and lots:
            fall = falls.popleft()
            if fall.stamp < self._stamp and not self._has_one_clock:
                continue
            size = min(fall.lots, lots)
            if fall.lots > size:
                falls.appendleft(fall._replace(lots=fall.lots - size))
            insort(level.orders, (fall.entered, size), key=lambda order: order[0])
            self._note_removal(level, side, price, -size, fall.entered)
            lots -= size

    def _note_removal(self, level: _Level, side: int, price: int, lots: int, entered: int) -> None:
        level.lots -= lots
        self.depth.change(self._time, side, price, -lots)
        self.events.note(self._time, REMOVE, side, price, lots, entered)

    def _recent_falls(self, side: int, price: int) -> deque[_Fall]:
        falls = self._falls[side, price]
        earliest = self._time - (_ASSUMED_LAG if self._has_one_clock else _LONGEST_LAG)
        while falls and falls[0].time < earliest:
            falls.popleft()
        return falls
