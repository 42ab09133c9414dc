"""The parameters that the markets that hold weights share, and the feed, cost and reward made from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.values import Varied
from sekai._tensors.portable import is_built_in
from sekai.dynamics._base import Dynamics, Opener
from sekai.dynamics._simulated import SimulationOpener, check_host_batch, ignored_sampler, model_feed
from sekai.dynamics._windows import EpisodeWindows, first_decisions
from sekai.finance._account._constraints import TensorConstraint, matched_constraints
from sekai.finance._account._cost_inputs import field_tables
from sekai.finance._account._costs import CostModel, as_cost_model
from sekai.finance._account._exits import bar_tables
from sekai.finance._account._rate_tables import benchmark_table
from sekai.finance._account._rewards import LogReturn, RewardFunction, checked_reward
from sekai.finance._account._terms import CostTerms, RewardTerms
from sekai.finance._data._market_data import MarketData, as_market_data
from sekai.finance._prices._feeds import Feed
from sekai.finance._prices._opens import open_tables
from sekai.finance._prices._samplers import (
    FixedStart,
    SequentialStart,
    as_sampler,
    checked_offset,
)
from sekai.finance._prices._table_feeds import HistoryFeed, HostModelFeed
from sekai.finance._prices.models._base import (
    MarketModel,
    checked_model,
)
from sekai.spaces import Box
from sekai.utils import _checks as check
from sekai.utils._planned import check_planned_batch

MAX_LOOKBACK = 10**6
_EXITS = ("stop_loss", "take_profit", "maintenance_margin")


@dataclass(frozen=True, eq=False, kw_only=True)
class AllocationSetup(Dynamics):
    """Everything about an `Allocation` that is settled before its first episode."""

    data: Any = None
    model: Any = None
    episode_length: int = 252
    lookback: int = 30
    transaction_cost: Any = 1e-3
    reward: Any = None
    sampler: Any = "random"
    capital: float = 1_000_000.0
    dt: float | None = None
    features: Any = ()
    exogenous: Any = ()
    defined_flags: bool = False
    rebalance_every: int = 1
    fill: str = "close"
    stop_loss: float | None = None
    take_profit: float | None = None
    maintenance_margin: float | None = None

    feed: ClassVar[Feed]
    cost_model: ClassVar[CostModel]
    takes_gaps: ClassVar[bool] = False
    _costs: ClassVar[CostTerms]
    _rewards: ClassVar[RewardTerms]
    _unlevered: ClassVar[bool]  # every weight, cash too, stays within [0, 1]
    _skips_steps: ClassVar[bool]  # whether the action is ignored on some steps
    _has_stops: ClassVar[bool]
    _has_bars: ClassVar[bool] = False  # whether the feed has the tables "open", "high" and "low"
    _constraints: ClassVar[tuple[TensorConstraint, ...]] = ()
    _benchmark_assets: ClassVar[dict[str, int]]  # the place of each asset that a reward is measured against
    _has_halts: ClassVar[bool] = False  # whether a position can be frozen
    _default_model_takes: ClassVar[tuple[str, ...]] = ()  # the parameters that only `default_model` reads
    _labels: ClassVar[list[str]] = []  # the names that those parameters give the assets
    _as_given: ClassVar[
        list[tuple[str, Any]]
    ] = []  # before they were put in the assets' order, for old snapshots
    read_only: ClassVar[tuple[str, ...]] = (
        *("prices", "data", "model", "episode_length", "lookback"),
        *("features", "exogenous", "defined_flags"),
    )
    _passed_on: ClassVar[tuple[str, ...]] = ("transaction_cost",)
    _same_for_all = {"dt": "it is the calendar, which all share"}
    aliases = {"cost_model": "transaction_cost", "reward_fn": "reward"}
    opener_parameters = ("sampler",)
    varying: ClassVar[tuple[str, ...]] = ("episode_length", "capital", "dt", "rebalance_every", *_EXITS)
    _unused_in_graphs: ClassVar[tuple[str, ...]] = (
        *Dynamics._unused_in_graphs,
        *("prices", "model", "transaction_cost", "cost_model", "reward", "constraints", "read_only"),
    )

    def default_model(self, dt: float) -> MarketModel:
        """The model to simulate when neither a history nor a model is given."""
        raise NotImplementedError

    def assign_source(self, prices: Any = None) -> int | None:
        """Validate the history, from `prices` or `data`, or the model. Returns its number of assets."""
        if prices is not None and self.data is not None and prices is not self.data:
            raise ValueError("prices and data are two names for one argument; give only one")
        given = self.data if prices is None else prices
        if given is None:
            return None if self.model is None else checked_model("model", self.model).n_assets
        if self.model is not None:
            raise ValueError("give a price history (prices or data) or a model, not both")
        data = as_market_data(given)
        if not self.takes_gaps and not data.mask.all():
            row, column = np.argwhere(~data.mask)[0]
            raise ValueError(
                f"prices must be finite, but {data.assets[column]!r} is NaN at row {row}; "
                "fill or drop the gaps, or use Market-v0 for assets that list and delist"
            )
        self.assign(**{name: data for name in ("prices", "data") if hasattr(self, name)})
        return data.n_assets

    def assign_feed(self) -> None:
        """Validate the shared parameters, and build the feed, the cost and the reward."""
        self._assign_shared_parameters()
        source = self.model if self.data is None else self.data
        n_assets = getattr(self, "n_assets", 1) if source is None else source.n_assets
        check.elements("lookback x assets", self.lookback, n_assets, at_most=MAX_WINDOW)
        if self.data is None:  # the envs of a batch share a history
            check_planned_batch("lookback x assets", self.lookback, n_assets)

        given = self.transaction_cost
        self._note_as_given("transaction_cost", given)
        model = as_cost_model(given, self._asset_names(n_assets))
        self.assign(
            cost_model=model, transaction_cost=model if isinstance(given, CostModel) else vars(model)["rate"]
        )
        periods = None if self.data is None else self.data.periods_per_year
        usual = 1 / (periods or 252) if self.model is None else self.model.dt
        dt = check.real("dt", usual if self.dt is None else self.dt, above=0)
        costs, rewards = CostTerms(self.cost_model), RewardTerms(self.reward)
        self._assign_constraints(n_assets)
        if "volatility" in costs.requires and self.lookback < 2:
            raise ValueError("transaction_cost needs a volatility, which takes a lookback of at least 2")

        default = self.default_model(dt)  # built even when it is not used, so that bad parameters never pass
        for name in self._default_model_takes:
            if isinstance(getattr(self, name), Varied):  # the model's copy is the one that is drawn
                self.assign(**{name: getattr(default, name)})
        decisions = slice(0) if self.data is None else self._decisions(self.data)
        tables = field_tables(self.data, costs.requires, decisions)
        ledger_tables = self._ledger_tables(self.data, decisions)
        ledger_tables |= self._benchmark_tables(rewards, n_assets, decisions)
        self.assign(_has_bars="low" in ledger_tables)
        if self.data is None:
            feed = model_feed(
                default if self.model is None else self.model,
                self.lookback,
                self.episode_length,
                "episode_length",
                exogenous=self.exogenous,
                takes_gaps=self.takes_gaps,
                flags=self.defined_flags,
            )
        else:
            extra = tables | ledger_tables
            feed = HistoryFeed(
                self.data, self.lookback, self.exogenous, self.features, extra, self.defined_flags
            )
        costs.check(feed.n_assets, frozenset(name for name in tables if np.isnan(tables[name]).any()))
        self.assign(feed=feed, dt=dt, horizon=self.episode_length)
        self.assign(start_draws=feed.start_draws, step_draws=feed.step_draws)
        self.assign(_integer_uniforms=feed.integer_uniforms and is_built_in(type(self)))
        self._assign_terms(costs, rewards)

    def _assign_shared_parameters(self) -> None:
        """Validate those that need no knowledge of the assets."""
        self.assign(
            episode_length=check.count("episode_length", self.episode_length, at_most=check.MAX_STEPS),
            lookback=check.count("lookback", self.lookback, at_most=MAX_LOOKBACK),
            reward=LogReturn() if self.reward is None else checked_reward(self.reward),
            sampler=as_sampler(self.sampler),
            capital=check.real("capital", self.capital, above=0),
            features=check.names("features", self.features),
            exogenous=check.names("exogenous", self.exogenous),
            defined_flags=check.flag("defined_flags", self.defined_flags),
            rebalance_every=check.count("rebalance_every", self.rebalance_every, at_most=check.MAX_STEPS),
            fill=check.choice("fill", self.fill, ("close", "next_open")),
        )
        for name in ("stop_loss", "take_profit"):
            if getattr(self, name) is not None:
                self.assign(**{name: check.real(name, getattr(self, name), above=0)})
        if self.maintenance_margin is not None:
            margin = check.real("maintenance_margin", self.maintenance_margin, at_least=0, at_most=0.999)
            self.assign(maintenance_margin=margin)
        has_stops = self.stop_loss is not None or self.take_profit is not None
        self.assign(_skips_steps=self.rebalance_every > 1, _has_stops=has_stops)
        if self.features and self.data is None:
            raise ValueError("features are fields of the data, and a simulated market has none")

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

    def _assign_constraints(self, n_assets: int) -> None:
        if hasattr(self, "constraints"):  # Trading-v0 has its grid of positions instead
            matched = matched_constraints(self.constraints, self._asset_names(n_assets))
            self.assign(constraints=matched, _constraints=matched)

    def _benchmark_tables(
        self, rewards: RewardTerms, n_assets: int, decisions: slice
    ) -> dict[str, np.ndarray]:
        """The series that `rewards` are measured against. Assets among those go into `_benchmark_assets`."""
        assets, places, tables = list(self._asset_names(n_assets)), {}, {}
        series = [] if self.data is None else list(self.data.exogenous)
        for name in (name for name in rewards.benchmarks if name is not None):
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
        return names or [f"asset_{place}" for place in range(n_assets)]

    def _note_as_given(self, name: str, given: Any) -> None:
        self.assign(_as_given=[*self._as_given, (name, given)])

    def _without_effect(self) -> dict[str, str]:
        reasons = {}
        if self.data is not None or self.model is not None:
            source = "model" if self.data is None else "price history"
            reasons = dict.fromkeys(self._default_model_takes, f"the prices come from the {source}")
        if self.model is not None and not math.isclose(self.dt or 0, self.model.dt, rel_tol=1e-3):
            reasons["dt"] = (
                f"the model moves prices by its own dt of {self.model.dt:g}, so this one only scales "
                "interest and annual figures; give the model the same dt"
            )
        if self.data is None:
            reasons |= ignored_sampler(self.sampler)
        if "equity" not in self._costs.requires and not any(one._reads_equity for one in self._constraints):
            reasons["capital"] = "equity starts at 1, and no cost or constraint here needs it in currency"
        can_short = getattr(self, "allow_short", False) or min(getattr(self, "positions", [0])) < 0
        if isinstance(self.stop_loss, float) and self.stop_loss >= 1 and not can_short:
            reasons["stop_loss"] = "it is a fraction, such as 0.05, and no long position loses that much"
        if not self.features and not self.exogenous:
            reasons["defined_flags"] = "it flags features and exogenous series, and none is observed"
        return reasons

    def _decisions(self, data: MarketData) -> slice:
        """The rows on which some episode can decide."""
        starts = first_decisions(data, self.lookback, self.episode_length)
        if type(self.sampler) in (FixedStart, SequentialStart):
            checked_offset(self.sampler, self.sampler.start, len(starts))
        if not data.mask[starts.start : -1].any():
            raise ValueError("no asset of the data is listed on any row where a decision is made")
        return slice(starts.start, -1)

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
        feed = self.feed
        if isinstance(feed, HostModelFeed):
            check_host_batch(feed, num_envs, "(lookback + episode_length) x assets")
        elif self.data is None or "volatility" in self._costs.requires:
            check.elements("num_envs x lookback x assets", num_envs, self.lookback, feed.n_assets)
        else:  # the envs share one history
            check.elements("num_envs x assets", num_envs, feed.n_assets)
        super().check_batch(num_envs)

    def opener(self, num_envs: int | None, device: torch.device) -> Opener:
        if self.data is None:
            return SimulationOpener(self.feed)
        return super().opener(num_envs, device)

    def episode_windows(self) -> EpisodeWindows | None:
        if self.data is None:
            return None
        return EpisodeWindows(self.data, self.episode_length, lookback=self.lookback, sampler=self.sampler)


MAX_WINDOW = 10**8  # numbers in the lookback of one env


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
