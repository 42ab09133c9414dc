"""What traders do to tensor books when their actions arrive, and what they see of them."""

import torch
from torch import Tensor

from sekai.finance._book import rules
from sekai.finance._book.batched import matcher
from sekai.finance._book.batched.matcher import Orders, best_price, on_side
from sekai.finance._book.batched.state import Limits, Running, View, with_fills, with_orders
from sekai.finance._book.observation import NO_QUOTE
from sekai.finance._book.rules import ASK, BID, ON_ARRIVAL, Decision


def act(
    running: Running, trader: Tensor, decision: Decision, arrives: Tensor, inventory: Tensor, limits: Limits
) -> Running:
    """Carry out the `decision` of one `trader` [N] in the books where it `arrives` [N].

    `inventory` [N, A] is that of before `running.traded`.
    """

    def within_limit(decision: Decision, traded: Tensor) -> Decision:
        held = (inventory + traded[:, :, 0]).gather(1, trader[:, None])[:, 0]
        return rules.within_limit(decision, held, limits.order_size, limits.max_inventory)

    decision = within_limit(decision, running.traded)
    lots = torch.where(arrives & (decision.market_side != 0), limits.order_size, 0)
    while lots.any():
        orders = running.books.orders
        orders, fills = matcher.take(orders, decision.market_side, lots, orders.owners != trader[:, None])
        running = with_fills(running, orders, fills, trader)
        lots = torch.where(fills.lots > 0, lots - fills.lots, 0)

    decision = within_limit(decision, running.traded)
    quotes = ((BID, decision.bid_level, decision.seen_bid), (ASK, decision.ask_level, decision.seen_ask))
    for (side, level, seen), last_best in zip(quotes, running.books.touch.unbind(1), strict=True):
        orders = running.books.orders
        own, others = _own_and_others(orders, side, trader[:, None])
        best = torch.where(seen == ON_ARRIVAL, best_price(orders, others), seen)
        asked = rules.asked_price(side, level, best, last_best)
        changes = arrives & ~rules.quote_stays(side, level, best_price(orders, own), asked, best)
        orders = matcher.remove(orders, own & changes[:, None])
        price = rules.passive_price(side, asked, best_price(orders, on_side(orders, -side)))
        price, size = torch.where(changes & (level > 0), price, 0), torch.full_like(price, limits.order_size)
        running = with_orders(running, *matcher.add(orders, side, price, size, trader))
    return running


def view(orders: Orders, n_traders: int, levels: int) -> View:
    """What the traders see of `orders`."""
    ahead, best = [], []
    for trader in range(n_traders):
        for side in (BID, ASK):
            own, others = _own_and_others(orders, side, trader)
            ahead.append(torch.where(own.any(1), matcher.lots_ahead(orders, own), NO_QUOTE))
            best.append(best_price(orders, others))
    depth = torch.cat([matcher.depth(orders, side, levels) for side in (BID, ASK)], 2)
    return View(depth, *(torch.stack(values, 1).unflatten(1, (n_traders, 2)) for values in (ahead, best)))


def _own_and_others(orders: Orders, side: int, trader: Tensor | int) -> tuple[Tensor, Tensor]:
    resting, is_own = on_side(orders, side), orders.owners == trader
    return resting & is_own, resting & ~is_own
