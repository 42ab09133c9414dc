"""What the markets that hold weights share: an account, and a step in ledger order."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._tensors.portable import as_column, filled
from sekai._tensors.random import Noise
from sekai._tensors.trees import Tree, where_envs
from sekai.dynamics._allocation.setup import AllocationSetup
from sekai.dynamics._base import Outcome
from sekai.finance._account._constraints import WholeShares, within_gross_limit
from sekai.finance._account._cost_inputs import cost_inputs, in_currency
from sekai.finance._account._exits import Bar, exits, is_liquidated
from sekai.finance._account._ledger import Account, Growth, compounded, is_unchanged, pay, settle
from sekai.finance._account._rewards import StepOutcome


class Holdings(NamedTuple):
    """The state of N envs."""

    elapsed: Tensor
    feed: Any
    account: Account
    cost: Tree  # the memory of the cost model
    reward: Tree  # and of the reward
    slots: Any = None  # [N, S] each slot's asset, unless every asset has its own
    order: Tensor | None = None  # of a random universe; see `OwnSlots.update`
    constraints: Tree = None  # their memory
    since_entry: Any = None  # [N, A] with stops, each held asset's simple return since its entry


class Rebalance(NamedTuple):
    """One step's trading."""

    turnover: Tensor  # [N]
    cost: Tensor  # [N] fraction of equity
    returns: Tensor  # [N, A] simple
    financing: Tensor | None = None  # [N] fraction of equity
    stopped: Tensor | None = None  # [N, A] bool, with stops


