"""Several assets that are always listed, and cash."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from torch import Tensor

from sekai._parameters.fields import parameter
from sekai._parameters.values import checked, lowest
from sekai.dynamics._allocation.base import Allocation, Holdings, Rebalance
from sekai.dynamics._allocation.setup import side_spaces, side_windows
from sekai.finance._account._costs import CostModel
from sekai.finance._account._ledger import weights_from_exposures, weights_from_scores
from sekai.finance._labels import aligned, are_named
from sekai.finance._prices.models._base import MAX_ASSETS, asset_count
from sekai.finance._prices.models._gbm import GBM, random_correlation
from sekai.spaces import Box, Dict
from sekai.utils import _checks as check
from sekai.utils._warnings import warn


@dataclass(frozen=True, eq=False)
class Portfolio(Allocation):
    """Each step rebalances: to scores over the assets and cash, or to signed weights with `allow_short`."""

    prices: Any = None
    _: KW_ONLY
    n_assets: int | None = parameter(None, check.count, at_most=MAX_ASSETS)
    allow_short: bool = parameter(False, check.flag)
    mu: Any = 0.06
    sigma: Any = None
    corr: Any = None
    constraints: Any = ()

    read_only = (*Allocation.read_only, "n_assets", "allow_short")
    _default_model_takes = ("mu", "sigma", "corr")
    _passed_on = (*Allocation._passed_on, *_default_model_takes)
    pure = True
    _unused_in_graphs = (*Allocation._unused_in_graphs, "sigma", "corr")

    def __post_init__(self) -> None:
        self.assign_parameters()
        labels, mu, sigma, corr = aligned((), mu=self.mu, sigma=self.sigma, corr=self.corr)
        self.assign(
            mu=checked(check.reals, "mu", mu),
            sigma=None if sigma is None else checked(check.reals, "sigma", sigma, at_least=0),
            corr=None if corr is None else checked(check.reals, "corr", corr, max_ndim=2),
            _labels=labels,
        )
        n = self._count_assets()
        if self.n_assets not in (None, n):
            if self.data is None:
                raise ValueError(f"n_assets would have no effect: the model has {n} assets")
            warn(f"n_assets is ignored: the prices have {n} assets")
        self.assign(n_assets=n)
        self.assign_parts(n)
        self.assign_exposure(long=1.0, short=float(self.allow_short))

        weights = Box(-math.inf, math.inf, (n + 1,)) if self.allow_short else Box(0.0, 1.0, (n + 1,))
        returns = Box(-math.inf, math.inf, (self.lookback, n))
        stops = {"entry_returns": Box(-math.inf, math.inf, (n,))} if self._has_stops else {}
        self.assign(
            observation_space=Dict(returns=returns, weights=weights, **stops, **side_spaces(self.feed)),
            action_space=Box(-1.0, 1.0, (n,)) if self.allow_short else Box(0.0, 1.0, (n + 1,)),
        )

    def _count_assets(self) -> int:
        if self.data is not None or self.model is not None:
            return (self.model if self.data is None else self.data).n_assets
        mu, sigma, corr = map(lowest, (self.mu, self.sigma, self.corr))
        sized = {name: x for name, x in (("mu", mu), ("sigma", sigma)) if np.ndim(x)}
        unsized = not sized and np.ndim(corr) != 2
        return asset_count(5 if self.n_assets is None and unsized else self.n_assets, corr, **sized)

    def default_model(self) -> GBM:
        n = self.n_assets or 0
        sigma = np.linspace(0.15, 0.35, n) if self.sigma is None else self.sigma
        corr = self.corr
        if corr is None and self.data is None and self.model is None:
            corr = random_correlation(np.random.default_rng(0), n)
        return GBM(self.mu, sigma, corr=corr, dt=self.dt, n_assets=n)

    def replace(self, name: str, value: object) -> Self:
        # The validated parameters are plain arrays, so the copy cannot learn the assets' names from them.
        if not self._labels or self.data is not None or self.model is not None:
            return super().replace(name, value)
        if isinstance(value, CostModel):
            value = value._for_assets(self._labels)
        elif self.aliases.get(name, name) in (*self._default_model_takes, "transaction_cost"):
            value = aligned(self._labels, **{name: value})[1]
        changed = super().replace(name, value)
        changed.assign(_labels=self._labels)
        return changed

    def _column_names(self) -> dict[str, list[str]]:
        assets = self._asset_names(self.feed.n_assets)
        named = {"assets": list(assets)} if are_named(assets) else {}
        return named | super()._column_names()

    def targets(self, action: Tensor) -> Tensor:
        return weights_from_exposures(action) if self.allow_short else weights_from_scores(action)

    def observe(self, state: Holdings) -> dict[str, Tensor]:
        return {
            "returns": self.feed.window(state.feed),
            "weights": self.with_cash(state.account.weights),
            **({"entry_returns": self.entry_returns(state)} if self._has_stops else {}),
            **side_windows(self.feed, state.feed),
        }

    def own_info(self, state: Holdings, details: Rebalance) -> dict[str, Any]:
        return {
            "portfolio_value": state.account.shown_equity(),
            "weights": self.with_cash(state.account.weights),
            "asset_returns": details.returns,
            **({} if details.stopped is None else {"stopped": details.stopped}),
        }
