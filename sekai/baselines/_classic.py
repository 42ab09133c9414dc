"""The classic strategies for Portfolio-v0 and Market-v0, each over a window of its own."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from sekai._engine.runner import Runner
from sekai._engine.state import EnvState
from sekai.baselines import _weightings
from sekai.baselines._allocation import (
    Weighing,
    checked_window,
    equal_weight,
    invest,
    short_inverse_volatility,
)
from sekai.baselines._baseline import Adjustable, Baseline
from sekai.baselines._returns import or_equal, recent_returns, require_window, usable, without_stale
from sekai.dynamics._allocation.base import Allocation, Holdings
from sekai.dynamics._allocation.market import Market
from sekai.dynamics._allocation.portfolio import Portfolio
from sekai.finance._prices._table_feeds import HistoryFeed
from sekai.utils import _checks as check

DEFAULT_WINDOW = 250
_NUMBERS_AT_ONCE = 2**20  # a large batch is weighed in pieces, whose windows and matrices are this large
_MOST_REMEMBERED = 2**22  # scores, for one strategy on one history
_MOST_ROWS_AHEAD = 128
# By a history's table of returns, by strategy, and then by `Key`.
_SCORES = WeakTensorKeyDictionary()

Weighting = Callable[[np.ndarray], np.ndarray]  # see `_weightings`
Key = tuple[int, bytes]  # a row, and the assets that can be traded on it


class _WindowRule:
    """Long only and fully invested, by a weighting of the last `window` returns."""

    def __init__(self, name: str, weighting: Weighting, window: int) -> None:
        self.__name__, self.weighting, self.window = f"{name}_{window}", weighting, window

    def __call__(self, market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
        return invest(market, state, self.scores(market, state, tradable), tradable)

    def scores(self, market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
        """[N, S], in proportion to the weights."""
        on_a_history = isinstance(market.feed, HistoryFeed)
        scores = (self._remembered if on_a_history else self._computed)(market, state, tradable)
        return torch.from_numpy(scores).to(state.account.weights)

    def _remembered(self, market: Any, state: Holdings, tradable: Tensor) -> np.ndarray:
        """`_computed`, with each row weighed only once, since episodes on one history share rows."""
        table = market.feed._tables["log"]
        known = _SCORES.setdefault(table, WeakKeyDictionary()).setdefault(self, {})
        if len(known) * tradable.shape[1] > _MOST_REMEMBERED:
            known.clear()
        assets = tradable.cpu().numpy()
        assets = assets if state.slots is None else np.where(assets, state.slots.cpu().numpy(), -1)
        keys = list(zip(state.feed.tolist(), map(np.ndarray.tobytes, assets), strict=True))
        if new := {key: env for env, key in enumerate(keys) if key not in known}:
            if len(keys) == 1:
                new = dict.fromkeys(_with_next_rows(keys[0], known, len(table), _rows_at_once(tradable)), 0)
            envs = torch.tensor(list(new.values()), device=tradable.device)
            rows = torch.tensor([row for row, _ in new], device=tradable.device)
            slots = None if state.slots is None else state.slots[envs]
            found = self._computed(market, state._replace(feed=rows, slots=slots), tradable[envs])
            known.update(zip(new, found, strict=True))
        return np.array([known[key] for key in keys])

    def _computed(self, market: Allocation, state: Holdings, tradable: Tensor) -> np.ndarray:
        """float64 [N, S]. Of `state`, it reads only the feed and the slots."""
        # Each env's tradable slots come first, so that empty ones add nothing to the matrices.
        width = max(int(tradable.sum(1).max()), 1)
        slots = tradable.long().argsort(dim=1, descending=True, stable=True)[:, :width]
        envs = torch.arange(len(tradable), device=tradable.device)
        at_once, scores = max(_NUMBERS_AT_ONCE // (width * max(width, self.window)), 1), []
        for some, own in zip(envs.split(at_once), slots.split(at_once), strict=True):
            is_live = without_stale(market, state, tradable[some].gather(1, own), some, own)
            returns = usable(recent_returns(market, state, self.window, some, own), is_live)
            weights = self.weighting(returns.detach().cpu().double().numpy())
            scores.append(or_equal(torch.from_numpy(weights), is_live.cpu()).numpy())
        by_slot = np.zeros(tradable.shape)
        np.put_along_axis(by_slot, slots.cpu().numpy(), np.vstack(scores), 1)
        return by_slot


def _with_next_rows(key: Key, known: Container[Key], n_rows: int, most: int) -> list[Key]:
    """`key` and the next rows' for the same assets: as many as have just been asked for, up to `most`.

    A lone env walks through the rows, and many of them are weighed in little more time than one. The scores
    of a row do not depend on the others that are weighed with it.
    """
    (row, assets), count = key, 1
    while count < most and (row - count, assets) in known:
        count += 1
    return [(later, assets) for later in range(row, min(row + count, n_rows))]


def _rows_at_once(tradable: Tensor) -> int:
    """With hundreds of assets, a row takes so long that nothing is gained by weighing several."""
    return max(min(_MOST_ROWS_AHEAD, _NUMBERS_AT_ONCE // 16 // tradable.shape[1] ** 2), 1)


class _Windowed(Weighing):
    """Its scores come from NumPy, and only the rest of its rule can be a kernel."""

    _rule: _WindowRule

    def _kernel(self, runner: Runner) -> Callable[[EnvState], Tensor]:
        market: Any = runner.market

        def spent(state: EnvState, scores: Tensor) -> Tensor:
            return invest(market, state.market, scores, market.tradable(state.market))

        spend = runner.backend.reading(spent)
        return lambda state: spend(
            state, self._rule.scores(market, state.market, market.tradable(state.market))
        )


def _windowed(name: str, weighting: Weighting, window: int) -> Baseline:
    rule = _WindowRule(name, weighting, window)
    return _Windowed(rule, (Portfolio, Market), partial(require_window, rule.__name__, window))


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
