"""Liquidation under temporary and permanent impact (Almgren and Chriss, 2000)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._parameters.fields import parameter, validate_fields
from sekai._tensors.portable import filled, filled_column
from sekai._tensors.random import Draws, Noise
from sekai.dynamics._base import Dynamics, Outcome, fraction_left
from sekai.spaces import Box
from sekai.utils import _checks as check

MAX_SCHEDULE = 10**7  # steps


class Liquidation(NamedTuple):
    """Each [N]."""

    elapsed: Tensor
    remaining: Tensor  # fraction of the initial inventory
    drift: Tensor  # mid price minus s0
    shortfall: Tensor  # so far, in currency for each share of the initial inventory


class Sale(NamedTuple):
    """Each [N]."""

    sold: Tensor  # fraction of the initial inventory
    slippage: Tensor  # s0 minus the execution price


@dataclass(frozen=True, eq=False, kw_only=True)
class OptimalExecution(Dynamics):
    """Sell a fraction of what is left in each period; the last period sells the rest."""

    initial_inventory: float = parameter(1e6, check.real, above=0)
    s0: float = parameter(50.0, check.real, above=0)
    sigma: float = parameter(0.95, check.real, at_least=0)
    total_time: float = parameter(5.0, check.real, above=0)
    n_steps: int = parameter(25, check.count, at_most=check.MAX_STEPS)
    permanent_impact: float = parameter(2.5e-7, check.real, at_least=0)
    temporary_impact: float = parameter(2.5e-6, check.real, above=0)
    fixed_cost: float = parameter(0.0625, check.real, at_least=0)
    risk_aversion: float = parameter(1e-6, check.real, at_least=0)

    step_draws = Draws(normals=1)
    exposed = ("dt",)
    pure = True
    varying = (
        *("initial_inventory", "s0", "sigma", "total_time", "n_steps", "permanent_impact"),
        *("temporary_impact", "fixed_cost", "risk_aversion"),
    )

    def __post_init__(self) -> None:
        validate_fields(self)
        if self._net_impact <= 0:
            raise ValueError(
                f"temporary_impact must exceed permanent_impact * dt / 2 = "
                f"{self.permanent_impact * self.dt / 2:g}, got {self.temporary_impact:g}"
            )
        self._check_scales()
        self.assign(
            observation_space=Box([0.0, 0.0, -math.inf], [1.0, 1.0, math.inf]),
            action_space=Box(0.0, 1.0, (1,)),
            horizon=self.n_steps,
        )

    @property
    def dt(self) -> float:
        """The length of a period, in the units of `total_time`."""
        return self.total_time / self.n_steps

    @property
    def _net_impact(self) -> float:
        return self.temporary_impact - self.permanent_impact * self.dt / 2

    @property
    def _unit(self) -> float:
        """Of the observed move. With no volatility there is no natural one, so it is the price."""
        deviation = self.sigma * self.total_time**0.5
        return deviation + (deviation == 0) * self.s0

    def _check_scales(self) -> None:
        check.scale("n_steps / total_time", self.n_steps / self.total_time)
        shares = self.initial_inventory
        check.scale("1 / initial_inventory", 1 / shares)
        move = self.sigma * math.sqrt(self.total_time) + self.permanent_impact * shares
        cost = move + self.fixed_cost + self.temporary_impact * shares / self.dt
        risk = self.risk_aversion * self.sigma**2 * self.total_time * shares
        check.scale("the cost of selling initial_inventory at once", cost * max(shares, 1))
        check.scale(
            "the largest cost or risk, in basis points of s0,", max(cost, risk, 1) * max(1e4 / self.s0, 1)
        )
        check.scale("the largest move, in units of sigma * sqrt(total_time),", max(move, 1) / self._unit)

    def start(self, noise: Noise, opening: None) -> Liquidation:
        zero = noise.normals.new_zeros(noise.normals.shape[0])
        return Liquidation(zero.long(), zero + 1, zero, zero)

    def step(self, state: Liquidation, action: Tensor, noise: Noise) -> tuple[Liquidation, Outcome]:
        shares, elapsed = self.initial_inventory, state.elapsed + 1
        fraction = torch.where(elapsed >= self.n_steps, 1.0, action[:, 0].clamp(0, 1))
        sold = state.remaining * fraction
        remaining = state.remaining - sold
        slippage = self.fixed_cost + self.temporary_impact * shares / self.dt * sold - state.drift
        paid = sold * slippage
        risk = self.risk_aversion * self.sigma**2 * self.dt * shares * remaining * remaining
        move = self.sigma * self.dt**0.5 * noise.normals[:, 0] - self.permanent_impact * shares * sold

        after = Liquidation(elapsed, remaining, state.drift + move, state.shortfall + paid)
        over = fraction >= 1  # not `remaining <= 0`, which float32 reaches sooner by underflow
        return after, Outcome(
            (paid + risk) * (-1e4 / self.s0), over, torch.zeros_like(over), Sale(sold, slippage)
        )

    def observe(self, state: Liquidation) -> Tensor:
        time_left = fraction_left(state.elapsed, self.n_steps, state.drift.dtype)
        return torch.stack([state.remaining, time_left, state.drift / self._unit], 1)

    def info(self, state: Liquidation, details: Sale | None) -> dict[str, Any]:
        if details is None:
            details = Sale(torch.zeros_like(state.drift), torch.zeros_like(state.drift))
        return {
            "shares_sold": details.sold * self.initial_inventory,
            "execution_price": self.s0 - details.slippage,
            "inventory": state.remaining * self.initial_inventory,
            "mid_price": self.s0 + state.drift,
            "implementation_shortfall": state.shortfall * self.initial_inventory,
            "shortfall_bps": state.shortfall * (1e4 / self.s0),
            "timestamp": state.elapsed.to(state.drift.dtype) * self.dt,
            "dt": filled(state.drift, self.dt),
        }

    def almgren_chriss_actions(self) -> Tensor:
        """[n_steps, 1] float64: the fraction of what is left that the optimal schedule sells each period."""
        check.size("n_steps, for a whole schedule,", self.n_steps, MAX_SCHEDULE)
        return self._best_fraction(
            torch.arange(self.n_steps, 0, -1, dtype=torch.float64, device="cpu")[:, None]
        )

    def optimal_action(self, state: Liquidation) -> Tensor:
        """[N, 1] float64: the Almgren-Chriss fraction for each env's current period."""
        return self._best_fraction(self.periods_left(state).double())

    def optimal_value(self) -> float:
        """The highest expected return of an episode, in basis points."""
        mean, variance = self.expected_shortfall(-self.almgren_chriss_trajectory().diff())
        return float(mean + self.risk_aversion * variance) * -1e4 / (self.s0 * self.initial_inventory)

    def periods_left(self, state: Liquidation) -> Tensor:
        """[N, 1] int64, the current one included; at least 1."""
        return (self.n_steps - state.elapsed).clamp(min=1)[:, None]

    def _best_fraction(self, left: Tensor) -> Tensor:
        """For the float64 periods `left` [N, 1]."""
        numbers = (self.risk_aversion, self.sigma, self._net_impact, self.dt)
        risk_aversion, sigma, net_impact, dt = (filled_column(left, one) for one in numbers)
        decay = 2 * torch.asinh((risk_aversion * sigma**2 / net_impact).sqrt() * dt / 2)
        # sinh(decay * (left - 1)) / sinh(decay * left), in a form that cannot overflow.
        kept = torch.exp(-decay) * torch.expm1(-2 * decay * (left - 1)) / torch.expm1(-2 * decay * left)
        return torch.where(decay > 0, 1 - kept, 1 / left)

    def almgren_chriss_trajectory(self) -> Tensor:
        """[n_steps + 1] float64: the optimal holdings in shares, from the whole inventory down to zero."""
        kept = (1 - self.almgren_chriss_actions()[:, 0]).cumprod(0)
        return self.initial_inventory * torch.cat([kept.new_ones(1), kept])

    def expected_shortfall(self, trades: Tensor) -> tuple[Tensor, Tensor]:
        """The shortfall's mean and variance, in currency, for `trades` [..., n_steps] shares a period."""
        shares = self.initial_inventory
        if trades.shape[-1:] != (self.n_steps,):
            raise ValueError(f"trades must hold n_steps = {self.n_steps} values, got {tuple(trades.shape)}")
        if not ((trades.sum(-1) - shares).abs() <= 1e-5 * shares).all():
            raise ValueError(f"trades must be finite and sum to initial_inventory = {shares:g}")
        mean = (
            0.5 * self.permanent_impact * shares**2
            + self.fixed_cost * trades.abs().sum(-1)
            + self._net_impact / self.dt * trades.square().sum(-1)
        )
        return mean, self.sigma**2 * self.dt * (shares - trades.cumsum(-1)).square().sum(-1)
