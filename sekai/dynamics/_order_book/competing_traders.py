"""Several traders in each book of a batch, each on its own clock."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.values import lowest
from sekai._tensors.portable import as_column
from sekai._tensors.random import BITS, derive, integer_pairs
from sekai.dynamics._order_book.market import BookState, Clock, LimitOrderBook
from sekai.finance._book.batched.state import Sent
from sekai.finance._book.rules import SAME_TIME
from sekai.utils import _checks as check

MAX_AGENTS = 10_000
TIE_BREAKS = ("name", "random")


def checked_intervals(intervals: object, n_agents: int) -> tuple[float, ...]:
    """One wait between decisions for each trader."""
    given = check.reals("decision_intervals", intervals, above=0)
    if given.shape not in ((), (n_agents,)):
        raise ValueError(
            f"decision_intervals must be one number, or one for each of {n_agents} traders, got {len(given)}"
        )
    return tuple(np.broadcast_to(given, n_agents).tolist())


def checked_jitter(jitter: float, intervals: Sequence[float], latency: float) -> float:
    """A jitter with which a trader's action has always arrived before its next decision."""
    if not 0 <= (jitter := check.real("jitter", jitter)) < 1:
        raise ValueError(f"jitter must be at least 0 and below 1, got {jitter}")
    if latency >= (shortest := min(intervals) * (1 - jitter)):
        raise ValueError(
            f"latency must be below the shortest wait, {shortest:g} with this jitter, got {latency:g}"
        )
    return jitter


def refuse_paid_wash_trades(market: LimitOrderBook, n_agents: int) -> None:
    """No exchange has such fees, and cooperating policies will find them."""
    maker_fee, taker_fee = lowest(market.maker_fee), lowest(market.taker_fee)
    if n_agents > 1 and maker_fee + taker_fee < 0:
        raise ValueError(
            f"maker_fee + taker_fee must be at least 0, or traders make money by trading with each other; "
            f"got {maker_fee:g} and {taker_fee:g}"
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class CompetingTraders(LimitOrderBook):
    """`LimitOrderBook` with an axis of `n_agents` traders after the env axis.

    A step takes the actions of those who are acting, and runs to the next decision of any trader.
    """

    n_agents: int = 2
    decision_intervals: Any = None  # by default `decision_interval`, which otherwise becomes their least
    jitter: float = 0.0
    tie_break: str = "name"

    pure = True
    varying = (*LimitOrderBook.varying, "decision_intervals", "jitter")
    read_only = (*LimitOrderBook.read_only, "n_agents", "decision_intervals", "jitter")
    _same_for_all = {**LimitOrderBook._same_for_all, "decision_intervals": "it sets the number of steps"}

    def __post_init__(self) -> None:
        n_agents = check.count("n_agents", self.n_agents, at_most=MAX_AGENTS)
        intervals = self.decision_intervals
        if intervals is None:
            intervals = check.real("decision_interval", self.decision_interval, above=0)
        intervals = checked_intervals(intervals, n_agents)
        self.assign(n_agents=n_agents, _agents=n_agents, decision_intervals=intervals)
        self.assign(
            decision_interval=min(intervals), tie_break=check.choice("tie_break", self.tie_break, TIE_BREAKS)
        )
        super().__post_init__()
        self.assign(jitter=checked_jitter(self.jitter, intervals, self.latency))
        refuse_paid_wash_trades(self, n_agents)
        if self.jitter or len(set(intervals)) > 1:  # the number of steps is then not known beforehand
            self.assign(horizon=None, ends_early=True, exposed=())

    def _widen_bounds(self, corners: list[Any]) -> None:
        super()._widen_bounds(corners)
        if any(corner.ends_early for corner in corners):
            self.assign(horizon=None, ends_early=True, exposed=())

    def info(self, state: BookState, details: Any) -> dict[str, Any]:
        return super().info(state, details) | {"acting": self._acting(state)}

    def _acting(self, state: BookState) -> Tensor:
        return state.clock.acting

    def _first_clock(self, nothing: Tensor) -> Clock:
        return Clock(nothing[:, 0].double(), nothing == 0, nothing.double(), nothing.double())

    def _next_clock(self, state: BookState, key: Tensor) -> Clock:
        before = state.clock
        traders = torch.arange(self.n_agents, device=key.device)
        draws = integer_pairs(derive(key, 0), traders[:, None])  # a key apart from that of the flow's tape
        for_wait, for_turn = (draw.T.double() * 2.0**-BITS for draw in draws)
        wait = 1 + as_column(self.jitter) * (2 * for_wait - 1)
        next_decision = torch.where(before.acting, before.next_decision + wait, before.next_decision)
        turn = torch.where(before.acting, for_turn if self.tie_break == "random" else 0.0, before.turn)

        intervals = torch.stack([torch.zeros_like(before.time) + one for one in self.decision_intervals], 1)
        times = next_decision * intervals
        first = times.amin(1)
        goes_on = (
            first < self.session_length * SAME_TIME if self.ends_early else state.elapsed + 1 < self.n_steps
        )
        acting = (times * SAME_TIME <= first[:, None]) & goes_on[:, None]
        return Clock(torch.where(goes_on, first, self.session_length), acting, next_decision, turn)

    def _in_order(self, decision: Tensor, arrival: Tensor, clock: Clock) -> Sent:
        by_turn = clock.turn.argsort(dim=1, stable=True)
        trader = by_turn.gather(1, arrival.gather(1, by_turn).argsort(dim=1, stable=True))
        return Sent(
            trader, arrival.gather(1, trader), decision.gather(1, trader[:, :, None].expand_as(decision))
        )

    def _by_trader(self, values: Tensor) -> Tensor:
        return values

    def _for_every_trader(self, values: Tensor) -> Tensor:
        return values[:, None].expand(-1, self.n_agents, *values.shape[1:])
