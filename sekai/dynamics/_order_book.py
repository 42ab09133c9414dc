"""One trader in a limit order book with background flow."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from sekai.dynamics._base import Dynamics
from sekai.spaces import Box, Dict, MaskedBox, MultiDiscrete
from sekai.utils import _checks as check

MAX_EVENTS = 10**9  # expected in one episode
_MAX_LOTS = 10**6


@dataclass(frozen=True, eq=False, kw_only=True)
class LimitOrderBook(Dynamics):
    """Each step sends an optional market order, sets a bid and an ask by level, and lets the flow run."""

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
    ends_early = False
    masks_actions = True
    exposed = ("n_steps",)
    read_only = (
        *("flow", "mid_price", "session_length", "decision_interval", "levels", "max_quote_offset"),
        *("order_size", "max_inventory", "max_trades", "capacity"),
    )

    def __post_init__(self) -> None:
        from sekai.finance import ZeroIntelligenceFlow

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
            self.assign(capacity=check.count("capacity", self.capacity, at_least=62, at_most=2**16))
        decisions = check.real(
            "session_length / decision_interval",
            self.session_length / self.decision_interval,
            at_most=check.MAX_STEPS,
        )
        rate = 4 * getattr(self.flow, "limit_rate", 0) + 2 * getattr(self.flow, "market_rate", 0)
        if rate * (self.warmup + self.session_length) > MAX_EVENTS:
            raise ValueError(
                f"the flow's rates times warmup + session_length pass the limit of {MAX_EVENTS:,} events an episode"
            )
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
