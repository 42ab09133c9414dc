"""Working one large order inside a recorded order book."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sekai._parameters.values import Varied, checked
from sekai._tensors.portable import constant
from sekai._tensors.random import Draws, Noise
from sekai._tensors.trees import tree_map
from sekai.dynamics._base import Outcome
from sekai.dynamics._order_book.base import MAX_INVENTORY, narrowed
from sekai.dynamics._replay.base import Replaying
from sekai.finance._book import observation
from sekai.finance._book.observation import NO_QUOTE
from sekai.finance._book.recorded import fills
from sekai.finance._book.recorded.fills import Activity, Quote, StepRecord
from sekai.finance._book.rules import ASK, BID
from sekai.spaces import Box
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
    report: StepRecord  # of the latest step
    side: Tensor | None  # of the agent's orders, where each episode draws it
    time_left: Tensor  # fraction of the session, in the env's dtype


@dataclass(frozen=True, eq=False, kw_only=True)
class ExecutionReplay(Replaying):
    """Sell or buy `initial_inventory` lots. An action is a quote level, and a market order in slices."""

    side: str = "sell"
    initial_inventory: float = 100
    max_slices: int = 5

    _lots: ClassVar[Any]  # `initial_inventory`, rounded where it differs between envs
    _next_smaller: ClassVar[Tensor]  # [K] for each of `quote_sizes`, the lots of the one below it, or 0
    _quoted_sides = 1
    pure = True
    varying = (*Replaying.varying, "initial_inventory", "_lots", "order_size")
    read_only = (*Replaying.read_only, "side", "initial_inventory", "max_slices")
    _passed_on = ("initial_inventory",)  # whose bounds, unlike a plain value, need not be whole

    def __post_init__(self) -> None:
        lots = self.initial_inventory
        validate = check.real if isinstance(lots, Varied) else check.count
        lots = checked(validate, "initial_inventory", lots, at_least=1, at_most=MAX_INVENTORY)
        self.assign(
            side=check.choice("side", self.side, ("sell", "buy", "both")),
            initial_inventory=lots,
            max_slices=check.count("max_slices", self.max_slices, at_most=10_000),
            start_draws=Draws(uniforms=int(self.side == "both")),
            _lots=None if isinstance(lots, Varied) else lots,
        )
        super().__post_init__()
        seen = dict(observation.observation_space(self.levels, self.max_trades))
        seen["agent"] = Box([0, 0, 0, 0, -math.inf], [1, 1, 1, math.inf, math.inf])
        if self.side == "both" and self.features is not None:  # which are not mirrored
            seen["side"] = Box(-1, 1, (1,))
        self._assign_spaces(seen, market_orders=self.max_slices + 1)
        if sizes := self.quote_sizes:
            smaller = [max((other for other in sizes if other < size), default=0) for size in sizes]
            self.assign(_next_smaller=constant(smaller) * self.order_size)

    def _derive_constants(  # type: ignore[override]
        self, recovery_time: Tensor, decision_interval: Tensor, initial_inventory: Tensor
    ) -> dict[str, Tensor]:
        lots = (initial_inventory[..., 0] + 0.5).floor().long()
        return super()._derive_constants(recovery_time, decision_interval) | {"_lots": lots}

    def start(self, noise: Noise, opening: Tensor) -> Working:
        zero, time_left = torch.zeros_like(opening), noise.normals.new_ones(opening.shape[0])
        left, mid, nothing = zero + self._lots, self._doubled_mid(opening), zero.double()
        quote, report = fills.no_quote(zero, self.quote_sizes is not None), self._no_report(nothing)
        side = torch.where(noise.uniforms[:, 0] < 0.5, BID, ASK) if self.side == "both" else None
        return Working(zero, opening, left, quote, nothing, mid, nothing, report, side, time_left)

    def step(self, state: Working, action: Tensor, noise: Noise) -> tuple[Working, Outcome]:
        tables, side, row, quote, left = self._tables, self._side(state), state.row, state.quote, state.left
        elapsed, orders = state.elapsed + 1, []
        if self._has_latency:
            quote, early = fills.rest(tables, quote, side, row, 0)
            left = left - early.lots
            orders.append(early)

        lots = torch.minimum(action[:, 1] * self.order_size, left)
        took = fills.market_order(tables, tables.on_arrival[row], side, lots, state.taken)
        left, taken = left - took.lots, (state.taken + took.lots) * self._still_taken
        wanted = self._wanted(side, torch.where(left > 0, action[:, 0], 0), self._lots_asked(action), row)
        quote, placed = fills.requote(tables, quote, side, wanted, row, torch.zeros_like(row))
        quote = quote._replace(left=torch.minimum(quote.left, left))
        quote, rested = fills.rest(tables, quote, side, row, tables.phases - 1)

        forced = torch.where(elapsed >= self.n_steps, left - rested.lots, 0)
        closing = fills.closing_order(tables, tables.at_decision[row + 1], side, forced, taken)
        left = left - rested.lots - forced
        quote = quote._replace(left=torch.minimum(quote.left, left))

        orders += [took, rested, closing]
        activity = tree_map(Tensor.double, fills.together(*orders, placed))
        traded, first_mid = activity.traded, state.first_doubled_mid.double() / 2
        gain = traded.cash + traded.lots * first_mid - self._fees_of(row, activity)
        reward, time_left = 1e4 * gain / (first_mid * self._lots), self._time_left(state)
        after = state._replace(
            elapsed=elapsed,
            row=row + 1,
            left=left,
            quote=quote,
            taken=taken,
            shortfall=state.shortfall - reward,
            report=fills.report_of(orders, activity),
            time_left=time_left,
        )
        over = left == 0
        return after, Outcome(reward.to(time_left.dtype), over, torch.zeros_like(over), activity)

    def observe(self, state: Working) -> Any:
        """Where the side is drawn, a purchase is mirrored: prices are turned over, and the sides swapped."""
        tables, row, doubled_mid = self._tables, state.row, self._doubled_mid(state.row)
        mirror: Any = 1 if state.side is None else -state.side
        ahead = fills.lots_ahead(tables, state.quote, self._side(state), tables.at_decision[row])
        move = (mirror * (doubled_mid - state.first_doubled_mid)).double() / 2
        own = [state.left.double() / self._lots, state.time_left, ahead != NO_QUOTE, ahead.clamp(min=0), move]
        agent = torch.stack([value.to(state.time_left.dtype) for value in own], 1)
        mid = doubled_mid.double()[:, None, None] / 2
        seen = observation.observation(self._depth(row, mirror * BID), tables.latest_trades(row), mid, agent)
        if state.side is not None:
            seen["book"] = _with_signs(seen["book"], mirror)
            seen["trades"]["values"] = _with_signs(seen["trades"]["values"], mirror)
            if self._features is not None:
                seen["side"] = state.side[:, None].double()
        return narrowed(seen | self._features_at(row), state.time_left.dtype)

    def mask(self, state: Working) -> Tensor:
        """Every level, and the slices and the sizes up to the first that covers what is left."""
        levels, left = 1 + self.max_quote_offset + self.max_improvement, state.left[:, None]
        slices = torch.arange(-levels, self.max_slices + 1, device=left.device)
        allowed = (slices - 1) * self.order_size < left
        if self.quote_sizes is None:
            return allowed
        return torch.cat([allowed, self._next_smaller < left.clamp(min=1)], 1)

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
        if state.side is not None:
            info["side"] = state.side
        return narrowed(info | self._which_recording(state.row), state.time_left.dtype)

    def moment(self, state: Working) -> tuple[Tensor, Tensor, Tensor]:
        bid = state.quote.price * (self._side(state) == BID)
        return bid, state.quote.price - bid, state.left

    def lots_behind(self, state: Working) -> Tensor:
        """[N] what must trade in this step to keep to an even schedule; 0 or less when ahead of it."""
        steps_left = self.n_steps - 1 - state.elapsed
        return state.left - (steps_left * self._lots + self.n_steps - 1) // self.n_steps

    def _side(self, state: Working) -> Tensor | int:
        """Of the agent's orders: [N] where it is drawn, and else a number."""
        if state.side is not None:
            return state.side
        return BID if self.side == "buy" else ASK


def _with_signs(table: Tensor, sign: Tensor) -> Tensor:
    """`table` [N, rows, columns] with every other column, from the first, times `sign` [N]."""
    is_signed = torch.arange(table.shape[-1], device=table.device) % 2 == 0
    return table * torch.where(is_signed, sign[:, None, None], 1)
