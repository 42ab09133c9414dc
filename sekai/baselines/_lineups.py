"""Which baselines an env is usually compared with."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from sekai.baselines import _allocation as weights
from sekai.baselines import _microstructure as orders
from sekai.baselines import _solvable as solvable
from sekai.baselines._baseline import random
from sekai.baselines._classic import inverse_volatility
from sekai.core import MultiAgentEnv

_LINEUPS = (
    (solvable.delta_hedge, solvable.whalley_wilmott, solvable.unhedged, solvable.myopic, solvable.markowitz),
    (weights.equal_weight, weights.buy_and_hold, inverse_volatility, weights.momentum_tilt),
    (weights.regime_oracle, weights.all_cash, weights.momentum, weights.flat, weights.always_short),
    (orders.avellaneda_stoikov, orders.fixed_quotes(0.5), orders.fixed_quotes(1.0)),
    (orders.almgren_chriss, orders.twap, orders.passive_twap, orders.sell_at_once, orders.optimal),
    (orders.inventory_skew, orders.join_both_quotes, orders.no_quotes),
)


def for_env(env: Any) -> dict[str, Callable[[Any, Any], Any]]:
    """The usual baselines to compare with in `env`, by name: the main one first, and `random` last."""
    policies: dict[str, Callable[[Any, Any], Any]] = {}
    for policy in itertools.chain(*_LINEUPS):
        with contextlib.suppress(ValueError):  # which says that it is not for this env
            policy._check(env)
            policies[policy.__name__] = policy
    if not isinstance(getattr(env, "unwrapped", env), MultiAgentEnv):
        policies["random"] = random
    return policies
