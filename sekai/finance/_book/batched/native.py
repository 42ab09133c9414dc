"""The event loop for the CPU: `loop.in_torch` in Numba, one book at a time, and equal to it fill for fill."""

import hashlib
import inspect
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.extending import overload, register_jitable
from torch import Tensor

from sekai._tensors import random
from sekai.finance._book import accounts, observation, rules
from sekai.finance._book.batched.matcher import WORST
from sekai.finance._book.batched.state import Limits, as_arguments, as_results, result_shapes
from sekai.finance._book.observation import NO_QUOTE
from sekai.finance._book.rules import ASK, BACKGROUND, BID, ON_ARRIVAL, Decision

_BOOKS_A_CALL = 512  # between calls a Ctrl-C gets through, and each may go to another thread
_NOBODY = -2  # an owner that has no order
_UNIT = 2.0**-random.BITS
_STRIDE, _FIRST, _SECOND = (np.uint64(factor % 2**64) for factor in random.HASH_FACTORS)
# The entries of `_Book.counters`.
_ORDERS, _TRADES, _LAST_PRICE, _EVENTS_READ, _OVERFLOWED = _COUNTERS = range(5)
_BY_SIDE = 3  # entries in an array that is indexed by 1 and -1

# Nothing below allocates, and counting references to the arrays would take most of the time.
_compiled = numba.njit(error_model="numpy", _nrt=False, forceinline=True)


@overload(rules.choose)
def _choose(condition: Any, chosen: Any, other: object) -> Any:
    def on_numbers(condition: Any, chosen: Any, other: object) -> Any:
        return chosen if condition else other

    return on_numbers


for _rule in (rules.has_room, rules.within_limit, rules.asked_price, rules.quote_stays, rules.passive_price):
    register_jitable(_rule)
register_jitable(accounts.of_fill)


class _Book(NamedTuple):
    """The book at hand. It is copied out of the batch, in which one book's numbers lie far apart."""

    prices: np.ndarray
    sizes: np.ndarray
    owners: np.ndarray
    touch: np.ndarray
    trades: np.ndarray  # a ring
    traded: np.ndarray
    counters: np.ndarray
    background: np.ndarray  # how many of its orders rest, by side
    best: np.ndarray  # the best price by side, or 0


def run(tensors: list[Tensor], limits: Limits) -> tuple[list[Tensor], bool]:
    """The operator's results, and whether a book overflowed. It uses as many threads as torch may."""
    arrays = [x.contiguous().numpy() for x in tensors]
    shapes = result_shapes(tensors, limits)
    results = [np.zeros(shape, np.int64) for shape in shapes]
    n, given, (after, traded, view) = len(tensors[0]), as_arguments(arrays), as_results(results)

    def run_from(first: int) -> bool:
        rows = (*after.orders, after.touch, after.trades, traded)
        sizes = (*(x.shape[1:] for x in rows), len(_COUNTERS), _BY_SIDE, _BY_SIDE)
        book = _Book(*[np.zeros(size, np.int64) for size in sizes])
        return _run_rows(first, min(first + _BOOKS_A_CALL, n), book, given, limits, (after, traded, view))

    firsts = range(0, n, _BOOKS_A_CALL)
    if (threads := min(torch.get_num_threads(), len(firsts))) > 1:
        with ThreadPoolExecutor(threads) as pool:
            overflowed = any(list(pool.map(run_from, firsts)))
    else:
        overflowed = any(map(run_from, firsts))
    return [*map(torch.from_numpy, results)], overflowed


@_compiled
def _best_price(book: _Book, side: int, skipped: int) -> int:
    """Among the orders that the owner `skipped` does not own; 0 if there is none."""
    best = WORST
    for place in range(book.counters[_ORDERS]):
        price = book.prices[place]
        counts = ((price > 0) == (side == BID)) & (book.owners[place] != skipped)
        best = max(best, price if counts else WORST)
    return abs(best) if best > WORST else 0


@_compiled
def _quote_of(book: _Book, side: int, trader: int) -> int:
    """Its place, or -1."""
    for place in range(book.counters[_ORDERS]):
        if book.owners[place] == trader and book.prices[place] * side > 0:
            return place
    return -1


@_compiled
def _add(book: _Book, side: int, price: int, size: int, owner: int) -> None:
    place = book.counters[_ORDERS]
    if price == 0:
        return
    if place == len(book.prices):
        book.counters[_OVERFLOWED] = 1
        return
    book.prices[place], book.sizes[place], book.owners[place] = side * price, size, owner
    book.counters[_ORDERS] += 1
    book.background[side] += owner == BACKGROUND
    best = book.best[side]
    book.best[side] = price if (best == 0) | (side * price > side * best) else best


@_compiled
def _remove(book: _Book, place: int) -> None:
    side, price, count = np.sign(book.prices[place]), abs(book.prices[place]), book.counters[_ORDERS]
    book.background[side] -= book.owners[place] == BACKGROUND
    book.counters[_ORDERS] -= 1
    prices, sizes, owners = book.prices[place:count], book.sizes[place:count], book.owners[place:count]
    for i in range(len(prices) - 1):
        prices[i], sizes[i], owners[i] = prices[i + 1], sizes[i + 1], owners[i + 1]
    if price == book.best[side]:
        book.best[side] = _best_price(book, side, _NOBODY)


