"""An agent in a recorded book, message by message, on Python numbers. It reads the messages itself."""

import math
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

SECOND = 10**9


class Message(NamedTuple):
    """As Databento has them. Prices are in ticks."""

    time: int
    action: str
    side: int  # 1 bid, -1 ask, 0 none
    price: float
    size: int
    order_id: int


@dataclass
class Order:
    side: int
    price: int
    size: int
    entered: int
    ahead: int = 0  # only for the agent's
    asked: int = 0  # only for the agent's: the size that was last asked for
    filled: int = 0  # lots that have traded, until a C or an M changes the size


def imbalance(before, after):
    """Lots that joined the best bid or left the best ask, less the opposite."""
    (bid, bid_lots, ask, ask_lots), (new_bid, new_bid_lots, new_ask, new_ask_lots) = before, after
    bought = new_bid_lots if new_bid > bid else new_bid_lots - bid_lots if new_bid == bid else -bid_lots
    sold = new_ask_lots if new_ask < ask else new_ask_lots - ask_lots if new_ask == ask else -ask_lots
    return bought - sold


class Agent:
    """The book, the agent's quotes in it, and its account."""

    def __init__(self, messages, start, kept_levels, *, maker_fee=0, taker_fee=0, per_lot=(0, 0)):
        """`per_lot` has the maker's and the taker's fee for each lot, in ticks."""
        self.messages, self.read, self.kept_levels = messages, 0, kept_levels
        self.fees = {True: maker_fee, False: taker_fee}
        self.per_lot = {True: per_lot[0], False: per_lot[1]}
        self.fills = []  # (time, side, lots, price, whether passive, fee)
        self.orders, self.quotes, self.trades, self.aggressor = {}, {}, [], None
        self.inventory, self.cash, self.taken, self.traded = 0, 0.0, {1: 0, -1: 0}, []
        self.lots_without_fills = 0  # of trades whose orders the next C or M records name
        self.beyond_depth = 0  # lots of the closing order
        self.run_to(start)

    def depth(self, side):
        sizes = {}
        for order in self.orders.values():
            if order.side == side:
                sizes[order.price] = sizes.get(order.price, 0) + order.size
        return sorted(sizes.items(), key=lambda level: -side * level[0])[: self.kept_levels]

    def best(self, side):
        return self.depth(side)[0][0]

    def touch(self):
        """(bid, its lots, ask, its lots)."""
        return *[*self.depth(1), (0, 0)][0], *[*self.depth(-1), (math.inf, 0)][0]

    def mid(self):
        return (self.best(1) + self.best(-1)) / 2

    def ahead(self, side):
        quote = self.quotes.get(side)
        return min(quote.ahead, dict(self.depth(side)).get(quote.price, 0)) if quote else 0

    def run_to(self, time):
        while self.read < len(self.messages) and self.messages[self.read].time <= time:
            self.apply(self.messages[self.read])
            self.read += 1
        self.now = time

    def apply(self, message):
        time, action, side, price, size, order_id = message
        order = self.orders.get(order_id)
        if action == "A":
            self.orders[order_id] = Order(side, price, size, time)
            self.offer(-side, price, size)
        elif action == "C":
            self.reduce(order, size)
        elif action == "M" and price == order.price and size <= order.size and order.filled < order.size:
            self.reduce(order, order.size - size)
        elif action == "M":
            self.remove(order, order.size)
            self.orders[order_id] = Order(side, price, size, time)
            if not self.reaches(-side, order.price):
                self.offer(-side, price, size)
        elif action == "T":
            self.see_trade(message)
        elif action == "F" and order_id != self.aggressor and order:
            order.filled += size
            self.fill(order, size)

    def see_trade(self, trade):
        self.aggressor = trade.order_id
        fills = list(takewhile(lambda message: message.action == "F", self.messages[self.read + 1 :]))
        if trade.side and not fills:
            self.lots_without_fills += trade.size
        if not trade.side and not any(fill.order_id in self.orders for fill in fills):
            price = trade.price
            self.trades.append((price, trade.size, (price > self.mid()) - (price < self.mid())))
            self.offer(1, price, trade.size)
            self.offer(-1, price, trade.size)

    def fill(self, order, size):
        self.trades.append((order.price, size, -order.side))
        quote = self.quotes.get(order.side)
        if quote and (order.price != quote.price or order.entered > quote.entered):
            self.offer(order.side, order.price, size)

    def reduce(self, order, size):
        if traded := min(size, self.lots_without_fills):
            self.lots_without_fills -= traded
            self.fill(order, traded)
        order.filled = 0
        self.remove(order, size)

    def remove(self, order, size):
        order.size -= size
        self.orders = {key: one for key, one in self.orders.items() if one.size}
        quote = self.quotes.get(order.side)
        if quote and quote.price == order.price and order.entered <= quote.entered:
            quote.ahead = max(quote.ahead - size, 0)

    def reaches(self, side, price):
        return side in self.quotes and side * self.quotes[side].price >= side * price

    def offer(self, side, price, size):
        """Somebody would trade `size` with an order on `side` at `price` or better."""
        if self.reaches(side, price):
            quote = self.quotes[side]
            lots = min(size, quote.size)
            self.trade(side, lots, quote.price, quote, is_maker=True)
            quote.size -= lots
            if not quote.size:
                del self.quotes[side]

    def trade(self, side, lots, price, order, is_maker):
        self.inventory += side * lots
        fee = lots * (self.fees[is_maker] * price + self.per_lot[is_maker])
        self.cash -= side * lots * price + fee
        if lots:
            self.fills.append((self.step_end if is_maker else self.now, side, lots, price, is_maker, fee))
        if lots and not any(one is order for one in self.traded):
            self.traded.append(order)

    def market_order(self, side, lots, goes_on=False):
        levels, order, skipped = self.depth(-side), object(), math.floor(self.taken[-side] + 0.5)
        if goes_on:
            self.beyond_depth = min(max(skipped + lots - sum(size for _, size in levels), 0), lots)
            last = levels[-1][0]
            lots_a_tick = sum(size for _, size in levels) / (abs(last - levels[0][0]) + 1)
            further = range(1, math.ceil((skipped + lots) / lots_a_tick) + 2)
            levels += [(max(last + side * ticks, 1), lots_a_tick) for ticks in further]
        for price, size in levels:
            filled = min(max(size - skipped, 0), lots)
            skipped, lots = max(skipped - size, 0), lots - filled
            self.trade(side, filled, price, order, is_maker=False)
            self.taken[-side] += filled

    def stays(self, side, level, seen, price, size):
        quote = self.quotes.get(side)
        if not (quote and level) or size > quote.asked:
            return False
        return quote.price == price or (level == 1 and side * quote.price >= side * seen)

    def set_quotes(self, levels, seen, size, most_behind):
        """Levels after `most_behind` are inside the spread."""
        better = {
            side: level - most_behind if level > most_behind else 1 - level for side, level in levels.items()
        }
        asked, old = {side: seen[side] + side * better[side] for side in levels}, self.quotes
        self.quotes = {
            side: old[side]
            for side in levels
            if self.stays(side, levels[side], seen[side], asked[side], size)
        }
        for side, level in levels.items():
            if level and side not in self.quotes:
                limits = [self.best(-side), *[quote.price for quote in self.quotes.values()]]
                price = side * min(side * asked[side], *[side * limit - 1 for limit in limits])
                is_there = side in old and old[side].price == price and size <= old[side].asked
                new = Order(side, price, size, self.now, dict(self.depth(side)).get(price, 0))
                self.quotes[side] = old[side] if better[side] > 0 and is_there else new
        for quote in self.quotes.values():
            quote.size, quote.asked = min(quote.size, size), size

    def recover(self, interval, recovery_time):
        share = math.exp(-interval / recovery_time) if recovery_time else 0
        self.taken = {side: lots * share for side, lots in self.taken.items()}

    def seen(self, levels, max_trades, mirror=1):
        """(the "book", the occupied rows of "trades"). A `mirror` of -1 turns prices and sides over."""
        mid, book = self.mid(), [[0.0] * 4 for _ in range(levels)]
        for column, side in ((0, mirror), (2, -mirror)):
            for row, (price, size) in zip(book, self.depth(side), strict=False):
                row[column : column + 2] = mirror * (price - mid), size
        return book, [
            [mirror * (price - mid), size, mirror * sign] for price, size, sign in self.trades[-max_trades:]
        ]


