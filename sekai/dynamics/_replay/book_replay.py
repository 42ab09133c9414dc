"""Market making inside a recorded order book."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._tensors.portable import constant
from sekai._tensors.random import Noise
from sekai.dynamics._base import Outcome
from sekai.dynamics._order_book.base import MakesMarkets, narrowed
from sekai.dynamics._replay.base import Replaying
from sekai.finance._book import accounts, observation, rules
from sekai.finance._book.accounts import TraderAccount
from sekai.finance._book.recorded import fills
from sekai.finance._book.recorded.fills import Activity, Quote, StepRecord
from sekai.finance._book.rules import ASK, BID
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
    report: StepRecord  # of the latest step
    time_left: Tensor  # fraction of the session, in the env's dtype


@dataclass(frozen=True, eq=False, kw_only=True)
class BookReplay(Replaying, MakesMarkets):
    """LimitOrderBook-v0's trader among recorded orders, with its place in each queue."""

    close_out: bool = True

    _quoted_sides = 2
    pure = True
    ends_early = False
    varying = (*Replaying.varying, "inventory_penalty", "order_size", "max_inventory")
    read_only = (*Replaying.read_only, "max_inventory")

    def __post_init__(self) -> None:
        self.assign(close_out=check.flag("close_out", self.close_out))
        super().__post_init__()
        if self._quote_lots is not None and (smallest := int(self._quote_lots.min())) > self.max_inventory:
            raise ValueError(
                f"the smallest of quote_sizes, {smallest} lots, exceeds max_inventory {self.max_inventory}"
            )
        seen = observation.observation_space(self.levels, self.max_trades)
        self._assign_spaces(dict(seen), market_orders=3)
        levels = self.max_quote_offset + self.max_improvement
        self.assign(_sides=constant(observation.sides_of_choices(levels)))

    def start(self, noise: Noise, opening: Tensor) -> Making:
        zero, time_left = torch.zeros_like(opening), noise.normals.new_ones(opening.shape[0])
        nothing, quote = zero.double(), fills.no_quote(zero, self.quote_sizes is not None)
        account, report = TraderAccount(zero, nothing, nothing), self._no_report(nothing)
        return Making(zero, opening, account, quote, quote, nothing, nothing, report, time_left)

    def step(self, state: Making, action: Tensor, noise: Noise) -> tuple[Making, Outcome]:
        tables, row, bid, ask, before = self._tables, state.row, state.bid, state.ask, state.account
        lots, side = self._lots_asked(action), action[:, 2] - 1

        # A side can close on the way, but never reopens. So the most and the least that is held count.
        most = least = held = before.inventory
        early: tuple[Activity, ...] = ()
        if self._has_latency:
            bid, ask, early = self._rest(bid, ask, row, 0)
            held = held + fills.together(*early).traded.lots
            most, least = torch.maximum(most, held), torch.minimum(least, held)

        side = self._if_room(side, side, self.order_size, torch.where(side == BID, most, least))
        taken = torch.where(side == BID, state.asks_taken, state.bids_taken)
        took = fills.market_order(tables, tables.on_arrival[row], side, side.abs() * self.order_size, taken)
        held = held + took.traded.lots
        most, least = torch.maximum(most, held), torch.minimum(least, held)

        wanted_bid = self._wanted(BID, self._if_room(action[:, 0], BID, lots, most), lots, row)
        wanted_ask = self._wanted(ASK, self._if_room(action[:, 1], ASK, lots, least), lots, row)
        staying_ask = torch.where(fills.stays(ask, ASK, wanted_ask), ask.price, 0)
        bid, new_bid = fills.requote(tables, bid, BID, wanted_bid, row, staying_ask)
        ask, new_ask = fills.requote(tables, ask, ASK, wanted_ask, row, bid.price)
        bid, ask, rested = self._rest(bid, ask, row, tables.phases - 1)

        bids_taken = (state.bids_taken + torch.where(side == ASK, took.lots, 0)) * self._still_taken
        asks_taken = (state.asks_taken + torch.where(side == BID, took.lots, 0)) * self._still_taken
        elapsed, time_left = state.elapsed + 1, self._time_left(state)
        over, activity = elapsed >= self.n_steps, fills.together(*early, took, new_bid, new_ask, *rested)

        account = self._settled(before, activity, row)
        mid, next_mid = self._doubled_mid(row), self._doubled_mid(row + 1)
        reward = accounts.reward(
            before, account, (mid, next_mid), self.inventory_penalty, self.decision_interval
        )
        closing = fills.no_activity(torch.zeros_like(row))
        if self.close_out:
            held = torch.where(over, account.inventory, 0)
            side, taken = torch.where(held > 0, ASK, BID), torch.where(held > 0, bids_taken, asks_taken)
            closing = fills.closing_order(tables, tables.at_decision[row + 1], side, held.abs(), taken)
            closed = self._settled(account, closing, row)
            reward = reward + accounts.reward(account, closed, (next_mid, next_mid), penalty=0, dt=0)
            account, activity = closed, fills.together(activity, closing)
        report = fills.report_of((*early, took, *rested, closing), activity)
        after = Making(elapsed, row + 1, account, bid, ask, bids_taken, asks_taken, report, time_left)
        return after, Outcome(reward.to(time_left.dtype), over, torch.zeros_like(over), activity.traded.fills)

    def observe(self, state: Making) -> Any:
        tables, row = self._tables, state.row
        quotes = ((state.bid, BID), (state.ask, ASK))
        ahead = [fills.lots_ahead(tables, quote, side, tables.at_decision[row]) for quote, side in quotes]
        history = (self._depth(row), tables.latest_trades(row), self._doubled_mid(row))
        seen = self._observation(*history, state.account.inventory, state.time_left, ahead)
        return seen | self._features_at(row)

    def mask(self, state: Making) -> Tensor:
        """With sizes, a side is open if it has room for the smallest, and a size must fit every open side."""
        if self._quote_lots is None:
            return super().mask(state)
        held, smallest = state.account.inventory[:, None], self._quote_lots.amin()
        levels = rules.has_room(held, self._sides[:-3], smallest, self.max_inventory)
        market_orders = rules.has_room(held, self._sides[-3:], self.order_size, self.max_inventory)
        tighter, wider = self.max_inventory - held.abs(), self.max_inventory + held.abs()
        sizes = self._quote_lots <= torch.where(tighter >= smallest, tighter, wider)
        return torch.cat([levels, market_orders, sizes], 1)

    def info(self, state: Making, details: Tensor | None) -> dict[str, Any]:
        time, dt = self._times(state, details is not None)
        n_fills = torch.zeros_like(state.row) if details is None else details
        statement = accounts.statement(state.account, *self._touch(state.row))
        info = {"timestamp": time, "dt": dt, **statement, "fills": n_fills}
        return narrowed(info | self._which_recording(state.row), state.time_left.dtype)

    def inventory(self, state: Making) -> Tensor:
        return state.account.inventory

    def moment(self, state: Making) -> tuple[Tensor, Tensor, Tensor]:
        return state.bid.price, state.ask.price, state.account.inventory

    def _if_room(self, choice: Tensor, side: Tensor | int, lots: Tensor | int, held: Tensor) -> Tensor:
        """[N] an action's `choice`, or 0 where `lots` more on `side` would pass the inventory limit."""
        return torch.where(rules.has_room(held, side, lots, self.max_inventory), choice, 0)

    def _settled(self, account: TraderAccount, activity: Activity, row: Tensor) -> TraderAccount:
        traded, fees = activity.traded, self._fees_of(row, activity)
        return TraderAccount(account.inventory + traded.lots, account.cash + traded.cash, account.fees + fees)

    def _rest(
        self, bid: Quote, ask: Quote, row: Tensor, phase: int
    ) -> tuple[Quote, Quote, tuple[Activity, ...]]:
        bid, bought = fills.rest(self._tables, bid, BID, row, phase)
        ask, sold = fills.rest(self._tables, ask, ASK, row, phase)
        return bid, ask, (bought, sold)
