"""The zero-intelligence flow on tensor books, event by event, as `ZeroIntelligenceFlow` runs it."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sekai.finance._book.batched import matcher, tape
from sekai.finance._book.batched.matcher import Orders, best_price, on_side
from sekai.finance._book.batched.state import Books, Running, Stretch, with_fills, with_orders
from sekai.finance._book.exact._flow import ZeroIntelligenceFlow
from sekai.finance._book.rules import ASK, BACKGROUND, BID, passive_price

SEEDED_LEVELS, SEEDED_ORDERS = 10, 3
SEEDED = 2 * SEEDED_LEVELS * SEEDED_ORDERS  # the events that a new book takes from its tape


class FlowProgress(NamedTuple):
    """How far each book's flow has got; each [N]."""

    time_left: Tensor  # float64; negative once it has stopped
    events_read: Tensor
    sweep: Tensor  # lots that a market order has yet to take, positive to buy


def seeded(key: Tensor, tables: tuple[Tensor, Tensor], mid: int, capacity: int, max_trades: int) -> Books:
    """New books around `mid`, with sizes from the first `SEEDED` events on the tapes `key` [N]."""
    slots = itertools.product(range(1, SEEDED_LEVELS + 1), (BID, ASK), range(SEEDED_ORDERS))
    signed_prices = {
        number: side * (mid - side * level)
        for number, (level, side, _) in enumerate(slots)
        if mid - side * level >= 1
    }
    sizes = tape.events(key, key.new_tensor([*signed_prices])[:, None], *tables).size.T
    prices = key.new_tensor([*signed_prices.values()]).expand_as(sizes)
    columns = (prices, sizes, torch.full_like(sizes, BACKGROUND))
    orders = Orders(*(pad(values, (0, capacity - len(signed_prices))) for values in columns))
    last_price = torch.full_like(key, mid)
    touch = torch.stack([last_price - 1, last_price + 1], 1)
    return Books(orders, last_price, touch, key.new_zeros(key.shape[0], max_trades, 3))


def move(running: Running, progress: FlowProgress, stretch: Stretch) -> tuple[Running, FlowProgress]:
    """In each book with time left: refill an empty side, or go on with a market order, or draw an event."""
    orders, flows = running.books.orders, progress.time_left >= 0
    background = (orders.owners == BACKGROUND) & (orders.prices != 0)
    has_bids, has_asks = ((background & on_side(orders, side)).any(1) for side in (BID, ASK))
    refills = flows & ~(has_bids & has_asks)
    sweep = torch.where(refills, 0, progress.sweep)
    draws = flows & ~refills & (sweep == 0)

    event = tape.events(stretch.key, progress.events_read, stretch.offsets, stretch.sizes)
    limit_rate, market_rate, cancel_rate = stretch.rates.unbind(1)
    limits, arrivals, resting = 2 * limit_rate, 2 * limit_rate + 2 * market_rate, background.sum(1)
    rate = arrivals + cancel_rate * resting
    time_left = torch.where(draws, progress.time_left - event.wait / rate, progress.time_left)
    happens, kind = draws & (time_left >= 0), event.kind * rate

    side = torch.where(refills, torch.where(has_bids, ASK, BID), event.side)
    opposite = best_price(orders, on_side(orders, -side))
    anchor = torch.where(has_bids | has_asks, opposite, running.books.last_price)
    price = passive_price(side, anchor - side * event.offset, opposite)
    price = torch.where(refills | (happens & (kind < limits)), price, 0)
    nobody = torch.full_like(price, BACKGROUND)
    running = with_orders(running, *matcher.add(orders, side, price, event.size, nobody))

    cancelled = background & (background.cumsum(1) - 1 == (event.pick * resting).long()[:, None])
    orders = matcher.remove(running.books.orders, cancelled & (happens & (kind >= arrivals))[:, None])

    sweep = torch.where(happens & (kind >= limits) & (kind < arrivals), event.side * event.size, sweep)
    orders, fills = matcher.take(orders, sweep.sign(), sweep.abs(), orders.prices != 0)
    events_read = torch.where(draws | refills, progress.events_read + 1, progress.events_read)
    progress = FlowProgress(time_left, events_read, sweep - fills.taker_side * fills.lots)
    return with_fills(running, orders, fills, nobody), progress


def capacity_for(flow: ZeroIntelligenceFlow, duration: float, n_traders: int) -> int:
    """Room for a book's orders that runs out within `duration` about once in a billion, or less."""
    arrivals = 2 * flow.limit_rate * duration
    needed = SEEDED + arrivals + 7 * math.sqrt(arrivals) + 12
    if flow.cancel_rate:
        # Market orders aside, the count is a birth and death chain that is drawn to `usual`.
        usual = min(max(2 * flow.limit_rate / flow.cancel_rate, 2.0), needed)
        needed = min(needed, max(_climb(SEEDED, usual, 1e-9), _climb(0, usual, 1e-11)))
    return math.ceil((needed + 2 * n_traders) / 16) * 16


def _climb(start: int, usual: float, chance: float) -> float:
    """The count that a chain at `start`, or at `usual` if that is more, reaches only with this chance."""
    count = max(start, math.ceil(usual))
    while chance < 1 and count < 2**20:
        count += 1
        chance *= count / usual
    return count
