"""Asking a policy for the weights to hold from the last row of a history on."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sekai._tensors.portable import constant
from sekai.baselines._baseline import Baseline
from sekai.compat._policies import require_policy
from sekai.dynamics._allocation.base import Allocation
from sekai.dynamics._windows import TooFewRows
from sekai.evaluation._pass import HistoryPass, Wrappers
from sekai.evaluation._whole_history import as_history, whole_history
from sekai.finance._account._constraints import TensorConstraint
from sekai.finance._data._market_data import MarketData, with_last_row_repeated
from sekai.finance._labels import labels_of, unlabelled
from sekai.utils import _checks as check
from sekai.utils._warnings import warn

_ROUNDING = 1e-4  # by which weights that were written down may add up to more than 1
_MOST_DRIFT = 5  # times the market's largest exposure; more is taken for percent or currency


def decide(
    policy: object,
    data: Any,
    holdings: Any = None,
    *,
    market: str | None = None,
    wrappers: Wrappers = (),
    **env_kwargs: Any,
) -> pd.Series:
    """The target weights on the last row of `data`, as fractions of equity by asset. The rest is cash.

    It is what `backtest` decides on that row when more rows follow, and takes the same arguments. So the
    policy is first run over the earlier rows, which gives it the memory that it would have there.

    Args:
        holdings: the weights held now: a Series or dict by asset, in which a missing asset is not held, or
            one for each asset in order. By default nothing is held. `capital` is the present equity.
    """
    require_policy("policy", policy)
    data = as_history(data)
    held, last = _checked_holdings(holdings, data), len(data) - 1
    # A market decides only on a row that has a successor. That one is never stepped to.
    longer = _with_a_next_row(data, held)
    try:
        history = whole_history(market, longer, env_kwargs)
    except TooFewRows as error:
        raise ValueError(
            f"the data has {len(data)} rows, but the lookback needs {error.needed - 1}"
        ) from None
    rules = history.env.unwrapped.dynamics
    if not isinstance(rules, Allocation):
        raise ValueError(f"decide works with Trading-v0, Portfolio-v0 and Market-v0, not {history.market}")
    wrappers = tuple(wrappers)
    if not wrappers and _reads_only_this_row(policy, rules):  # a wrapper's mask may depend on its memory
        history = whole_history(market, longer, env_kwargs, last)

    account = HistoryPass(history, wrappers, policy=policy)
    with account.acting(policy) as act:
        account.advance(policy, act, last - history.first)
        account.require_not_cut_short()
        if account.wiped_out:
            raise ValueError(
                f"the policy lost all equity at {data.timestamps[history.first + account.rows]} on its way "
                "to the last row; pass only later rows"
            )
        state = account.runner.running_state().market
        account.look_again(state._replace(account=state.account._replace(weights=_allowed(held, account))))
        action = account.decision(act)
        # `capital` is the equity of today, whatever the policy would have made of it over the earlier rows.
        state = account.runner.running_state().market
        account.look_again(
            state._replace(account=state.account._replace(equity=torch.ones_like(state.account.equity)))
        )
        weights: Any = account.weights(action)
    if rows_to_wait := -account.rows % rules.rebalance_every:
        warn(
            f"with rebalance_every={rules.rebalance_every}, counted from {data.timestamps[history.first]}, "
            f"the next trade is in {rows_to_wait} rows, so the holdings stay; leave it out to trade now"
        )
    index = pd.Index(data.assets, name="asset")
    return pd.Series(weights[0].cpu().numpy() + 0.0, index, name=pd.Index(data.timestamps)[-1])


def _with_a_next_row(data: MarketData, held: np.ndarray) -> MarketData:
    """An asset that is still `held` [A] without a price has one there again, so that its gap is a halt."""
    longer = with_last_row_repeated(data)
    prices = longer.prices.copy()
    prices[-1] = np.where(held != 0, pd.DataFrame(data.prices).ffill().to_numpy()[-1], prices[-1])
    return longer._replace(fields=longer._fields | {data._price_field: prices})


def _reads_only_this_row(policy: object, market: Any) -> bool:
    """Whether earlier decisions cannot matter: no memory, no calendar of trades, no queue for slots."""
    has_own_slots = getattr(market, "max_assets", market.feed.n_assets) >= market.feed.n_assets
    has_memory = any(type(one).start is not TensorConstraint.start for one in market._constraints)
    return isinstance(policy, Baseline) and has_own_slots and market.rebalance_every == 1 and not has_memory


def _checked_holdings(holdings: Any, data: MarketData) -> np.ndarray:
    """(A,) in the order of the data's assets."""
    if holdings is None or (hasattr(holdings, "keys") and not len(holdings)):
        return np.zeros(data.n_assets)
    values, labels = np.atleast_1d(check.moderate("holdings", unlabelled(holdings))), labels_of(holdings)
    if not labels:
        if len(values) != data.n_assets:
            raise ValueError(
                f"holdings must have a weight for each of {data.n_assets} assets, got {len(values)}"
            )
        return values
    if len(set(labels)) < len(labels):
        raise ValueError(f"holdings names {max(labels, key=labels.count)!r} twice")
    by_name = dict(zip(labels, values, strict=True))
    for label, weight in by_name.items():
        if weight and label not in data.assets and label.lower() != "cash":
            raise ValueError(f"holdings names {label!r}, which is not one of the assets {data.assets!r:.200}")
    return np.array([by_name.get(asset, 0.0) for asset in data.assets])


def _allowed(held: np.ndarray, account: HistoryPass) -> Tensor:
    """`held` as a tensor [1, A], if the market's account could hold it on the present row."""
    market: Any
    market, state = account.runner.current()
    if market._unlevered and (held.min() < 0 or held.sum() > 1 + _ROUNDING):
        raise ValueError(
            f"holdings are fractions of equity, and this market neither borrows nor sells short, but they "
            f"sum to {held.sum():g} and the least is {held.min():g}"
        )
    most = max(np.abs(getattr(market, "positions", getattr(market, "max_leverage", 1.0))).max(), 1.0)
    if np.abs(held).sum() > _MOST_DRIFT * most:
        raise ValueError(
            f"holdings are fractions of equity, and this market trades to at most {most:g} times equity, but "
            f"their sizes sum to {np.abs(held).sum():g}"
        )
    if hasattr(market, "slot_assets"):
        unseated = set(np.flatnonzero(held).tolist()) - set(market.slot_assets(state)[0].tolist())
        if unseated:
            name = market.assets[min(unseated)]
            raise ValueError(f"holdings include {name!r}, which has no price or no slot on the last row")
    return constant(held[None]).to(state.account.weights)
