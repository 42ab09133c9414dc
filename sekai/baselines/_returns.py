"""The past returns that baselines estimate from."""

import math
from typing import Any

import torch
from torch import Tensor

from sekai.dynamics._allocation.base import Holdings
from sekai.dynamics._allocation.market import Market
from sekai.finance._prices._table_feeds import HistoryFeed

SHORT_WINDOW = 30
LEAST_COVERAGE = 0.9  # of the returns that the asset with the fullest record has
_STALE_RUN = 5  # a price that stands still for so many rows is far more often stale than safe


def require_window(name: str, window: int | None, market: Any) -> None:
    """Refuse a `window` that reaches further back than a simulated market remembers."""
    if window is not None and not isinstance(market.feed, HistoryFeed) and window > market.lookback:
        raise ValueError(
            f"{name} needs {window} returns, but a simulated market keeps only its lookback of "
            f"{market.lookback}; pass a shorter window, or make the env with lookback={window}"
        )


def recent_returns(market: Any, state: Holdings, window: int | None, envs: slice = slice(None)) -> Tensor:
    """[envs, at most `window`, S] log returns by slot up to the current row; NaN where there is none.

    By default the window is `SHORT_WINDOW` in a history, and the lookback in a simulated market.
    """
    feed, slots = market.feed, None if state.slots is None else state.slots[envs]
    if isinstance(feed, HistoryFeed):
        current, table = feed.row(state.feed, state.elapsed)[envs], feed._tables["log"]
        lags = torch.arange(1 - min(window or SHORT_WINDOW, len(table)), 1, device=current.device)
        # Row 0 has no returns, so it stands in for the rows before it.
        rows = (current[:, None] + lags).clamp(min=0)
        cells = rows if slots is None else (rows[:, :, None], slots.clamp(min=0)[:, None])
        returns = table[cells]
        if market._has_halts:  # the price stood still, and the row after the halt has the jump
            returns = torch.where(feed._tables["halted"][cells], 0.0, returns)
    else:
        assets = None if slots is None else state.slots.clamp(min=0)
        returns = feed.window(state.feed, assets)[envs, -(window or market.lookback) :]
    if isinstance(market, Market):
        return market.seating.widened(returns.transpose(1, 2)).transpose(1, 2)
    return returns


def is_stale(returns: Tensor) -> Tensor:
    """[N, W, S] bool: the `returns` that belong to a long run of an unchanged price."""
    is_still, starts = returns == 0, returns.shape[1] - _STALE_RUN + 1
    if starts < 1:
        return torch.zeros_like(is_still)
    begins_a_run = is_still[:, :starts]
    for lag in range(1, _STALE_RUN):
        begins_a_run = begins_a_run & is_still[:, lag : lag + starts]
    margin = torch.zeros_like(is_still[:, : _STALE_RUN - 1])
    begins_a_run = torch.cat([margin, begins_a_run, margin], 1)
    stale = torch.zeros_like(is_still)
    for lag in range(_STALE_RUN):
        stale = stale | begins_a_run[:, lag : lag + returns.shape[1]]
    return stale


def usable(returns: Tensor, tradable: Tensor) -> Tensor:
    """`returns` [N, W, S], with NaN for stale ones, and throughout for an asset that should get no weight.

    That is one which is not `tradable` [N, S], or whose price is stale now.
    """
    stale = is_stale(returns)
    is_live = tradable & ~stale[:, -1]
    return torch.where(is_live[:, None] & ~stale, returns, math.nan)
