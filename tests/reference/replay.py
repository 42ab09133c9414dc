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
    filled: int = 0  # lots that have traded, until a C or an M changes the size


class Agent:
    """The book, the agent's quotes in it, and its account."""

    def __init__(self, messages, start, kept_levels, *, maker_fee=0, taker_fee=0):
        self.messages, self.read, self.kept_levels = messages, 0, kept_levels
        self.fees = {True: maker_fee, False: taker_fee}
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
        self.cash -= side * lots * price + self.fees[is_maker] * lots * price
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

    def stays(self, side, level, seen):
        quote = self.quotes.get(side)
        if not (quote and level):
            return False
        return quote.price == seen - side * (level - 1) or (level == 1 and side * quote.price >= side * seen)

    def set_quotes(self, levels, seen, size):
        self.quotes = {
            side: self.quotes[side] for side in levels if self.stays(side, levels[side], seen[side])
        }
        for side, level in levels.items():
            if level and side not in self.quotes:
                limits = [self.best(-side), *[quote.price for quote in self.quotes.values()]]
                price = side * min(side * seen[side] - (level - 1), *[side * limit - 1 for limit in limits])
                self.quotes[side] = Order(side, price, size, self.now, dict(self.depth(side)).get(price, 0))

    def recover(self, interval, recovery_time):
        share = math.exp(-interval / recovery_time) if recovery_time else 0
        self.taken = {side: lots * share for side, lots in self.taken.items()}

    def seen(self, levels, max_trades):
        """(the "book", the occupied rows of "trades")."""
        mid, book = self.mid(), [[0.0] * 4 for _ in range(levels)]
        for column, side in ((0, 1), (2, -1)):
            for row, (price, size) in zip(book, self.depth(side), strict=False):
                row[column : column + 2] = price - mid, size
        return book, [[price - mid, size, sign] for price, size, sign in self.trades[-max_trades:]]


def making_step(agent, action, terms, is_last):
    """One step of BookReplay-v0, with the parameters that are attributes of `terms`. Returns the reward."""

    def open_sides():
        return {side for side in (1, -1) if side * agent.inventory + terms.order_size <= terms.max_inventory}

    start, wealth, agent.traded = agent.now, agent.cash + agent.inventory * agent.mid(), []
    seen, sides = {side: agent.best(side) for side in (1, -1)}, open_sides()
    agent.run_to(start + round(terms.latency * SECOND))
    sides &= open_sides()
    if action[2] - 1 in sides:
        agent.market_order(action[2] - 1, terms.order_size)
    sides &= open_sides()
    agent.set_quotes({1: action[0] * (1 in sides), -1: action[1] * (-1 in sides)}, seen, terms.order_size)
    agent.run_to(start + round(terms.decision_interval * SECOND))
    agent.recover(terms.decision_interval, terms.recovery_time)
    penalty = terms.inventory_penalty * agent.inventory**2 * terms.decision_interval
    if is_last and terms.close_out:
        agent.market_order(-1 if agent.inventory > 0 else 1, abs(agent.inventory), goes_on=True)
    return agent.cash + agent.inventory * agent.mid() - wealth - penalty


def execution_step(agent, action, terms, is_last):
    """One step of ExecutionReplay-v0. Returns the lots that are left."""

    def left():
        return round(terms.initial_inventory - abs(agent.inventory))

    side, start, agent.traded = 1 if terms.side == "buy" else -1, agent.now, []
    seen = {side: agent.best(side)}
    agent.run_to(start + round(terms.latency * SECOND))
    agent.market_order(side, min(action[1] * terms.order_size, left()))
    agent.set_quotes({side: action[0] if left() else 0}, seen, terms.order_size)
    for quote in agent.quotes.values():
        quote.size = min(quote.size, left())
    agent.run_to(start + round(terms.decision_interval * SECOND))
    agent.recover(terms.decision_interval, terms.recovery_time)
    if is_last:
        agent.market_order(side, left(), goes_on=True)
        agent.quotes = {}
    return left()
