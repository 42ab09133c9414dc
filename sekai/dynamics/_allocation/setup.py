"""The parameters that the markets that hold weights share, and the feed, cost and reward made from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from sekai._parameters.fields import parameter, validate_fields
from sekai._parameters.values import Varied
from sekai.dynamics._on_prices import MAX_LOOKBACK, MAX_WINDOW, OnPrices
from sekai.finance._account._constraints import TensorConstraint, matched_constraints
from sekai.finance._account._cost_inputs import field_tables
from sekai.finance._account._costs import CostModel, as_cost_model
from sekai.finance._account._exits import bar_tables
from sekai.finance._account._rate_tables import benchmark_table
from sekai.finance._account._rewards import LogReturn, RewardFunction, checked_reward
from sekai.finance._account._terms import CostTerms, RewardTerms
from sekai.finance._data._market_data import MarketData
from sekai.finance._labels import default_names
from sekai.finance._prices._feeds import Feed
from sekai.finance._prices._opens import open_tables
from sekai.finance._prices._table_feeds import HistoryFeed
from sekai.finance._prices.models._base import MarketModel
from sekai.spaces import Box
from sekai.utils import _checks as check
from sekai.utils._planned import check_planned_batch

_EXITS = ("stop_loss", "take_profit", "maintenance_margin")
_BY_ASSET = ("transaction_cost", "delisting_return", "mu", "sigma", "corr")


@dataclass(frozen=True, eq=False, kw_only=True)
class AllocationSetup(OnPrices):
    """Everything about an `Allocation` that is settled before its first episode."""

    episode_length: int = parameter(252, check.count, at_most=check.MAX_STEPS)
    lookback: int = parameter(30, check.count, at_most=MAX_LOOKBACK)
    transaction_cost: Any = 1e-3
    reward: Any = None
    capital: float = parameter(1_000_000.0, check.real, above=0)
    dt: Any = parameter(None, check.real, above=0)
    features: Any = parameter((), check.names)
    exogenous: Any = parameter((), check.names)
    defined_flags: bool = parameter(False, check.flag)
    rebalance_every: int = parameter(1, check.count, at_most=check.MAX_STEPS)
    fill: str = parameter("close", check.choice, choices=("close", "next_open"))
    stop_loss: float | None = parameter(None, check.real, above=0)
    take_profit: float | None = parameter(None, check.real, above=0)
    maintenance_margin: float | None = parameter(None, check.real, at_least=0, at_most=0.999)

    feed: ClassVar[Feed]
    cost_model: ClassVar[CostModel]
    _length_name = "episode_length"
    _costs: ClassVar[CostTerms]
    _rewards: ClassVar[RewardTerms]
    _unlevered: ClassVar[bool]  # every weight, cash too, stays within [0, 1]
    _skips_steps: ClassVar[bool]  # whether the action is ignored on some steps
    _has_stops: ClassVar[bool]
    _has_bars: ClassVar[bool] = False  # whether the feed has the tables "open", "high" and "low"
    _constraints: ClassVar[tuple[TensorConstraint, ...]] = ()
    _benchmark_assets: ClassVar[dict[str, int]]  # the place of each asset that a reward is measured against
    _has_halts: ClassVar[bool] = False  # whether a position can be frozen
    _labels: ClassVar[list[str]] = []  # the names that the parameters of `default_model` give the assets
    _as_given: ClassVar[list[tuple[str, Any]]]  # before they were put in the assets' order, for old snapshots
    read_only: ClassVar[tuple[str, ...]] = (
        *("prices", "data", "model", "episode_length", "lookback"),
        *("features", "exogenous", "defined_flags"),
    )
    _passed_on: ClassVar[tuple[str, ...]] = ("transaction_cost",)
    _same_for_all = {"dt": "it is the calendar, which all share"}
    aliases = {"cost_model": "transaction_cost", "reward_fn": "reward"}
    varying: ClassVar[tuple[str, ...]] = ("episode_length", "capital", "dt", "rebalance_every", *_EXITS)
    _unused_in_graphs: ClassVar[tuple[str, ...]] = (
        *OnPrices._unused_in_graphs,
        *("prices", "model", "transaction_cost", "cost_model", "reward", "constraints", "read_only"),
    )

    def default_model(self) -> MarketModel:
        """The model to simulate when neither a history nor a model is given."""
        raise NotImplementedError

    def assign_parameters(self, *, one_asset: bool = False) -> None:
        """Validate the source of the prices, and the parameters that need no knowledge of the assets."""
        self.assign(_as_given=[(name, getattr(self, name)) for name in _BY_ASSET if hasattr(self, name)])
        validate_fields(self)
        prices = getattr(self, "prices", None)
        if prices is not None and self.data is not None and prices is not self.data:
            raise ValueError("prices and data are two names for one argument; give only one")
        self.assign_source("data" if prices is None else "prices", one_asset=one_asset)
        if hasattr(self, "prices"):
            self.assign(prices=self.data)
        if self.features and self.data is None:
            raise ValueError("features are fields of the data, and a simulated market has none")
        if self.dt is None:
            periods = None if self.data is None else self.data.periods_per_year
            self.assign(dt=1 / (periods or 252) if self.model is None else float(self.model.dt))
        self.assign(
            reward=LogReturn() if self.reward is None else checked_reward(self.reward),
            horizon=self.episode_length,
            _skips_steps=self.rebalance_every > 1,
            _has_stops=self.stop_loss is not None or self.take_profit is not None,
        )

    def assign_parts(self, n_assets: int) -> None:
        """Build the cost, the reward, the constraints and the feed."""
        check.elements("lookback x assets", self.lookback, n_assets, at_most=MAX_WINDOW)
        if self.data is None:  # the envs of a batch share a history
            check_planned_batch("lookback x assets", self.lookback, n_assets)

        given, assets = self.transaction_cost, self._asset_names(n_assets)
        model = as_cost_model(given, assets)
        self.assign(
            cost_model=model, transaction_cost=model if isinstance(given, CostModel) else vars(model)["rate"]
        )
        if hasattr(self, "constraints"):  # Trading-v0 has its grid of positions instead
            matched = matched_constraints(self.constraints, assets)
            self.assign(constraints=matched, _constraints=matched)
        self._assign_terms(CostTerms(model), RewardTerms(self.reward))
        if "volatility" in self._costs.requires and self.lookback < 2:
            raise ValueError("transaction_cost needs a volatility, which takes a lookback of at least 2")

        default = self.default_model()  # built even when it is not used, so that bad parameters never pass
        for name in self._default_model_takes:
            if isinstance(getattr(self, name), Varied):  # the model's copy is the one that is drawn
                self.assign(**{name: getattr(default, name)})
        decisions = self._decisions()
        fields = field_tables(self.data, self._costs.requires, decisions)
        tables = (
            fields | self._ledger_tables(self.data, decisions) | self._benchmark_tables(assets, decisions)
        )
        self.assign(_has_bars="low" in tables)
        feed: Feed
        if self.data is None:
            feed = self.model_feed(
                default if self.model is None else self.model, self.exogenous, self.defined_flags
            )
        else:
            feed = HistoryFeed(
                self.data, self.lookback, self.exogenous, self.features, tables, self.defined_flags
            )
        self.assign_feed(feed)
        self._costs.check(n_assets, frozenset(name for name in fields if np.isnan(fields[name]).any()))

    def _ledger_tables(self, data: MarketData | None, decisions: slice) -> dict[str, np.ndarray]:
        """What the account reads from the history beside the closes. A simulated market refuses it."""
        tables = open_tables(data, decisions) if self.fill == "next_open" else {}
        if data is not None and self._watches_bars:
            tables |= bar_tables(data, self.fill == "next_open")
        return tables

    @property
    def _watches_bars(self) -> bool:
        """Whether a position can end within a bar."""
        return self._has_stops or self.maintenance_margin is not None

    def _benchmark_tables(self, names: Sequence[str], decisions: slice) -> dict[str, np.ndarray]:
        """The series that the reward is measured against. Assets among those go into `_benchmark_assets`."""
        assets, places, tables = list(names), {}, {}
        series = [] if self.data is None else list(self.data.exogenous)
        for name in (name for name in self._rewards.benchmarks if name is not None):
            if name in assets and name in series:
                raise ValueError(
                    f"the benchmark {name!r} is both an asset and an exogenous series; rename one"
                )
            if name in assets:
                places[name] = assets.index(name)
            elif name in series:
                tables[f"benchmark {name}"] = benchmark_table(name, self.data, decisions)
            else:
                raise ValueError(
                    f"the benchmark {name!r} is neither one of the assets, {assets!r:.200}, nor an exogenous "
                    f"series of the data, {series!r:.200}"
                )
        self.assign(_benchmark_assets=places)
        return tables

    def _column_names(self) -> dict[str, list[str]]:
        if not self.features and not self.exogenous:
            return {}
        return {"features": list(self.features), "exogenous": list(self.exogenous)}

    def _asset_names(self, n_assets: int) -> Sequence[str]:
        """What values that are given by name are matched to."""
        if self.data is not None:
            return self.data.assets
        names = self._labels if self.model is None else self.model._assets
        return names or default_names(n_assets)

    def _without_effect(self) -> dict[str, str]:
        reasons = super()._without_effect()
        if self.model is not None and not math.isclose(self.dt, self.model.dt, rel_tol=1e-3):
            reasons["dt"] = (
                f"the model moves prices by its own dt of {self.model.dt:g}, so this one only scales "
                "interest and annual figures; give the model the same dt"
            )
        if "equity" not in self._costs.requires and not any(one._reads_equity for one in self._constraints):
            reasons["capital"] = "equity starts at 1, and no cost or constraint here needs it in currency"
        can_short = getattr(self, "allow_short", False) or min(getattr(self, "positions", [0])) < 0
        if isinstance(self.stop_loss, float) and self.stop_loss >= 1 and not can_short:
            reasons["stop_loss"] = "it is a fraction, such as 0.05, and no long position loses that much"
        if not self.features and not self.exogenous:
            reasons["defined_flags"] = "it flags features and exogenous series, and none is observed"
        return reasons

    def _decisions(self) -> slice:
        """The rows of the history on which some episode can decide."""
        if (windows := self.episode_windows()) is None:
            return slice(0)
        rows = slice(windows.starts[0], -1)
        if not self.data.mask[rows].any():
            raise ValueError("no asset of the data is listed on any row where a decision is made")
        return rows

    def _assign_terms(self, costs: CostTerms, rewards: RewardTerms) -> None:
        self.assign(_costs=costs, _rewards=rewards, _host_parts=(*costs.hosts, *rewards.hosts))
        of_constraints = ["a constraint returned a weight that is not finite"] if self._constraints else []
        self.assign(faults=(*of_constraints, *costs.faults, *rewards.faults))
        self.assign(on_host=type(self).on_host or bool(self._host_parts))

    def assign_exposure(
        self, long: float, short: float, worst: float = 0.0, drag: float = 0.0, overdraws: bool = False
    ) -> None:
        """Work out whether equity can be wiped out, holding at most `long` or `short` times equity.

        `worst` is a loss on an asset that the feed does not know of, and `drag` is financing at its worst.
        With `overdraws`, a fully invested account has payments to make, which leave its cash below zero.
        """
        lowest, best = self.feed.return_range
        self.assign(_unlevered=long <= 1 and not short and not overdraws, ends_early=True)
        if self._watches_bars:
            return
        if self._skips_steps or self._has_halts or self._constraints or self.fill == "next_open":
            # Weights that are left to drift can reach all of equity, or any multiple of it on borrowed money.
            if not self._unlevered:
                return
            long = 1.0
        loss = max(-lowest * long, worst * max(long, short), best * short if short else 0.0) + drag
        if loss < 1 - 5e-7:
            gross = max(long, short)
            drifted = 1.0 if self._unlevered else gross * (1 + max(best, worst, 0)) / (1 - loss)
            self.assign(ends_early=not self._costs.largest_rate * (gross + drifted) < 1 - 5e-7)

    def _widen_bounds(self, corners: list[Any]) -> None:
        self.assign(ends_early=any(corner.ends_early for corner in corners))
        self.assign(_unlevered=all(corner._unlevered for corner in corners))

    @property
    def reward_fn(self) -> RewardFunction:
        """The env's own copy of `reward`."""
        return self._rewards.functions[0]

    def replace(self, name: str, value: object) -> Self:
        changed, name = super().replace(name, value), self.aliases.get(name, name)
        if changed._has_stops != self._has_stops:
            raise ValueError("turning stops on or off would change the observation; make a new env instead")
        # A cost or a reward that is not replaced is carried over, with any memory that it has on the host.
        costs = changed._costs if name == "transaction_cost" else self._costs
        changed._assign_terms(costs, changed._rewards if name == "reward" else self._rewards)
        return changed

    def check_batch(self, num_envs: int) -> None:
        if self.data is None or "volatility" in self._costs.requires:
            check.elements("num_envs x lookback x assets", num_envs, self.lookback, self.feed.n_assets)
        else:  # the envs share one history
            check.elements("num_envs x assets", num_envs, self.feed.n_assets)
        super().check_batch(num_envs)


def side_spaces(feed: Feed) -> dict[str, Box]:
    """The spaces "features" (lookback, A, F) and "market" (lookback, E), each if the feed has any columns."""
    spaces = {}
    if feed.feature_columns:
        shape = feed.lookback, feed.n_assets, feed.feature_columns
        spaces["features"] = _window_space("lookback x assets x features", shape)
    if feed.series_columns:
        spaces["market"] = series_space(feed)
    return spaces


def side_windows(feed: Feed, state: Any) -> dict[str, Tensor]:
    """[N, lookback, ...] for each of `side_spaces`, at the feed's `state`."""
    windows = {}
    if feed.feature_columns:
        windows["features"] = feed.features(state)
    if feed.series_columns:
        windows["market"] = feed.series(state)
    return windows


def series_space(feed: Feed) -> Box:
    """The space of `feed.series`."""
    return _window_space("lookback x exogenous series", (feed.lookback, feed.series_columns))


def _window_space(what: str, shape: tuple[int, ...]) -> Box:
    check.elements(what, *shape, at_most=MAX_WINDOW)
    check_planned_batch(what, *shape)
    return Box(-math.inf, math.inf, shape)
