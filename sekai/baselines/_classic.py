"""The classic strategies for Portfolio-v0 and Market-v0, each over a window of its own."""

from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
from sekai.finance._account._slots import SharedSlots
from sekai.finance._prices._table_feeds import HistoryFeed
from sekai.utils import _checks as check

DEFAULT_WINDOW = 250
_NUMBERS_AT_ONCE = 2**20  # a large batch is weighed in pieces, whose windows and matrices are this large
_MOST_ROWS_A_BLOCK, _MOST_NUMBERS_A_BLOCK = 64, 2**15

Weighting = Callable[[np.ndarray], np.ndarray]  # see `_weightings`


class _Windowed(Weighing):
    """Long only and fully invested, by a `weighting` of the last `window` returns, which runs in NumPy."""

    def __init__(self, name: str, weighting: Weighting, window: int) -> None:
        name, self._weighting, self._window = f"{name}_{window}", weighting, window
        super().__init__(self._invested, (Portfolio, Market), partial(require_window, name, window), name)

    def _invested(self, market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
        scores = torch.from_numpy(self._scores(market, state, tradable))
        return invest(market, state, scores.to(state.account.weights), tradable)

    def _scores(self, market: Allocation, state: Holdings, tradable: Tensor) -> np.ndarray:
        """float64 [N, S], in proportion to the weights."""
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

    def _kernel(self, runner: Runner) -> Callable[[EnvState], Tensor] | None:
        """On a history, scores depend only on the row and on the slots' assets, so they are kept.

        Rows are weighed in blocks, as many take little more time than one, unless there are many assets.
        """
        market: Any = runner.market
        if not isinstance(market.feed, HistoryFeed):
            return None
        if runner.num_envs > 1 and isinstance(getattr(market, "seating", None), SharedSlots):
            return None  # its envs hold different assets, and so would share few scores
        n_rows, n_slots = market.feed.n_rows, market.action_space.shape[0]
        size = min(max(_MOST_NUMBERS_A_BLOCK // n_slots**2, 1), _MOST_ROWS_A_BLOCK)

        @cache
        def block(index: int, slots: tuple[int, ...]) -> np.ndarray:
            rows = torch.arange(index * size, min((index + 1) * size, n_rows), device=runner.device)
            copies = tree_map(itemgetter(torch.zeros_like(rows)), runner.common.state.market)  # of env 0
            state = copies._replace(feed=rows)
            return self._scores(market, state, market.tradable(state))

        @runner.backend.reading
        def spend(state: EnvState, scores: Tensor) -> Tensor:
            return invest(market, state.market, scores, market.tradable(state.market))

        def act(state: EnvState) -> Tensor:
            held = state.market
            slots = () if held.slots is None else tuple(held.slots[0].tolist())
            scores = [block(row // size, slots)[row % size] for row in held.feed.tolist()]
            return spend(state, torch.from_numpy(np.array(scores)).to(held.account.weights))

        return act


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
