"""Matching by price and then by age, in N books at once. It knows nothing of accounts or of the flow.

A book is a list of orders, oldest first, so that an order's place is its time priority. Removing one shifts
the younger ones down. A side is a number or a tensor [N]; every tensor is int64, or bool for a condition.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

WORST = -(2**62)  # below every signed price


class Orders(NamedTuple):
    """Each [N, capacity], with zeros after a book's last order."""

    prices: Tensor  # signed by the side, so that higher is better on both
    sizes: Tensor
    owners: Tensor


class Fills(NamedTuple):
    """One trade in each book, or none where `lots` is 0; each [N]."""

    price: Tensor
    lots: Tensor
    maker: Tensor  # the owner of the resting order
    taker_side: Tensor


def on_side(orders: Orders, side: Tensor | int) -> Tensor:
    """[N, capacity]: the orders on `side`."""
    return orders.prices * (side[:, None] if isinstance(side, Tensor) else side) > 0


def best_price(orders: Orders, among: Tensor) -> Tensor:
    """[N]: of the orders `among` [N, capacity], which are all on one side; 0 if there is none."""
    best = torch.where(among, orders.prices, WORST).amax(1)
    return torch.where(best > WORST, best.abs(), 0)


def take(orders: Orders, side: Tensor, lots: Tensor, among: Tensor) -> tuple[Orders, Fills]:
    """One fill of a market order on `side` for `lots` [N], against the first in line `among` the others."""
    prices = torch.where(among & on_side(orders, -side), orders.prices, WORST)
    at_best = (prices == prices.amax(1, keepdim=True)) & (prices > WORST)
    first = at_best & (at_best.cumsum(1) == 1)
    price, size, maker = (torch.where(first, values, 0).sum(1) for values in orders)
    fills = Fills(price.abs(), torch.minimum(size, lots), maker, side)
    sizes = orders.sizes - torch.where(first, fills.lots[:, None], 0)
    return remove(orders._replace(sizes=sizes), first & (sizes == 0)), fills


def remove(orders: Orders, chosen: Tensor) -> Orders:
    """Without the order that is `chosen` [N, capacity], of which each book has at most one."""
    moves_down = chosen.cumsum(1) > 0
    return Orders(*(torch.where(moves_down, pad(values[:, 1:], (0, 1)), values) for values in orders))


def add(
    orders: Orders, side: Tensor | int, price: Tensor, size: Tensor, owner: Tensor
) -> tuple[Orders, Tensor]:
    """With a new order, which must not cross, wherever `price` [N] is not 0; and [N] where it did not fit."""
    count, capacity = (orders.prices != 0).sum(1), orders.prices.shape[1]
    here = (torch.arange(capacity, device=count.device) == count[:, None]) & (price > 0)[:, None]
    pairs = zip((side * price, size, owner), orders, strict=True)
    after = Orders(*(torch.where(here, new[:, None], values) for new, values in pairs))
    return after, (price > 0) & (count == capacity)


def depth(orders: Orders, side: int, levels: int) -> Tensor:
    """[N, levels, 2]: the price and the lots of the best occupied levels, and then zeros."""
    found, unseen = [], on_side(orders, side)
    for _ in range(levels):
        price = best_price(orders, unseen)
        here = unseen & (orders.prices == side * price[:, None])
        found.append(torch.stack([price, torch.where(here, orders.sizes, 0).sum(1)], 1))
        unseen = unseen & ~here
    return torch.stack(found, 1)


def lots_ahead(orders: Orders, chosen: Tensor) -> Tensor:
    """[N]: the lots that are older than the `chosen` order [N, capacity], at its price."""
    price = torch.where(chosen, orders.prices, 0).sum(1, keepdim=True)
    return torch.where((orders.prices == price) & (chosen.cumsum(1) == 0), orders.sizes, 0).sum(1)
