"""One account that goes through a history row by row, and keeps a record."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sekai._engine.backends import Backend
from sekai._engine.layer import Layer
from sekai._engine.state import EnvState, Frame
from sekai._tensors.trees import Tree
from sekai.baselines._baseline import Baseline, takes_actions_of
from sekai.compat._policies import Policy
from sekai.dynamics import Outcome
from sekai.evaluation._backtest_result import LEDGER, Backtest
from sekai.evaluation._inside import frozen, observation_normalisers
from sekai.evaluation._policies import acting, as_kernel
from sekai.evaluation._rounds import as_shown
from sekai.evaluation._whole_history import History, asset_names
from sekai.finance._metric_arithmetic import checked_periods
from sekai.finance._record_performance import cash_rate_of
from sekai.plots._results import WEIGHT_PREFIX
from sekai.tensor._env import runner_of
from sekai.utils import _checks as check
from sekai.utils._warnings import warn

Wrappers = Iterable[Callable[[Any], Any]]
_FROM_INFO = ("equity", "turnover", "cost", "cash_rate")


class HistoryPass:
    """It starts in cash on the first decision row of `history`. `rows` counts the steps taken.

    The env's `data` ends at the present row. `policy` is the one that will trade, if that is known yet.
    """

    def __init__(
        self, history: History, wrappers: Wrappers = (), seed: int = 0, policy: object = None
    ) -> None:
        self.history, self.env = history, _wrapped(history.env, wrappers, isinstance(policy, Baseline))
        self.rows, self.is_over, self.wiped_out = 0, False, False
        history.env.unwrapped._known_rows = history.first + 1
        self.runner = runner = runner_of(self.env)
        if getattr(runner.market, "universe", None) == "random":
            seed = 0  # so that all accounts of a study hold the same assets
        with frozen(self.env):
            self.observation = self.env.reset(seed, {"start": history.first})["observation"]
        self._first_equity, held = _first_equity(runner.market, runner.market_info()), self.weights()
        self._steps = np.zeros((history.steps, len(_FROM_INFO)))  # what each step's info said
        self._weights = np.zeros((history.steps + 1, 0 if held is None else held.shape[1]))
        self._before: EnvState | None = None  # the state one row earlier
        self._weigher = functools.lru_cache(1)(_weigher)  # a policy may set a parameter of its env

    def play(self, policy: object, rows: int, tick: Callable[[], Any] = lambda: None) -> None:
        """Take up to `rows` decisions of `policy`. `tick` is called after each."""
        with self.acting(policy) as act:
            self.advance(policy, act, rows, tick)

    @contextlib.contextmanager
    def acting(self, policy: object) -> Iterator[Policy]:
        """`policy` with one memory throughout. Meanwhile no normaliser learns from the rows."""
        with frozen(self.env), acting(policy, self.env) as act:
            yield act

    def advance(self, policy: object, act: Policy, rows: int, tick: Callable[[], Any] = lambda: None) -> None:
        """`play` inside `acting`, which gave `act`."""
        if not isinstance(policy, Baseline) and any(
            moments.count < 1 for one in observation_normalisers(self.env) for moments in one._store.each()
        ):
            warn(
                "the NormalizeObservation in wrappers has no statistics, and learns none here; load those of "
                "training into it or, in walk_forward, have train return (policy, env.statistics())"
            )
        # Any other policy may keep a memory, and so sees every row.
        every = getattr(self.runner.market, "rebalance_every", 1) if isinstance(policy, Baseline) else 1
        act, action = as_kernel(policy, self.env) or act, None
        for _ in range(rows):
            if self.is_over:
                return
            if action is None or self.rows % every == 0:
                action = self.decision(act)
            self._take(action)
            tick()

    def decision(self, act: Policy) -> Tensor:
        """The checked action [1, ...] on the present row."""
        try:
            action = self.runner.actions.read(self.env._action_in_order(act(self.env, self.observation), 1))
        except Exception as error:  # the market may have been chosen for the data, unknown to the user
            error.add_note(f"The policy was acting in {self.history.market}; market= chooses another.")
            raise
        self.runner.actions.refuse_invalid(action)
        return action

    def weights(self, action: Tensor | None = None) -> Tensor | None:
        """[1, A] the weights that the agent's `action` would trade to, or without one those that are held."""
        market, state = self.runner.current()
        asked = None if action is None else self.runner.backend.stack.market_action(self.runner.state, action)
        return market.weights_by_asset(state, asked)

    def look_again(self, market: Any = None) -> None:
        """Pass the present row through the wrappers anew, after new statistics or with the state `market`."""
        runner, state = self.runner, self.runner.running_state()
        market, stack = state.market if market is None else market, runner.backend.stack
        counted = runner.backend.everyone
        if self._before is None:
            state, frame = stack.begun_in(state, market, counted)
        else:
            stack = copy.copy(stack)
            pairs = zip(stack.layers, state.wrappers.values(), strict=True)
            stack.layers = tuple(_Settled(layer, own) if layer.reads_info else layer for layer, own in pairs)
            nothing = Outcome(torch.zeros_like(counted, dtype=stack.dtype), ~counted, ~counted)
            state, frame = stack.advanced_to(
                self._before._replace(shared=state.shared), market, nothing, counted
            )
        runner.commit(state)
        self.observation = as_shown(stack.copied(frame).observation, self.env)

    def require_not_cut_short(self) -> None:
        """Raise if something other than ruin has ended the episode before the last row."""
        if self.is_over and not self.wiped_out and self.rows < self.history.steps:
            raise ValueError(
                f"the episode ended after {self.rows} of {self.history.steps} rows; leave any TimeLimit out "
                "of wrappers"
            )

    def result(self, periods_per_year: float | None = None, risk_free: float | None = None) -> Backtest:
        """The record so far. Both arguments are as `backtest` takes them."""
        windows, weights = self.history.windows, self._weights[: self.rows + 1]
        if (held := self.weights()) is not None:
            weights[-1] = held.cpu().numpy()
        equity, turnover, cost, cash_rates = self._steps[: self.rows].T
        equity = np.append(1.0, (equity / self._first_equity).clip(min=0))  # debt is the loss of everything
        returns = np.append(0.0, equity[1:] / equity[:-1] - 1)
        table = np.column_stack([equity, returns, np.append(turnover, 0.0), np.append(cost, 0.0), weights])
        own_periods = self._own_periods()
        periods = periods_per_year or checked_periods(own_periods)
        rates: Any = risk_free
        if risk_free is None:
            rate = cash_rate_of(self.env)
            # Interest accrues by the market's own clock, whatever length of year the summary is to assume.
            rates = (cash_rates if rate is None else rate) * (periods / own_periods)
        calendar, first = windows._calendar, self.history.first
        times = calendar.timestamps[first : first + len(table)]
        index = pd.Index(times, name="date" if calendar.is_datetime else "step")
        columns = [WEIGHT_PREFIX + asset for asset in asset_names(windows, weights.shape[1])]
        frame = pd.DataFrame(table, index, [*LEDGER, *columns], copy=False)
        return Backtest(frame, periods, self.wiped_out, market=self.history.market, risk_free=rates)

    def _take(self, action: Tensor) -> None:
        runner, row = self.runner, self.rows
        before = runner.state
        if self._weights.size:
            self._weights[row] = self._weigher(runner.backend)(before, action).numpy(force=True)
        frame, _ = runner.step((action,))
        self._steps[row] = [frame.info[key].item() if key in frame.info else math.nan for key in _FROM_INFO]
        self.rows, self._before, self.wiped_out = row + 1, before, bool(self._steps[row, 0] <= 0)
        self.is_over = self.wiped_out or bool(frame.done)
        self.observation = as_shown(frame.observation, self.env)
        self.history.env.unwrapped._known_rows += 1

    def _own_periods(self) -> float:
        """Rows in a year, by the market's clock."""
        periods = self.history.windows._calendar.periods_per_year or 252
        dt = self.runner.market_info().get("dt")
        return periods if dt is None or math.isclose(dt.item() * periods, 1) else 1 / dt.item()


