"""What becomes of the agent's orders in a recorded book. They never change what others did.

Every tensor is int64 [N], unless noted. `book` numbers a state of the recorded book, as in `Tables`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._tensors.trees import tree_map
from sekai.finance._book import accounts, rules
from sekai.finance._book.accounts import Traded
from sekai.finance._book.observation import NO_QUOTE
from sekai.finance._book.recorded.tables import Tables

_NEVER = -1


class Quote(NamedTuple):
    """The agent's resting order on one side."""

    price: Tensor  # 0 if none was set; a filled one keeps it until the next action, for reports
    left: Tensor  # lots; 0 if none rests
    since: Tensor  # the row on whose arrival it came to rest
    ahead: Tensor  # lots
    last_filled: Tensor  # the row of the latest step in which it traded


class Activity(NamedTuple):
    """What the agent's orders did in one step."""

    traded: Traded  # its `fills` counts orders
    lots: Tensor  # bought and sold
    passive_lots: Tensor  # of those, by quotes
    quotes_placed: Tensor
    quotes_hit: Tensor  # for the first time


def no_quote(zero: Tensor) -> Quote:
    """In each of N envs."""
    return Quote(zero, zero, zero, zero, zero + _NEVER)


def no_activity(zero: Tensor) -> Activity:
    """In each of N envs."""
    return Activity(Traded(zero, zero, zero, zero, zero), zero, zero, zero, zero)


def together(*parts: Activity) -> Activity:
    """The sum of them."""
    return tree_map(lambda first, *others: sum(others, first), *parts)


def rest(tables: Tables, quote: Quote, side: int, row: Tensor, phase: int) -> tuple[Quote, Activity]:
    """Let one phase of the step from `row` pass."""
    place = (row, phase, side, quote.price, quote.since)
    lots = torch.minimum(tables.lots_offered(*place), quote.left)
    ahead, left, trades = (
        (quote.ahead - tables.lots_removed(*place)).clamp(min=0),
        quote.left - lots,
        lots > 0,
    )
    traded = accounts.of_fill(side * lots, quote.price, torch.ones_like(trades))
    traded = traded._replace(fills=_count(trades & (quote.last_filled != row)))
    activity = Activity(
        traded, lots, lots, torch.zeros_like(lots), _count(trades & (quote.last_filled == _NEVER))
    )
    last_filled = torch.where(trades, row, quote.last_filled)
    return Quote(quote.price, left, quote.since, ahead, last_filled), activity


def requote(
    tables: Tables, quote: Quote, side: int, level: Tensor, lots: Any, row: Tensor, other: Tensor
) -> tuple[Quote, Activity]:
    """On arrival: keep `quote`, or replace it with `lots` at `level`, short of the agent's `other` price."""
    book, kept = tables.on_arrival[row], stays(tables, quote, side, level, row)
    opposite = tables.best(book, -side)
    opposite = torch.where((other > 0) & (side * other < side * opposite), other, opposite)
    seen = tables.best(tables.at_decision[row], side)
    price = rules.passive_price(side, rules.asked_price(side, level, seen, seen), opposite)
    placed = ~kept & (level > 0) & (price > 0)
    price, left = torch.where(placed, price, 0), torch.where(placed, lots, 0)
    new = Quote(price, left, row, _shown(tables, book, side, price), torch.full_like(row, _NEVER))
    after = tree_map(lambda old, fresh: torch.where(kept, old, fresh), quote, new)
    return after, no_activity(torch.zeros_like(row))._replace(quotes_placed=_count(placed))


def stays(tables: Tables, quote: Quote, side: int, level: Tensor, row: Tensor) -> Tensor:
    """[N] bool: whether `quote` keeps its place when `level` is asked for at the decision on `row`."""
    seen = tables.best(tables.at_decision[row], side)
    asked = rules.asked_price(side, level, seen, seen)
    return (quote.left > 0) & rules.quote_stays(side, level, quote.price, asked, seen)


def lots_ahead(tables: Tables, quote: Quote, side: int, book: Tensor) -> Tensor:
    """Of `quote`, or `NO_QUOTE`. A file may omit removals, so it is held to the size that is shown."""
    ahead = torch.minimum(quote.ahead, _shown(tables, book, side, quote.price))
    return torch.where(quote.left > 0, ahead, NO_QUOTE)


def market_order(tables: Tables, book: Tensor, side: Any, lots: Tensor, taken: Tensor) -> Activity:
    """Walk the kept depth for `lots`, behind the lots that the agent has `taken` before."""
    prices, sizes, better = tables.side(book, -side).unbind(2)
    first, stop = taken[:, None], (taken + lots)[:, None]
    at_each = (torch.minimum(stop, better + sizes) - torch.maximum(first, better)).clamp(min=0)
    return _of_market_order(side, at_each.sum(1), (at_each * prices).sum(1))


def beyond_the_depth(tables: Tables, book: Tensor, side: int, lots: Tensor, taken: Tensor) -> Activity:
    """The rest of `market_order`, in a book that goes on at its average lots a tick. Values are float64."""
    prices, sizes, _ = tables.side(book, -side).unbind(2)
    total, last = sizes.sum(1), side * torch.where(sizes > 0, side * prices, -(2**62)).amax(1)
    lots_a_tick = total.double() / ((last - prices[:, 0]).abs() + 1)
    furthest = (last - 1).double() if side == rules.ASK else torch.full_like(lots_a_tick, 2.0**62)

    def ticks_past_last(amount: Tensor) -> Tensor:
        """Summed over the first `amount` lots beyond the depth. No price goes below one tick."""
        whole = torch.minimum((amount / lots_a_tick).floor(), furthest)
        remainder = amount - whole * lots_a_tick
        return lots_a_tick * whole * (whole + 1) / 2 + remainder * torch.minimum(whole + 1, furthest)

    first, stop = (taken - total).clamp(min=0), (taken + lots - total).clamp(min=0)
    ticks = ticks_past_last(stop.double()) - ticks_past_last(first.double())
    return _of_market_order(side, stop - first, (stop - first) * last + side * ticks)


def _of_market_order(side: Any, lots: Tensor, value: Tensor) -> Activity:
    zero = torch.zeros_like(lots)
    return Activity(Traded(side * lots, -side * value, zero, value, _count(lots > 0)), lots, zero, zero, zero)


def _shown(tables: Tables, book: Tensor, side: int, price: Tensor) -> Tensor:
    prices, sizes, _ = tables.side(book, side).unbind(2)
    return torch.where(prices == price[:, None], sizes, 0).sum(1)


def _count(flags: Tensor) -> Tensor:
    return torch.where(flags, 1, 0)
