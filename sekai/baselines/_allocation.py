"""Baselines for the markets that hold weights: Trading-v0, Portfolio-v0 and Market-v0."""

from typing import Any

import torch
from torch import Tensor

from sekai._tensors.portable import filled_column
from sekai.baselines._baseline import Baseline, baseline
from sekai.dynamics._allocation import Holdings
from sekai.dynamics._market import Market
from sekai.dynamics._portfolio import Portfolio
from sekai.dynamics._signal_trading import SignalTrading
from sekai.dynamics._trading import Trading
from sekai.utils._warnings import warn

_TILT = 3.0


def _position(market: Any, side: int) -> int:
    """The index of the position on that side (1, 0 or -1) which is nearest to all of equity."""
    grid = market.positions
    on_side = [index for index, size in enumerate(grid) if (size > 0) - (size < 0) == side]
    if not on_side:
        raise ValueError(f"this baseline needs a {('flat', 'long', 'short')[side]} position among {grid}")
    return min(on_side, key=lambda index: abs(grid[index] - side))


def _needs(side: int) -> Any:
    return lambda market: isinstance(market, Trading) and _position(market, side)


def _needs_regime(market: Any) -> None:
    if market.model is None or "regime" not in market.model.state_spec():
        raise ValueError('regime_oracle needs a simulated market whose model has the state "regime"')


def _held(market: Any, state: Holdings) -> Tensor:
    """[N, S] the weights by slot."""
    weights = state.account.weights
    return market.seating.by_slot(state.slots, weights) if isinstance(market, Market) else weights


def _tradable(market: Any, state: Holdings) -> Tensor:
    """[N, S] 1 or 0."""
    weights = state.account.weights
    return (
        market._occupied(state).to(weights.dtype) if isinstance(market, Market) else torch.ones_like(weights)
    )


def _windows(market: Any, state: Holdings) -> Tensor:
    """[N, S, lookback, F]: the log return, whether it is defined, and the features."""
    if isinstance(market, Market):
        return market._asset_windows(state, market._occupied(state))
    returns = market.feed.window(state.feed).transpose(1, 2)
    windows = torch.stack([returns, torch.ones_like(returns)], -1)
    if not market.features:
        return windows
    return torch.cat([windows, market.feed.features(state.feed).transpose(1, 2)], -1)


def _leverage(market: Any, like: Tensor) -> Tensor:
    """[N, 1] each env's `max_leverage`."""
    return filled_column(like, getattr(market, "max_leverage", 1.0))


def _invested(market: Any, scores: Tensor) -> Tensor:
    """Weights in proportion to `scores` that spend all of equity, or as much as `max_leverage` allows."""
    total = scores.sum(-1, keepdim=True)
    return scores / torch.where(total > 0, total, 1.0) * _leverage(market, scores).clamp(max=1)


def _equal(market: Any, state: Holdings) -> Tensor:
    tradable = _tradable(market, state)
    return _invested(market, tradable) if isinstance(market, Market) else tradable / (market.n_assets + 1)


def _action(market: Any, weights: Tensor) -> Tensor:
    """The action that asks for the long `weights` [N, S]."""
    if market.allow_short:
        return weights.clamp(-1, 1)
    scores = weights / _leverage(market, weights)
    return torch.cat([scores, 1 - scores.sum(-1, keepdim=True)], -1).clamp(0, 1)


@baseline(Trading, Portfolio, Market, requires=_needs(1))
def buy_and_hold(market: Any, state: Holdings) -> Tensor:
    """Stay long one asset; with several, buy equal weights once and let them drift."""
    if isinstance(market, Trading):
        return torch.full_like(state.elapsed, _position(market, 1))
    held = _held(market, state)
    return _action(market, torch.where((held == 0).all(-1, keepdim=True), _equal(market, state), held))


@baseline(Trading, SignalTrading, requires=_needs(0))
def flat(market: Any, state: Any) -> Tensor:
    """Hold no position."""
    if isinstance(market, SignalTrading):
        return torch.zeros_like(state.positions)
    return torch.full_like(state.elapsed, _position(market, 0))


