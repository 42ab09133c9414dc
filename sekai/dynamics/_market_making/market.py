"""Market making around a Brownian mid price (Avellaneda and Stoikov, 2008)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._parameters.fields import parameter, validate_fields
from sekai._parameters.settings import one_setting_at_a_time
from sekai._tensors.portable import filled
from sekai._tensors.random import Draws, Noise
from sekai.dynamics._base import Dynamics, Outcome, fraction_left
from sekai.dynamics._market_making.optimum import QuotingProblem, solve, value_of
from sekai.dynamics._solutions import solution_of, solved
from sekai.spaces import Box
from sekai.utils import _checks as check

# float32 counts whole units exactly up to here.
_MAX_INVENTORY = 2**24
_STATES_A_CALL = 2**16


class Dealer(NamedTuple):
    """Each [N]. Prices are kept relative to `s0`, and wealth as a sum of increments, for float32's sake."""

    elapsed: Tensor
    drift: Tensor  # mid price minus s0
    inventory: Tensor  # whole units, in a float
    wealth: Tensor  # cash plus inventory at the mid


class Quotes(NamedTuple):
    """Each [N]."""

    bid: Tensor  # price minus s0
    ask: Tensor
    bought: Tensor  # units
    sold: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class MarketMaking(Dynamics):
    """Quote a bid and an ask, as distances from the mid, and carry the inventory that their fills leave."""

    s0: float = parameter(100.0, check.real, above=0)
    sigma: float = parameter(2.0, check.real, at_least=0)
    total_time: float = parameter(1.0, check.real, above=0)
    n_steps: int = parameter(200, check.count, at_most=check.MAX_STEPS)
    fill_intensity: float = parameter(140.0, check.real, at_least=0)
    fill_decay: float = parameter(1.5, check.real, above=0)
    risk_aversion: float = parameter(0.1, check.real, at_least=0)
    max_inventory: int = parameter(50, check.count, at_most=_MAX_INVENTORY)
    order_size: int = parameter(1, check.count)
    max_offset: float = parameter(5.0, check.real, above=0)
    fill_rule: str = parameter("exponential", check.choice, choices=("exponential", "linear"))

    ends_early = False
    step_draws = Draws(uniforms=2, normals=1)
    exposed = ("dt",)
    pure = True
    varying = (
        *("s0", "sigma", "total_time", "n_steps", "fill_intensity", "fill_decay", "risk_aversion"),
        *("max_inventory", "order_size", "max_offset"),
    )
    _same_for_all = {"max_offset": "it is the bound of the action space"}

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.order_size > self.max_inventory:
            raise ValueError(f"order_size {self.order_size} exceeds max_inventory {self.max_inventory}")
        held = min(self.max_inventory, self.n_steps * self.order_size)
        check.scale(
            "the largest penalty, risk_aversion * sigma**2 * dt * inventory**2 / 2,", self.penalty * held**2
        )
        self.assign(
            observation_space=Box([-1.0, 0.0], 1.0),
            action_space=Box(0.0, self.max_offset, (2,)),
            horizon=self.n_steps,
            idle_action=self.max_offset,
        )

    @property
    def dt(self) -> float:
        """The length of a step, in the units of `total_time`."""
        return self.total_time / self.n_steps

    @property
    def penalty(self) -> float:
        """What one step charges for each squared unit of inventory."""
        return 0.5 * self.risk_aversion * self.sigma**2 * self.dt

    def start(self, noise: Noise, opening: None) -> Dealer:
        zero = noise.normals.new_zeros(noise.normals.shape[0])
        return Dealer(zero.long(), zero, zero, zero)

    def step(self, state: Dealer, action: Tensor, noise: Noise) -> tuple[Dealer, Outcome]:
        to_bid, to_ask = (offset.clamp(max=self.max_offset) for offset in action.clamp(min=0).unbind(1))
        bid_hit = noise.uniforms[:, 0] < self.fill_probability(to_bid)
        ask_hit = noise.uniforms[:, 1] < self.fill_probability(to_ask)
        room, size = self.max_inventory - self.order_size, filled(to_bid, self.order_size)
        bought = torch.where(bid_hit & (state.inventory <= room), size, 0.0)
        sold = torch.where(ask_hit & (state.inventory >= -room), size, 0.0)

        inventory = state.inventory + bought - sold
        move = self.sigma * self.dt**0.5 * noise.normals[:, 0]
        gain = bought * to_bid + sold * to_ask + inventory * move
        reward = gain - self.penalty * inventory * inventory

        after = Dealer(state.elapsed + 1, state.drift + move, inventory, state.wealth + gain)
        over = after.elapsed >= self.n_steps
        quotes = Quotes(state.drift - to_bid, state.drift + to_ask, bought, sold)
        return after, Outcome(reward, over, torch.zeros_like(over), quotes)

    def observe(self, state: Dealer) -> Tensor:
        # The limit can be lowered beneath what is held.
        return torch.stack(
            [(state.inventory / self.max_inventory).clamp(-1, 1), self._fraction_left(state)], 1
        )

    def info(self, state: Dealer, details: Quotes | None) -> dict[str, Any]:
        if details is None:
            unquoted, zero = torch.full_like(state.drift, math.nan), torch.zeros_like(state.drift)
            details = Quotes(unquoted, unquoted, zero, zero)
        mid = self.s0 + state.drift
        return {
            "mid_price": mid,
            "inventory": state.inventory.long(),
            "cash": state.wealth - state.inventory * mid,
            "wealth": state.wealth,
            "bid": self.s0 + details.bid,
            "ask": self.s0 + details.ask,
            "bid_filled": details.bought > 0,
            "ask_filled": details.sold > 0,
            "timestamp": state.elapsed.to(mid.dtype) * self.dt,
            "dt": filled(mid, self.dt),
        }

    def fill_probability(self, offset: Tensor) -> Tensor:
        """The chance that a quote `offset` away from the mid is filled within one step."""
        arrivals = self.fill_intensity * self.dt * torch.exp(-self.fill_decay * offset)
        return arrivals.clamp(max=1) if self.fill_rule == "linear" else -torch.expm1(-arrivals)

    def time_remaining(self, state: Dealer) -> Tensor:
        """[N], in the units of `total_time`."""
        return self.total_time * self._fraction_left(state)

    def avellaneda_stoikov_action(self, state: Dealer) -> Tensor:
        """[N, 2] bid and ask distances, centred on the reservation price."""
        gamma, decay = filled(state.drift, self.risk_aversion), self.fill_decay
        risk = gamma * self.sigma**2 * self.time_remaining(state)
        half_spread = risk / 2 + torch.where(gamma > 0, torch.log1p(gamma / decay) / gamma, 1 / decay)
        skew = state.inventory * risk
        return torch.stack([half_spread + skew, half_spread - skew], 1).clamp(0, self.max_offset)

    def optimal_value(self) -> float:
        """The highest expected return of an episode."""
        return solved(solve, self.problem()).value.item()

    @one_setting_at_a_time
    def optimal_action(self, state: Dealer) -> Tensor:
        """[N, 2] the bid and ask distances that earn `optimal_value`."""
        quotes = solution_of(self, solve, self.problem(), state.drift.device, state.drift.dtype).quotes
        levels = quotes.shape[1] // 2
        # A parameter that was set within an episode can leave the state off the table.
        held = (state.inventory / self.order_size).round().long().clamp(-levels, levels)
        return quotes[state.elapsed.clamp(max=self.n_steps - 1), held + levels]

    def exact_value(self, quote: Callable[[Dealer], Tensor]) -> float:
        """The expected return of `quote`, which maps M reachable states to [M, 2], in float64 on the host."""
        problem = self.problem()
        held = torch.arange(-problem.levels, problem.levels + 1, device="cpu")
        reachable = held.abs() <= torch.arange(self.n_steps, device="cpu")[:, None]
        quotes = held.new_zeros((*reachable.shape, 2), dtype=torch.float64)
        for cells in reachable.nonzero().split(_STATES_A_CALL):
            step, column = cells.unbind(1)
            inventory = held[column].double() * self.order_size
            unknown = torch.full_like(inventory, math.nan)
            quotes[step, column] = quote(Dealer(step, unknown, inventory, unknown))
        return value_of(problem, quotes.numpy())

    def problem(self) -> QuotingProblem:
        """What the induction needs, over the inventories that an episode can reach. Refused if too large."""
        problem = QuotingProblem(
            n_steps=self.n_steps,
            levels=min(self.max_inventory // self.order_size, self.n_steps),
            order_size=self.order_size,
            arrivals=self.fill_intensity * self.dt,
            decay=self.fill_decay,
            max_offset=self.max_offset,
            penalty=self.penalty,
            linear=self.fill_rule == "linear",
        )
        problem.check_size()
        return problem

    def _fraction_left(self, state: Dealer) -> Tensor:
        return fraction_left(state.elapsed, self.n_steps, state.drift.dtype)
