"""Background traders who place, take and cancel at random."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from sekai._parameters.building import TakesVaried, takes_varied
from sekai._parameters.values import highest, lowest
from sekai.finance._book.exact._matching import Fill, OrderBook
from sekai.finance._book.rules import ASK, BACKGROUND, BID
from sekai.finance._part import Part
from sekai.utils import _checks as check

# wait ~ Exp(1), kind ~ U[0, 1), side, offset in ticks, size in lots, pick ~ U[0, 1)
Event = tuple[float, float, int, int, int, float]

_BLOCK = 64  # events drawn at once; a step of the default flow takes about 40
_MAX_RATE = 10**6
_MAX_ARRIVALS = 10**8  # expected in one call of `advance`
_MAX_RESTING = 10**7
_MAX_FIRST_ORDERS = 10**6


class ZeroIntelligenceFlow(Part, TakesVaried):
    """Poisson limit orders, market orders and cancellations, all of owner -1.

    `limit_rate` and `market_rate` are per unit of time and per side; `cancel_rate` is per unit of time and
    per resting background order. A limit order rests `k` ticks from the opposite best price, with `k` in
    `1..max_offset` weighted by `exp(-offset_decay * k)`. Sizes are `1 + Poisson(mean_size - 1)` lots.
    """

    varying = ("limit_rate", "market_rate", "cancel_rate")

    @takes_varied
    def __init__(
        self,
        limit_rate: float = 10.0,
        market_rate: float = 2.0,
        cancel_rate: float = 0.5,
        max_offset: int = 10,
        offset_decay: float = 0.5,
        mean_size: float = 3.0,
    ) -> None:
        self.limit_rate = check.real("limit_rate", limit_rate, above=0, at_most=None)
        self.market_rate = check.real("market_rate", market_rate, at_least=0, at_most=None)
        self.cancel_rate = check.real("cancel_rate", cancel_rate, at_least=0, at_most=None)
        for name in ("limit_rate", "market_rate", "cancel_rate"):
            check.size(name, getattr(self, name), _MAX_RATE)
        self.max_offset = check.count("max_offset", max_offset, at_most=10_000)
        self.offset_decay = check.real("offset_decay", offset_decay, at_least=0)
        self.mean_size = check.real("mean_size", mean_size, at_least=1, at_most=1e4)

    def _fullest(self) -> "ZeroIntelligenceFlow":
        """Of rates that differ between envs, the plain flow that brings most orders and cancels fewest."""
        if not self._varied_names:
            return self
        rates = highest(self.limit_rate), highest(self.market_rate), lowest(self.cancel_rate)
        return ZeroIntelligenceFlow(*rates, self.max_offset, self.offset_decay, self.mean_size)

    def initialise(
        self,
        book: OrderBook,
        rng: np.random.Generator,
        *,
        mid: int,
        levels: int = 10,
        orders_per_level: int = 3,
    ) -> None:
        """Rest `orders_per_level` orders at each price `mid ± 1..levels` from 1 up, and set `last_price`."""
        mid = check.count("mid", mid, at_most=10**14)
        levels = check.count("levels", levels)
        orders_per_level = check.count("orders_per_level", orders_per_level)
        check.count("levels * orders_per_level", levels * orders_per_level, at_most=_MAX_FIRST_ORDERS)
        if not (book.best_bid() or mid) <= mid <= (book.best_ask() or mid):
            raise ValueError(f"orders around mid {mid} would cross those of {book!r}")
        tape = self._tape(rng)
        for level in range(1, levels + 1):
            for side in (1, -1):
                for _ in range(orders_per_level):
                    price, size = mid - side * level, next(tape)[4]
                    if price >= 1:
                        book._rest(side, price, size, BACKGROUND)
        book.last_price = mid

    def advance(self, book: OrderBook, rng: np.random.Generator, until: float) -> list[Fill]:
        """Run the flow from `book.time` to the absolute time `until`, and return its fills in order.

        To the flow, a side with no background order is empty, whoever else quotes there: a market order stops
        at that point, and the side gets one new limit order at once. Otherwise a trader could name any price.
        """
        limits = 2 * self.limit_rate
        arrivals, cancel_rate = limits + 2 * self.market_rate, self.cancel_rate
        time = book.time
        if type(until) is not float or not 0 <= (until - time) * arrivals <= _MAX_RESTING:
            until = check.real("until", until, at_least=time, at_most=None)
            check_run(self, "the time up to until", until - time)
            check_resting(self, "the time up to until", until - time)
        fills: list[Fill] = []
        tape, ranks, resting, rest = self._tape(rng), book._ranks, book._ids_of[BACKGROUND], book._rest
        background = book._background
        for side in (BID, ASK):
            if not background[side]:
                _place(book, side, *next(tape)[3:5])
        for wait, kind, side, offset, size, pick in tape:
            n = len(resting)
            rate = arrivals + cancel_rate * n
            time += wait / rate
            if time > until:
                break
            book.time = time
            kind *= rate
            if kind < limits:
                if background[-side] and (price := -side * (ranks[-side][-1] + offset)) >= 1:
                    rest(side, price, size, BACKGROUND)
                else:
                    _place(book, side, offset, size)
                continue
            if kind < arrivals or not n:
                hit = -side
                book._take(side, size, BACKGROUND, fills, background_orders=background[hit])
            else:
                index = int(pick * n)
                hit = book._remove(resting[index if index < n else -1])
            if not background[hit]:
                _place(book, hit, *next(tape)[3:5])
        book.time = until
        return fills

    def _tape(self, rng: np.random.Generator) -> Iterator[Event]:
        """An endless run of events. Each call of `initialise` or `advance` takes a new one."""
        thresholds = _offset_thresholds(self.max_offset, self.offset_decay)

        def blocks() -> Iterator[Iterator[Event]]:
            while True:
                uniforms = rng.random((4, _BLOCK))
                kinds, picks = uniforms[:2].tolist()
                yield zip(
                    rng.standard_exponential(_BLOCK).tolist(),
                    kinds,
                    np.where(uniforms[2] < 0.5, BID, ASK).tolist(),
                    thresholds.searchsorted(uniforms[3], "right").tolist(),
                    (rng.poisson(self.mean_size - 1, _BLOCK) + 1).tolist(),
                    picks,
                    strict=True,
                )

        return chain.from_iterable(blocks())


def checked_flow(flow: Any) -> Any:
    """A user's `flow`, or the default one for None."""
    flow = ZeroIntelligenceFlow() if flow is None else flow
    if not all(callable(getattr(flow, name, None)) for name in ("initialise", "advance")):
        raise ValueError(f"flow must be an order flow such as ZeroIntelligenceFlow(), got {flow!r:.80}")
    return flow