@baseline(Trading, requires=_needs(-1))
def always_short(market: Trading, state: Holdings) -> Tensor:
    """Hold the short position nearest to -100% of equity."""
    return torch.full_like(state.elapsed, _position(market, -1))


@baseline(Trading, requires=_needs(1))
def momentum(market: Trading, state: Holdings) -> Tensor:
    """Long after a rise over the lookback; otherwise flat, or as near to it as `positions` allows."""
    long, grid = _position(market, 1), market.positions
    out = min(
        (i for i, size in enumerate(grid) if size < grid[long]), key=lambda i: abs(grid[i]), default=long
    )
    return torch.where(market.feed.window(state.feed).sum((1, 2)) > 0, long, out)


@baseline(Portfolio, Market)
def all_cash(market: Any, state: Holdings) -> Tensor:
    """Hold no asset."""
    return _action(market, torch.zeros_like(_held(market, state)))


@baseline(Portfolio, Market)
def equal_weight(market: Any, state: Holdings) -> Tensor:
    """Equal weights: over the assets and cash in Portfolio-v0, over the tradable assets in Market-v0."""
    return _action(market, _equal(market, state))


@baseline(Portfolio, Market)
def lookback_inverse_volatility(market: Any, state: Holdings) -> Tensor:
    """Weigh each asset by one over its volatility in the lookback. A newcomer waits for two returns."""
    returns, defined = _windows(market, state)[..., :2].unbind(-1)
    count = defined.sum(-1)
    mean = returns.sum(-1) / count.clamp(min=1)
    variance = ((returns - mean[..., None]) * defined).square().sum(-1) / count.clamp(min=1)
    known = count >= 2
    scores = torch.where(
        known.any(-1, keepdim=True), known / (variance.sqrt() + 1e-8), _tradable(market, state)
    )
    return _action(market, _invested(market, scores))


def _tilted(market: Any, state: Holdings, feature: str | None) -> Tensor:
    """Weights in proportion to exp(3 x), for the latest `feature` or else the lookback's log return."""
    windows, tradable = _windows(market, state), _tradable(market, state)
    trend = (
        windows[..., 0].sum(-1) if feature is None else windows[:, :, -1, 2 + market.features.index(feature)]
    )
    trend = torch.where(tradable > 0, trend, torch.finfo(trend.dtype).min)
    scores = (_TILT * (trend - trend.amax(-1, keepdim=True))).exp() * tradable
    return _action(market, _invested(market, scores))


@baseline(Portfolio, Market)
def return_tilt(market: Any, state: Holdings) -> Tensor:
    """Weigh each asset by exp(3 x), where x is its log return over the lookback."""
    return _tilted(market, state, None)


def feature_tilt(feature: str) -> Baseline:
    """A baseline that weighs each asset by exp(3 x), where x is the latest value of its `feature`."""
    if not isinstance(feature, str):
        raise ValueError(f"feature must be the name of one of the market's features, got {feature!r:.80}")

    def needs_feature(market: Any) -> None:
        if feature not in (shown := list(getattr(market, "features", ()))):
            raise ValueError(f"feature_tilt needs the feature {feature!r}, but the market has {shown}")

    def tilt(market: Any, state: Holdings) -> Tensor:
        return _tilted(market, state, feature)

    tilt.__name__ = f"tilt_to_{feature}"
    return Baseline(tilt, (Portfolio, Market), needs_feature)


@baseline(Portfolio, Market)
def momentum_tilt(market: Any, state: Holdings) -> Tensor:
    """`return_tilt`; or, with a warning, `feature_tilt("momentum")` if the market has such a feature."""
    if "momentum" not in getattr(market, "features", ()):
        return _tilted(market, state, None)
    warn(
        'momentum_tilt follows the feature named "momentum" here, not the return over the lookback; say '
        'which you mean with baselines.feature_tilt("momentum") or baselines.return_tilt',
    )
    return _tilted(market, state, "momentum")


@baseline(Portfolio, Market, requires=_needs_regime)
def regime_oracle(market: Any, state: Holdings) -> Tensor:
    """See the model's hidden regime: equal weights in regime 0, the calm one, and cash in any other."""
    calm = market.feed.latent(state.feed)["regime"].reshape(-1, 1) == 0
    return _action(market, _equal(market, state) * calm)
