"""A limit order book with price-time priority. Prices are in ticks and quantities in lots."""

import math
from bisect import bisect_left, insort
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from sekai.finance._book.rules import BACKGROUND, passive_price
from sekai.utils import _checks as check

_LARGEST = 10**15  # of a price or a size, so that a mid is exact in float64
_MAX_DEPTH = 10**7


class Side(IntEnum):
    """The side of an order, as the sign of the inventory that it would add."""

    BID = 1
    ASK = -1


_SIDES = {1: Side.BID, -1: Side.ASK}


class Order(NamedTuple):
    """A resting order as it stood when it was looked up. `quantity` is what is left of it."""

    order_id: int
    side: Side
    price: int
    quantity: int
    owner: int
    time: float


class Fill(NamedTuple):
    """A trade between a resting order (the maker) and an incoming one (the taker), at the maker's price."""

    price: int
    quantity: int
    maker_order_id: int
    taker_order_id: int
    maker_owner: int
    taker_owner: int
    taker_side: Side
    time: float


class OrderBook:
    """Matches orders by price and then by age. Prices (ticks) and sizes (lots) are whole numbers from 1.

    `time` stamps orders and fills, and is moved by whoever drives the book. `last_price` is that of the
    latest fill, or None. Order ids count from 1.
    """

    # Private methods trust their arguments. A price's rank is side * price: higher is better on both sides.
    __slots__ = (
        *("_background", "_background_price", "_ids_of", "_last_id", "_orders", "_queues", "_ranks"),
        *("last_price", "time"),
    )

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Return to the state of a new book: no orders, time 0, and ids from 1."""
        self.time = 0.0
        self.last_price: int | None = None
        self._last_id = 0
        self._orders: dict[int, tuple[int, int, int, float]] = {}  # id: (side, rank, owner, time)
        self._queues: dict[int, dict[int, dict[int, int]]] = {1: {}, -1: {}}  # side: rank: id: size, by age
        self._ranks: dict[int, list[int]] = {1: [], -1: []}  # side: occupied ranks, the best last
        self._ids_of: dict[int, list[int]] = {BACKGROUND: []}  # owner: ids, by age
        self._background = {1: 0, -1: 0}  # side: how many of its orders are the background's
        self._background_price = 0  # of the latest fill of one of those

    def limit(
        self, side: Side | int, price: int, quantity: int, owner: int = BACKGROUND
    ) -> tuple[int | None, list[Fill]]:
        """Trade at `price` or better and rest what is left. The id is None if nothing rests."""
        side, price, quantity = _side(side), _whole("price", price), _whole("quantity", quantity)
        owner = _owner(owner)
        fills: list[Fill] = []
        left = self._take(side, quantity, owner, fills, worst_rank=-side * price)
        if not left:
            return None, fills
        self._last_id -= 1  # the remainder rests under the id that traded
        return self._rest(side, price, left, owner), fills

    def market(self, side: Side | int, quantity: int, owner: int = BACKGROUND) -> tuple[int, list[Fill]]:
        """Trade at any price and drop what is left; `Side.BID` buys. Returns the order's id and its fills."""
        fills: list[Fill] = []
        self._take(_side(side), _whole("quantity", quantity), _owner(owner), fills)
        return self._last_id, fills

    def cancel(self, order_id: int) -> bool:
        """Remove an order. False if it is not resting."""
        if order_id not in self._orders:
            return False
        self._remove(order_id)
        return True

    def reduce(self, order_id: int, quantity: int) -> bool:
        """Give an order a new, smaller size, keeping its place. False if it is not resting."""
        quantity = _whole("quantity", quantity)
        if order_id not in self._orders:
            return False
        queue = self._queue_of(order_id)
        if quantity >= queue[order_id]:
            raise ValueError(f"quantity must be below the order's size of {queue[order_id]}, got {quantity}")
        queue[order_id] = quantity
        return True

    def get(self, order_id: int) -> Order | None:
        """The order, or None if it is not resting."""
        return self._order(order_id) if order_id in self._orders else None

    def queue_ahead(self, order_id: int) -> int:
        """The volume of older orders at this order's price. KeyError if it is not resting."""
        ahead = 0
        for other, size in self._queue_of(order_id).items():
            if other == order_id:
                break
            ahead += size
        return ahead

    def best_bid(self) -> int | None:
        """The highest bid, or None."""
        ranks = self._ranks[1]
        return ranks[-1] if ranks else None

    def best_ask(self) -> int | None:
        """The lowest ask, or None."""
        ranks = self._ranks[-1]
        return -ranks[-1] if ranks else None

    def mid(self) -> float | None:
        """Halfway between the best prices; None if a side is empty."""
        bid, ask = self.best_bid(), self.best_ask()
        return None if bid is None or ask is None else (bid + ask) / 2

    def spread(self) -> int | None:
        """The best ask less the best bid; None if a side is empty."""
        bid, ask = self.best_bid(), self.best_ask()
        return None if bid is None or ask is None else ask - bid

    def depth(self, levels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Bid prices, bid sizes, ask prices and ask sizes of the best occupied levels.

        Each is int64 `(levels,)`, best first and padded with zeros.
        """
        levels = check.count("levels", levels, at_most=_MAX_DEPTH)
        table = np.zeros((4, levels), np.int64)
        for row, side in ((0, 1), (2, -1)):
            prices, sizes = self._top(side, levels)
            table[row : row + 2, : len(prices)] = prices, sizes
        return table[0], table[1], table[2], table[3]

    def volume_at(self, side: Side | int, price: int) -> int:
        """The lots resting at one price."""
        side = _side(side)
        return sum(self._queues[side].get(side * _whole("price", price, 0), {}).values())

    def n_levels(self, side: Side | int) -> int:
        """The number of occupied prices on a side."""
        return len(self._ranks[_side(side)])

    def orders_of(self, owner: int) -> list[Order]:
        """An owner's resting orders, oldest first."""
        return [self._order(order_id) for order_id in self._ids_of.get(_owner(owner), ())]

    def n_orders_of(self, owner: int) -> int:
        """The number of an owner's resting orders."""
        return len(self._ids_of.get(_owner(owner), ()))

    def __len__(self) -> int:
        return len(self._orders)

    def __repr__(self) -> str:
        return f"<OrderBook of {len(self)} orders, bid {self.best_bid()}, ask {self.best_ask()}>"

    def _order(self, order_id: int) -> Order:
        side, rank, owner, time = self._orders[order_id]
        return Order(order_id, _SIDES[side], side * rank, self._queues[side][rank][order_id], owner, time)

    def _queue_of(self, order_id: int) -> dict[int, int]:
        side, rank, _, _ = self._orders[order_id]
        return self._queues[side][rank]

    def _top(self, side: int, levels: int) -> tuple[list[int], list[int]]:
        """The prices and the volumes of up to `levels` best levels."""
        ranks, queues = self._ranks[side][: -levels - 1 : -1], self._queues[side]
        return [side * rank for rank in ranks], [sum(queues[rank].values()) for rank in ranks]

    def _best_without(self, side: int, order_id: int) -> int:
        """The best price on a side if one order were not there, or 0."""
        for rank in reversed(self._ranks[side]):
            queue = self._queues[side][rank]
            if len(queue) > 1 or order_id not in queue:
                return side * rank
        return 0

    def _rest(self, side: int, price: int, quantity: int, owner: int) -> int:
        """Queue a new order that does not cross, and return its id."""
        self._last_id = order_id = self._last_id + 1
        rank, queues = side * price, self._queues[side]
        self._orders[order_id] = side, rank, owner, self.time
        if rank in queues:
            queues[rank][order_id] = quantity
        else:
            queues[rank] = {order_id: quantity}
            insort(self._ranks[side], rank)
        if owner == BACKGROUND:
            self._background[side] += 1
            self._ids_of[owner].append(order_id)
        else:
            self._ids_of.setdefault(owner, []).append(order_id)
        return order_id

    def _post(self, side: int, price: int, quantity: int, owner: int) -> int:
        """Rest an order as near `price` as it can without crossing. Returns its id, or 0 if no price can."""
        opposite = self._ranks[-side]
        price = passive_price(side, price, -side * opposite[-1] if opposite else 0)
        return self._rest(side, price, quantity, owner) if price else 0

    def _remove(self, order_id: int) -> int:
        """Remove a resting order, and return its side."""
        side, rank, owner, _ = self._orders.pop(order_id)
        queues, ids = self._queues[side], self._ids_of[owner]
        queue = queues[rank]
        del queue[order_id], ids[bisect_left(ids, order_id)]
        if not queue:
            ranks = self._ranks[side]
            del queues[rank], ranks[bisect_left(ranks, rank)]
        if owner == BACKGROUND:
            self._background[side] -= 1
        elif not ids:
            del self._ids_of[owner]
        return side

    def _take(
        self,
        side: int,
        quantity: int,
        owner: int,
        fills: list[Fill],
        worst_rank: float = -math.inf,
        skipped: int = 0,
        background_orders: float = math.inf,
    ) -> int:
        """Match a new order. Adds to `fills` and returns the lots left.

        It passes over the order `skipped`, and stops once it has used up that many `background_orders`.
        """
        self._last_id = taker = self._last_id + 1
        queues, taker_side, emptied = self._queues[-side], _SIDES[side], []
        for rank in reversed(self._ranks[-side]):
            if not (quantity and background_orders) or rank < worst_rank:
                break
            queue, price = queues[rank], -side * rank
            for maker, size in queue.items():
                if maker == skipped:
                    continue
                if size > quantity:
                    queue[maker], size = size - quantity, quantity
                else:
                    emptied.append(maker)
                maker_owner = self._orders[maker][2]
                fills.append(Fill(price, size, maker, taker, maker_owner, owner, taker_side, self.time))
                self.last_price = price
                quantity -= size
                if maker_owner == BACKGROUND:
                    self._background_price, background_orders = price, background_orders - 1
                if not (quantity and background_orders):
                    break
        for maker in emptied:
            self._remove(maker)
        return quantity


def _whole(name: str, value: object, at_least: int = 1) -> int:
    return check.count(name, value, at_least=at_least, at_most=_LARGEST)


def _owner(value: object) -> int:
    return _whole("owner", value, -_LARGEST)


def _side(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value not in (1, -1):
        raise ValueError(f"side must be Side.BID (1) or Side.ASK (-1), got {value!r:.80}")
    return int(value)
