"""What the event loop takes and returns. A is the number of traders; tensors are int64 unless noted."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sekai.finance._book.accounts import Traded, of_fill
from sekai.finance._book.batched.matcher import Fills, Orders
from sekai.finance._book.rules import BACKGROUND


class Books(NamedTuple):
    """N books, and what each remembers of its past."""

    orders: Orders
    last_price: Tensor  # [N] of the latest fill of a background order
    touch: Tensor  # [N, 2] the best bid and ask when the flow last stopped
    trades: Tensor  # [N, max_trades, 3] the price, lots and taker's side of the latest fills; then zeros


class Sent(NamedTuple):
    """The actions on their way to the books, in the order in which they arrive."""

    trader: Tensor  # [N, A]
    arrival: Tensor  # [N, A] float64; infinite for a trader who has none on its way
    decision: Tensor  # [N, A, 5] the fields of `Decision`


class Stretch(NamedTuple):
    """The time to run each book for, and its background flow."""

    start: Tensor  # [N] float64
    end: Tensor  # [N] float64
    key: Tensor  # [N] of the tape of random events
    events_read: Tensor  # [N] from that tape so far
    rates: Tensor  # [N, 3] float64: `limit_rate`, `market_rate` and `cancel_rate`
    offsets: Tensor  # the table of `tape.thresholds` for a limit order's ticks
    sizes: Tensor  # and that for an order's lots


class Limits(NamedTuple):
    """Python numbers."""

    order_size: int
    max_inventory: int
    levels: int


class View(NamedTuple):
    """What the traders see of the resting orders."""

    depth: Tensor  # [N, levels, 4] bid price, bid size, ask price, ask size
    ahead: Tensor  # [N, A, 2] the lots ahead of the trader's bid and ask, or `NO_QUOTE`
    best_of_others: Tensor  # [N, A, 2] the best bid and ask but for the trader's own, or 0


class Running(NamedTuple):
    """The books within one call of the loop."""

    books: Books
    traded: Tensor  # [N, A, 5] the fields of `Traded`, since the call began
    overflowed: Tensor  # [N] bool: an order found no room


def as_arguments(flat: list[Any]) -> tuple[Books, Sent, Any, Stretch]:
    """The books, the actions, the inventories and the stretch, from the flat list that an operator takes."""
    rest = iter(flat)
    return _next_books(rest), Sent(*islice(rest, len(Sent._fields))), next(rest), Stretch(*rest)


def as_results(flat: list[Any]) -> tuple[Books, Any, View]:
    """The books, `Running.traded` and the view, from the flat list that an operator returns."""
    rest = iter(flat)
    return _next_books(rest), next(rest), View(*rest)


def _next_books(rest: Iterator[Any]) -> Books:
    return Books(Orders(*islice(rest, len(Orders._fields))), *islice(rest, len(Books._fields) - 1))


def result_shapes(flat: list[Tensor], limits: Limits) -> list[tuple[int, ...]]:
    """Of the flat results for these flat arguments."""
    books, _, inventory, _ = as_arguments(flat)
    n, n_traders = inventory.shape
    view = [(n, limits.levels, 4), (n, n_traders, 2), (n, n_traders, 2)]
    return [
        *(values.shape for values in (*books.orders, *books[1:])),
        (n, n_traders, len(Traded._fields)),
        *view,
    ]


def with_orders(running: Running, orders: Orders, overflowed: Tensor) -> Running:
    """After `matcher.add`."""
    return Running(running.books._replace(orders=orders), running.traded, running.overflowed | overflowed)


def with_fills(running: Running, orders: Orders, fills: Fills, taker: Tensor) -> Running:
    """After `matcher.take` for the owner `taker` [N]."""
    books, traded, bought = running.books, running.traded, fills.taker_side * fills.lots
    traders = torch.arange(traded.shape[1], device=traded.device)
    for owner, lots, is_maker in ((taker, bought, False), (fills.maker, -bought, True)):
        own = of_fill(lots, fills.price, torch.full_like(lots, is_maker, dtype=torch.bool))
        is_party = (traders == owner[:, None])[:, :, None]
        traded = traded + torch.where(is_party, torch.stack(own, 1)[:, None], 0)
    last_price = torch.where((fills.lots > 0) & (fills.maker == BACKGROUND), fills.price, books.last_price)
    books = Books(orders, last_price, books.touch, _appended(books.trades, fills))
    return Running(books, traded, running.overflowed)


def _appended(trades: Tensor, fills: Fills) -> Tensor:
    count, room = (trades[:, :, 1] > 0).sum(1, keepdim=True), trades.shape[1]
    kept = torch.where((count == room)[:, :, None], pad(trades[:, 1:], (0, 0, 0, 1)), trades)
    here = torch.arange(room, device=trades.device) == count.clamp(max=room - 1)
    trade = torch.stack([fills.price, fills.lots, fills.taker_side], 1)
    appended = torch.where(here[:, :, None], trade[:, None], kept)
    return torch.where((fills.lots > 0)[:, None, None], appended, trades)
