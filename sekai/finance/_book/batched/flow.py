"""The zero-intelligence flow on tensor books, event by event, as `ZeroIntelligenceFlow` runs it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.portable import Portable, constant
from sekai._tensors.random import BITS, integer_pairs
from sekai._tensors.tracing import is_traced
from sekai.finance._book.batched.book import BACKGROUND, BID, Book, Matcher

SEEDED_LEVELS, SEEDED_ORDERS = 10, 3
_SHORT_TABLE = 32


class Events(NamedTuple):
    """Entries of each book's tape; each [..., N]."""

    wait: Tensor  # float64, exponential with mean 1
    kind: Tensor  # float64 in [0, 1)
    side: Tensor
    offset: Tensor
    size: Tensor
    pick: Tensor  # float64 in [0, 1)


class Progress(NamedTuple):
    """How far each book is through a stretch of time; each [N]."""

    time_left: Tensor  # float64; negative once the stretch is over
    taken: Tensor  # events read from the tape
    sweep: Tensor  # lots that a market order has yet to take, positive to buy
    refill: Tensor  # the side that was just emptied, or 0
    most_orders: Tensor


class TensorFlow(Portable):
    """A move is one event, one more fill of a market order, or the refill of an emptied side."""

    varying = ("limits", "orders", "cancel_rate")

    def __init__(self, flow: Any, matcher: Matcher) -> None:
        self.matcher = matcher
        self.limits, self.orders = 2 * flow.limit_rate, 2 * flow.limit_rate + 2 * flow.market_rate
        self.cancel_rate = flow.cancel_rate
        ticks = np.arange(1, flow.max_offset + 1)
        self._first_offset, self._offsets = _thresholds(-flow.offset_decay * ticks)
        extra = flow.mean_size - 1
        lots = np.arange(int(extra + 8 * math.sqrt(extra)) + 16 if extra else 1)
        log_factorials = np.cumsum(np.log(lots.clip(min=1)))
        self._first_size, self._sizes = _thresholds(lots * math.log(extra or 1) - log_factorials)

    def tape(self, key: Tensor, numbers: Tensor) -> Events:
        """The events `numbers` [..., N] on the tapes `key` [N]."""
        if is_traced():
            (wait, kind), (side, offset), (size, pick) = (
                integer_pairs(key, 3 * numbers + k) for k in range(3)
            )
        else:  # the same draws in a third of the operators
            thirds = torch.arange(3, device=key.device).reshape(3, *[1] * numbers.ndim)
            (wait, side, size), (kind, offset, pick) = map(
                Tensor.unbind, integer_pairs(key, 3 * numbers + thirds)
            )
        dtype, unit = self.matcher.dtype, 2.0**-BITS
        return Events(
            wait=-torch.log((wait.double() + 0.5) * unit),
            kind=kind.double() * unit,
            side=(2 * (side & 1) - 1).to(dtype),
            offset=self._first_offset + _passed(offset, self._offsets).to(dtype),
            size=self._first_size + _passed(size, self._sizes).to(dtype),
            pick=pick.double() * unit,
        )

    def seeded(self, key: Tensor, mid: int, max_trades: int) -> tuple[Book, Tensor]:
        """New books around `mid`, and how many events [N] that took."""
        count = 2 * SEEDED_LEVELS * SEEDED_ORDERS
        sizes = self.tape(key, torch.arange(count, device=key.device)[:, None]).size.T
        sides = np.tile(np.repeat([1, -1], SEEDED_ORDERS), SEEDED_LEVELS)
        prices = mid - sides * np.repeat(np.arange(1, SEEDED_LEVELS + 1), 2 * SEEDED_ORDERS)
        signed, kept = (
            torch.tensor(x, device=key.device)
            for x in ((sides * prices)[prices > 0], np.flatnonzero(prices > 0))
        )
        book = self.matcher.filled(signed, sizes[:, kept], mid, max_trades)
        return book, torch.full_like(book.orders, count)

    def move(self, book: Book, progress: Progress, key: Tensor) -> tuple[Book, Progress]:
        """One move in each book that has time left, on the tapes `key` [N]."""
        event = self.tape(key, progress.taken.long())
        matcher, refills = self.matcher, progress.refill != 0
        draws = (progress.sweep == 0) & ~refills & (progress.time_left >= 0)
        background = book.orders - (book.quotes[0] + 1).sign() - (book.quotes[1] + 1).sign()
        rate = self.orders + self.cancel_rate * background.double()
        time_left = torch.where(draws, progress.time_left - event.wait / rate, progress.time_left)
        happens, kind = draws & (time_left >= 0), event.kind * rate

        bid, ask = tops = matcher.tops(book)
        side = torch.where(happens & (kind < self.limits), event.side, progress.refill)
        under_ask = torch.where(ask.exists, ask.price, book.last_price) - event.offset
        over_bid = torch.where(bid.exists, bid.price, book.last_price) + event.offset
        new = matcher.passive(tops, side, torch.where(side == BID, under_ask, over_bid), event.size)

        is_market = happens & (kind >= self.limits) & (kind < self.orders)
        sweep = torch.where(is_market, event.side * event.size, progress.sweep)
        sweep = torch.where(((sweep > 0) & ask.exists) | ((sweep < 0) & bid.exists), sweep, 0)
        cancels = happens & (kind >= self.orders) & (background > 0)
        cancelled = matcher.nth_background(book, (event.pick * background).to(matcher.dtype))
        place = torch.where(cancels, cancelled, torch.where(sweep > 0, ask.place, bid.place))
        book, traded, shrunk = matcher.apply(book, place, sweep, cancels, new, BACKGROUND)

        bid, ask = matcher.tops(book)
        refill = torch.where(((shrunk > 0) & ~bid.exists) | ((shrunk < 0) & ~ask.exists), shrunk, 0)
        return book, Progress(
            time_left=time_left,
            taken=torch.where(draws | refills, progress.taken + 1, progress.taken),
            sweep=torch.where(refill == 0, sweep - traded, 0),
            refill=refill,
            most_orders=torch.maximum(progress.most_orders, book.orders),
        )


