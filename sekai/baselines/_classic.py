"""The classic strategies for Portfolio-v0 and Market-v0, each over a window of its own."""

from collections.abc import Callable, Container
from functools import partial
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from sekai._engine.runner import Runner
from sekai._engine.state import EnvState
from sekai._tensors.trees import tree_map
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
_NUMBERS_AT_ONCE = 2**17  # a large batch is weighed in pieces, whose windows and matrices are this large
_MOST_REMEMBERED = 2**22  # scores, for one strategy on one history
_MOST_ROWS_AHEAD, _MOST_NUMBERS_AHEAD = 128, 2**16  # with hundreds of assets, several rows gain nothing
_SCORES = WeakTensorKeyDictionary()  # by a history's table of returns, by strategy, and then by `Key`

Weighting = Callable[[np.ndarray], np.ndarray]  # see `_weightings`
Key = tuple[int, bytes]  # a row, and the assets that can be traded on it


class _Windowed(Weighing):
    """Long only and fully invested, by a `weighting` of the last `window` returns, which runs in NumPy."""

    def __init__(self, name: str, weighting: Weighting, window: int) -> None:
        name, self._weighting, self._window = f"{name}_{window}", weighting, window
        super().__init__(self._invested, (Portfolio, Market), partial(require_window, name, window), name)

    def _invested(self, market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
        return invest(market, state, self._scores(market, state, tradable), tradable)

    def _scores(self, market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
        """[N, S], in proportion to the weights."""
        find = self._remembered if isinstance(market.feed, HistoryFeed) else self._computed
        return torch.from_numpy(find(market, state, tradable)).to(state.account.weights)

    def _remembered(self, market: Any, state: Holdings, tradable: Tensor) -> np.ndarray:
        """`_computed`, with each row weighed only once, since episodes on one history share rows."""
        table, n_slots = market.feed._tables["log"], tradable.shape[1]
        known = _SCORES.setdefault(table, WeakKeyDictionary()).setdefault(self, {})
        if len(known) * n_slots > _MOST_REMEMBERED:
            known.clear()
        assets = tradable.cpu().numpy()
        assets = assets if state.slots is None else np.where(assets, state.slots.cpu().numpy(), -1)
        keys = list(zip(state.feed.tolist(), map(np.ndarray.tobytes, assets), strict=True))
        if missing := {key: env for env, key in enumerate(keys) if key not in known}:
            most = max(min(_MOST_ROWS_AHEAD, _MOST_NUMBERS_AHEAD // n_slots**2), 1)
            counts = range(max(most // 4 // len(missing), 1), most)
            new: dict[Key, int] = {}  # with an env that holds those assets
            for key, env in missing.items():
                new |= dict.fromkeys(_with_next_rows(key, known, len(table), counts), env)
            envs = torch.tensor(list(new.values()), device=tradable.device)
            rows = torch.tensor([row for row, _ in new], device=tradable.device)
            at_rows = tree_map(itemgetter(envs), state)._replace(feed=rows)
            known.update(zip(new, self._computed(market, at_rows, tradable[envs]), strict=True))
        return np.array([known[key] for key in keys])

    def _computed(self, market: Allocation, state: Holdings, tradable: Tensor) -> np.ndarray:
        """The scores as a float64 array. Of `state`, it reads only the feed and the slots."""
        # Each env's tradable slots come first, so that empty ones add nothing to the matrices.
        width = max(int(tradable.sum(1).max()), 1)
        slots = tradable.long().argsort(dim=1, descending=True, stable=True)[:, :width]
        at_once = max(_NUMBERS_AT_ONCE // (width * max(width, self._window)), 1)
        scores = np.zeros(tradable.shape)
        for first in range(0, len(tradable), at_once):
            envs = slice(first, first + at_once)
            some, own = tree_map(itemgetter(envs), state), slots[envs]
            is_live = without_stale(market, some, tradable[envs].gather(1, own), own)
            returns = usable(recent_returns(market, some, self._window, own), is_live)
            weights = torch.from_numpy(self._weighting(returns.detach().cpu().double().numpy()))
            np.put_along_axis(scores[envs], own.cpu().numpy(), or_equal(weights, is_live.cpu()).numpy(), 1)
        return scores

    def _kernel(self, runner: Runner) -> Callable[[EnvState], Tensor]:
        """The scores come from NumPy, so only what goes before and after them can be a kernel."""
        market: Any = runner.market
        tradable = runner.backend.reading(lambda state: market.tradable(state.market))

        @runner.backend.reading
        def spend(state: EnvState, scores: Tensor) -> Tensor:
            return invest(market, state.market, scores, market.tradable(state.market))

        return lambda state: spend(state, self._scores(market, state.market, tradable(state)))


def _with_next_rows(key: Key, known: Container[Key], n_rows: int, counts: range) -> list[Key]:
    """`key` and the next rows' for the same assets: within `counts`, as many as are known just before it.

    An env walks through the rows, and many of them are weighed in little more time than one. The scores of a
    row do not depend on the others that are weighed with it.
    """
    (row, assets), count = key, counts.start
    while count < counts.stop and (row - count, assets) in known:
        count += 1
    keys = [(later, assets) for later in range(row, min(row + count, n_rows))]
    return [one for one in keys if one not in known]


@partial(Adjustable, default=short_inverse_volatility)
def inverse_volatility(window: int = DEFAULT_WINDOW) -> Baseline:
    """Weigh each asset by one over its volatility in the last 30 rows, or in a simulated market's lookback.

    `inverse_volatility(window=250)` gives a baseline that uses the last `window` simple returns instead.
    """
    return _Windowed("inverse_volatility", _weightings.inverse_volatility, checked_window(window))


@Adjustable
def min_variance(window: int = DEFAULT_WINDOW) -> Baseline:
    """`min_variance(window=250)`: the long weights with the least variance over the last `window` returns."""
    return _Windowed("min_variance", _weightings.min_variance, checked_window(window))


@Adjustable
def risk_parity(window: int = DEFAULT_WINDOW) -> Baseline:
    """`risk_parity(window=250)`: equal contributions to the variance over the last `window` returns."""
    return _Windowed("risk_parity", _weightings.risk_parity, checked_window(window))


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
    return _Windowed(name, partial(_weightings.top_momentum, top=top, skip=skip), window)


def classic_strategies(window: int = DEFAULT_WINDOW) -> dict[str, Baseline]:
    """Equal weights and the four strategies over `window`, by name. All are fully invested."""
    adjustable = (inverse_volatility, min_variance, risk_parity, top_momentum)
    return {"equal_weight": equal_weight} | {one.__name__: one(window) for one in adjustable}
