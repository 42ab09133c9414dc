"""The default BookReplay-v0 as one trader in plain Python, with no checks, info or closing order."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from benchmarks.by_hand import ByHand
from sekai.finance import BookData
from sekai.finance._book.recorded.recording import ADD, FILL, REMOVE

SECOND = 10**9
STILL_TAKEN = math.exp(-1 / 30)


class Second(NamedTuple):
    """A decision time, and what happens until the next one."""

    time: int
    depth: dict[int, dict[int, int]]  # for each side, the lots at each price, best first
    trades: np.ndarray  # [up to 16, 3] the latest: price, lots and the aggressor's side
    events: list[tuple[int, int, int, int, int]]  # kind, side, price, lots, and when the order entered


@functools.cache
def seconds() -> list[Second]:
    """The default recording, cut at its decision times once for all episodes."""
    events, depth, sessions, *_ = BookData.simulate()._recording
    times = np.arange(sessions[0, 0], sessions[0, 1] + 1, SECOND)
    columns = (events.kind, events.side, events.price.astype(np.int64), events.size, events.entered)
    rows = list(zip(*(column.tolist() for column in columns), strict=True))
    is_fill = events.kind == FILL
    trades = np.stack([events.price, events.size, -events.side], 1)[is_fill]
    cut = []
    for time in times.tolist():
        levels = depth.levels[np.searchsorted(depth.time, time, "right") - 1].tolist()
        sides = {
            side: {one[at]: one[at + 1] for one in levels if one[at + 1]} for side, at in ((1, 0), (-1, 2))
        }
        first, stop = np.searchsorted(events.time, [time, time + SECOND], "right")
        traded = np.count_nonzero(is_fill[:first])
        cut.append(Second(time, sides, trades[max(traded - 16, 0) : traded], rows[first:stop]))
    return cut


class Quote:
    __slots__ = ("price", "entered", "ahead")

    def __init__(self, price: int, entered: int, ahead: int) -> None:
        self.price, self.entered, self.ahead = price, entered, ahead


class PlainReplay(ByHand):
    """Side 1 buys and side -1 sells. Every order is of one lot."""

    horizon = 300

    def start(self) -> None:
        self.seconds = seconds()
        self.row = int(self.rng.integers(len(self.seconds) - self.horizon))
        self.quotes: dict[int, Quote] = {}
        self.taken = {1: 0.0, -1: 0.0}
        self.cash = self.inventory = 0
        self.wealth = 0.0

    def best(self, side: int) -> int:
        return next(iter(self.seconds[self.row].depth[side]))

    def trade(self, side: int, price: int) -> None:
        self.inventory += side
        self.cash -= side * price

    def take(self, side: int) -> None:
        gone = int(self.taken[-side] + 0.5)
        for price, lots in self.seconds[self.row].depth[-side].items():
            if lots > gone:
                self.trade(side, price)
                self.taken[-side] += 1
                return
            gone -= lots

    def requote(self, levels: dict[int, int]) -> None:
        now, asked = (
            self.seconds[self.row],
            {side: self.best(side) - side * (levels[side] - 1) for side in levels},
        )
        for side, own in list(self.quotes.items()):
            leads = levels[side] == 1 and side * own.price > side * asked[side]
            if not (levels[side] and (own.price == asked[side] or leads)):
                del self.quotes[side]
        for side, level in levels.items():
            if level and side not in self.quotes:
                price = asked[side]
                if (other := self.quotes.get(-side)) and side * price >= side * other.price:
                    price = other.price - side
                self.quotes[side] = Quote(price, now.time, now.depth[side].get(price, 0))

    def replay(self) -> None:
        for kind, side, price, lots, entered in self.seconds[self.row].events:
            own_side = -side if kind == ADD else side
            if (own := self.quotes.get(own_side)) is None:
                continue
            is_ahead = kind != ADD and price == own.price and entered <= own.entered
            if kind == REMOVE:
                own.ahead -= lots * is_ahead
            elif not is_ahead and own_side * own.price >= own_side * price:
                self.trade(own_side, self.quotes.pop(own_side).price)

    def advance(self, action: np.ndarray) -> np.ndarray:
        bid, ask, market = action[0].tolist()
        held = self.inventory
        if market != 1 and (market - 1) * held < 20:
            self.take(market - 1)
        can_buy, can_sell = max(held, self.inventory) < 20, min(held, self.inventory) > -20
        self.requote({1: bid * can_buy, -1: ask * can_sell})
        self.replay()
        self.row += 1
        self.taken = {side: lots * STILL_TAKEN for side, lots in self.taken.items()}
        before, self.wealth = self.wealth, self.cash + self.inventory * (self.best(1) + self.best(-1)) / 2
        return np.array([self.wealth - before - 0.01 * self.inventory**2])

    def observe(self) -> dict[str, Any]:
        now, mid = self.seconds[self.row], (self.best(1) + self.best(-1)) / 2
        book, trades = np.zeros((5, 4), np.float32), np.zeros((16, 3), np.float32)
        agent = np.array([self.inventory / 20, 1 - self.elapsed / self.horizon, 0, 0, 0, 0], np.float32)
        for column, side in enumerate((1, -1)):
            top = [(price - mid, lots) for price, lots in list(now.depth[side].items())[:5]]
            book[: len(top), 2 * column : 2 * column + 2] = top
            if own := self.quotes.get(side):
                agent[2 + column :: 2] = 1, min(max(own.ahead, 0), now.depth[side].get(own.price, 0))
        trades[: len(now.trades)] = now.trades - (mid, 0, 0)
        return {"book": book, "trades": {"values": trades, "mask": trades[:, 1] > 0}, "agent": agent}
