"""Baselines for the markets that hold weights: Trading-v0, Portfolio-v0 and Market-v0."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sekai._tensors.portable import filled_column
from sekai.baselines._baseline import Adjustable, Baseline, Requirement, baseline
from sekai.baselines._returns import (
    LEAST_COVERAGE,
    or_equal,
    recent_returns,
    require_window,
    usable,
    without_stale,
)
from sekai.dynamics._allocation.base import Allocation, Holdings
from sekai.dynamics._allocation.market import Market
from sekai.dynamics._allocation.portfolio import Portfolio
from sekai.dynamics._allocation.trading import Trading
from sekai.dynamics._on_prices import MAX_LOOKBACK
from sekai.dynamics._signal_trading.market import SignalTrading
from sekai.utils import _checks as check

_TILT = 3.0
_LEAST_VOLATILITY = 1e-8  # a row; anything less is rounding

WeighingRule = Callable[[Any, Holdings, Tensor], Tensor]  # (market, state, tradable [N, S]) to actions


class Weighing(Baseline):
    """A baseline whose rule spreads equity over the assets that the market and all wrappers allow."""

    def _wanted(self, market: Any, state: Holdings, allowed: Tensor | None) -> Tensor:
        tradable = market.tradable(state)
        if allowed is not None:
            tradable = tradable & allowed[:, : tradable.shape[1]]
        return self._rule(market, state, tradable)


def weighing(requires: Requirement | None = None, name: str = "") -> Callable[[WeighingRule], Baseline]:
    """Decorate a rule, written in torch alone, for Portfolio-v0 and Market-v0."""
    return lambda rule: Weighing(rule, (Portfolio, Market), requires, name)


def checked_window(window: int, at_least: int = 2) -> int:
    return check.count("window", window, at_least=at_least, at_most=MAX_LOOKBACK)


def invest(market: Allocation, state: Holdings, scores: Tensor, tradable: Tensor) -> Tensor:
    """The action that spends all free equity in proportion to `scores` [N, S], and never borrows.

    Where all scores are zero, it is spread equally over what is `tradable` [N, S].
    """
    scores = or_equal(scores, tradable)
    total = scores.sum(-1, keepdim=True)
    borrowed = (filled_column(scores, getattr(market, "max_leverage", 1.0)) - 1).clamp(min=0)
    free = (market.room(state) - borrowed).clamp(min=0)
    return _action(market, state, scores / torch.where(total > 0, total, 1.0) * free)


def _action(market: Any, state: Holdings, weights: Tensor) -> Tensor:
    """The action that asks for the long `weights` [N, S]."""
    if market.allow_short:
        return weights.clamp(max=getattr(market, "max_position", 1.0))
    room = market.room(state)
    scores = weights / torch.where(room > 0, room, 1.0)
    return torch.cat([scores, 1 - scores.sum(-1, keepdim=True)], -1).clamp(0, 1)


def _position(market: Any, side: int) -> int:
    """The index of the position on that side (1, 0 or -1) which is nearest to all of equity."""
    grid = market.positions
    on_side = [index for index, size in enumerate(grid) if (size > 0) - (size < 0) == side]
    if not on_side:
        raise ValueError(f"this baseline needs a {('flat', 'long', 'short')[side]} position among {grid}")
    return min(on_side, key=lambda index: abs(grid[index] - side))


def _needs(side: int) -> Requirement:
    return lambda market: isinstance(market, Trading) and _position(market, side)


def _needs_regime(market: Allocation) -> None:
    if market.model is None or "regime" not in market.model.state_spec():
        raise ValueError('regime_oracle needs a simulated market whose model has the state "regime"')


def _equal(market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
    return invest(market, state, tradable.to(state.account.weights.dtype), tradable)


@partial(Weighing, markets=(Trading, Portfolio, Market), requires=_needs(1))
def buy_and_hold(market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
    """Stay long one asset; with several, buy equal weights once and keep those shares."""
    if isinstance(market, Trading):
        return torch.full_like(state.elapsed, _position(market, 1))
    held = market.held(state)
    kept = _action(market, state, held * tradable)
    return torch.where((held == 0).all(-1, keepdim=True), _equal(market, state, tradable), kept)


@baseline(Trading, SignalTrading, requires=_needs(0))
def flat(market: Allocation, state: Any) -> Tensor:
    """Hold no position."""
    if isinstance(market, SignalTrading):
        return torch.zeros_like(state.positions)
    return torch.full_like(state.elapsed, _position(market, 0))


@baseline(Trading, requires=_needs(-1))
def always_short(market: Trading, state: Holdings) -> Tensor:
    """Hold the short position nearest to -100% of equity."""
    return torch.full_like(state.elapsed, _position(market, -1))


@Adjustable
def momentum(window: int | None = None) -> Baseline:
    """`momentum(window=None)`: long after a rise over `window` rows, and else as near to flat as can be."""
    window = None if window is None else checked_window(window, at_least=1)

    def rule(market: Trading, state: Holdings) -> Tensor:
        long, grid = _position(market, 1), market.positions
        smaller = (index for index, size in enumerate(grid) if size < grid[long])
        out = min(smaller, key=lambda index: abs(grid[index]), default=long)
        return torch.where(recent_returns(market, state, window).nan_to_num().sum((1, 2)) > 0, long, out)

    def requires(market: Trading) -> None:
        _position(market, 1)
        require_window("momentum", window, market)

    return Baseline(rule, (Trading,), requires, "momentum" if window is None else f"momentum_{window}")


@weighing()
def all_cash(market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
    """Hold no asset."""
    return _action(market, state, torch.zeros_like(market.held(state)))


@weighing()
def equal_weight(market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
    """Equal weights in the assets that can be traded, and no cash."""
    return _equal(market, state, tradable)


@weighing()
def short_inverse_volatility(market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
    """Weigh each asset by one over the deviation of its log returns in the short window."""
    is_live = without_stale(market, state, tradable)
    returns = usable(recent_returns(market, state, None), is_live)
    defined, returns = (~returns.isnan()).to(returns.dtype), returns.nan_to_num()
    count = defined.sum(1)
    mean = returns.sum(1) / count.clamp(min=1)
    volatility = (((returns - mean[:, None]) * defined).square().sum(1) / count.clamp(min=1)).sqrt()
    count = torch.where(volatility > _LEAST_VOLATILITY, count, 0.0)
    qualifies = (count >= 2) & (count >= LEAST_COVERAGE * count.amax(-1, keepdim=True))
    return invest(
        market, state, or_equal(qualifies / volatility.clamp(min=_LEAST_VOLATILITY), is_live), tradable
    )


def _tilted(market: Allocation, state: Holdings, trend: Tensor, tradable: Tensor) -> Tensor:
    """The action for weights in proportion to exp(3 `trend`) [N, S], with none for a stale price."""
    eligible = without_stale(market, state, tradable)
    trend = torch.where(eligible, trend, torch.finfo(trend.dtype).min)
    scores = (_TILT * (trend - trend.amax(-1, keepdim=True))).exp() * eligible
    return invest(market, state, scores, tradable)


def _tilt_to_returns(name: str, window: int | None) -> Baseline:
    window = None if window is None else checked_window(window, at_least=1)

    @weighing(partial(require_window, name, window), name if window is None else f"{name}_{window}")
    def tilt(market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
        return _tilted(market, state, recent_returns(market, state, window).nan_to_num().sum(1), tradable)

    return tilt


@Adjustable
def return_tilt(window: int | None = None) -> Baseline:
    """`return_tilt(window=None)`: weights in proportion to exp(3 x), for the log return x over `window`."""
    return _tilt_to_returns("return_tilt", window)


@Adjustable
def momentum_tilt(window: int | None = None) -> Baseline:
    """`momentum_tilt(window=None)`: the same strategy as `return_tilt`."""
    return _tilt_to_returns("momentum_tilt", window)


def feature_tilt(feature: str) -> Baseline:
    """A baseline that weighs each asset by exp(3 x), where x is the latest value of its `feature`."""
    if not isinstance(feature, str):
        raise ValueError(f"feature must be the name of one of the market's features, got {feature!r:.80}")

    def needs_feature(market: Allocation) -> None:
        if feature not in (shown := list(market.features)):
            raise ValueError(f"feature_tilt needs the feature {feature!r}, but the market has {shown}")

    def tilt(market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
        values = market.feed.current(state.feed, "features")[:, :, market.features.index(feature)]
        if isinstance(market, Market):
            values = market.seating.by_slot(state.slots, values)
        return _tilted(market, state, values, tradable)

    return weighing(needs_feature, f"tilt_to_{feature}")(tilt)


@weighing(_needs_regime)
def regime_oracle(market: Allocation, state: Holdings, tradable: Tensor) -> Tensor:
    """See the model's hidden regime: equal weights in regime 0, the calm one, and cash in any other."""
    calm = market.feed.latent(state.feed)["regime"].reshape(-1, 1) == 0
    return _equal(market, state, tradable & calm)
