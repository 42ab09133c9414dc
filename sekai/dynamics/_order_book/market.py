"""One trader in a limit order book with background flow."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from sekai._tensors.portable import as_column, filled
from sekai._tensors.random import Noise
from sekai._tensors.trees import tree_map
from sekai.dynamics._base import Opener, Outcome
from sekai.dynamics._order_book.base import MakesMarkets, narrowed
from sekai.finance import ZeroIntelligenceFlow
from sekai.finance._book import accounts, rules
from sekai.finance._book.accounts import TraderAccount
from sekai.finance._book.batched import flow, loop, tape
from sekai.finance._book.batched.state import Books, Limits, Sent, Stretch, View
from sekai.finance._book.exact._flow import check_resting, check_run, checked_flow
from sekai.finance._book.rules import ON_ARRIVAL, Decision
from sekai.utils import _checks as check

MAX_EVENTS = 10**9  # expected in one episode
MAX_CAPACITY = 2**16


class Clock(NamedTuple):
    """When the present decision is, and whose. A is the number of traders."""

    time: Tensor  # [N] float64
    acting: Tensor  # [N, A] bool
    # Only where traders have clocks of their own; each [N, A] float64.
    next_decision: Any = None  # in the trader's own intervals
    turn: Any = None  # of two actions that arrive together, the one with the lower turn goes first


class BookState(NamedTuple):
    """The state of N envs."""

    elapsed: Tensor
    books: Books
    view: View
    account: TraderAccount  # each [N, A]
    decision: Tensor  # [N, A, 5] each trader's latest
    arrival: Tensor  # [N, A] float64: when that reaches the book; infinite once it has
    clock: Clock
    time_left: Tensor  # [N] fraction of the session, in the env's dtype


@dataclass(frozen=True, eq=False, kw_only=True)
class LimitOrderBook(MakesMarkets):
    """Each step sends an optional market order, sets a bid and an ask by level, and lets the flow run.

    These functions run the batched books. A single env takes the parameters, and runs the exact `OrderBook`.
    """

    flow: Any = None
    mid_price: int = 10_000
    warmup: float = 20.0
    capacity: int | None = None

    _room: ClassVar[int]  # `capacity`, even where it is beyond the limit
    _rates: ClassVar[tuple[float, float, float]]
    _tables: ClassVar[tuple[Tensor, Tensor]]
    pure = True
    ends_early = False
    _waits_for_device = True
    varying = (*MakesMarkets.varying, "warmup", "_rates")
    read_only = (*MakesMarkets.read_only, "flow", "mid_price", "warmup", "capacity")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.assign(
            flow=checked_flow(self.flow),
            mid_price=check.count("mid_price", self.mid_price, at_least=2, at_most=10**10),
            warmup=check.real("warmup", self.warmup, at_least=0),
        )
        if self.capacity is not None:
            self.assign(capacity=check.count("capacity", self.capacity, at_least=62, at_most=MAX_CAPACITY))
        self._check_flow()
        if type(self.flow) is ZeroIntelligenceFlow:
            duration = self.warmup + self.session_length
            room = self.capacity or flow.capacity_for(self.flow._fullest(), duration, self._agents or 1)
            self.assign(_room=room, capacity=room if room <= MAX_CAPACITY else None)
            rates = (self.flow.limit_rate, self.flow.market_rate, self.flow.cancel_rate)
            self.assign(_rates=rates, _tables=tape.thresholds(self.flow))

    def _check_flow(self) -> None:
        duration = self.warmup + self.session_length
        given = self.flow._fullest() if type(self.flow) is ZeroIntelligenceFlow else self.flow
        rate = 4 * getattr(given, "limit_rate", 0) + 2 * getattr(given, "market_rate", 0)
        check.size("the flow over warmup + session_length", rate * duration, MAX_EVENTS, "events")
        if isinstance(given, ZeroIntelligenceFlow):
            check_run(given, "warmup", self.warmup)
            check_run(given, "one decision_interval", min(self.decision_interval, self.session_length))
            check_resting(given, "warmup + session_length", duration)

    def _widen_bounds(self, corners: list[Any]) -> None:
        if type(self.flow) is ZeroIntelligenceFlow:  # the longest warm-up needs the most room
            largest = max(corners, key=lambda corner: corner._room)
            self.assign(_room=largest._room, capacity=largest.capacity)

    def opener(self, num_envs: int | None, device: torch.device) -> Opener:
        if num_envs is None:
            return Opener()
        if type(self.flow) is not ZeroIntelligenceFlow:
            raise ValueError(
                f"batched books run ZeroIntelligenceFlow itself, not {type(self.flow).__name__}; use "
                'make_vec with vectorization_mode="sync", or sekai.tensor.from_numpy'
            )
        check.size("the capacity that the flow needs", self._room, MAX_CAPACITY, "orders")
        check.elements("num_envs x capacity", num_envs, self._room)
        if device.type == "cpu":
            loop.native_loop()  # so that a warning comes now, and not in a step
        return Opener()

    def start(self, noise: Noise, opening: None) -> BookState:
        key = noise.key
        nothing = key.new_zeros(key.shape[0], self._agents or 1)
        decision = key.new_zeros(*nothing.shape, len(Decision._fields))
        clock, never = self._first_clock(nothing), nothing.double() + math.inf
        books = flow.seeded(key, self._tables, self.mid_price, self._room, self.max_trades)
        warmup = self._stretch(clock.time, clock.time + self.warmup, key, flow.SEEDED)
        books, _, view = loop.run(books, Sent(nothing, never, decision), nothing, warmup, self._limits)
        books = books._replace(trades=torch.zeros_like(books.trades))
        account = TraderAccount(nothing, nothing, nothing.double())
        time_left = noise.normals.new_ones(key.shape[0])
        return BookState(torch.zeros_like(key), books, view, account, decision, never, clock, time_left)

    def step(self, state: BookState, action: Tensor, noise: Noise) -> tuple[BookState, Outcome]:
        before, now, acting = state.account, state.clock.time, state.clock.acting
        decision = torch.where(acting[:, :, None], self._decision(state, action), state.decision)
        arrival = torch.where(acting, now[:, None] + as_column(self.latency), state.arrival)
        clock = self._next_clock(state, noise.key)
        sent, stretch = self._in_order(decision, arrival, clock), self._stretch(now, clock.time, noise.key)
        books, traded, view = loop.run(state.books, sent, before.inventory, stretch, self._limits)

        account = accounts.settled(before, traded, as_column(self.maker_fee), as_column(self.taker_fee))
        dt = clock.time - now
        mids = state.books.touch.sum(1, keepdim=True), books.touch.sum(1, keepdim=True)
        reward = accounts.reward(before, account, mids, as_column(self.inventory_penalty), dt[:, None])
        arrival = torch.where(arrival < clock.time[:, None], math.inf, arrival)
        time_left = (1 - clock.time / self.session_length).to(state.time_left.dtype)
        after = BookState(state.elapsed + 1, books, view, account, decision, arrival, clock, time_left)
        over, reward = ~clock.acting.amax(1), self._by_trader(reward).to(time_left.dtype)
        return after, Outcome(reward, over, torch.zeros_like(over), (dt, traded.fills))

    def observe(self, state: BookState) -> Any:
        books, held = state.books, state.account.inventory
        shared = (state.view.depth, books.trades, books.touch.sum(1), state.time_left)
        depth, trades, doubled_mid, time_left = (self._for_every_trader(values) for values in shared)
        ahead = self._by_trader(state.view.ahead).unbind(-1)
        return self._observation(depth, trades, doubled_mid, self._by_trader(held), time_left, ahead)

    def info(self, state: BookState, details: Any) -> dict[str, Any]:
        time, held = state.clock.time, state.account.inventory
        dt, fills = (torch.zeros_like(time), torch.zeros_like(held)) if details is None else details
        time, dt, bid, ask = map(self._for_every_trader, (time, dt, *state.books.touch.unbind(1)))
        statement = accounts.statement(tree_map(self._by_trader, state.account), bid, ask)
        info = {"timestamp": time, "dt": dt, **statement, "fills": self._by_trader(fills)}
        return narrowed(info, state.time_left.dtype)

    def inventory(self, state: BookState) -> Tensor:
        return self._by_trader(state.account.inventory)

    @property
    def _limits(self) -> Limits:
        return Limits(self.order_size, self.max_inventory, self.levels)

    def _stretch(self, start: Tensor, end: Tensor, key: Tensor, events_read: int = 0) -> Stretch:
        rates = torch.stack([torch.zeros_like(start) + rate for rate in self._rates], 1)
        return Stretch(start, end, key, torch.full_like(key, events_read), rates, *self._tables)

    def _decision(self, state: BookState, action: Tensor) -> Tensor:
        """[N, A, 5]. Without latency, a level counts from the book as the orders before it have left it."""
        bid_level, ask_level, market_order = action.reshape(*state.arrival.shape, 3).unbind(2)
        has_latency = filled(state.clock.time, self.latency) > 0
        seen = torch.where(has_latency[:, None, None], state.view.best_of_others, ON_ARRIVAL)
        decision = Decision(bid_level, ask_level, market_order - 1, *seen.unbind(2))
        held = state.account.inventory
        return torch.stack(rules.within_limit(decision, held, self.order_size, self.max_inventory), 2)

    # The rest is what differs where several traders compete.

    def _first_clock(self, nothing: Tensor) -> Clock:
        return self._clock_after(nothing[:, 0])

    def _next_clock(self, state: BookState, key: Tensor) -> Clock:
        return self._clock_after(state.elapsed + 1)

    def _clock_after(self, elapsed: Tensor) -> Clock:
        goes_on = elapsed < self.n_steps
        time = torch.where(goes_on, elapsed.double() * self.decision_interval, self.session_length)
        return Clock(time, goes_on[:, None])

    def _in_order(self, decision: Tensor, arrival: Tensor, clock: Clock) -> Sent:
        return Sent(torch.zeros_like(arrival, dtype=torch.int64), arrival, decision)

    def _by_trader(self, values: Tensor) -> Tensor:
        """`values` [N, A, ...] as they are shown: one trader has no axis."""
        return values[:, 0]

    def _for_every_trader(self, values: Tensor) -> Tensor:
        """The same for `values` [N, ...] that all traders share."""
        return values
