"""Market making inside a recorded order book."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._tensors.random import Noise
from sekai._tensors.trees import tree_map
from sekai.dynamics._base import Outcome
from sekai.dynamics._order_book.base import MakesMarkets
from sekai.dynamics._replay.base import Moment, Replaying
from sekai.finance._book import accounts, rules
from sekai.finance._book.accounts import TraderAccount
from sekai.finance._book.recorded import fills
from sekai.finance._book.recorded.fills import Activity, Quote
from sekai.finance._book.rules import ASK, BID, Decision
from sekai.utils import _checks as check


class Making(NamedTuple):
    """Each [N]."""

    elapsed: Tensor
    row: Tensor  # of the tables
    account: TraderAccount  # its cash is float64, as the closing order may cost a fraction of a tick
    bid: Quote
    ask: Quote
    bids_taken: Tensor  # lots of history's that the agent took, and that are not there to take again; float64
    asks_taken: Tensor
    activity: Activity  # of the latest step; float64
    time_left: Tensor  # fraction of the session, in the env's dtype


@dataclass(frozen=True, eq=False, kw_only=True)
class BookReplay(Replaying, MakesMarkets):
    """LimitOrderBook-v0's trader among recorded orders, with its place in each queue."""

    close_out: bool = True

    pure = True
    ends_early = False
    varying = (*Replaying.varying, "inventory_penalty", "order_size", "max_inventory")
    read_only = (*Replaying.read_only, "max_inventory")

    def __post_init__(self) -> None:
        self.assign(close_out=check.flag("close_out", self.close_out))
        super().__post_init__()

    def start(self, noise: Noise, opening: Tensor) -> Making:
        zero, time_left = torch.zeros_like(opening), noise.normals.new_ones(opening.shape[0])
        nothing, quote = zero.double(), fills.no_quote(zero)
        account, activity = TraderAccount(zero, nothing, nothing), fills.no_activity(nothing)
        return Making(zero, opening, account, quote, quote, nothing, nothing, activity, time_left)

    def step(self, state: Making, action: Tensor, noise: Noise) -> tuple[Making, Outcome]:
        tables, row, bid, ask, before = self._tables, state.row, state.bid, state.ask, state.account
        limit = (self.order_size, self.max_inventory)
        bid_level, ask_level, market_order = action.unbind(1)
        decision = Decision(bid_level, ask_level, market_order - 1, *self._touch(row))
        decision = rules.within_limit(decision, before.inventory, *limit)

        so_far = fills.no_activity(torch.zeros_like(row))
        if self._has_latency:
            bid, ask, so_far = self._rest(bid, ask, row, 0)
            decision = rules.within_limit(decision, before.inventory + so_far.traded.lots, *limit)

        side = decision.market_side
        taken = torch.where(side == BID, state.asks_taken, state.bids_taken)
        took = fills.market_order(tables, tables.on_arrival[row], side, side.abs() * self.order_size, taken)
        so_far = fills.together(so_far, took)
        decision = rules.within_limit(decision, before.inventory + so_far.traded.lots, *limit)

        staying_ask = torch.where(fills.stays(tables, ask, ASK, decision.ask_level, row), ask.price, 0)
        bid, new_bid = fills.requote(tables, bid, BID, decision.bid_level, self.order_size, row, staying_ask)
        ask, new_ask = fills.requote(tables, ask, ASK, decision.ask_level, self.order_size, row, bid.price)
        bid, ask, rested = self._rest(bid, ask, row, tables.phases - 1)

        bids_taken = (state.bids_taken + torch.where(side == ASK, took.lots, 0)) * self._still_taken
        asks_taken = (state.asks_taken + torch.where(side == BID, took.lots, 0)) * self._still_taken
        elapsed, time_left = state.elapsed + 1, self._time_left(state)
        over, activity = elapsed >= self.n_steps, fills.together(so_far, new_bid, new_ask, rested)

        account = accounts.settled(before, activity.traded, self.maker_fee, self.taker_fee)
        mid, next_mid = self._doubled_mid(row), self._doubled_mid(row + 1)
        reward = accounts.reward(
            before, account, (mid, next_mid), self.inventory_penalty, self.decision_interval
        )
        if self.close_out:
            closing = self._closing_order(
                row + 1, torch.where(over, account.inventory, 0), bids_taken, asks_taken
            )
            closed = accounts.settled(account, closing.traded, self.maker_fee, self.taker_fee)
            reward = reward + accounts.reward(account, closed, (next_mid, next_mid), penalty=0, dt=0)
            account, activity = closed, fills.together(activity, closing)
        totals = tree_map(Tensor.double, activity)
        after = Making(elapsed, row + 1, account, bid, ask, bids_taken, asks_taken, totals, time_left)
        return after, Outcome(reward.to(time_left.dtype), over, torch.zeros_like(over), activity.traded.fills)

    def observe(self, state: Making) -> Any:
        tables, row = self._tables, state.row
        quotes = ((state.bid, BID), (state.ask, ASK))
        ahead = [fills.lots_ahead(tables, quote, side, tables.at_decision[row]) for quote, side in quotes]
        history = (self._depth(row), tables.latest_trades(row), self._doubled_mid(row))
        return self._observation(*history, state.account.inventory, state.time_left, ahead)

    def info(self, state: Making, details: Tensor | None) -> dict[str, Any]:
        time, dt = self._times(state, details is not None)
        n_fills = torch.zeros_like(state.row) if details is None else details
        return self._info(time, dt, state.account, self._touch(state.row), n_fills, state.time_left.dtype)

    def inventory(self, state: Making) -> Tensor:
        return state.account.inventory

    def moment(self, state: Making) -> Moment:
        return Moment(state.row, (state.bid.price, state.ask.price), state.account.inventory, state.activity)

    def _closing_order(self, row: Tensor, held: Tensor, bids_taken: Tensor, asks_taken: Tensor) -> Activity:
        side, taken = torch.where(held > 0, ASK, BID), torch.where(held > 0, bids_taken, asks_taken)
        return fills.closing_order(self._tables, self._tables.at_decision[row], side, held.abs(), taken)

    def _rest(self, bid: Quote, ask: Quote, row: Tensor, phase: int) -> tuple[Quote, Quote, Activity]:
        bid, bought = fills.rest(self._tables, bid, BID, row, phase)
        ask, sold = fills.rest(self._tables, ask, ASK, row, phase)
        return bid, ask, fills.together(bought, sold)
