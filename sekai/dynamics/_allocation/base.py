"""What the markets that hold weights share: an account, and a step in ledger order."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.portable import filled
from sekai._tensors.random import Noise
from sekai._tensors.trees import Tree
from sekai.dynamics._allocation.setup import AllocationSetup
from sekai.dynamics._base import Outcome
from sekai.finance._account._cost_inputs import cost_inputs
from sekai.finance._account._ledger import Account, Growth, compounded, settle
from sekai.finance._account._rewards import StepOutcome

# Weights that come back as an action have been through float32, and a few operations there.
_SAME_WEIGHT = 4 * torch.finfo(torch.float32).eps


class Holdings(NamedTuple):
    """The state of N envs."""

    elapsed: Tensor
    feed: Any
    account: Account
    cost: Tree  # the memory of the cost model
    reward: Tree  # and of the reward
    slots: Any = None


class Rebalance(NamedTuple):
    """One step's trading."""

    turnover: Tensor  # [N]
    cost: Tensor  # [N] fraction of equity
    returns: Tensor  # [N, A] simple
    financing: Tensor | None = None  # [N] fraction of equity


@dataclass(frozen=True, eq=False, kw_only=True)
class Allocation(AllocationSetup):
    """Turn an action into target weights, pay to trade to them, and earn the next row's returns."""

    def targets(self, action: Tensor) -> Tensor:
        """[N, A] the asset weights that an action asks for."""
        raise NotImplementedError

    def carry(self, state: Holdings, changed: str) -> Holdings:
        if changed == "transaction_cost":
            return state._replace(cost=self._costs.start(torch.zeros_like(state.account.weights)))
        if changed == "reward":
            return state._replace(reward=self._rewards.start(torch.zeros_like(state.account.weights[:, 0])))
        return state

    def weights_by_asset(self, state: Holdings, action: Tensor | None) -> Tensor:
        held = state.account.weights
        if action is None:
            return held
        target = self._asset_targets(state, action)
        return torch.where(self.trades_now(state)[:, None], target, held) if self._skips_steps else target

    def _asset_targets(self, state: Holdings, action: Tensor) -> Tensor:
        """[N, A] the weights that an action asks for in `state`, whether or not it counts there."""
        return self.targets(action)

    def held(self, state: Holdings) -> Tensor:
        """[N, S] the weights by slot."""
        return state.account.weights

    def tradable(self, state: Holdings) -> Tensor:
        """[N, S] bool."""
        return torch.ones_like(state.account.weights, dtype=torch.bool)

    def room(self, state: Holdings) -> Tensor:
        """[N, 1] the gross exposure that the tradable assets may have together."""
        return torch.ones_like(state.account.weights[:, :1])

    def trades_now(self, state: Holdings) -> Tensor:
        """[N] bool: where the next step's action counts. Elsewhere the weights drift."""
        return state.elapsed % self.rebalance_every == 0

    def start(self, noise: Noise, opening: Any) -> Holdings:
        zero = noise.normals.new_zeros(noise.normals.shape[0])
        weights = zero.new_zeros(zero.shape[0], self.feed.n_assets)
        feed = self.feed.start(noise, opening)
        account = Account(weights, zero.double() + 1)
        return Holdings(zero.long(), feed, account, self._costs.start(weights), self._rewards.start(zero))

    def step(self, state: Holdings, action: Tensor, noise: Noise) -> tuple[Holdings, Outcome]:
        return self.hold(state, self.targets(action), *self.feed.step(state.feed, noise))

    def hold(
        self, state: Holdings, target: Tensor, feed: Any, returns: Tensor, financing: Tensor | None = None
    ) -> tuple[Holdings, Outcome]:
        """Trade to `target` [N, A] and hold it over `returns`, into the row `feed`.

        Where the action does not count, the weights of `state` are held instead. With a fill at the next
        open, they are held until then in any case, and a `target` of just those weights places no order.
        """
        account, overnight, after_fill = state.account, None, returns
        trading = self.trades_now(state) if self._skips_steps else None
        if self.fill == "next_open":
            tolerance = _SAME_WEIGHT * account.weights.abs().clamp(min=1)
            has_orders = ((target - account.weights).abs() > tolerance).any(-1)
            account, overnight, target = self._at_the_open(state, target, feed, returns)
            after_fill = self.feed.current(feed, "rest")
            is_filled = has_orders & ~overnight.ruined
            trading = is_filled if trading is None else trading & is_filled
        if trading is not None:
            target = torch.where(trading[:, None], target, account.weights)

        equity = account.shown_equity()
        trades = target - account.weights
        # The decision row's volume, spread and volatility: those of the next are not known at its open.
        inputs = cost_inputs(self.feed, state.feed, self._costs.requires, equity, self.capital)
        cost_memory, cost, cost_faults = self._costs.step(state.cost, trades, inputs)
        if trading is not None:  # a user's cost may charge even for trades of zero
            cost = torch.where(trading, cost, 0.0)
        if financing is None:
            financing = self._financing(state, feed, target)
        account, growth = settle(account.equity, target, after_fill, cost, financing, self.ends_early)
        if overnight is not None:
            growth, equity = compounded(overnight, growth), state.account.shown_equity()

        turnover = trades.abs().sum(-1)
        pnl = torch.where(growth.ruined, -equity, equity * growth.simple)
        outcome = StepOutcome(growth.log, growth.simple, account.shown_equity(), turnover, cost, pnl)
        reward_memory, reward, reward_faults = self._rewards.step(state.reward, outcome)

        after = Holdings(state.elapsed + 1, feed, account, cost_memory, reward_memory, state.slots)
        truncated = (after.elapsed >= self.episode_length) & ~growth.ruined
        details = Rebalance(turnover, cost, returns, financing)
        return after, Outcome(reward, growth.ruined, truncated, details, (*cost_faults, *reward_faults))

    def _at_the_open(
        self, state: Holdings, target: Tensor, feed: Any, returns: Tensor
    ) -> tuple[Account, Growth, Tensor]:
        """The account at the open of the row `feed`, its growth, and what can be filled there of `target`."""
        return *self._held_over(state.account, self.feed.current(feed, "gap")), target

    def _held_over(self, account: Account, returns: Tensor) -> tuple[Account, Growth]:
        free = torch.zeros_like(returns[:, 0])
        return settle(account.equity, account.weights, returns, free, None, self.ends_early)

    def _financing(self, state: Holdings, feed: Any, weights: Tensor) -> Tensor | None:
        """[N] what `weights` [N, A] earn beside their returns from `state` into the row `feed`, or None."""
        return None

    def with_cash(self, weights: Tensor) -> Tensor:
        """[N, k + 1] from weights [N, k]."""
        weights = torch.cat([weights, 1 - weights.sum(-1, keepdim=True)], 1)
        return torch.clamp(weights, 0, 1) if self._unlevered else weights

    def no_rebalance(self, state: Holdings) -> Rebalance:
        """The details of a start."""
        zero = torch.zeros_like(state.account.weights[:, 0])
        return Rebalance(zero, zero, torch.zeros_like(state.account.weights))

    def ledger_info(self, state: Holdings, details: Rebalance) -> dict[str, Tensor]:
        """The info keys that all of these markets report."""
        return {
            "equity": state.account.shown_equity(),
            "turnover": details.turnover,
            "cost": details.cost,
            "timestamp": self.feed.row(state.feed, state.elapsed),
            "dt": filled(details.cost, self.dt),
        }

    def labels(self) -> dict[str, np.ndarray]:
        return {} if self.data is None else {"timestamp": self.data.timestamps}
