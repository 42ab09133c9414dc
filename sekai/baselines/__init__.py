"""Policies to beat. Each is a `policy(env, observation)` for single, vector and tensor envs alike."""

from collections.abc import Callable
from typing import Any

from sekai.baselines._allocation import (
    all_cash,
    always_short,
    buy_and_hold,
    equal_weight,
    feature_tilt,
    flat,
    momentum,
    momentum_tilt,
    regime_oracle,
    return_tilt,
)
from sekai.baselines._baseline import Baseline as _Baseline
from sekai.baselines._baseline import Random as _Random
from sekai.baselines._classic import inverse_volatility, min_variance, risk_parity, top_momentum
from sekai.baselines._microstructure import (
    almgren_chriss,
    avellaneda_stoikov,
    fixed_quotes,
    inventory_skew,
    join_both_quotes,
    no_quotes,
    optimal,
    participation,
    passive_twap,
    sell_at_once,
    twap,
    vwap,
)
from sekai.baselines._solvable import delta_hedge, markowitz, myopic, unhedged, whalley_wilmott
from sekai.core import MultiAgentEnv as _MultiAgentEnv

__all__ = [
    "all_cash",
    "almgren_chriss",
    "always_short",
    "avellaneda_stoikov",
    "buy_and_hold",
    "delta_hedge",
    "equal_weight",
    "feature_tilt",
    "fixed_quotes",
    "flat",
    "for_env",
    "inventory_skew",
    "inverse_volatility",
    "join_both_quotes",
    "markowitz",
    "min_variance",
    "momentum",
    "momentum_tilt",
    "myopic",
    "no_quotes",
    "optimal",
    "participation",
    "passive_twap",
    "random",
    "regime_oracle",
    "return_tilt",
    "risk_parity",
    "sell_at_once",
    "top_momentum",
    "twap",
    "unhedged",
    "vwap",
    "whalley_wilmott",
]

random = _Random()

_LINEUPS = (
    (delta_hedge, whalley_wilmott, unhedged),
    (myopic, markowitz),
    (equal_weight, buy_and_hold, inverse_volatility, momentum_tilt, regime_oracle, all_cash),
    (momentum, flat, always_short),
    (avellaneda_stoikov, fixed_quotes(0.5), fixed_quotes(1.0)),
    (almgren_chriss, twap, passive_twap, sell_at_once, optimal),
    (inventory_skew, join_both_quotes, no_quotes),
)


def for_env(env: Any) -> dict[str, Callable[[Any, Any], Any]]:
    """The usual baselines to compare with in `env`, by name: the main one first, and `random` last."""
    policies: list[Any] = [policy for lineup in _LINEUPS for policy in lineup if _applies(policy, env)]
    if not isinstance(getattr(env, "unwrapped", env), _MultiAgentEnv):
        policies.append(random)
    return {policy.__name__: policy for policy in policies}


def _applies(policy: _Baseline, env: Any) -> bool:
    try:
        policy._check(env)
    except ValueError:
        return False
    return True