class Charge(NamedTuple):
    """What one round of trading cost."""

    turnover: Tensor  # [N]
    cost: Tensor  # [N] fraction of equity
    memory: Tree  # of the cost model
    faults: list[Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class Allocation(AllocationSetup):
    """Turn an action into target weights, pay to trade to them, and earn the next row's returns."""

    def targets(self, action: Tensor) -> Tensor:
        """[N, A] the asset weights that an action asks for."""
        raise NotImplementedError

    def carry(self, state: Holdings, changed: str) -> Holdings:
        if changed == "transaction_cost":
            return state._replace(cost=self._costs.start(torch.zeros_like(state.account.weights)))
        if changed == "constraints":
            return state._replace(
                constraints=self._first_constraints(torch.zeros_like(state.account.weights))
            )
        if changed == "reward":
            return state._replace(reward=self._rewards.start(torch.zeros_like(state.account.weights[:, 0])))
        return state

    def weights_by_asset(self, state: Holdings, action: Tensor | None) -> Tensor:
        held = state.account.weights
        if action is None:
            return held
        target = self._asset_targets(state, action)
        if self._constraints:
            target = self._constrained(state, target, state.account, None)[1]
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
        state = Holdings(zero.long(), feed, account, self._costs.start(weights), self._rewards.start(zero))
        since_entry = weights if self._has_stops else None
        return state._replace(constraints=self._first_constraints(weights), since_entry=since_entry)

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
            has_no_orders = is_unchanged(target, account.weights).all(-1, keepdim=True)
            account, overnight, target = self._at_the_open(state, target, feed, returns)
            target = torch.where(has_no_orders, account.weights, target)
            after_fill = self.feed.current(feed, "rest")
            trading = ~overnight.ruined if trading is None else trading & ~overnight.ruined
        after = state._replace(elapsed=state.elapsed + 1, feed=feed)
        faults: list[Tensor] = []
        if self._constraints:
            memory, target, faults = self._constrained(
                state, target, account, None if overnight is None else feed
            )
            memory = memory if trading is None else where_envs(trading, memory, state.constraints)
            after = after._replace(constraints=memory)
        if trading is not None:
            target = torch.where(trading[:, None], target, account.weights)

        trade = self._trade(state, state.cost, account, target - account.weights, trading)
        if financing is None:
            financing = self._financing(state, feed, target)
        if self._watches_bars:
            after, growth, trade, stopped = self._through_the_bar(
                state, after._replace(account=account), target, after_fill, trade, financing
            )
        else:
            account, growth = settle(
                account.equity, target, after_fill, trade.cost, financing, self.ends_early
            )
            after, stopped = after._replace(account=account), None
        if overnight is not None:
            growth = compounded(overnight, growth)

        details = Rebalance(trade.turnover, trade.cost, returns, financing, stopped)
        reward_memory, reward, reward_faults = self._reward(state, after, growth, target, details)
        truncated = (after.elapsed >= self.episode_length) & ~growth.ruined
        outcome = Outcome(reward, growth.ruined, truncated, details, (*faults, *trade.faults, *reward_faults))
        return after._replace(cost=trade.memory, reward=reward_memory), outcome

    def _trade(
        self, state: Holdings, memory: Tree, account: Account, trades: Tensor, trading: Tensor | None
    ) -> Charge:
        """Price `trades` [N, A] of `account`, in the envs that are `trading` [N] or in all."""
        # The decision row's volume, spread and volatility: those of the next are not known at its open.
        inputs = cost_inputs(
            self.feed, state.feed, self._costs.requires, account.shown_equity(), self.capital
        )
        memory, cost, faults = self._costs.step(memory, trades, inputs)
        if trading is not None:  # a user's cost may charge even for trades of zero
            cost = torch.where(trading, cost, 0.0)
        return Charge(trades.abs().sum(-1), cost, memory, faults)

    def _first_constraints(self, zeros: Tensor) -> Tree:
        return tuple(one.start(zeros) for one in self._constraints) or None

    def _constrained(
        self, state: Holdings, target: Tensor, account: Account, opened: Any
    ) -> tuple[Tree, Tensor, list[Tensor]]:
        """(their next memory, the weights, a fault) of the constraints, for `account` at the fill.

        That is at the close of `state`, or else at the open of the row `opened`.
        """
        held, prices, movable = account.weights, self.feed.prices(state.feed), self._tradable_assets(state)
        if opened is not None:
            prices = prices * (1 + self.feed.current(opened, "gap"))
            movable = movable & self.feed.listed(opened)
        inputs = {
            "prices": torch.where(movable, prices.to(held.dtype), 1.0),
            "equity": in_currency(account.shown_equity(), self.capital),
        }
        memories, weights = [], target
        for constraint, memory in zip(self._constraints, state.constraints, strict=True):
            memory, weights = constraint.step(memory, weights, held, inputs)
            if not isinstance(weights, Tensor) or weights.shape != held.shape:
                raise ValueError(
                    f"{type(constraint).__name__}.step must return its memory and weights [N, A]"
                )
            weights = torch.where(movable, weights, target)
            memories.append(memory)
        is_finite = weights.abs() < math.inf
        weights = torch.where(is_finite, weights, held).to(held.dtype)
        weights = weights if getattr(self, "allow_short", True) else weights.clamp(min=0)
        limit = as_column(getattr(self, "max_leverage", 1.0))
        weights = within_gross_limit(weights, held, limit)
        if isinstance(last := self._constraints[-1], WholeShares):  # purchases may have been scaled down
            weights = torch.where(movable, last.step(None, weights, held, inputs)[1].to(held.dtype), weights)
        return tuple(memories), weights, [~is_finite.all(-1)]

    def _through_the_bar(
        self,
        before: Holdings,
        state: Holdings,
        target: Tensor,
        returns: Tensor,
        trade: Charge,
        financing: Tensor | None,
    ) -> tuple[Holdings, Growth, Charge, Tensor | None]:
        """Hold `target` from the fill to the close, under stops and margin, and pay for the exits.

        `state` is on the bar's row, with the account as it was just before `trade`.
        """
        feed, held, since_entry = state.feed, state.account.weights, state.since_entry
        if since_entry is not None:
            if self.fill == "next_open":
                since_entry = _compounded_returns(since_entry, self.feed.current(feed, "gap"))
            since_entry = torch.where(target.sign() == held.sign(), since_entry, 0.0)
        bar = Bar(returns, returns, returns, returns)
        if self._has_bars:
            bar = bar._replace(**{name: self.feed.current(feed, name) for name in ("open", "high", "low")})
        listed = self.feed.listed(feed)  # without a price, there is no exit
        levels = as_column(self.stop_loss), as_column(self.take_profit)
        stopped, until_exit, worst = exits(torch.where(listed, target, 0.0), since_entry, bar, *levels)
        account, growth = settle(state.account.equity, target, until_exit, trade.cost, financing)

        exit_cost = torch.zeros_like(trade.cost)
        if since_entry is not None:
            closes, sales = stopped.any(-1), torch.where(stopped, -account.weights, 0.0)
            last = self._trade(before, trade.memory, account, sales, closes)
            trade, exit_cost = _together(trade, last, closes), last.cost
            account = account._replace(weights=torch.where(stopped, 0.0, account.weights))
            since_entry = torch.where(account.weights != 0, _compounded_returns(since_entry, returns), 0.0)
        if self.maintenance_margin is not None:
            is_lost = is_liquidated(target, torch.where(listed, worst, returns), self.maintenance_margin)
            if self.fill == "next_open":  # it may be lost at the open, before any order is filled
                is_lost = is_lost | is_liquidated(held, 0.0, self.maintenance_margin)
            exit_cost = torch.where(is_lost, 1.0, exit_cost)
        account, paying = pay(account, exit_cost)
        state = state._replace(account=account, since_entry=since_entry)
        return state, compounded(growth, paying), trade, stopped if self._has_stops else None

    def _reward(
        self, before: Holdings, after: Holdings, growth: Growth, weights: Tensor, details: Rebalance
    ) -> tuple[Tree, Tensor, list[Tensor]]:
        equity, returns = before.account.shown_equity(), details.returns
        if self.feed.has_gaps:
            returns = torch.where(self._in_market(before.feed), returns, 0.0)
        outcome = StepOutcome(
            log_return=growth.log,
            simple_return=growth.simple,
            equity=after.account.shown_equity(),
            turnover=details.turnover,
            cost=details.cost,
            pnl=torch.where(growth.ruined, -equity, equity * growth.simple),
            weights=weights,
            asset_returns=returns,
        )
        benchmarks = {
            name: self._benchmark(name, before, after, returns) for name in self._rewards.benchmarks
        }
        return self._rewards.step(before.reward, outcome, benchmarks)

    def _benchmark(self, name: str | None, before: Holdings, after: Holdings, returns: Tensor) -> Tensor:
        """[N] the simple return of an asset, of a series, or for None of equal weights."""
        if name is None:
            members = self._tradable_assets(before).to(returns.dtype)
            return (members * returns).sum(-1) / members.sum(-1).clamp(min=1)
        if name in self._benchmark_assets:
            return returns[:, self._benchmark_assets[name]]
        return self.feed.current(after.feed, f"benchmark {name}")

    def _tradable_assets(self, state: Holdings) -> Tensor:
        """[N, A] bool: `tradable`, by asset."""
        return self.tradable(state)

    def _in_market(self, feed: Any) -> Tensor:
        """[N, A] bool: the assets that can be held, because they are listed or only halted."""
        listed = self.feed.listed(feed)
        return listed | self.feed.current(feed, "halted") if self._has_halts else listed

    def entry_returns(self, state: Holdings) -> Tensor:
        """[N, A] with stops, each position's gain since its entry, as a fraction of the entry price."""
        return state.account.weights.sign() * state.since_entry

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

    def info(self, state: Holdings, details: Rebalance | None) -> dict[str, Any]:
        if details is None:
            returns = torch.zeros_like(state.account.weights)
            zero = torch.zeros_like(returns[:, 0])
            details = Rebalance(zero, zero, returns, stopped=returns > 0 if self._has_stops else None)
        return {
            "equity": state.account.shown_equity(),
            "turnover": details.turnover,
            "cost": details.cost,
            "timestamp": self.feed.row(state.feed, state.elapsed),
            "dt": filled(details.cost, self.dt),
            **self.own_info(state, details),
        }

    def own_info(self, state: Holdings, details: Rebalance) -> dict[str, Any]:
        """The info keys beside those that all of these markets report."""
        raise NotImplementedError


def _compounded_returns(first: Tensor, second: Tensor) -> Tensor:
    return first + second + first * second


def _together(first: Charge, second: Charge, has_second: Tensor) -> Charge:
    """Two rounds of trading in one step. The second took place only in the envs `has_second` [N]."""
    cost = first.cost + second.cost * (1 - first.cost)
    faults = [one | other for one, other in zip(first.faults, second.faults, strict=True)]
    return Charge(
        first.turnover + second.turnover, cost, where_envs(has_second, second.memory, first.memory), faults
    )