@_compiled
def _take(book: _Book, side: int, lots: int, skipped: int) -> tuple[int, int, int]:
    """One fill of a market order: (price, lots, maker), with no lots if nothing is left to take."""
    price = book.best[-side] if skipped == _NOBODY else _best_price(book, -side, skipped)
    if price == 0:
        return 0, 0, _NOBODY
    place = 0
    while book.prices[place] != -side * price or book.owners[place] == skipped:
        place += 1
    lots, maker = min(lots, book.sizes[place]), book.owners[place]
    book.sizes[place] -= lots
    if book.sizes[place] == 0:
        _remove(book, place)
    return price, lots, maker


@_compiled
def _record(book: _Book, price: int, lots: int, maker: int, taker: int, side: int) -> None:
    for owner, bought, is_maker in ((taker, side * lots, False), (maker, -side * lots, True)):
        if owner != BACKGROUND:
            for field, amount in enumerate(accounts.of_fill(bought, price, is_maker)):
                book.traded[owner, field] += amount
    if maker == BACKGROUND:
        book.counters[_LAST_PRICE] = price
    row = book.counters[_TRADES] % len(book.trades)
    book.trades[row, 0], book.trades[row, 1], book.trades[row, 2] = price, lots, side
    book.counters[_TRADES] += 1


@_compiled
def _market_order(book: _Book, side: int, lots: int, taker: int) -> None:
    """The background's stops with its last order on the other side. A trader's passes over its own."""
    while lots > 0 and (taker != BACKGROUND or book.background[-side] > 0):
        price, filled, maker = _take(book, side, lots, _NOBODY if taker == BACKGROUND else taker)
        if filled == 0:
            break
        _record(book, price, filled, maker, taker, side)
        lots -= filled


@_compiled
def _draws(key: int, place: int) -> tuple[int, int]:
    """`random.integer_pairs`."""
    bits = np.uint64(key) + np.uint64(place + 1) * _STRIDE
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    signed: Any = np.int64(bits ^ (bits >> np.uint64(31)))
    return signed & (2**random.BITS - 1), (signed >> 32) & (2**random.BITS - 1)


@_compiled
def _outcome(table: np.ndarray, draw: int) -> int:
    """The number of entries of a table of `tape.thresholds` that `draw` reaches."""
    reached, unknown = 0, len(table)  # its first entry is 0; no branch depends on the draw, as it is random
    while unknown > 1:
        half = unknown >> 1
        reached += half * (table[reached + half] <= draw)
        unknown -= half
    return reached + 1


@_compiled
def _run_flow(book: _Book, stretch: Any, row: int, time_left: float) -> None:
    key, limits, cancel_rate = stretch.key[row], 2 * stretch.rates[row, 0], stretch.rates[row, 2]
    arrivals = limits + 2 * stretch.rates[row, 1]
    while not book.counters[_OVERFLOWED]:
        first = 3 * book.counters[_EVENTS_READ]
        book.counters[_EVENTS_READ] += 1
        wait, kind = _draws(key, first)
        coin, offset = _draws(key, first + 1)
        size, pick = _draws(key, first + 2)
        bids, asks = book.background[BID], book.background[ASK]
        side = 2 * (coin & 1) - 1
        if bids == 0 or asks == 0:
            side = ASK if bids else BID
        else:
            rate = arrivals + cancel_rate * (bids + asks)
            time_left -= -math.log((wait + 0.5) * _UNIT) / rate
            if time_left < 0:
                break
            if kind * _UNIT * rate >= arrivals:
                _remove(book, _nth_background(book, int(pick * _UNIT * (bids + asks))))
                continue
            if kind * _UNIT * rate >= limits:
                _market_order(book, side, _outcome(stretch.sizes, size), BACKGROUND)
                continue
        opposite = book.best[-side]
        anchor = opposite if bids or asks else book.counters[_LAST_PRICE]
        price = rules.passive_price(side, anchor - side * _outcome(stretch.offsets, offset), opposite)
        _add(book, side, price, _outcome(stretch.sizes, size), BACKGROUND)
    book.touch[0], book.touch[1] = book.best[BID], book.best[ASK]


@_compiled
def _nth_background(book: _Book, older: int) -> int:
    """The place of the background order that has `older` older ones."""
    place = -1
    while older >= 0:
        place += 1
        older -= book.owners[place] == BACKGROUND
    return place


@_compiled
def _act(book: _Book, trader: int, decision: Decision, inventory: int, limits: Limits) -> None:
    size, most = limits.order_size, limits.max_inventory
    decision = rules.within_limit(decision, inventory + book.traded[trader, 0], size, most)
    if decision.market_side:
        _market_order(book, decision.market_side, size, trader)
    decision = rules.within_limit(decision, inventory + book.traded[trader, 0], size, most)
    quotes = ((BID, decision.bid_level, decision.seen_bid), (ASK, decision.ask_level, decision.seen_ask))
    for column, (side, level, seen) in enumerate(quotes):
        best = _best_price(book, side, trader) if seen == ON_ARRIVAL else seen
        asked, place = rules.asked_price(side, level, best, book.touch[column]), _quote_of(book, side, trader)
        if place >= 0:
            if rules.quote_stays(side, level, abs(book.prices[place]), asked, best):
                continue
            _remove(book, place)
        if level:
            _add(book, side, rules.passive_price(side, asked, book.best[-side]), size, trader)