def check_run(flow: ZeroIntelligenceFlow, name: str, duration: float) -> None:
    """Refuse a `duration` that is too long for one call of `advance`."""
    arrivals = 2 * (flow.limit_rate + flow.market_rate) * duration
    check.size(f"the flow over {name}", arrivals, _MAX_ARRIVALS, "orders")


def check_resting(flow: ZeroIntelligenceFlow, name: str, duration: float) -> None:
    """Refuse a `duration` in which too many orders could pile up, market orders aside."""
    lifetime = min(duration, 1 / flow.cancel_rate) if flow.cancel_rate else duration
    check.size(f"the book after {name}", 2 * flow.limit_rate * lifetime, _MAX_RESTING, "resting orders")


@lru_cache(maxsize=16)
def _offset_thresholds(max_offset: int, decay: float) -> np.ndarray:
    """`(max_offset,)`: for each offset, the chance of a smaller one."""
    weights = np.exp(-decay * np.arange(max_offset)).cumsum()
    return np.concatenate([[0.0], weights[:-1] / weights[-1]])


def _place(book: OrderBook, side: int, offset: int, size: int) -> None:
    """Rest a background order `offset` ticks from the opposite best price, or else from the last price."""
    opposite, own = (book.best_ask(), book.best_bid())[::side]
    # The last price that the background traded at, since two traders can fill each other at any.
    last = book._background_price or book.last_price
    anchor = opposite if book._background[-side] else last or opposite or own
    if anchor is None:
        raise ValueError("the book has no orders and no last_price; call initialise() first")
    book._post(side, anchor - side * offset, size, BACKGROUND)
