"""Traders in one exact book with background flow."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sekai.dynamics._order_book.market import LimitOrderBook
from sekai.finance._book import accounts, rules
from sekai.finance._book.accounts import Traded, TraderAccount
from sekai.finance._book.exact._matching import Fill, OrderBook
from sekai.finance._book.observation import NO_QUOTE, own_state, sides_of_choices
from sekai.finance._book.rules import ASK, BID, ON_ARRIVAL, Decision

_NOTHING = Traded()


class _Trader:
    __slots__ = ("account", "quotes", "traded")

    def __init__(self) -> None:
        self.account = TraderAccount()  # as of the end of the latest step
        self.traded = _NOTHING  # in that step, or so far in the one that is running
        self.quotes = {BID: 0, ASK: 0}  # side: the id of its latest quote, which may have left the book


class Session:
    """One episode, from the end of its warm-up. Trader `i` owns the orders of owner `i`."""

    def __init__(
        self, market: LimitOrderBook, book: OrderBook, rng: np.random.Generator, n_traders: int
    ) -> None:
        self.market, self.book = market, book
        self.parameters: dict[str, float] = {}  # the values of those that differ between episodes or envs
        self.time = self.dt = 0.0
        self.traders = {number: _Trader() for number in range(n_traders)}
        self._sent: deque[tuple[float, int, Decision]] = deque()  # (arrival, trader, decision), in order
        self._trades: deque[int] = deque(maxlen=3 * market.max_trades)  # the price, size and side of each
        self._sides = sides_of_choices(market.max_quote_offset)
        # The best prices when both sides last had orders, so that nobody is paid for sweeping one.
        self._touch = {BID: market.mid_price - 1, ASK: market.mid_price + 1}
        book.clear()
        market.flow.initialise(book, rng, mid=market.mid_price)
        self._run_flow(rng, 0.0)

    def step(
        self, actions: Mapping[int, Sequence[int]], rng: np.random.Generator, until: float, dt: float
    ) -> list[float]:
        """Send `actions` in their order, and run the book for `dt`, up to the session time `until`.

        Returns the reward of every trader.
        """
        market, sent, mid_before = self.market, self._sent, self._touch[BID] + self._touch[ASK]
        for trader in self.traders.values():
            trader.traded = _NOTHING
        for number, action in actions.items():
            sent.append((self.time + market.latency, number, self._decision(number, action)))
        while sent and sent[0][0] < until:
            arrival, number, decision = sent.popleft()
            if arrival > self.time:
                self._record(self._run_flow(rng, arrival))
            self._act(number, decision)
        self._record(self._run_flow(rng, until))
        self.dt = dt

        rewards, mids = [], (mid_before, self._touch[BID] + self._touch[ASK])
        for trader in self.traders.values():
            before = trader.account
            if trader.traded is not _NOTHING:
                trader.account = accounts.settled(before, trader.traded, market.maker_fee, market.taker_fee)
            rewards.append(accounts.reward(before, trader.account, mids, market.inventory_penalty, dt))
        return rewards

    def mask(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """int8 masks of the bid level, the ask level and the market order."""
        market, inventory = self.market, self.traders[number].account.inventory
        flat = rules.has_room(inventory, self._sides, market.order_size, market.max_inventory).astype(np.int8)
        levels = market.max_quote_offset + 1
        return flat[:levels], flat[levels:-3], flat[-3:]

    def observe(self, number: int) -> dict[str, Any]:
        """What `observation` makes of tensors, here from Python's lists, which are quicker for one book."""
        market, book, trader = self.market, self.book, self.traders[number]
        mid = (self._touch[BID] + self._touch[ASK]) / 2
        depth = [0.0] * (4 * market.levels)
        for column, side in ((0, BID), (2, ASK)):
            prices, sizes = book._top(side, market.levels)
            depth[column : 4 * len(prices) : 4] = [price - mid for price in prices]
            depth[column + 1 : 4 * len(prices) : 4] = sizes

        trades: list[float] = list(self._trades)
        trades[::3] = [price - mid for price in trades[::3]]
        values, filled = np.zeros(3 * market.max_trades, np.float32), np.zeros(market.max_trades, np.int8)
        values[: len(trades)], filled[: len(trades) // 3] = trades, 1

        ahead = [book.queue_ahead(id) if id in book._orders else NO_QUOTE for id in trader.quotes.values()]
        time_left = 1 - self.time / market.session_length
        own = own_state(trader.account.inventory, market.max_inventory, time_left, *ahead)
        return {
            "book": np.array(depth, np.float32).reshape(-1, 4),
            "trades": {"values": values.reshape(-1, 3), "mask": filled},
            "agent": np.array(own, np.float32),
        }

    def info(self, number: int) -> dict[str, Any]:
        """The trader's info, in Python numbers."""
        trader = self.traders[number]
        statement = accounts.statement(trader.account, self._touch[BID], self._touch[ASK])
        info = {"timestamp": self.time, "dt": self.dt, **statement, "fills": trader.traded.fills}
        return info | {"parameters": dict(self.parameters)} if self.parameters else info

    def _decision(self, number: int, action: Sequence[int]) -> Decision:
        seen_bid = seen_ask = ON_ARRIVAL
        if self.market.latency:
            quotes = self.traders[number].quotes
            seen_bid, seen_ask = (self.book._best_without(side, quotes[side]) for side in (BID, ASK))
        return self._within_limit(number, Decision(action[0], action[1], action[2] - 1, seen_bid, seen_ask))

    def _within_limit(self, number: int, decision: Decision) -> Decision:
        trader, market = self.traders[number], self.market
        inventory = trader.account.inventory + trader.traded.lots
        return rules.within_limit(decision, inventory, market.order_size, market.max_inventory)

    def _act(self, number: int, decision: Decision) -> None:
        trader = self.traders[number]
        if trader.traded is not _NOTHING or self.market.latency:  # else the inventory is the one that it saw
            decision = self._within_limit(number, decision)
        if side := decision.market_side:
            fills: list[Fill] = []
            self.book._take(side, self.market.order_size, number, fills, skipped=trader.quotes[-side])
            self._record(fills)
            decision = self._within_limit(number, decision)
        self._quote(number, BID, decision.bid_level, decision.seen_bid)
        self._quote(number, ASK, decision.ask_level, decision.seen_ask)

    def _quote(self, number: int, side: int, level: int, seen: int) -> None:
        """Keep, move or cancel the trader's quote on one side."""
        book, quotes = self.book, self.traders[number].quotes
        best = book._best_without(side, quotes[side]) if seen == ON_ARRIVAL else seen
        asked = rules.asked_price(side, level, best, self._touch[side])
        if resting := book._orders.get(quotes[side]):
            if rules.quote_stays(side, level, side * resting[1], asked, best):
                return
            book._remove(quotes[side])
        if level:
            quotes[side] = book._post(side, asked, self.market.order_size, number)

    def _run_flow(self, rng: np.random.Generator, until: float) -> list[Fill]:
        """Bring the book up to the session time `until`, and return the fills on the way."""
        self.time, on_the_books_clock = until, self.market.warmup + until
        fills = list(self.market.flow.advance(self.book, rng, on_the_books_clock))
        self.book.time = on_the_books_clock  # a user's flow may stop at its last event
        bid, ask = self.book.best_bid(), self.book.best_ask()
        if bid and ask:
            self._touch = {BID: bid, ASK: ask}
        return fills

    def _record(self, fills: list[Fill]) -> None:
        traders = self.traders
        for price, lots, _, _, maker, taker, side, _ in fills:
            self._trades.extend((price, lots, int(side)))
            if maker in traders or taker in traders:
                for owner, bought, is_maker in ((taker, side * lots, False), (maker, -side * lots, True)):
                    if trader := traders.get(owner):
                        own = accounts.of_fill(bought, price, is_maker)
                        trader.traded = accounts.together(trader.traded, own)