@_compiled
def _look(book: _Book, view: Any, row: int) -> None:
    count = book.counters[_ORDERS]
    for column, side in enumerate((BID, ASK)):
        price = side * book.best[side]  # signed, so that the levels behind it are lower on both sides
        for level in range(view.depth.shape[1]):
            if price == WORST or price * side <= 0:
                break
            behind, lots = WORST, 0
            for place in range(count):
                behind = max(behind, book.prices[place] if book.prices[place] < price else WORST)
                lots += book.sizes[place] * (book.prices[place] == price)
            view.depth[row, level, 2 * column], view.depth[row, level, 2 * column + 1] = abs(price), lots
            price = behind
        for trader in range(view.ahead.shape[1]):
            own = _quote_of(book, side, trader)
            ahead = NO_QUOTE if own < 0 else 0
            for place in range(own):
                ahead += book.sizes[place] if book.prices[place] == book.prices[own] else 0
            view.ahead[row, trader, column] = ahead
            view.best_of_others[row, trader, column] = _best_price(book, side, trader)


@_compiled
def _load(book: _Book, books: Any, row: int) -> None:
    orders, counters = books.orders, book.counters
    counters[:] = book.traded[:] = book.background[:] = book.best[:] = 0
    for place in range(len(book.prices)):
        price = orders.prices[row, place]
        if price == 0:
            break
        size, owner = orders.sizes[row, place], orders.owners[row, place]
        if size < 1 or not BACKGROUND <= owner < len(book.traded):  # nothing here checks an index
            raise ValueError("the state of the books is damaged: an order has no size, or an unknown owner")
        _add(book, BID if price > 0 else ASK, abs(price), size, owner)
    for place in range(len(book.trades)):
        for field in range(3):
            book.trades[place, field] = books.trades[row, place, field]
        counters[_TRADES] += book.trades[place, 1] > 0
    book.touch[0], book.touch[1] = books.touch[row, 0], books.touch[row, 1]
    counters[_LAST_PRICE] = books.last_price[row]


@_compiled
def _store(book: _Book, books: Any, traded: np.ndarray, row: int) -> None:
    orders, room = books.orders, len(book.trades)
    for place in range(book.counters[_ORDERS]):
        orders.prices[row, place] = book.prices[place]
        orders.sizes[row, place] = book.sizes[place]
        orders.owners[row, place] = book.owners[place]
    oldest = max(book.counters[_TRADES] - room, 0) % room
    for place in range(room):
        in_ring = oldest + place if oldest + place < room else oldest + place - room
        for field in range(3):
            books.trades[row, place, field] = book.trades[in_ring, field]
    for trader, field in np.ndindex(book.traded.shape):
        traded[row, trader, field] = book.traded[trader, field]
    books.touch[row, 0], books.touch[row, 1] = book.touch[0], book.touch[1]
    books.last_price[row] = book.counters[_LAST_PRICE]


@_compiled
def _run_book(book: _Book, sent: Any, inventory: Any, stretch: Any, limits: Limits, row: int) -> None:
    now, book.counters[_EVENTS_READ] = stretch.start[row], stretch.events_read[row]
    for turn in range(sent.trader.shape[1]):
        trader, arrival, fields = sent.trader[row, turn], sent.arrival[row, turn], sent.decision[row, turn]
        if not arrival < stretch.end[row]:
            break
        if arrival > now:
            _run_flow(book, stretch, row, arrival - now)
            now = arrival
        decision = Decision(fields[0], fields[1], fields[2], fields[3], fields[4])
        _act(book, trader, decision, inventory[row, trader], limits)
    _run_flow(book, stretch, row, stretch.end[row] - now)


def _cached_on_disk() -> Callable[..., bool]:
    # Numba notices a change in this file alone, but a value that the function holds is part of its key.
    sources = "".join(inspect.getsource(module) for module in (rules, accounts, observation, random))
    digest = hashlib.sha256(sources.encode()).hexdigest()

    def run_rows(first: int, stop: int, book: _Book, given: Any, limits: Limits, results: Any) -> bool:
        assert len(digest)
        (before, sent, inventory, stretch), (after, traded, view) = given, results
        for row in range(first, stop):
            _load(book, before, row)
            _run_book(book, sent, inventory, stretch, limits, row)
            if book.counters[_OVERFLOWED]:
                return True
            _store(book, after, traded, row)
            _look(book, view, row)
        return False

    try:
        return numba.njit(cache=True, nogil=True)(run_rows)
    except RuntimeError:  # no folder can be written to, so each process compiles for itself
        return numba.njit(nogil=True)(run_rows)


_run_rows = _cached_on_disk()
