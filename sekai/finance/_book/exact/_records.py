"""What an order book reports. Prices are in ticks and quantities in lots."""

from enum import IntEnum
from typing import NamedTuple


class Side(IntEnum):
    """The side of an order, as the sign of the inventory that it would add."""

    BID = 1
    ASK = -1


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