def _weigher(backend: Backend) -> Callable[[EnvState, Tensor], Tensor]:
    """A quick function from a state and the agent's action to the weights [1, A] that it trades to."""
    stack = backend.stack

    def weigh(state: EnvState, action: Tensor) -> Tensor | None:
        return stack.market_in(state).weights_by_asset(state.market, stack.market_action(state, action))

    return backend.reading(weigh)


class _Settled(Layer):
    """A layer whose memory `own` already holds the last step's reward and info, which cannot be had again."""

    def __init__(self, layer: Layer, own: Tree) -> None:
        self._own, self.view = own, layer.view  # type: ignore[method-assign]

    def step(self, own: Tree, shared: Tree, frame: Frame, counted: Tensor) -> tuple[Tree, Tree, Frame]:
        return self._own, shared, frame


def _wrapped(env: Any, wrappers: Wrappers, for_a_baseline: bool) -> Any:
    """`env` under `wrappers`. A baseline skips those that take other actions than the market's."""
    market = env.unwrapped.dynamics
    for wrap in wrappers:
        outer = wrap(env)
        if not for_a_baseline or takes_actions_of(market, outer.action_space):
            env = outer
        elif outer.action_space.shape != market.action_space.shape or not market.action_space.shape:
            break  # the wrappers around this one are written for its kind of action
    return env


def _first_equity(market: Any, info: dict[str, Any]) -> float:
    name = type(market).__name__
    if "equity" not in info:
        raise ValueError(f'backtest follows info["equity"], but the info of {name} has only {list(info)}')
    return check.real(f"the first equity of {name}", info["equity"].item(), above=0, at_most=None)
