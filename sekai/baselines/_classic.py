"""The classic strategies for Portfolio-v0 and Market-v0, each over a window of its own."""

import inspect
import math
import numbers
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai.baselines import _weightings
from sekai.baselines._allocation import _action, _invested, _tradable, lookback_inverse_volatility
from sekai.baselines._baseline import Baseline, baseline, market_of
from sekai.dynamics._allocation import Holdings
from sekai.dynamics._allocation_setup import MAX_LOOKBACK
from sekai.dynamics._market import Market
from sekai.dynamics._portfolio import Portfolio
from sekai.finance._prices._table_feeds import HistoryFeed
from sekai.utils import _checks as check
from sekai.utils._warnings import warn

DEFAULT_WINDOW = 250
# Below this, noise in the estimates makes the weights churn; docs/baselines.md has the figures.
_SHORTEST_LOOKBACK = 10
_NUMBERS_AT_ONCE = 2**20  # a large batch is weighed in pieces, whose windows and matrices are this large

Weighting = Callable[[np.ndarray], np.ndarray]  # see `_weightings`


class _WindowRule:
    """Invests by a weighting of the last `window` returns, or equally while no asset qualifies."""

    def __init__(self, name: str, weighting: Weighting, window: int) -> None:
        self.__name__, self.__doc__ = name, f"Long only and fully invested, by the last {window} returns."
        self.weighting, self.window = weighting, window

    def check(self, market: Any) -> None:
        if not isinstance(market.feed, HistoryFeed) and self.window > market.lookback:
            raise ValueError(
                f"{self.__name__} needs {self.window} returns, but a simulated market keeps only its "
                f"lookback of {market.lookback}; pass a shorter window, or make the env with "
                f"lookback={self.window}"
            )

    def __call__(self, market: Any, state: Holdings) -> Tensor:
        tradable = _tradable(market, state)
        n_envs, n_slots = tradable.shape
        width = max(n_slots, market.feed.n_assets)
        at_once = max(_NUMBERS_AT_ONCE // (width * max(n_slots, self.window)), 1)
        scores = tradable.cpu().numpy().astype(np.float64)
        for first in range(0, n_envs, at_once):
            envs = slice(first, first + at_once)
            found = self.weighting(self._log_returns(market, state, envs))
            scores[envs] = np.where(found.any(1, keepdims=True), found, scores[envs])
        return _action(market, _invested(market, torch.from_numpy(scores).to(tradable)))

    def _log_returns(self, market: Any, state: Holdings, envs: slice) -> np.ndarray:
        """float64 [envs, at most `window`, S] up to the current row; NaN if missing or in an empty slot."""
        feed = market.feed
        if isinstance(feed, HistoryFeed):
            current, table = feed.row(state.feed, state.elapsed)[envs], feed._tables["log"]
            lags = torch.arange(1 - min(self.window, len(table)), 1, device=current.device)
            # Row 0 has no returns, so it stands in for the rows before it.
            rows = (current[:, None] + lags).clamp(min=0)
            by_asset = table.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        else:
            by_asset = feed.window(state.feed)[envs, -self.window :]
        returns = by_asset.detach().cpu().numpy().astype(np.float64, copy=False)
        if not isinstance(market, Market):
            return returns
        assets = market.slot_assets(state)[envs].cpu().numpy()
        by_slot = returns[np.arange(len(assets))[:, None], :, assets]  # [envs, S, W]
        by_slot[assets < 0] = math.nan
        return by_slot.transpose(0, 2, 1)


def _windowed(name: str, weighting: Weighting, window: int) -> Baseline:
    rule = _WindowRule(f"{name}_{window}", weighting, window)
    return Baseline(rule, (Portfolio, Market), rule.check)


def _checked_window(window: int, at_least: int = 2) -> int:
    return check.count("window", window, at_least=at_least, at_most=MAX_LOOKBACK)


class Adjustable(Baseline):
    """A baseline that is also called with settings, as in `min_variance(window=60)`, for one that has them.

    `make` takes the settings. `default` is what acts without any, and is `make()` unless it is given.
    """

    # Callers read a policy's signature to learn whether it takes the env.
    __signature__ = inspect.signature(lambda env, observation: None)

    def __init__(self, make: Callable[..., Baseline], default: Baseline | None = None) -> None:
        default = default or make()
        super().__init__(default._rule, default._markets, default._requires)
        self.__name__, self.__doc__, self._make = make.__name__, make.__doc__, make

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 2 and isinstance(args[0], numbers.Number):
            raise TypeError(f"{self.__name__} takes any setting after the window by keyword")
        if len(args) == 2 or "observation" in kwargs:
            return self._play(*args, **kwargs)
        return self._make(*args, **kwargs)

    def _play(self, env: Any, observation: Any) -> Any:
        return self._act(env, observation)


class _OverTheLookback(Adjustable):
    """Without settings it uses the env's lookback, and warns once for each env where that is short."""

    _warned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # envs by their ids

    def __init__(self, make: Callable[..., Baseline]) -> None:
        super().__init__(make, lookback_inverse_volatility)

    def _play(self, env: Any, observation: Any) -> Any:
        action = self._act(env, observation)
        lookback = market_of(env).lookback  # type: ignore[attr-defined]
        if lookback < _SHORTEST_LOOKBACK and id(env) not in self._warned:
            self._warned[id(env)] = env
            warn(
                f"inverse_volatility has only the env's lookback of {lookback} to estimate volatilities "
                f"from, and fewer than {_SHORTEST_LOOKBACK} returns make it a poor baseline; on a price "
                f"history, use baselines.inverse_volatility(window={DEFAULT_WINDOW})"
            )
        return action


@_OverTheLookback
def inverse_volatility(window: int = DEFAULT_WINDOW) -> Baseline:
    """Weigh each asset by one over its volatility in the env's lookback.

    `inverse_volatility(window=250)` gives a baseline that uses the last `window` simple returns instead.
    """
    return _windowed("inverse_volatility", _weightings.inverse_volatility, _checked_window(window))


@Adjustable
def min_variance(window: int = DEFAULT_WINDOW) -> Baseline:
    """`min_variance(window=250)`: the long weights with the least variance over the last `window` returns."""
    return _windowed("min_variance", _weightings.min_variance, _checked_window(window))


@Adjustable
def risk_parity(window: int = DEFAULT_WINDOW) -> Baseline:
    """`risk_parity(window=250)`: equal contributions to the variance over the last `window` returns."""
    return _windowed("risk_parity", _weightings.risk_parity, _checked_window(window))


@Adjustable
def top_momentum(window: int = DEFAULT_WINDOW, *, top: int | None = None, skip: int = 0) -> Baseline:
    """`top_momentum(window=250, *, top=None, skip=0)`: equal weights in the assets that have risen most.

    Args:
        window: how many rows back the rise is measured from.
        top: how many assets to hold. By default a fifth of those that qualify, rounded up.
        skip: how many of the window's latest rows to leave out.
    """
    window, skip = _checked_window(window, at_least=1), check.count("skip", skip, at_least=0)
    top = None if top is None else check.count("top", top)
    if skip >= window:
        raise ValueError(f"skip must be less than the window of {window}, got {skip}")
    name = ("top" if top is None else f"top_{top}") + "_momentum" + (f"_skip_{skip}_of" if skip else "")
    return _windowed(name, partial(_weightings.top_momentum, top=top, skip=skip), window)


@baseline(Portfolio, Market)
def fully_invested_equal_weight(market: Any, state: Holdings) -> Tensor:
    """Equal weights over the tradable assets, with no cash in either market."""
    return _action(market, _invested(market, _tradable(market, state)))


def classic_strategies(window: int = DEFAULT_WINDOW) -> dict[str, Baseline]:
    """Equal weights and the four strategies over `window`, by name. All are fully invested."""
    adjustable = (inverse_volatility, min_variance, risk_parity, top_momentum)
    return {"equal_weight": fully_invested_equal_weight} | {one.__name__: one(window) for one in adjustable}
