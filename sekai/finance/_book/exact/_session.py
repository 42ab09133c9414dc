"""Traders in one book with background flow: their orders, accounts, rewards and observations."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sekai.finance._book.exact._matching import OrderBook
from sekai.finance._book.exact._records import Fill

if TYPE_CHECKING:
    from sekai.dynamics._order_book import LimitOrderBook


class _Account:
    """One trader. Cash and wealth are whole numbers, so that rewards are exact at any price."""

    __slots__ = ("cash", "fills", "inventory", "quotes", "twice_wealth")

    def __init__(self) -> None:
        self.cash = self.inventory = self.twice_wealth = 0
        self.fills = 0  # in the latest step
        self.quotes = {1: 0, -1: 0}  # side: the id of its latest quote, which may have left the book


class Session:
    """One episode, from the end of its warm-up. Trader `i` owns the orders of owner `i`."""

    def __init__(
        self, market: "LimitOrderBook", book: OrderBook, rng: np.random.Generator, n_traders: int
    ) -> None:
        self.market, self.book = market, book
        self.time = self.dt = 0.0
        self._accounts = {trader: _Account() for trader in range(n_traders)}
        self._trades: deque[Fill] = deque(maxlen=market.max_trades)
        # The best prices when both sides last had orders, so that nobody is paid for sweeping one.
        self._touch = {1: market.mid_price - 1, -1: market.mid_price + 1}
        book.clear()
        market.flow.initialise(book, rng, mid=market.mid_price)
        self._run_flow(rng)

    def step(
        self, actions: Mapping[int, Sequence[int]], rng: np.random.Generator, until: float, dt: float
    ) -> list[float]:
        """Apply `actions` in their order, and run the flow for `dt`, up to the session time `until`.

        Returns the reward of every trader.
        """
        masks = {trader: self._allowed(trader) for trader in actions}
        for account in self._accounts.values():
            account.fills = 0
        for trader, action in actions.items():
            self._act(trader, action, masks[trader])
        self.time, self.dt = until, dt
        self._settle(self._run_flow(rng))

        rewards, twice_mid = [], self._touch[1] + self._touch[-1]
        for account in self._accounts.values():
            before = account.twice_wealth
            account.twice_wealth = 2 * account.cash + account.inventory * twice_mid
            penalty = self.market.inventory_penalty * account.inventory**2 * dt
            rewards.append((account.twice_wealth - before) / 2 - penalty)
        return rewards

    def mask(self, trader: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """int8 masks of the bid level, the ask level and the market order."""
        can_buy, can_sell = self._allowed(trader)
        bids, asks = (np.full(self.market.max_quote_offset + 1, can, np.int8) for can in (can_buy, can_sell))
        bids[0] = asks[0] = 1
        return bids, asks, np.array([can_sell, 1, can_buy], np.int8)

    def observe(self, trader: int) -> dict[str, Any]:
        """The trader's observation, in new arrays."""
        market, book, account, mid = self.market, self.book, self._accounts[trader], self._mid()
        depth = [0.0] * (4 * market.levels)
        for column, side in ((0, 1), (2, -1)):
            prices, sizes = book._top(side, market.levels)
            depth[column : 4 * len(prices) : 4] = [price - mid for price in prices]
            depth[column + 1 : 4 * len(prices) : 4] = sizes

        n_trades = len(self._trades)
        trades = [0.0] * (3 * market.max_trades)
        if n_trades:
            traded_at, lots, _, _, _, _, aggressors, _ = zip(*self._trades, strict=True)
            trades[0 : 3 * n_trades : 3] = [price - mid for price in traded_at]
            trades[1 : 3 * n_trades : 3] = lots
            trades[2 : 3 * n_trades : 3] = [1.0 if side == 1 else -1.0 for side in aggressors]
        filled = np.zeros(market.max_trades, np.int8)
        filled[:n_trades] = 1

        bid, ask = account.quotes.values()
        has_bid, has_ask = bid in book._orders, ask in book._orders
        agent = [
            account.inventory / market.max_inventory,
            1 - self.time / market.session_length,
            float(has_bid),
            float(has_ask),
            book.queue_ahead(bid) if has_bid else 0,
            book.queue_ahead(ask) if has_ask else 0,
        ]
        return {
            "book": np.array(depth, np.float32).reshape(-1, 4),
            "trades": {"values": np.array(trades, np.float32).reshape(-1, 3), "mask": filled},
            "agent": np.array(agent, np.float32),
        }

    def info(self, trader: int) -> dict[str, Any]:
        """The trader's info, in Python numbers."""
        account = self._accounts[trader]
        return {
            "timestamp": self.time,
            "dt": self.dt,
            "mid_price": self._mid(),
            "spread": self._touch[-1] - self._touch[1],
            "inventory": account.inventory,
            "cash": float(account.cash),
            "wealth": account.twice_wealth / 2,
            "fills": account.fills,
        }

    def _mid(self) -> float:
        return (self._touch[1] + self._touch[-1]) / 2

    def _allowed(self, trader: int) -> tuple[bool, bool]:
        """Whether one more order may buy, and whether one may sell."""
        inventory, room = self._accounts[trader].inventory, self.market.max_inventory - self.market.order_size
        return inventory <= room, inventory >= -room

    def _act(self, trader: int, action: Sequence[int], mask: tuple[bool, bool]) -> None:
        bid_level, ask_level, market_order = action
        # Since the mask was shown, a trader who acted first may have filled this one's quote.
        can_buy, can_sell = self._narrowed(trader, mask)
        side = market_order - 1
        if side and (can_buy if side == 1 else can_sell):
            fills: list[Fill] = []
            own = self._accounts[trader].quotes[-side]
            self.book._take(side, self.market.order_size, trader, fills, skipped=own)
            self._settle(fills)
            can_buy, can_sell = self._narrowed(trader, (can_buy, can_sell))
        self._quote(trader, 1, bid_level if can_buy else 0)
        self._quote(trader, -1, ask_level if can_sell else 0)

    def _narrowed(self, trader: int, mask: tuple[bool, bool]) -> tuple[bool, bool]:
        can_buy, can_sell = self._allowed(trader)
        return mask[0] and can_buy, mask[1] and can_sell

    def _quote(self, trader: int, side: int, level: int) -> None:
        """Keep, move or cancel the trader's quote on one side."""
        book, quotes = self.book, self._accounts[trader].quotes
        if not level:
            book.cancel(quotes[side])
            return
        best = book._best_without(side, quotes[side])
        target = (best or self._touch[side]) - side * (level - 1)
        if resting := book._orders.get(quotes[side]):
            rank = resting[1]
            if rank == side * target or (level == 1 and (best is None or rank >= side * best)):
                return
            book._remove(quotes[side])
        quotes[side] = book._post(side, target, self.market.order_size, trader)

    def _run_flow(self, rng: np.random.Generator) -> list[Fill]:
        """Bring the book up to the session's clock, and return the fills on the way."""
        until = self.market.warmup + self.time
        fills = list(self.market.flow.advance(self.book, rng, until))
        self.book.time = until  # a user's flow may stop at its last event
        bid, ask = self.book.best_bid(), self.book.best_ask()
        if bid and ask:
            self._touch = {1: bid, -1: ask}
        return fills

    def _settle(self, fills: list[Fill]) -> None:
        self._trades.extend(fills)
        accounts = self._accounts
        for price, lots, _, _, maker, taker, side, _ in fills:
            if maker in accounts or taker in accounts:
                for owner, bought in ((taker, side * lots), (maker, -side * lots)):
                    if account := accounts.get(owner):
                        account.inventory += bought
                        account.cash -= bought * price
                        account.fills += 1
