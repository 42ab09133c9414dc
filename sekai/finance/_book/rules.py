"""What becomes of a trader's action, in any kind of book.

Prices are whole ticks from 1 up, so a price of 0 means that there is none. Each function takes Python
numbers or tensors. Numba compiles them too, so they use nothing but operators and `choose`.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

BID, ASK = 1, -1  # a side is the sign of the inventory that its orders would add
BACKGROUND = -1  # the owner of orders that belong to no trader
ON_ARRIVAL = -1  # in place of a price that was seen: the one that the book has when the action arrives
SAME_TIME = 1 - 1e-12  # times in this ratio coincide, as 3 * 0.1 and 0.3 must


class Decision(NamedTuple):
    """An action on its way to the book."""

    bid_level: Any  # 0 for no quote
    ask_level: Any
    market_side: Any  # 0 for no market order
    seen_bid: Any  # the best price among the orders of others, which the level counts from
    seen_ask: Any


def choose(condition: Any, chosen: Any, other: Any) -> Any:
    """`torch.where`, for Python numbers too."""
    if isinstance(condition, (bool, np.bool_)):  # asking for a Tensor would take longer than most rules do
        return chosen if condition else other
    return torch.where(condition, chosen, other)


def has_room(inventory: Any, side: Any, order_size: Any, max_inventory: Any) -> Any:
    """Whether a whole order on `side` keeps the inventory within its limit. Side 0, no order, always does."""
    return side * inventory + order_size <= max_inventory


def within_limit(decision: Decision, inventory: Any, order_size: Any, max_inventory: Any) -> Decision:
    """`decision` without the orders that `inventory` leaves no room for.

    It is applied when the trader decides, when the action arrives and after its market order. So a side
    can close on the way, but never reopens.
    """
    return Decision(
        choose(has_room(inventory, BID, order_size, max_inventory), decision.bid_level, 0),
        choose(has_room(inventory, ASK, order_size, max_inventory), decision.ask_level, 0),
        choose(has_room(inventory, decision.market_side, order_size, max_inventory), decision.market_side, 0),
        decision.seen_bid,
        decision.seen_ask,
    )


def asked_price(side: Any, level: Any, best: Any, last_best: Any) -> Any:
    """The price `level - 1` ticks behind `best`, or behind `last_best` if the side has no other order."""
    return choose(best > 0, best, last_best) - side * (level - 1)


def quote_stays(side: Any, level: Any, resting: Any, asked: Any, best: Any) -> Any:
    """Whether the quote at the price `resting` keeps its place: it is where asked, or leads at level 1."""
    leads = (best == 0) | (side * resting >= side * best)
    return (resting > 0) & (level > 0) & ((resting == asked) | ((level == 1) & leads))


def passive_price(side: Any, price: Any, opposite: Any) -> Any:
    """The price nearest `price` that stops short of the `opposite` best one; 0 if no price does."""
    price = choose(price < 1, 1, price)
    crosses = (opposite > 0) & (side * price >= side * opposite)
    return choose(crosses, opposite - side, price)
