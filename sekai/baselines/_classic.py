"""The classic strategies for Portfolio-v0 and Market-v0, each over a window of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai.baselines import _weightings
from sekai.baselines._allocation import (
    Weighing,
    checked_window,
    equal_weight,
    invest,
    short_inverse_volatility,
)
from sekai.baselines._baseline import Adjustable, Baseline
from sekai.baselines._returns import recent_returns, require_window, usable
from sekai.dynamics._allocation.base import Holdings
from sekai.dynamics._allocation.market import Market
from sekai.dynamics._allocation.portfolio import Portfolio
from sekai.utils import _checks as check

DEFAULT_WINDOW = 250
_NUMBERS_AT_ONCE = 2**20  # a large batch is weighed in pieces, whose windows and matrices are this large

Weighting = Callable[[np.ndarray], np.ndarray]  # see `_weightings`


def _windowed(name: str, weighting: Weighting, window: int) -> Baseline:
    def rule(market: Any, state: Holdings, tradable: Tensor) -> Tensor:
        """Long only and fully invested, by a weighting of the last returns."""
        n_envs, n_slots = tradable.shape
        at_once = max(_NUMBERS_AT_ONCE // (n_slots * max(n_slots, window)), 1)
        scores = []
        for first in range(0, n_envs, at_once):
            envs = slice(first, first + at_once)
            returns = usable(recent_returns(market, state, window, envs), tradable[envs])
            scores.append(weighting(returns.detach().cpu().double().numpy()))
        return invest(market, state, torch.from_numpy(np.vstack(scores)).to(state.account.weights), tradable)

    rule.__name__ = f"{name}_{window}"
    return Weighing(rule, (Portfolio, Market), partial(require_window, rule.__name__, window))


@partial(Adjustable, default=short_inverse_volatility)
def inverse_volatility(window: int = DEFAULT_WINDOW) -> Baseline:
    """Weigh each asset by one over its volatility in the last 30 rows, or in a simulated market's lookback.

    `inverse_volatility(window=250)` gives a baseline that uses the last `window` simple returns instead.
    """
    return _windowed("inverse_volatility", _weightings.inverse_volatility, checked_window(window))


@Adjustable
def min_variance(window: int = DEFAULT_WINDOW) -> Baseline:
    """`min_variance(window=250)`: the long weights with the least variance over the last `window` returns."""
    return _windowed("min_variance", _weightings.min_variance, checked_window(window))


@Adjustable
def risk_parity(window: int = DEFAULT_WINDOW) -> Baseline:
    """`risk_parity(window=250)`: equal contributions to the variance over the last `window` returns."""
    return _windowed("risk_parity", _weightings.risk_parity, checked_window(window))


@Adjustable
def top_momentum(window: int = DEFAULT_WINDOW, *, top: int | None = None, skip: int = 0) -> Baseline:
    """`top_momentum(window=250, *, top=None, skip=0)`: equal weights in the assets that have risen most.

    Args:
        window: how many rows back the rise is measured from.
        top: how many assets to hold. By default a fifth of those that qualify, rounded up.
        skip: how many of the window's latest rows to leave out.
    """
    window, skip = checked_window(window, at_least=1), check.count("skip", skip, at_least=0)
    top = None if top is None else check.count("top", top)
    if skip >= window:
        raise ValueError(f"skip must be less than the window of {window}, got {skip}")
    name = ("top" if top is None else f"top_{top}") + "_momentum" + (f"_skip_{skip}_of" if skip else "")
    return _windowed(name, partial(_weightings.top_momentum, top=top, skip=skip), window)


def classic_strategies(window: int = DEFAULT_WINDOW) -> dict[str, Baseline]:
    """Equal weights and the four strategies over `window`, by name. All are fully invested."""
    adjustable = (inverse_volatility, min_variance, risk_parity, top_momentum)
    return {"equal_weight": equal_weight} | {one.__name__: one(window) for one in adjustable}
