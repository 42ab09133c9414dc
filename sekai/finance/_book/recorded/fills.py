"""What becomes of the agent's orders in a recorded book. They never change what others did.

Every tensor is int64 [N], unless noted. `book` numbers a state of the recorded book, as in `Tables`. `taken`
is float64: the lots of a side that the agent took, and that have not come back yet.
"""

from collections.abc import Sequence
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
    size: Tensor | None  # the lots that were last asked for; None where there is only one size


class Wanted(NamedTuple):
    """The quote that an action asks for on one side."""

    level: Tensor  # 0 for none
    seen: Tensor  # history's best price of that side at the decision
    price: Tensor
    lots: Any  # a number where there is only one size


class Activity(NamedTuple):
    """What some of the agent's orders did in one step."""

    traded: Traded  # its `fills` counts orders
    lots: Tensor  # bought and sold
    passive_lots: Tensor  # of those, by quotes
    lots_beyond_depth: Tensor  # of those, at made-up prices past the kept levels
    quotes_placed: Tensor
    quotes_hit: Tensor  # for the first time


class StepRecord(NamedTuple):
    """What is kept of a step for `evaluate`. Each tensor is float64."""

    # For each order, in the order of time, the lots that it bought and the cash that it brought before fees.
    bought: tuple[Tensor, ...]
    cash: tuple[Tensor, ...]
    lots_beyond_depth: Tensor
    quotes_placed: Tensor
    quotes_hit: Tensor


def no_quote(zero: Tensor, has_sizes: bool) -> Quote:
    """In each of N envs."""
    return Quote(zero, zero, zero, zero, zero + _NEVER, zero if has_sizes else None)


def no_activity(zero: Tensor) -> Activity:
    """In each of N envs."""
    return Activity(Traded(zero, zero, zero, zero, zero), zero, zero, zero, zero, zero)


def report_of(orders: Sequence[Activity], total: Activity) -> StepRecord:
    """`total` is all the activity of the step, which includes the placing of quotes."""
    bought, cash = tuple(one.traded.lots for one in orders), tuple(one.traded.cash for one in orders)
    report = StepRecord(bought, cash, total.lots_beyond_depth, total.quotes_placed, total.quotes_hit)
    return tree_map(Tensor.double, report)


def together(*parts: Activity) -> Activity:
    """The sum of them."""
    return tree_map(lambda first, *others: sum(others, first), *parts)


def rest(tables: Tables, quote: Quote, side: Tensor | int, row: Tensor, phase: int) -> tuple[Quote, Activity]:
    """Let one phase of the step from `row` pass."""
    place = (row, phase, side, quote.price, quote.since)
    lots = torch.minimum(tables.lots_offered(*place), quote.left)
    ahead = (quote.ahead - tables.lots_removed(*place)).clamp(min=0)
    left, trades = quote.left - lots, lots > 0
    traded = accounts.of_fill(side * lots, quote.price, torch.ones_like(trades))
    traded = traded._replace(fills=_count(trades & (quote.last_filled != row)))
    activity = no_activity(torch.zeros_like(lots))._replace(
        traded=traded, lots=lots, passive_lots=lots, quotes_hit=_count(trades & (quote.last_filled == _NEVER))
    )
    last_filled = torch.where(trades, row, quote.last_filled)
    return Quote(quote.price, left, quote.since, ahead, last_filled, quote.size), activity


def requote(
    tables: Tables, quote: Quote, side: Tensor | int, wanted: Wanted, row: Tensor, other: Tensor
) -> tuple[Quote, Activity]:
    """On arrival: keep `quote`, or replace it with the `wanted` one, short of the agent's `other` price."""
    book = tables.on_arrival[row]
    opposite = tables.best(book, -side)
    opposite = torch.where((other > 0) & (side * other < side * opposite), other, opposite)
    price = rules.passive_price(side, wanted.price, opposite)
    # An improvement that the opposite price cuts short may end up where the quote already is.
    improves = side * wanted.price > side * wanted.seen
    kept = stays(quote, side, wanted) | (improves & stays(quote, side, wanted._replace(price=price)))
    placed = ~kept & (wanted.level > 0) & (price > 0)
    price, left = torch.where(placed, price, 0), torch.where(placed, wanted.lots, 0)
    new = Quote(price, left, row, _shown(tables, book, side, price), torch.full_like(row, _NEVER), None)
    if quote.size is not None:
        quote = quote._replace(left=torch.minimum(quote.left, wanted.lots), size=wanted.lots)
        new = new._replace(size=left)
    after = tree_map(lambda old, fresh: torch.where(kept, old, fresh), quote, new)
    return after, no_activity(torch.zeros_like(row))._replace(quotes_placed=_count(placed))


