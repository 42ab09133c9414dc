"""What the markets that hold weights share: a price feed, an account, and a step in ledger order."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai.dynamics._base import Dynamics, Opener, Outcome
from sekai.dynamics._windows import SimulationOpener, WindowOpener, first_decisions
from sekai.finance._data import MarketData, as_market_data
from sekai.finance._feeds import Feed, HistoryFeed, ModelFeed
from sekai.finance._ledger import Account, settle
from sekai.finance._models._base import TensorModel
from sekai.utils import _checks as check
from sekai.utils._kernels import along_envs
from sekai.utils._random import Noise

MAX_LOOKBACK = 10**6


class Holdings(NamedTuple):
    """The state of N envs."""

    elapsed: Tensor
    feed: Any
    account: Account


class Rebalance(NamedTuple):
    """One step's trading."""

    turnover: Tensor  # [N]
    cost: Tensor  # [N] fraction of equity
    returns: Tensor  # [N, A] simple


@dataclass(frozen=True, eq=False, kw_only=True)
class Allocation(Dynamics):
    """Turn an action into target weights, pay to trade to them, and earn the next row's returns."""

    data: Any = None
    episode_length: int = 252
    lookback: int = 30
    transaction_cost: Any = 1e-3
    sampler: Any = "random"
    dt: float | None = None

    feed: ClassVar[Feed]
    read_only: ClassVar[tuple[str, ...]] = ("prices", "data", "episode_length", "lookback", "sampler")

    def targets(self, action: Tensor) -> Tensor:
        """[N, A] the asset weights that an action asks for."""
        raise NotImplementedError

    def default_model(self, dt: float) -> TensorModel:
        """The model to simulate when there is no history."""
        raise NotImplementedError

    def assign_history(self, prices: Any) -> None:
        """Take the history from `prices` or `data`, which must have a price in every cell."""
        if prices is not None and self.data is not None and prices is not self.data:
            raise ValueError("prices and data are two names for one argument; give only one")
        given = self.data if prices is None else prices
        data = None if given is None else as_market_data(given)
        if data is not None and not data.mask.all():
            row, column = np.argwhere(~data.mask)[0]
            raise ValueError(
                f"prices must be finite, but {data.assets[column]!r} is NaN at row {row}; "
                "fill or drop the gaps, or use Market-v0 for assets that list and delist"
            )
        self.assign(prices=data, data=data)

    def assign_feed(self) -> None:
        """Validate the shared parameters and build the feed."""
        data: MarketData | None = self.data
        self.assign(
            episode_length=check.count("episode_length", self.episode_length, at_most=check.MAX_STEPS),
            lookback=check.count("lookback", self.lookback, at_most=MAX_LOOKBACK),
            transaction_cost=check.real("transaction_cost", self.transaction_cost, at_least=0),
        )
        if isinstance(self.sampler, str):
            check.choice("sampler", self.sampler, ("random",))
        else:
            self.assign(sampler=check.count("sampler", self.sampler, at_least=0))
        periods = None if data is None else data.periods_per_year
        dt = 1 / (periods or 252) if self.dt is None else check.real("dt", self.dt, above=0)

        model = self.default_model(dt)  # built even beside a history, so that bad parameters never pass
        feed = ModelFeed(model, self.lookback) if data is None else HistoryFeed(data, self.lookback)
        if data is not None:
            starts = first_decisions(data, self.lookback, self.episode_length)
            if self.sampler != "random" and self.sampler >= len(starts):
                raise ValueError(f"sampler is {self.sampler}, but the prices hold only {len(starts)} windows")
        self.assign(feed=feed, dt=dt, horizon=self.episode_length)
        self.assign(start_draws=feed.start_draws, step_draws=feed.step_draws)

    def assign_ends_early(self, long: float, short: float) -> None:
        """Work out whether equity can be wiped out, holding at most `long` or `short` times equity."""
        worst, best = self.feed.return_range
        loss = max(-worst * long, best * short, 0.0)
        if loss > 1 - 5e-7:
            self.assign(ends_early=True)
            return
        gross = max(long, short)
        drifted = 1.0 if long <= 1 and not short else gross * (1 + max(best, 0)) / (1 - loss)
        self.assign(ends_early=self.transaction_cost * (gross + drifted) > 1 - 5e-7)

    def opener(self, num_envs: int, device: torch.device) -> Opener:
        if self.data is None:
            return SimulationOpener()
        starts = first_decisions(self.data, self.lookback, self.episode_length)
        return WindowOpener(self.data, starts, self.sampler)

    def start(self, noise: Noise, opening: Any) -> Holdings:
        zero = noise.normals.new_zeros(noise.normals.shape[0])
        weights = zero.new_zeros(self.feed.n_assets, zero.shape[0]).T
        return Holdings(zero.long(), self.feed.start(noise, opening), Account(weights, zero + 1))

    def step(self, state: Holdings, action: Tensor, noise: Noise) -> tuple[Holdings, Outcome]:
        target = along_envs(self.targets(along_envs(action)))
        turnover = (target - state.account.weights).abs().sum(-1)
        cost = self.transaction_cost * turnover
        feed, returns = self.feed.step(state.feed, noise)
        account, growth = settle(state.account.equity, target, returns, cost)

        after = Holdings(state.elapsed + 1, feed, account)
        truncated = (after.elapsed >= self.episode_length) & ~growth.ruined
        return after, Outcome(growth.log, growth.ruined, truncated, Rebalance(turnover, cost, returns))

    def no_rebalance(self, state: Holdings) -> Rebalance:
        """The details of a start."""
        zero = torch.zeros_like(state.account.equity)
        return Rebalance(zero, zero, torch.zeros_like(state.account.weights))

    def ledger_info(self, state: Holdings, details: Rebalance) -> dict[str, Tensor]:
        """The info keys that all of these markets report."""
        return {
            "equity": state.account.equity,
            "turnover": details.turnover,
            "cost": details.cost,
            "timestamp": self.feed.row(state.feed, state.elapsed),
            "dt": torch.full_like(details.cost, self.dt or 0.0),
        }

    def label(self, info: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self.data is not None:
            info["timestamp"] = self.data.timestamps[info["timestamp"]]
        return info
