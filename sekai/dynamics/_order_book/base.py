"""The parameters, spaces and results that the markets in an order book share."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sekai._tensors.portable import constant
from sekai._tensors.trees import tree_map
from sekai.dynamics._base import Dynamics
from sekai.finance._book import observation, rules
from sekai.spaces import MultiDiscrete
from sekai.utils import _checks as check

MAX_ORDER_SIZE = 10**6
MAX_INVENTORY = 10**8


@dataclass(frozen=True, eq=False, kw_only=True)
class TradesInBook(Dynamics):
    """A trader who decides at intervals through a session. Prices are in ticks, and sizes in lots."""

    session_length: float = 300.0
    decision_interval: float = 1.0
    levels: int = 5
    max_quote_offset: int = 5
    order_size: int = 1
    max_trades: int = 16
    latency: float = 0.0
    maker_fee: float = 0.0
    taker_fee: float = 0.0

    n_steps: ClassVar[int]
    masks_actions = True
    exposed: ClassVar[tuple[str, ...]] = ("n_steps",)
    varying: ClassVar[tuple[str, ...]] = (
        *("session_length", "decision_interval", "n_steps", "latency", "maker_fee", "taker_fee"),
    )
    read_only: ClassVar[tuple[str, ...]] = (
        *("session_length", "decision_interval", "levels", "max_quote_offset", "order_size", "max_trades"),
        "latency",
    )
    _same_for_all: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("session_length", "decision_interval"), "it sets the number of steps"
    )

    def __post_init__(self) -> None:
        self.assign(
            session_length=check.real("session_length", self.session_length, above=0),
            decision_interval=check.real("decision_interval", self.decision_interval, above=0),
            levels=check.count("levels", self.levels, at_most=1000),
            max_quote_offset=check.count("max_quote_offset", self.max_quote_offset, at_most=10_000),
            order_size=check.count("order_size", self.order_size, at_most=MAX_ORDER_SIZE),
            max_trades=check.count("max_trades", self.max_trades, at_most=10_000),
            latency=check.real("latency", self.latency, at_least=0),
            maker_fee=check.real("maker_fee", self.maker_fee, at_least=-1, at_most=1),
            taker_fee=check.real("taker_fee", self.taker_fee, at_least=-1, at_most=1),
        )
        if self.latency >= self.decision_interval:
            raise ValueError(
                f"latency must be below the decision interval, {self.decision_interval}, got {self.latency}"
            )
        decisions = self.session_length / self.decision_interval
        check.size("session_length / decision_interval", decisions, check.MAX_STEPS, "steps")
        # 0.3 / 0.1 must make three steps, whichever way it rounds.
        n_steps = max(math.ceil(decisions * rules.SAME_TIME), 1)
        self.assign(n_steps=n_steps, horizon=n_steps)


@dataclass(frozen=True, eq=False, kw_only=True)
class MakesMarkets(TradesInBook):
    """An action is a bid level, an ask level and a market order. Leading axes are [N], or [N, traders]."""

    max_inventory: int = 20
    inventory_penalty: float = 0.01

    _sides: ClassVar[Tensor]
    varying = (*TradesInBook.varying, "inventory_penalty")
    read_only = (*TradesInBook.read_only, "max_inventory")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.assign(
            max_inventory=check.count("max_inventory", self.max_inventory, at_most=MAX_INVENTORY),
            inventory_penalty=check.real("inventory_penalty", self.inventory_penalty, at_least=0),
        )
        if self.order_size > self.max_inventory:
            raise ValueError(f"order_size {self.order_size} exceeds max_inventory {self.max_inventory}")
        self.assign(
            observation_space=observation.observation_space(self.levels, self.max_trades),
            action_space=MultiDiscrete([self.max_quote_offset + 1, self.max_quote_offset + 1, 3]),
            _sides=constant(observation.sides_of_choices(self.max_quote_offset)),
        )

    def inventory(self, state: Any) -> Tensor:
        """The lots that each trader holds."""
        raise NotImplementedError

    def mask(self, state: Any) -> Tensor:
        held = self.inventory(state)[..., None]
        return rules.has_room(held, self._sides, self.order_size, self.max_inventory)

    def _observation(
        self, depth: Tensor, trades: Tensor, doubled_mid: Tensor, held: Tensor, time_left: Tensor, ahead: Any
    ) -> dict[str, Any]:
        """In the dtype of `time_left`. `ahead` has the lots ahead of the bid, and those ahead of the ask."""
        own = observation.own_state(held, self.max_inventory, time_left, *ahead)
        agent = torch.stack([value.to(time_left.dtype) for value in own], -1)
        seen = observation.observation(depth, trades, doubled_mid.double()[..., None, None] / 2, agent)
        return narrowed(seen, time_left.dtype)


def narrowed(tree: Any, dtype: torch.dtype) -> Any:
    """`tree` with its floating tensors in the env's `dtype`."""
    return tree_map(lambda leaf: leaf.to(dtype) if leaf.is_floating_point() else leaf, tree)
