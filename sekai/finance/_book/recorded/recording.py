"""The one form in which every kind of recorded order flow is held.

Times are int64 nanoseconds since 1970 on the source's own clock. Prices are in ticks and sizes in lots.
"""

from typing import NamedTuple

import numpy as np

# What an event is. A message that both fills an order and takes it out of the book is two events.
ADD = 0  # a new order comes to rest
REMOVE = 1  # lots of a resting order leave its place in the queue; negative if they turn out not to have left
FILL = 2  # a displayed order trades
HIDDEN = 3  # a trade against no displayed order
MOVE = 4  # an order comes to rest, from the price at which the event just before removed it

UNKNOWN = np.iinfo(np.int64).min  # the entry time of an order that is older than the recording
MAX_PRICE = 2**31 - 1


class Events(NamedTuple):
    """Each (E,), in order of time."""

    time: np.ndarray
    kind: np.ndarray  # int8
    side: np.ndarray  # int8: of the resting order, or 0 for a hidden trade
    price: np.ndarray  # float64, and whole but for a hidden trade
    size: np.ndarray  # int64
    entered: np.ndarray  # when the order that is removed or filled took its place in the queue; else `time`

    def trades(self) -> "Trades":
        """One for each fill, and for each hidden trade."""
        chosen = (self.kind == FILL) | (self.kind == HIDDEN)
        time, kind, side, price, size, _ = (column[chosen] for column in self)
        return Trades(time, price, size, -side, kind == HIDDEN)


class Depth(NamedTuple):
    """The best occupied levels, each time that they change."""

    time: np.ndarray  # (S,) strictly increasing; a row follows every message at or before its time
    levels: np.ndarray  # (S, L, 4) bid price, bid size, ask price, ask size, best first, then zeros

    def without_repeats(self) -> "Depth":
        """Without the rows that equal the row before."""
        differs = np.ones(len(self.time), bool)
        differs[1:] = (self.levels[1:] != self.levels[:-1]).any(axis=(1, 2))
        return self if differs.all() else Depth(self.time[differs], self.levels[differs])


class Trades(NamedTuple):
    """Each (T,), as the source reports them. Where queues are assumed, one of them may be several events."""

    time: np.ndarray
    price: np.ndarray  # float64
    size: np.ndarray  # int64
    side: np.ndarray  # int8: of the aggressor, or 0 if the source does not tell
    hidden: np.ndarray  # bool


class Flow(NamedTuple):
    """Each (F,): the order-flow imbalance of the messages that have any. `Depth` shows only their sum."""

    time: np.ndarray
    lots: np.ndarray  # int64

    @classmethod
    def of_touches(cls, time: np.ndarray, touches: np.ndarray) -> "Flow":
        """From the best bid, its lots, the best ask and its lots `(N, 4)` after each of N messages."""
        bid, bid_lots, ask, ask_lots = touches.astype(np.int64).T
        bid_move, ask_move = np.diff(bid), np.diff(np.where(ask > 0, ask, MAX_PRICE + 1))
        lots = (bid_move >= 0) * bid_lots[1:] - (bid_move <= 0) * bid_lots[:-1]
        lots -= (ask_move <= 0) * ask_lots[1:] - (ask_move >= 0) * ask_lots[:-1]
        return cls(time[1:][lots != 0], lots[lots != 0])


class Recording(NamedTuple):
    """One day or many of one instrument."""

    events: Events
    depth: Depth
    # Each (K, 2): the first and the last nanosecond of stretches of time, which are apart and in order.
    sessions: np.ndarray  # that were recorded; between two lies a night
    halts: np.ndarray  # within those, in which trading was halted
    trades: Trades
    flow: Flow
