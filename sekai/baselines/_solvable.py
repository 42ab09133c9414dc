"""Baselines for Hedging-v0 and SignalTrading-v0."""

import torch
from torch import Tensor

from sekai.baselines._baseline import baseline
from sekai.dynamics._hedging.market import Hedge, Hedging
from sekai.dynamics._signal_trading.market import Forecasts, SignalTrading


@baseline(Hedging)
def delta_hedge(market: Hedging, state: Hedge) -> Tensor:
    """Hold the Black-Scholes delta, whatever that costs."""
    return market.delta_hedge_action(state)


@baseline(Hedging)
def whalley_wilmott(market: Hedging, state: Hedge) -> Tensor:
    """Trade only as far as the edge of a band around the delta."""
    return market.whalley_wilmott_action(state)


@baseline(Hedging)
def unhedged(market: Hedging, state: Hedge) -> Tensor:
    """Hold none of the asset."""
    return torch.zeros_like(state.held)[:, None]


@baseline(SignalTrading)
def myopic(market: SignalTrading, state: Forecasts) -> Tensor:
    """Earn the most in this step, after its cost, with no thought for later ones."""
    return market.myopic_action(state)


@baseline(SignalTrading)
def markowitz(market: SignalTrading, state: Forecasts) -> Tensor:
    """Hold what would earn the most if trading were free."""
    return market.markowitz_action(state)
