"""Working one large order inside a recorded order book."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sekai._tensors.random import Noise
from sekai._tensors.trees import tree_map
from sekai.dynamics._base import Outcome
from sekai.dynamics._order_book.base import MAX_INVENTORY, narrowed
from sekai.dynamics._replay.base import Moment, Replaying
from sekai.finance._book import observation
from sekai.finance._book.observation import NO_QUOTE
from sekai.finance._book.recorded import fills
from sekai.finance._book.recorded.fills import Activity, Quote
from sekai.finance._book.rules import ASK, BID
from sekai.spaces import Box, Dict, MultiDiscrete
from sekai.utils import _checks as check


class Working(NamedTuple):
    """Each [N]."""

    elapsed: Tensor
    row: Tensor  # of the tables
    left: Tensor  # lots
    quote: Quote
    taken: Tensor  # lots of history's that the agent took, and that are not there to take again; float64
    first_doubled_mid: Tensor
    shortfall: Tensor  # so far, in basis points; float64
    activity: Activity  # of the latest step; float64
    time_left: Tensor  # fraction of the session, in the env's dtype


@dataclass(frozen=True, eq=False, kw_only=True)
class ExecutionReplay(Replaying):
    """Sell or buy `initial_inventory` lots. An action is a quote level, and a market order in slices."""

    side: str = "sell"
    initial_inventory: int = 100
    max_slices: int = 5

    _sign: ClassVar[int]  # the side of the agent's orders
    pure = True
    varying = (*Replaying.varying, "initial_inventory", "order_size")
    read_only = (*Replaying.read_only, "side", "initial_inventory", "max_slices")

    def __post_init__(self) -> None:
        self.assign(
            side=check.choice("side", self.side, ("sell", "buy")),
            initial_inventory=check.count("initial_inventory", self.initial_inventory, at_most=MAX_INVENTORY),
            max_slices=check.count("max_slices", self.max_slices, at_most=10_000),
        )
        super().__post_init__()
        shown, inf = observation.observation_space(self.levels, self.max_trades), math.inf
        own = Box([0, 0, 0, 0, -inf], [1, 1, 1, inf, inf])
        self.assign(
            observation_space=Dict(book=shown["book"], trades=shown["trades"], agent=own),
            action_space=MultiDiscrete([self.max_quote_offset + 1, self.max_slices + 1]),
            _sign=BID if self.side == "buy" else ASK,
        )

    def start(self, noise: Noise, opening: Tensor) -> Working:
        zero, time_left = torch.zeros_like(opening), noise.normals.new_ones(opening.shape[0])
        left, mid, nothing = zero + self.initial_inventory, self._doubled_mid(opening), zero.double()
        quote, activity = fills.no_quote(zero), fills.no_activity(nothing)
        return Working(zero, opening, left, quote, nothing, mid, nothing, activity, time_left)

    def step(self, state: Working, action: Tensor, noise: Noise) -> tuple[Working, Outcome]:
        tables, side, row, quote = self._tables, self._sign, state.row, state.quote
        (level, slices), zero, elapsed = action.unbind(1), torch.zeros_like(row), state.elapsed + 1
        early = fills.no_activity(zero)
        if self._has_latency:
            quote, early = fills.rest(tables, quote, side, row, 0)

        lots = torch.minimum(slices * self.order_size, state.left - early.lots)
        took = fills.market_order(tables, tables.on_arrival[row], side, lots, state.taken)
        left, taken = state.left - early.lots - took.lots, (state.taken + took.lots) * self._still_taken
        level = torch.where(left > 0, level, 0)
        quote, placed = fills.requote(tables, quote, side, level, self.order_size, row, zero)
        quote = quote._replace(left=torch.minimum(quote.left, left))
        quote, rested = fills.rest(tables, quote, side, row, tables.phases - 1)

        forced = torch.where(elapsed >= self.n_steps, left - rested.lots, 0)
        closing = fills.closing_order(tables, tables.at_decision[row + 1], side, forced, taken)
        left = left - rested.lots - forced
        quote = quote._replace(left=torch.minimum(quote.left, left))

        activity = tree_map(Tensor.double, fills.together(early, took, placed, rested, closing))
        traded, first_mid = activity.traded, state.first_doubled_mid.double() / 2
        gain = (
            traded.cash
            + traded.lots * first_mid
            - self.maker_fee * traded.made
            - self.taker_fee * traded.taken
        )
        reward, time_left = 1e4 * gain / (first_mid * self.initial_inventory), self._time_left(state)
        shortfall, over = state.shortfall - reward, left == 0
        after = Working(
            elapsed, row + 1, left, quote, taken, state.first_doubled_mid, shortfall, activity, time_left
        )
        return after, Outcome(reward.to(time_left.dtype), over, torch.zeros_like(over), activity)

    def observe(self, state: Working) -> Any:
        tables, row, doubled_mid = self._tables, state.row, self._doubled_mid(state.row)
        ahead = fills.lots_ahead(tables, state.quote, self._sign, tables.at_decision[row])
        own = [
            state.left.double() / self.initial_inventory,
            state.time_left,
            ahead != NO_QUOTE,
            ahead.clamp(min=0),
        ]
        own.append((doubled_mid - state.first_doubled_mid).double() / 2)
        agent = torch.stack([value.to(state.time_left.dtype) for value in own], 1)
        mid = doubled_mid.double()[:, None, None] / 2
        seen = observation.observation(self._depth(row), tables.latest_trades(row), mid, agent)
        return narrowed(seen, state.time_left.dtype)

    def mask(self, state: Working) -> Tensor:
        """Every level, and the slices up to the first that covers what is left."""
        place = torch.arange(self.max_quote_offset + self.max_slices + 2, device=state.left.device)
        slices = place - (self.max_quote_offset + 1)
        return (slices - 1) * self.order_size < state.left[:, None]

    def info(self, state: Working, details: Activity | None) -> dict[str, Any]:
        (time, dt), (bid, ask) = self._times(state, details is not None), self._touch(state.row)
        activity = fills.no_activity(state.shortfall * 0) if details is None else details
        info = {
            "timestamp": time,
            "dt": dt,
            "mid_price": (bid + ask).double() / 2,
            "spread": ask - bid,
            "inventory": state.left,
            "lots_traded": activity.lots.long(),
            "lots_beyond_depth": activity.lots_beyond_depth.long(),
            "shortfall_bps": state.shortfall,
            "fills": activity.traded.fills.long(),
        }
        return narrowed(info, state.time_left.dtype)

    def moment(self, state: Working) -> Moment:
        price, none = state.quote.price, torch.zeros_like(state.row)
        return Moment(
            state.row, (price, none) if self._sign == BID else (none, price), state.left, state.activity
        )

    def lots_behind(self, state: Working) -> Tensor:
        """[N] what must trade in this step to keep to an even schedule; 0 or less when ahead of it."""
        steps_left = self.n_steps - 1 - state.elapsed
        return state.left - (steps_left * self.initial_inventory + self.n_steps - 1) // self.n_steps
