"""Hedging a sold European option at a proportional cost."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.fields import parameter
from sekai._parameters.settings import one_setting_at_a_time
from sekai._tensors.portable import filled
from sekai._tensors.random import Noise
from sekai.dynamics._base import Outcome, fraction_left
from sekai.dynamics._hedging import black_scholes
from sekai.dynamics._hedging.optimum import HedgingProblem, best_holding, no_trade_band, solve
from sekai.dynamics._hedging.underlying import OnUnderlying
from sekai.dynamics._solutions import solution_of
from sekai.spaces import Box
from sekai.utils import _checks as check

# Between these, the ratio of two prices and the square of a gain are finite in float32.
_LOWEST_PRICE, _HIGHEST_PRICE = 1 / check.MAX_MAGNITUDE, check.MAX_MAGNITUDE


class Hedge(NamedTuple):
    """Each [N], but for `source`. A gain is a small difference of prices, so those are kept in float64."""

    elapsed: Tensor
    source: Any  # of the prices
    price: Tensor
    option: Tensor  # its last value; kept, so that a change of strike or volatility shows in the next gain
    held: Tensor  # units of the asset
    wealth: Tensor  # the sum of the gains


@dataclass(frozen=True, eq=False, kw_only=True)
class Hedging(OnUnderlying):
    """Hold between -1 and 1 units of an asset against one sold option, which is marked by Black-Scholes."""

    kind: str = parameter("call", check.choice, choices=("call", "put"))
    strike: float = parameter(100.0, check.real, above=0, at_least=_LOWEST_PRICE)
    s0: float = parameter(100.0, check.real, above=0, at_least=_LOWEST_PRICE)
    implied_volatility: float = parameter(0.2, check.real, at_least=0)
    cost: float = parameter(0.002, check.real, at_least=0)
    risk_aversion: float = parameter(1.0, check.real, at_least=0)

    pure = True
    varying = (*OnUnderlying.varying, "strike", "s0", "implied_volatility", "cost", "risk_aversion")

    def __post_init__(self) -> None:
        super().__post_init__()
        check.scale("implied_volatility**2 * maturity", self.implied_volatility**2 * self.maturity)
        check.scale(
            "the largest penalty, risk_aversion * (max(s0, strike) * (1 + cost))**2,",
            max(self.risk_aversion, 1) * (max(self.s0, self.strike) * (1 + self.cost)) ** 2,
        )
        returns = np.full(self.lookback, np.inf)
        self.assign(
            observation_space=Box([-np.inf, 0.0, -1.0, -1.0, *-returns], [np.inf, 1.0, 1.0, 1.0, *returns]),
            action_space=Box(-1.0, 1.0, (1,)),
        )

    def start(self, noise: Noise, opening: Any) -> Hedge:
        zero = noise.normals.new_zeros(noise.normals.shape[0])
        elapsed, price = zero.long(), filled(zero.double(), self.s0)
        source = self.start_source(noise, opening)
        return Hedge(elapsed, source, price, self._option_value(price, elapsed), zero, zero)

    def step(self, state: Hedge, action: Tensor, noise: Noise) -> tuple[Hedge, Outcome]:
        held, elapsed = action[:, 0].clamp(-1, 1), state.elapsed + 1
        source, change = self.step_source(state.source, noise)
        price = (state.price + state.price * change.double()).clamp(_LOWEST_PRICE, _HIGHEST_PRICE)
        option = self._option_value(price, elapsed)

        paid = self.cost * state.price.to(held.dtype) * (held - state.held).abs()
        gain = (held.double() * (price - state.price) - (option - state.option)).to(held.dtype) - paid
        reward = gain - self.risk_aversion / 2 * gain * gain

        after = Hedge(elapsed, source, price, option, held, state.wealth + gain)
        over = elapsed >= self.n_steps
        return after, Outcome(reward, over, torch.zeros_like(over), paid)

    def observe(self, state: Hedge) -> Tensor:
        moneyness = torch.log((state.price / self.strike).to(state.held.dtype))
        time_left = fraction_left(state.elapsed, self.n_steps, state.held.dtype)
        seen = torch.stack([moneyness, time_left, state.held, self.delta(state)], 1)
        return torch.cat([seen, self.recent_returns(state.source)], 1) if self.lookback else seen

    def info(self, state: Hedge, details: Tensor | None) -> dict[str, Any]:
        dtype = state.held.dtype
        return {
            "price": state.price.to(dtype),
            "option_value": state.option.to(dtype),
            "delta": self.delta(state),
            "position": state.held,
            "trading_cost": torch.zeros_like(state.held) if details is None else details,
            "wealth": state.wealth,
            "timestamp": self.timestamp(state.source, state.elapsed, dtype),
            "dt": filled(state.held, self.dt),
        }

    def delta(self, state: Hedge) -> Tensor:
        """[N] the option's Black-Scholes delta."""
        price = state.price.to(state.held.dtype)
        return black_scholes.delta(self._sign, price, self.strike, self._deviation(price, state.elapsed))

    def gamma(self, state: Hedge) -> Tensor:
        """[N] the derivative of `delta` by the price."""
        price = state.price.to(state.held.dtype)
        return black_scholes.gamma(price, self.strike, self._deviation(price, state.elapsed))

    def optimal_value(self) -> float:
        """The highest expected return of an episode."""
        return solution_of(self, solve, self.problem()).value.item()

    @one_setting_at_a_time
    def optimal_action(self, state: Hedge) -> Tensor:
        """[N, 1] the holdings that earn `optimal_value`."""
        problem, step = self.problem(), state.elapsed.clamp(max=self.n_steps - 1)
        solution = solution_of(self, solve, problem, state.price.device)
        return best_holding(problem, solution, step, state.price.to(state.held.dtype), state.held)[:, None]

    def no_trade_band(self, prices: Tensor, step: int) -> Tensor:
        """[..., 2] the lowest and the highest holding that the optimum leaves alone at `prices` [...]."""
        problem = self.problem()
        steps = torch.full_like(prices, step, dtype=torch.int64)
        return no_trade_band(problem, solution_of(self, solve, problem, prices.device), steps, prices)

    def problem(self) -> HedgingProblem:
        """What the induction needs. Refused if the prices are no GBM, or if it is too large."""
        drift, deviation = self.lognormal_step()
        problem = HedgingProblem(
            sign=self._sign,
            strike=self.strike,
            s0=self.s0,
            n_steps=self.n_steps,
            drift=drift,
            deviation=deviation,
            implied_deviation=self.implied_volatility * math.sqrt(self.dt),
            cost=self.cost,
            risk_aversion=self.risk_aversion,
        )
        problem.check_size()
        return problem

    @property
    def _sign(self) -> int:
        return 1 if self.kind == "call" else -1

    def _deviation(self, price: Tensor, elapsed: Tensor) -> Tensor:
        years_left = self.maturity * fraction_left(elapsed, self.n_steps, price.dtype)
        return self.implied_volatility * years_left.sqrt()

    def _option_value(self, price: Tensor, elapsed: Tensor) -> Tensor:
        return black_scholes.value(self._sign, price, self.strike, self._deviation(price, elapsed))
