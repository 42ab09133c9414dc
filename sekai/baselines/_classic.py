"""The classic strategies for Portfolio-v0 and Market-v0, each over a window of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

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
from sekai.finance._prices._table_feeds import HistoryFeed
from sekai.utils import _checks as check

DEFAULT_WINDOW = 250
_NUMBERS_AT_ONCE = 2**20  # a large batch is weighed in pieces, whose windows and matrices are this large
_MOST_REMEMBERED = 2**22  # scores, for one strategy on one history
# By a history's table of returns, by strategy, and then by the row and the assets that can be traded.
_SCORES = WeakTensorKeyDictionary()

Weighting = Callable[[np.ndarray], np.ndarray]  # see `_weightings`


class _WindowRule:
    """Long only and fully invested, by a weighting of the last `window` returns."""

    def __init__(self, name: str, weighting: Weighting, window: int) -> None:
        self.__name__, self.weighting, self.window = f"{name}_{window}", weighting, window

    def __call__(self, market: Any, state: Holdings, tradable: Tensor) -> Tensor:
        if isinstance(market.feed, HistoryFeed) and len(tradable) > 1:
            scores = self._remembered_scores(market, state, tradable)
        else:
            scores = self._scores(
                market, state, tradable, torch.arange(len(tradable), device=tradable.device)
            )
        return invest(market, state, torch.from_numpy(scores).to(state.account.weights), tradable)

    def _remembered_scores(self, market: Any, state: Holdings, tradable: Tensor) -> np.ndarray:
        """`_scores` of all envs. Episodes on one history share rows, so each is weighed only once."""
        known = _SCORES.setdefault(market.feed._tables["log"], WeakKeyDictionary()).setdefault(self, {})
        if len(known) * tradable.shape[1] > _MOST_REMEMBERED:
            known.clear()
        assets = tradable.long() if state.slots is None else torch.where(tradable, state.slots, -1)
        keys = [one.tobytes() for one in torch.cat([state.feed[:, None], assets], 1).cpu().numpy()]
        if new := {key: env for env, key in enumerate(keys) if key not in known}:
            envs = torch.tensor(list(new.values()), device=tradable.device)
            known.update(zip(new, self._scores(market, state, tradable, envs), strict=True))
        return np.stack([known[key] for key in keys])

    def _scores(self, market: Any, state: Holdings, tradable: Tensor, envs: Tensor) -> np.ndarray:
        """float64 [M, S] for the `envs` [M], in proportion to their weights."""
        tradable = tradable[envs]
        # Each env's tradable slots come first, so that empty ones add nothing to the matrices.
        width = max(int(tradable.sum(1).max()), 1)
        slots = tradable.long().argsort(dim=1, descending=True, stable=True)[:, :width]
        at_once, scores = max(_NUMBERS_AT_ONCE // (width * max(width, self.window)), 1), []
        for some, own, is_live in zip(
            *(x.split(at_once) for x in (envs, slots, tradable.gather(1, slots))), strict=True
        ):
            returns = usable(recent_returns(market, state, self.window, some, own), is_live)
            scores.append(self.weighting(returns.detach().cpu().double().numpy()))
        by_slot = np.zeros(tradable.shape)
        np.put_along_axis(by_slot, slots.cpu().numpy(), np.vstack(scores), 1)
        return by_slot


def _windowed(name: str, weighting: Weighting, window: int) -> Baseline:
    rule = _WindowRule(name, weighting, window)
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
