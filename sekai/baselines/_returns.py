"""The past returns that baselines estimate from."""

import math

import torch
from torch import Tensor

from sekai.dynamics._allocation.base import Allocation, Holdings
from sekai.dynamics._allocation.market import Market
from sekai.finance._prices._table_feeds import HistoryFeed

SHORT_WINDOW = 30
LEAST_COVERAGE = 0.9  # of the returns that the asset with the fullest record has
_STALE_RUN = 5  # a price that stands still for so many rows is far more often stale than safe


def require_window(name: str, window: int | None, market: Allocation) -> None:
    """Refuse a `window` that reaches further back than a simulated market remembers."""
    if window is not None and not isinstance(market.feed, HistoryFeed) and window > market.lookback:
        raise ValueError(
            f"{name} needs {window} returns, but a simulated market keeps only its lookback of "
            f"{market.lookback}; pass a shorter window, or make the env with lookback={window}"
        )


def recent_returns(
    market: Allocation, state: Holdings, window: int | None, slots: Tensor | None = None
) -> Tensor:
    """[N, at most `window`, K] log returns up to the current row; NaN where there is none.

    They are of the `slots` [N, K], or of all, and mean nothing in an empty slot. By default the window is
    `SHORT_WINDOW` in a history, and the lookback in a simulated market.
    """
    feed = market.feed
    assets = market.slot_assets(state).clamp(min=0) if isinstance(market, Market) else None
    if slots is not None:
        assets = slots if assets is None else assets.gather(1, slots)
    if not isinstance(feed, HistoryFeed):
        return feed.window(state.feed, assets)[:, -(window or market.lookback) :]
    lags = torch.arange(1 - min(window or SHORT_WINDOW, feed.n_rows), 1, device=state.feed.device)
    rows = (state.feed[:, None] + lags).clamp(min=0)  # row 0 has no returns, and stands in for earlier ones
    cells = rows if assets is None else (rows[:, :, None], assets[:, None])
    returns = feed._tables["log"][cells]
    # During a halt the price stood still, and the row after it has the jump.
    return torch.where(feed._tables["halted"][cells], 0.0, returns) if market._has_halts else returns


def without_stale(
    market: Allocation, state: Holdings, tradable: Tensor, slots: Tensor | None = None
) -> Tensor:
    """[N, K] bool: those of the `slots`, or of all, that are `tradable` and whose price is not stale now."""
    return tradable & ~_is_stale(recent_returns(market, state, _STALE_RUN, slots))[:, -1]


def _is_stale(returns: Tensor) -> Tensor:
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


def usable(returns: Tensor, is_live: Tensor) -> Tensor:
    """`returns` [N, W, S], with NaN for stale ones, and for all of a slot that is not `is_live` [N, S]."""
    return torch.where(is_live[:, None] & ~_is_stale(returns), returns, math.nan)


def or_equal(scores: Tensor, among: Tensor) -> Tensor:
    """`scores` [N, S], or where all of an env's are zero, 1 for each slot that is `among` [N, S]."""
    return torch.where((scores > 0).any(-1, keepdim=True), scores, among.to(scores.dtype))
