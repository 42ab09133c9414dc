"""Baselines for Hedging-v0 and SignalTrading-v0."""

import torch
from torch import Tensor

from sekai._tensors.portable import filled
from sekai.baselines._baseline import baseline
from sekai.dynamics._hedging.market import Hedge, Hedging
from sekai.dynamics._signal_trading.market import Forecasts, SignalTrading


@baseline(Hedging)
def delta_hedge(market: Hedging, state: Hedge) -> Tensor:
    """Hold the Black-Scholes delta, whatever that costs."""
    return market.delta(state)[:, None]


@baseline(Hedging)
def whalley_wilmott(market: Hedging, state: Hedge) -> Tensor:
    """Trade only as far as the edge of the band of Whalley and Wilmott (1997) around the delta."""
    price, aversion = state.price.to(state.held.dtype), filled(state.held, market.risk_aversion)
    reach = (1.5 * market.cost * price / aversion) ** (1 / 3) * market.gamma(state) ** (2 / 3)
    # With no aversion to risk, no trade is worth a cost. The band then takes in every holding.
    reach, delta = torch.where(aversion > 0, reach.nan_to_num(), 2.0), market.delta(state)
    return state.held.clamp(delta - reach, delta + reach)[:, None]


@baseline(Hedging)
def unhedged(market: Hedging, state: Hedge) -> Tensor:
    """Hold none of the asset."""
    return torch.zeros_like(state.held)[:, None]


@baseline(SignalTrading)
def myopic(market: SignalTrading, state: Forecasts) -> Tensor:
    """Earn the most in this step, after its cost, with no thought for later ones."""
    return market.best_for_one_step(state, market.cost)


@baseline(SignalTrading)
def markowitz(market: SignalTrading, state: Forecasts) -> Tensor:
    """Hold what would earn the most if trading were free."""
    return market.best_for_one_step(state, cost=0.0)