def capacity_for(flow: Any, duration: float) -> int:
    """Room for a book's orders that runs out within `duration` about once in a billion, or less."""
    seeded, arrivals = 2 * SEEDED_LEVELS * SEEDED_ORDERS, 2 * flow.limit_rate * duration
    needed = seeded + arrivals + 7 * math.sqrt(arrivals) + 12
    if flow.cancel_rate:
        # Market orders aside, the count is a birth and death chain that is drawn to `usual`.
        usual = min(max(2 * flow.limit_rate / flow.cancel_rate, 2.0), needed)
        needed = min(needed, max(_climb(seeded, usual, 1e-9), _climb(0, usual, 1e-11)))
    return math.ceil((needed + 2) / 16) * 16


def _climb(start: int, usual: float, chance: float) -> float:
    """The count that a chain at `start`, or at `usual` if that is more, reaches only with this chance."""
    count = max(start, math.ceil(usual))
    while chance < 1 and count < 2**20:
        count += 1
        chance *= count / usual
    return count


def _thresholds(log_weights: np.ndarray) -> tuple[int, Tensor]:
    """For outcomes from 1 up: the least that can occur, and the draws that each add one to it."""
    weights = np.exp(log_weights - log_weights.max())
    edges = np.rint(np.cumsum(weights / weights.sum())[:-1] * 2**BITS)
    return 1 + int((edges <= 0).sum()), constant(edges[(edges > 0) & (edges < 2**BITS)].astype(np.int32))


def _passed(draws: Tensor, thresholds: Tensor) -> Tensor:
    """How many of `thresholds` each draw reaches."""
    if len(thresholds) > _SHORT_TABLE or not is_traced():
        return torch.bucketize(draws, thresholds, right=True)
    total = torch.zeros_like(draws)
    for threshold in thresholds.unbind():
        total = torch.where(draws >= threshold, total + 1, total)
    return total