class FlowWatcher(Agent):
    """Also adds up the order-flow imbalance of the messages, which takes most of its time."""

    flow = 0

    def apply(self, message):
        before = self.touch()
        super().apply(message)
        self.flow += imbalance(before, self.touch())


def quote_size(action, terms):
    return terms.order_size * (terms.quote_sizes[action[-1]] if terms.quote_sizes else 1)


def making_step(agent, action, terms, is_last):
    """One step of BookReplay-v0, with the parameters that are attributes of `terms`. Returns the reward."""

    def open_sides(lots):
        return {side for side in (1, -1) if side * agent.inventory + lots <= terms.max_inventory}

    start, wealth, agent.traded = agent.now, agent.cash + agent.inventory * agent.mid(), []
    agent.step_end = start + round(terms.decision_interval * SECOND)
    seen, size = {side: agent.best(side) for side in (1, -1)}, quote_size(action, terms)
    to_take, to_quote = open_sides(terms.order_size), open_sides(size)
    agent.run_to(start + round(terms.latency * SECOND))
    to_quote &= open_sides(size)
    if action[2] - 1 in to_take & open_sides(terms.order_size):
        agent.market_order(action[2] - 1, terms.order_size)
    to_quote &= open_sides(size)
    levels = {1: action[0] * (1 in to_quote), -1: action[1] * (-1 in to_quote)}
    agent.set_quotes(levels, seen, size, terms.max_quote_offset)
    agent.run_to(agent.step_end)
    agent.recover(terms.decision_interval, terms.recovery_time)
    penalty = terms.inventory_penalty * agent.inventory**2 * terms.decision_interval
    if is_last and terms.close_out:
        agent.market_order(-1 if agent.inventory > 0 else 1, abs(agent.inventory), goes_on=True)
    return agent.cash + agent.inventory * agent.mid() - wealth - penalty


def execution_step(agent, action, terms, is_last, side, lots):
    """One step of ExecutionReplay-v0, for an order of `lots` on `side`. Returns the lots that are left."""

    def left():
        return round(lots - abs(agent.inventory))

    start, agent.traded = agent.now, []
    agent.step_end = start + round(terms.decision_interval * SECOND)
    seen = {side: agent.best(side)}
    agent.run_to(start + round(terms.latency * SECOND))
    agent.market_order(side, min(action[1] * terms.order_size, left()))
    agent.set_quotes(
        {side: action[0] if left() else 0}, seen, quote_size(action, terms), terms.max_quote_offset
    )
    for quote in agent.quotes.values():
        quote.size = min(quote.size, left())
    agent.run_to(agent.step_end)
    agent.recover(terms.decision_interval, terms.recovery_time)
    if is_last:
        agent.market_order(side, left(), goes_on=True)
        agent.quotes = {}
    return left()
