"""A recording of what an order flow does to the exact order book."""

from typing import Any

import numpy as np

from sekai.finance._book.exact._flow import ZeroIntelligenceFlow, checked_flow
from sekai.finance._book.exact._matching import Fill, OrderBook
from sekai.finance._book.recorded.building import MAX_MESSAGES, DepthLog, EventLog, recording_of, stretches
from sekai.finance._book.recorded.clock import SECOND
from sekai.finance._book.recorded.recording import ADD, FILL, MAX_PRICE, REMOVE, Recording
from sekai.utils import _checks as check

MIDNIGHT = int(np.datetime64("2020-01-01", "ns").astype(np.int64))  # when the book's clock shows 0
FIRST_MID = 10_000  # ticks
_LONGEST = 1e9  # seconds


def record(flow: Any, duration: float, seed: int, levels: int) -> Recording:
    """Run `flow` on a new book for `duration` seconds, keeping `levels` levels of each side."""
    flow = checked_flow(flow)
    duration = check.real("duration", duration, at_least=1 / SECOND, at_most=None)
    if isinstance(flow, ZeroIntelligenceFlow):
        # Each order arrives, and a limit order also leaves.
        expected = 2 * (2 * flow.limit_rate + flow.market_rate) * duration
        check.size("the flow over duration", expected, MAX_MESSAGES, "messages")
    check.real("duration", duration, at_most=_LONGEST)
    rng = np.random.default_rng(check.seed(seed))

    end = MIDNIGHT + round(duration * SECOND)
    book = _RecordedBook(levels, end)
    flow.initialise(book, rng, mid=FIRST_MID)
    flow.advance(book, rng, duration)
    return recording_of(book.event_log, book.depth_log, stretches([MIDNIGHT, end]))


class _RecordedBook(OrderBook):
    """A book that notes each change. Every public method of `OrderBook` makes its changes through these."""

    def __init__(self, levels: int, end: int) -> None:
        self.event_log, self.depth_log = EventLog(), DepthLog(levels)
        self._entered: dict[int, int] = {}  # resting order's id: nanosecond
        self._latest, self._end = MIDNIGHT, end
        self._is_matching = False
        super().__init__()

    def clear(self) -> None:
        for order_id in list(self._entered):
            self._remove(order_id)
        super().clear()

    def reduce(self, order_id: int, quantity: int) -> bool:
        before = self.get(order_id)
        if not super().reduce(order_id, quantity) or before is None:
            return False
        self._note_removal(order_id, int(before.side), before.price, before.quantity - int(quantity))
        return True

    def _rest(self, side: int, price: int, quantity: int, owner: int) -> int:
        if price > MAX_PRICE:
            check.size("a price of the flow", price, MAX_PRICE, "ticks")
        order_id = super()._rest(side, price, quantity, owner)
        self._entered[order_id] = now = self._now()
        self.event_log.note(now, ADD, side, price, quantity, now)
        self.depth_log.change(now, side, price, quantity)
        self.depth_log.end_message(now)
        return order_id

    def _remove(self, order_id: int) -> int:
        if not self._is_matching:  # `_take` notes the orders that it uses up
            side, rank, _, _ = self._orders[order_id]
            self._note_removal(order_id, side, side * rank, self._queues[side][rank][order_id])
            del self._entered[order_id]
        return super()._remove(order_id)

    def _take(
        self, side: int, quantity: int, owner: int, fills: list[Fill], *args: Any, **kwargs: Any
    ) -> int:
        earlier = len(fills)
        self._is_matching = True
        left = super()._take(side, quantity, owner, fills, *args, **kwargs)
        self._is_matching = False
        for fill in fills[earlier:]:
            maker = fill.maker_order_id
            self.event_log.note(self._now(), FILL, -side, fill.price, fill.quantity, self._entered[maker])
            self._note_removal(maker, -side, fill.price, fill.quantity)
            if maker not in self._orders:
                del self._entered[maker]
        return left

    def _note_removal(self, order_id: int, side: int, price: int, lots: int) -> None:
        now = self._now()
        self.event_log.note(now, REMOVE, side, price, lots, self._entered[order_id])
        self.depth_log.change(now, side, price, -lots)
        self.depth_log.end_message(now)

    def _now(self) -> int:
        now = MIDNIGHT + round(self.time * SECOND)
        if not self._latest <= now <= self._end:
            raise ValueError(
                f"the flow changed the book at time {self.time}, after a change at "
                f"{(self._latest - MIDNIGHT) / SECOND}; book.time must only rise, and not pass duration"
            )
        self._latest = now
        return now