def stays(quote: Quote, side: Tensor | int, wanted: Wanted) -> Tensor:
    """[N] bool: whether `quote` is at the `wanted` price and need not grow, and so keeps its place."""
    kept = (quote.left > 0) & rules.quote_stays(side, wanted.level, quote.price, wanted.price, wanted.seen)
    return kept if quote.size is None else kept & (wanted.lots <= quote.size)


def lots_ahead(tables: Tables, quote: Quote, side: Tensor | int, book: Tensor) -> Tensor:
    """Of `quote`, or `NO_QUOTE`. A file may omit removals, so it is held to the size that is shown."""
    ahead = torch.minimum(quote.ahead, _shown(tables, book, side, quote.price))
    return torch.where(quote.left > 0, ahead, NO_QUOTE)


def market_order(tables: Tables, book: Tensor, side: Tensor | int, lots: Tensor, taken: Tensor) -> Activity:
    """Walk the kept depth for `lots`, behind the lots that the agent has `taken` before."""
    prices, sizes = tables.side(book, -side).unbind(2)
    first, better = _whole_lots(taken)[:, None], sizes.cumsum(1) - sizes
    overlap = torch.minimum(first + lots[:, None], better + sizes) - torch.maximum(first, better)
    at_each = overlap.clamp(min=0)
    return _of_market_order(side, at_each.sum(1), (at_each * prices).sum(1))


def closing_order(tables: Tables, book: Tensor, side: Tensor | int, lots: Tensor, taken: Tensor) -> Activity:
    """A market order that trades in full: past the kept depth, the book goes on at its average lots a tick.

    Values are float64, since that average is no whole number.
    """
    prices, sizes = tables.side(book, -side).unbind(2)
    total, width = sizes.sum(1), torch.where(sizes > 0, (prices - prices[:, :1]).abs(), 0).amax(1)
    last, lots_a_tick = prices[:, 0] + side * width, total.double() / (width + 1)
    furthest = torch.where(side * last < 0, last - 1, 2**62).double()  # no sale goes below one tick

    def ticks_past_last(amount: Tensor) -> Tensor:
        """Summed over the first `amount` lots beyond the depth."""
        whole = torch.minimum((amount / lots_a_tick).floor(), furthest)
        remainder = amount - whole * lots_a_tick
        return lots_a_tick * whole * (whole + 1) / 2 + remainder * torch.minimum(whole + 1, furthest)

    past_the_depth = _whole_lots(taken) - total
    first, stop = past_the_depth.clamp(min=0), (past_the_depth + lots).clamp(min=0)
    ticks = ticks_past_last(stop.double()) - ticks_past_last(first.double())
    within = market_order(tables, book, side, lots, taken).traded.taken
    order = _of_market_order(side, lots, within + (stop - first) * last + side * ticks)
    return order._replace(lots_beyond_depth=stop - first)


def _whole_lots(taken: Tensor) -> Tensor:
    return (taken + 0.5).floor().long()


def _of_market_order(side: Tensor | int, lots: Tensor, value: Tensor) -> Activity:
    zero = torch.zeros_like(lots)
    traded = Traded(side * lots, -side * value, zero, value, _count(lots > 0))
    return no_activity(zero)._replace(traded=traded, lots=lots)


def _shown(tables: Tables, book: Tensor, side: Tensor | int, price: Tensor) -> Tensor:
    prices, sizes = tables.side(book, side).unbind(2)
    return torch.where(prices == price[:, None], sizes, 0).sum(1)


def _count(flags: Tensor) -> Tensor:
    return torch.where(flags, 1, 0)
