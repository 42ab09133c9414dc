"""A book that is rebuilt order by order, from a feed in which each order has an id."""

from typing import NamedTuple

import numpy as np

from sekai.finance._book.recorded.building import DepthLog, EventLog, recording_of
from sekai.finance._book.recorded.clock import SECOND
from sekai.finance._book.recorded.recording import ADD, FILL, HIDDEN, MOVE, REMOVE, UNKNOWN, Recording

# What a record says. A trade and its fills change nothing: cancellations or modifications follow for that.
ADDED, CANCELLED, MODIFIED, CLEARED, TRADED, FILLED, NOTHING = range(7)
_LONGEST_LAG = SECOND  # of the records that tell whom a trade filled


class _RestingOrder(NamedTuple):
    side: int
    price: int
    lots: int
    entered: int

    def keeps_its_place(self, side: int, price: int, lots: int) -> bool:
        return side == self.side and price == self.price and lots <= self.lots


class _ReportedTrade(NamedTuple):
    time: int
    side: int  # of the resting orders; 0 if the feed does not tell
    price: float
    lots: int


class OrderQueues:
    """Applies records, and notes the events and the depth that follow from them."""

    def __init__(self, levels: int) -> None:
        self.events, self.depth = EventLog(), DepthLog(levels)
        self._orders: dict[int, _RestingOrder] = {}
        self._filled: dict[int, int] = {}  # the lots of an order that have traded, and are still in the book
        self._time = 0
        self._aggressor = 0  # the order id of the latest trade, which is 0 if the feed does not tell
        self._sideless: _ReportedTrade | None = None  # a trade with no side; its lots count as hidden
        self._without_fills: list[_ReportedTrade] = []  # trades with a side: the lots that no order has lost
        self._is_in_snapshot = False
        # While the book is being sent anew: the orders from before that have not been listed again.
        self._unconfirmed: set[int] = set()

    def apply(
        self,
        time: int,
        action: int,
        side: int,
        price: float,
        lots: int,
        order_id: int,
        is_snapshot: bool,
        starts_anew: bool,
    ) -> None:
        """One record, in ticks and lots. A price of 0 means that it has none.

        `starts_anew` means that the book before it no longer holds.
        """
        if self._sideless and (action != FILLED or time > self._sideless.time + _LONGEST_LAG):
            self._finish_trade()
        if time != self._time and self._unconfirmed:
            self._finish_snapshot()
        self._time = time
        # Older files do not clear the book before a snapshot.
        if starts_anew or action == CLEARED or (is_snapshot and not self._is_in_snapshot):
            self._unconfirmed = set(self._orders)
        self._is_in_snapshot = is_snapshot
        if self._unconfirmed and not (is_snapshot or action == CLEARED):
            self._finish_snapshot()

        if action == ADDED and is_snapshot:
            self._confirm(order_id, side, int(price), lots)
        elif action == ADDED:
            self._replace(order_id, _RestingOrder(side, int(price), lots, time), ADD)
        elif action == CANCELLED:
            self._cancel(order_id, side, int(price), lots)
        elif action == MODIFIED:
            self._modify(order_id, side, int(price), lots)
        elif action == TRADED:
            self._trade(order_id, _ReportedTrade(time, -side, price, lots))
        elif action == FILLED:
            self._fill(order_id, side, price, lots)
        self.depth.end_message(time)

    def recording(self, sessions: np.ndarray) -> Recording:
        """Call it after the last record."""
        self._finish_trade()
        self._finish_snapshot()
        return recording_of(self.events, self.depth, sessions)

    def _finish_snapshot(self) -> None:
        """Remove the orders that were cleared, or that a snapshot left out."""
        for order_id in sorted(self._unconfirmed):
            self._remove(order_id)
        self._unconfirmed = set()
        self.depth.end_message(self._time)

    def _confirm(self, order_id: int, side: int, price: int, lots: int) -> None:
        """A snapshot lists an order that was resting already, so this is no arrival."""
        self._unconfirmed.discard(order_id)
        known = self._orders.get(order_id)
        if known and known.keeps_its_place(side, price, lots):
            self._remove(order_id, known.lots - lots)
        else:
            self._replace(order_id, _RestingOrder(side, price, lots, UNKNOWN), None)

    def _cancel(self, order_id: int, side: int, price: int, lots: int) -> None:
        if self._without_fills and order_id not in self._filled:
            order = self._orders.get(order_id) or _RestingOrder(side, price, lots, UNKNOWN)
            self._fill_from_trades(order, min(lots, order.lots))
        self._remove(order_id, lots)

    def _modify(self, order_id: int, side: int, price: int, lots: int) -> None:
        known, changed = self._orders.get(order_id), _RestingOrder(side, price, lots, self._time)
        if known is None or known.side != side:
            self._replace(order_id, changed, ADD)
        elif known.price != price:
            self._replace(order_id, changed, MOVE)
        elif lots > known.lots or self._filled.get(order_id, 0) >= known.lots:  # it grows, or is an iceberg
            self._replace(order_id, changed, None)
        else:
            self._cancel(order_id, side, price, known.lots - lots)

    def _trade(self, aggressor: int, trade: _ReportedTrade) -> None:
        self._aggressor = aggressor
        if not trade.side:
            self._sideless = trade
        elif trade.lots:
            self._without_fills.append(trade)
            if self.depth.is_crossed():
                self._remove_passed_over(trade.side, trade.price)

    def _fill(self, order_id: int, side: int, price: float, lots: int) -> None:
        self._without_fills = []
        if order_id and order_id == self._aggressor:
            return
        known = self._orders.get(order_id)
        if known:
            self._filled[order_id] = self._filled.get(order_id, 0) + lots
        if self._sideless:
            # An auction uncrosses the book and fills both sides, so its fills would count each lot twice.
            if known is None or self.depth.is_crossed():
                return
            self._sideless = self._sideless._replace(lots=0)
        if known and not side:
            side, price = known.side, known.price
        if side and price and lots:
            self.events.note(self._time, FILL, side, price, lots, known.entered if known else UNKNOWN)

    def _finish_trade(self) -> None:
        """A trade with no side is hidden, unless its fills have named displayed orders."""
        trade, self._sideless = self._sideless, None
        if trade and trade.lots:
            self.events.note(trade.time, HIDDEN, 0, trade.price, trade.lots, trade.time)

    def _fill_from_trades(self, order: _RestingOrder, lots: int) -> None:
        """Some feeds have no fill records. The `lots` that `order` loses right after a trade were filled."""
        waiting, side, has_filled = [], order.side, False
        for trade in self._without_fills:
            if self._time > trade.time + _LONGEST_LAG:
                continue
            is_reached = side == trade.side and order.price and side * order.price >= side * trade.price
            if filled := min(lots, trade.lots) if is_reached else 0:
                self.events.note(self._time, FILL, side, order.price, filled, order.entered)
                lots, has_filled = lots - filled, True
            # Once a later record is about something else, no more of that trade will follow.
            if trade.lots > filled and (has_filled or trade.time == self._time):
                waiting.append(trade._replace(lots=trade.lots - filled))
        self._without_fills = waiting

    def _remove_passed_over(self, side: int, price: float) -> None:
        """A trade at `price` shows that orders at better prices have gone, and their deletion was lost."""
        for order_id, order in list(self._orders.items()):
            if order.side == side and side * order.price > side * price and order_id not in self._filled:
                self._remove(order_id)

    def _replace(self, order_id: int, order: _RestingOrder, kind: int | None) -> None:
        """Put `order` at the back of its queue. `kind` is the event, or None if it is no arrival."""
        self._remove(order_id)
        side, price, lots, entered = order
        if not (price and lots):
            return
        self._orders[order_id] = order
        self.depth.change(self._time, side, price, lots)
        if kind is not None:
            self.events.note(self._time, kind, side, price, lots, entered)

    def _remove(self, order_id: int, lots: int | None = None) -> None:
        """Take out some lots, or all. An order that was never added is in no queue, so nothing moves up."""
        self._filled.pop(order_id, None)
        order = self._orders.get(order_id)
        if order is None or lots == 0:
            return
        side, price, resting, entered = order
        if lots is None or lots >= resting:
            lots = resting
            del self._orders[order_id]
        else:
            self._orders[order_id] = _RestingOrder(side, price, resting - lots, entered)
        self.depth.change(self._time, side, price, -lots)
        self.events.note(self._time, REMOVE, side, price, lots, entered)
