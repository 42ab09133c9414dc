"""The default order book market as one book in plain Python, with no checks and no info."""

import math
import random
from bisect import bisect
from collections import deque
from itertools import accumulate
from typing import Any

import numpy as np

from benchmarks.by_hand import ByHand

OFFSETS = list(accumulate(math.exp(-0.5 * k) for k in range(10)))
SIZES = list(accumulate(math.exp(-2) * 2**k / math.factorial(k) for k in range(20)))


class Order:
    __slots__ = ("side", "price", "lots", "place")

    def __init__(self, side: int, price: int, lots: int, place: int | None) -> None:
        # `place` is its index among the background orders, and None for the agent's.
        self.side, self.price, self.lots, self.place = side, price, lots, place


class PlainBook(ByHand):
    """Side 1 buys and side -1 sells. Each price has a queue."""

    horizon = 300

    def start(self) -> None:
        self.random = random.Random(int(self.rng.integers(2**62))).random
        self.queues: dict[int, dict[int, list[Order]]] = {1: {}, -1: {}}
        self.background: list[Order] = []
        self.quotes: dict[int, Order] = {}
        self.trades: deque[tuple[int, int, int]] = deque(maxlen=16)
        self.cash = self.inventory = self.wealth = 0
        self.last = 10_000
        for side in (1, -1):
            for index in range(30):
                self.rest(side, self.last - side * (1 + index // 3))
        self.flow(20.0)
        self.trades.clear()

    def best(self, side: int) -> int:
        return (max if side == 1 else min)(self.queues[side], default=self.last)

    def rest(self, side: int, price: int) -> None:
        order = Order(side, price, 1 + bisect(SIZES, self.random()), len(self.background))
        self.background.append(order)
        self.queues[side].setdefault(price, []).append(order)

    def arrive(self, side: int) -> None:
        self.rest(side, self.best(-side) - side * (1 + bisect(OFFSETS, self.random() * OFFSETS[-1])))

    def remove(self, order: Order) -> None:
        queue = self.queues[order.side][order.price]
        queue.remove(order)
        if not queue:
            del self.queues[order.side][order.price]
        if order.place is None:
            del self.quotes[order.side]
        elif (moved := self.background.pop()) is not order:
            self.background[order.place], moved.place = moved, order.place

    def take(self, side: int, lots: int, agent: bool = False) -> None:
        for price in sorted(self.queues[-side], reverse=side == -1):
            for order in self.queues[-side][price][:]:
                if agent and order.place is None:
                    continue
                traded, self.last = min(lots, order.lots), price
                self.trades.append((price, traded, side))
                bought = side * traded * (agent - (order.place is None))
                self.inventory += bought
                self.cash -= bought * price
                order.lots -= traded
                lots -= traded
                if not order.lots:
                    self.remove(order)
                if not lots:
                    return

    def flow(self, duration: float) -> None:
        while True:
            rate = 24 + 0.5 * len(self.background)
            duration += math.log(1 - self.random()) / rate
            if duration < 0:
                return
            kind = self.random() * rate
            if kind < 20:
                self.arrive(1 if kind < 10 else -1)
                continue
            if kind < 24:
                hit = 1 if kind < 22 else -1
                self.take(-hit, 1 + bisect(SIZES, self.random()))
            else:
                order = self.background[int(2 * (kind - 24))]
                hit = order.side
                self.remove(order)
            if not self.queues[hit]:
                self.arrive(hit)

    def quote(self, side: int, level: int) -> None:
        own, queues = self.quotes.get(side), self.queues[side]
        others = (price for price, queue in queues.items() if len(queue) > 1 or queue[0] is not own)
        price = (max if side == 1 else min)(others, default=self.best(side)) - side * (level - 1)
        if own and level and (own.price == price or (level == 1 and side * own.price > side * price)):
            return
        if own:
            self.remove(own)
        if level:
            self.quotes[side] = Order(side, price, 1, None)
            queues.setdefault(price, []).append(self.quotes[side])

    def advance(self, action: np.ndarray) -> np.ndarray:
        bid, ask, market = action[0].tolist()
        if market != 1 and (market - 1) * self.inventory < 20:
            self.take(market - 1, 1, agent=True)
        self.quote(1, bid if self.inventory < 20 else 0)
        self.quote(-1, ask if self.inventory > -20 else 0)
        self.flow(1.0)
        before, self.wealth = self.wealth, self.cash + self.inventory * (self.best(1) + self.best(-1)) / 2
        return np.array([self.wealth - before - 0.01 * self.inventory**2])

    def observe(self) -> dict[str, Any]:
        mid = (self.best(1) + self.best(-1)) / 2
        book, trades = np.zeros((5, 4), np.float32), np.zeros((16, 3), np.float32)
        agent = np.array([self.inventory / 20, 1 - self.elapsed / self.horizon, 0, 0, 0, 0], np.float32)
        for column, side in enumerate((1, -1)):
            queues = self.queues[side]
            top = [(p - mid, sum(o.lots for o in queues[p])) for p in sorted(queues, reverse=side == 1)[:5]]
            if top:
                book[: len(top), 2 * column : 2 * column + 2] = top
            if own := self.quotes.get(side):
                queue = queues[own.price]
                agent[2 + column :: 2] = 1, sum(order.lots for order in queue[: queue.index(own)])
        if self.trades:
            trades[: len(self.trades)] = [(price - mid, lots, side) for price, lots, side in self.trades]
        return {"book": book, "trades": {"values": trades, "mask": trades[:, 1] > 0}, "agent": agent}
