"""One trader in a limit order book with background flow."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.random import Noise
from sekai.dynamics._base import Dynamics, Opener, Outcome
from sekai.finance import ZeroIntelligenceFlow
from sekai.finance._book.batched.book import ASK, BID, Book, Matcher
from sekai.finance._book.batched.flow import Progress, TensorFlow, capacity_for
from sekai.finance._book.batched.trader import Trader
from sekai.finance._book.exact._flow import check_resting, check_run
from sekai.spaces import Box, Dict, MaskedBox, MultiDiscrete
from sekai.utils import _checks as check

MAX_EVENTS = 10**9  # expected in one episode
MAX_CAPACITY = 2**16
_MAX_LOTS = 10**6
_MOVES_A_READ = 4  # between two looks at whether every book is done
_MOST_COMPILED_LEVELS = 16  # each is unrolled


class Books(NamedTuple):
    """The state of N envs."""

    elapsed: Tensor
    book: Book
    touch: tuple[Tensor, Tensor]  # the last bid and ask [N] that the book had together
    time_left: Tensor  # [N] fraction of the session, in the env's dtype


class _Pieces(NamedTuple):
    take: Callable[..., Any]
    quote: Callable[..., Any]
    moves: Callable[..., Any]
    see: Callable[..., Any]
    hand_out: Callable[[Any], Any]  # copies what `moves` returned, which its next call may overwrite


@dataclass(frozen=True, eq=False, kw_only=True)
class LimitOrderBook(Dynamics):
    """Each step sends an optional market order, sets a bid and an ask by level, and lets the flow run.

    These functions run the batched books. A single env takes the parameters, and runs the exact `OrderBook`.
    """

    flow: Any = None
    mid_price: int = 10_000
    session_length: float = 300.0
    decision_interval: float = 1.0
    levels: int = 5
    max_quote_offset: int = 5
    order_size: int = 1
    max_inventory: int = 20
    inventory_penalty: float = 0.01
    max_trades: int = 16
    warmup: float = 20.0
    capacity: int | None = None

    n_steps: ClassVar[int]
    _flow: ClassVar[TensorFlow]
    _trader: ClassVar[Trader]
    _compiled: ClassVar[_Pieces | None] = None
    ends_early = False
    on_host = True
    masks_actions = True
    exposed = ("n_steps",)
    read_only = (
        *("flow", "mid_price", "session_length", "decision_interval", "levels", "max_quote_offset"),
        *("order_size", "max_inventory", "max_trades", "warmup", "capacity"),
    )

    def __post_init__(self) -> None:
        self.assign(
            flow=ZeroIntelligenceFlow() if self.flow is None else self.flow,
            mid_price=check.count("mid_price", self.mid_price, at_least=2, at_most=10**10),
            session_length=check.real("session_length", self.session_length, above=0),
            decision_interval=check.real("decision_interval", self.decision_interval, above=0),
            levels=check.count("levels", self.levels, at_most=1000),
            max_quote_offset=check.count("max_quote_offset", self.max_quote_offset, at_most=10_000),
            order_size=check.count("order_size", self.order_size, at_most=_MAX_LOTS),
            max_inventory=check.count("max_inventory", self.max_inventory, at_most=100 * _MAX_LOTS),
            inventory_penalty=check.real("inventory_penalty", self.inventory_penalty, at_least=0),
            max_trades=check.count("max_trades", self.max_trades, at_most=10_000),
            warmup=check.real("warmup", self.warmup, at_least=0),
        )
        if not all(callable(getattr(self.flow, name, None)) for name in ("initialise", "advance")):
            raise ValueError(
                f"flow must be an order flow such as ZeroIntelligenceFlow(), got {self.flow!r:.80}"
            )
        if self.order_size > self.max_inventory:
            raise ValueError(f"order_size {self.order_size} exceeds max_inventory {self.max_inventory}")
        if self.capacity is not None:
            self.assign(capacity=check.count("capacity", self.capacity, at_least=62, at_most=MAX_CAPACITY))
        decisions = self.session_length / self.decision_interval
        check.size("session_length / decision_interval", decisions, check.MAX_STEPS, "steps")
        self._check_flow()
        # 0.3 / 0.1 must make three steps, whichever way it rounds.
        n_steps, inf = max(math.ceil(decisions * (1 - 1e-12)), 1), math.inf
        self.assign(n_steps=n_steps, horizon=n_steps)
        self.assign(
            observation_space=Dict(
                book=Box(np.array([-inf, 0, -inf, 0]), inf, (self.levels, 4)),
                trades=MaskedBox([-inf, 0, -1], [inf, inf, 1], max_size=self.max_trades),
                agent=Box([-1, 0, 0, 0, 0, 0], [1, 1, 1, 1, inf, inf]),
            ),
            action_space=MultiDiscrete([self.max_quote_offset + 1, self.max_quote_offset + 1, 3]),
        )
        if type(self.flow) is ZeroIntelligenceFlow:
            room = self.capacity or capacity_for(self.flow, self.warmup + self.session_length)
            matcher = Matcher(room, self.mid_price + 2**20)
            self.assign(capacity=room if room <= MAX_CAPACITY else None)
            self.assign(_flow=TensorFlow(self.flow, matcher))
            self.assign(_trader=Trader(matcher, self.order_size, self.max_inventory, self.levels))

    def _check_flow(self) -> None:
        flow, duration = self.flow, self.warmup + self.session_length
        rate = 4 * getattr(flow, "limit_rate", 0) + 2 * getattr(flow, "market_rate", 0)
        check.size("the flow over warmup + session_length", rate * duration, MAX_EVENTS, "events")
        if isinstance(flow, ZeroIntelligenceFlow):
            check_run(flow, "warmup", self.warmup)
            check_run(flow, "one decision_interval", min(self.decision_interval, self.session_length))
            check_resting(flow, "warmup + session_length", duration)

    def opener(self, num_envs: int | None, device: torch.device) -> Opener:
        if num_envs is None:
            return Opener()
        if type(self.flow) is not ZeroIntelligenceFlow:
            raise ValueError(
                f"batched books run ZeroIntelligenceFlow itself, not {type(self.flow).__name__}; use "
                'make_vec with vectorization_mode="sync", or sekai.tensor.from_numpy'
            )
        capacity = self._flow.matcher.capacity
        check.size("the capacity that the flow needs", capacity, MAX_CAPACITY, "orders")
        check.elements("num_envs x capacity", num_envs, capacity)
        return Opener()

    def _in_pieces(self, backend_for: Callable[[Any], Any]) -> Self:
        trader, backend, fast = self._trader, backend_for((self._trader, self._flow)), copy.copy(self)
        take, quote, see = (backend.prepare(one, trader) for one in (Trader.take, Trader.quote, Trader.see))
        moves = backend.join(partial(_moves, backend.prepare(TensorFlow.move, self._flow)))
        see = trader.see if self.levels > _MOST_COMPILED_LEVELS else see
        fast.assign(_compiled=_Pieces(take, quote, moves, see, backend.hand_out))
        return fast

    @property
    def _pieces(self) -> _Pieces:
        trader, moves = self._trader, partial(_moves, self._flow.move)
        return self._compiled or _Pieces(trader.take, trader.quote, moves, trader.see, lambda book: book)

    def start(self, noise: Noise, opening: None) -> Books:
        book, taken = self._flow.seeded(noise.key, self.mid_price, self.max_trades)
        touch = (book.last_price - 1, book.last_price + 1)
        book = self._run(book, noise.key, taken, torch.full_like(taken, self.warmup, dtype=torch.float64))
        book = book._replace(trade_prices=0 * book.trade_prices, trade_sizes=0 * book.trade_sizes)
        return Books(
            torch.zeros_like(noise.key), book, self._touch(book, touch), noise.normals.new_ones(len(taken))
        )

    def step(self, state: Books, action: Tensor, noise: Noise) -> tuple[Books, Outcome]:
        return self._step_rows(state, action, noise, state.elapsed >= 0)

    def _step_rows(self, state: Books, action: Tensor, noise: Noise, live: Tensor) -> tuple[Books, Outcome]:
        book = state.book._replace(fills=torch.zeros_like(state.book.fills))
        bid_level, ask_level, market = action.to(book.orders.dtype).unbind(1)
        can_buy, can_sell = (self._trader.has_room(book, side) & live for side in (BID, ASK))
        wanted = torch.where(torch.where(market > 1, can_buy, can_sell), (market - 1) * self.order_size, 0)
        book, wanted = self._pieces.take(book, wanted)
        while self.order_size > 1 and wanted.any():
            book, wanted = self._pieces.take(book, wanted)
        levels = torch.where(can_buy, bid_level, 0), torch.where(can_sell, ask_level, 0)
        book = self._pieces.quote(book, *levels, state.touch)

        elapsed, dtype = state.elapsed + 1, state.time_left.dtype
        now = self._time(elapsed)
        duration = now - self._time(state.elapsed)
        book = self._run(book, noise.key, torch.zeros_like(book.orders), torch.where(live, duration, -1.0))
        after = Books(
            elapsed, book, self._touch(book, state.touch), (1 - now / self.session_length).to(dtype)
        )
        gain = (_doubled_wealth(after) - _doubled_wealth(state)).double() / 2
        reward = gain - self.inventory_penalty * book.inventory.double().square() * duration
        over = elapsed >= self.n_steps
        return after, Outcome(reward.to(dtype), over, torch.zeros_like(over), duration)

    def observe(self, state: Books) -> Any:
        return self._pieces.see(state.book, state.touch[0] + state.touch[1], state.time_left)

    def mask(self, state: Books) -> Tensor:
        buy, sell = (self._trader.has_room(state.book, side)[:, None] for side in (BID, ASK))
        always, k = torch.ones_like(buy), self.max_quote_offset
        return torch.cat([always, buy.expand(-1, k), always, sell.expand(-1, k), sell, always, buy], 1)

    def info(self, state: Books, details: Tensor | None) -> dict[str, Any]:
        (bid, ask), book, dtype = state.touch, state.book, state.time_left.dtype
        return {
            "timestamp": self._time(state.elapsed).to(dtype),
            "dt": torch.zeros_like(state.time_left) if details is None else details.to(dtype),
            "mid_price": (bid + ask).to(dtype) / 2,
            "spread": (ask - bid).long(),
            "inventory": book.inventory.long(),
            "cash": book.cash.to(dtype),
            "wealth": _doubled_wealth(state).to(dtype) / 2,
            "fills": book.fills.long() * (details is not None),
        }

    def _time(self, elapsed: Tensor) -> Tensor:
        """[N] float64: the session time after `elapsed` steps."""
        return torch.where(
            elapsed >= self.n_steps, self.session_length, elapsed.double() * self.decision_interval
        )

    def _run(self, book: Book, key: Tensor, taken: Tensor, duration: Tensor) -> Book:
        """Let the flow run for `duration` [N], on the tapes `key` from the events numbered `taken`."""
        progress = Progress(
            duration, taken, torch.zeros_like(taken), torch.zeros_like(taken), book.orders.clone()
        )
        while progress.time_left.max() >= 0:
            ((book, progress),) = self._pieces.moves((book, progress), key)
        matcher = self._flow.matcher
        if progress.most_orders.max() > matcher.capacity:
            row = int(progress.most_orders.argmax())
            raise ValueError(
                f"a book (row {row}) ran out of room for orders; raise capacity above {matcher.capacity}"
            )
        if book.keys.abs().max() >> matcher.shift > matcher.highest_price:
            raise ValueError(f"a book's prices passed the limit of {matcher.highest_price:,} ticks")
        return self._pieces.hand_out(book)

    def _touch(self, book: Book, before: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        bid, ask = self._flow.matcher.tops(book)
        both = bid.exists & ask.exists
        return torch.where(both, bid.price, before[0]), torch.where(both, ask.price, before[1])


def _moves(move: Callable[..., Any], state: tuple[Book, Progress], key: Tensor) -> tuple[Any]:
    """A few moves, in the form that a backend can join: the state comes first, in and out."""
    for _ in range(_MOVES_A_READ):
        state = move(*state, key)
    return (state,)


def _doubled_wealth(state: Books) -> Tensor:
    """[N] int64, in half ticks, so that rewards are exact."""
    return 2 * state.book.cash + state.book.inventory.long() * (state.touch[0] + state.touch[1])
