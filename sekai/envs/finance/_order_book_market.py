"""Several traders in one exact book, each on its own clock."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sekai._engine.agents import agent_names
from sekai._parameters.values import highest
from sekai.core import MAResetResult, MAStepResult, MultiAgentEnv
from sekai.dynamics._order_book.competing_traders import (
    MAX_AGENTS,
    TIE_BREAKS,
    checked_intervals,
    checked_jitter,
    refuse_paid_wash_trades,
)
from sekai.dynamics._order_book.market import LimitOrderBook
from sekai.envs.finance._order_book import SessionFront, refuse_options
from sekai.errors import ResetRequired
from sekai.finance._book.rules import SAME_TIME
from sekai.spaces._actions import checked_action
from sekai.spaces._space import numbers_in
from sekai.utils import _checks as check

_SINGLE_ONLY = ("decision_interval", "n_steps", "capacity")


class LimitOrderBookMarket(SessionFront, MultiAgentEnv):
    """Traders "trader_0", "trader_1", ... in one book, each seeing what LimitOrderBook-v0 shows.

    `decision_intervals` is one wait between decisions for all traders, or one for each. Every wait is
    multiplied by a uniform factor within `1 ± jitter`. Traders whose times coincide act in the order of their
    numbers, or in a new random order each time with `tie_break="random"`. The other keywords are those of
    `LimitOrderBookEnv`, less `decision_interval` and `capacity`.
    """

    def __init__(
        self,
        n_agents: int = 2,
        *,
        decision_intervals: float | Sequence[float] | np.ndarray = 1.0,
        jitter: float = 0.0,
        tie_break: str = "name",
        **market: Any,
    ) -> None:
        n_agents = check.count("n_agents", n_agents, at_most=MAX_AGENTS)
        self._intervals = checked_intervals(decision_intervals, n_agents)
        if refused := [name for name in _SINGLE_ONLY if name in market]:
            raise TypeError(f"{refused[0]} belongs to LimitOrderBook-v0, not to LimitOrderBookMarket")
        super().__init__(LimitOrderBook(decision_interval=min(self._intervals), **market))
        self.jitter, self.tie_break = jitter, tie_break
        refuse_paid_wash_trades(self._market, n_agents)
        observed = numbers_in(self._market.observation_space)
        check.elements(
            "n_agents x the size of an observation", n_agents, observed, at_most=check.MAX_AGENT_ELEMENTS
        )

        self._traders = {name: trader for trader, name in enumerate(agent_names(n_agents))}
        self.possible_agents = list(self._traders)
        # Copies, so that each agent's spaces have a seed of their own.
        self.observation_spaces = {a: copy.deepcopy(self._market.observation_space) for a in self._traders}
        self.action_spaces = {a: copy.deepcopy(self._market.action_space) for a in self._traders}
        self._acting: dict[str, int] = {}

    @property
    def n_agents(self) -> int:
        """The number of traders."""
        return len(self._traders)

    @property
    def decision_intervals(self) -> tuple[float, ...]:
        """Each trader's mean wait between decisions."""
        return self._intervals

    @property
    def jitter(self) -> float:
        """The largest fraction by which a wait differs from its mean."""
        return self._jitter

    @jitter.setter
    def jitter(self, value: float) -> None:
        self._jitter = checked_jitter(value, self._intervals, highest(self._market.latency))

    @property
    def tie_break(self) -> str:
        """The order of traders whose times coincide: "name" or "random"."""
        return self._tie_break

    @tie_break.setter
    def tie_break(self, value: str) -> None:
        self._tie_break = check.choice("tie_break", value, TIE_BREAKS)

    @property
    def acting(self) -> list[str]:
        """The traders whose actions the next step takes."""
        return list(self._acting)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> MAResetResult:
        refuse_options(options)
        self._set_rng(seed)
        self.agents, self._acting = [], {}
        session = self._open(self.rng, self.n_agents)
        self.agents, self._acting = list(self._traders), self._traders
        # Each trader's next decision, in its own intervals: whole without jitter, so that no error builds up.
        self._clocks = [0.0] * self.n_agents
        return MAResetResult(
            {agent: session.observe(trader) for agent, trader in self._traders.items()},
            {agent: session.info(trader) for agent, trader in self._traders.items()},
        )

    def step(self, actions: Mapping[str, Any]) -> MAStepResult:
        """Take the actions of `acting`, and run the book to the next decision of any trader.

        The observations are those of the traders who act next, or of all at the end. The rewards, flags and
        infos cover every trader.
        """
        if not self._acting:
            raise ResetRequired
        session, turns = self._opened(), self._turns(actions)
        until = self._schedule()
        rewards = session.step(turns, self.rng, until, until - session.time)
        self._elapsed += 1
        over = not self._acting
        if over:
            self.agents = []
        traders = self._traders
        return MAStepResult(
            {agent: session.observe(trader) for agent, trader in (self._acting or traders).items()},
            dict(zip(traders, rewards, strict=True)),
            dict.fromkeys(traders, over),
            dict.fromkeys(traders, False),
            {agent: session.info(i) | {"acting": agent in self._acting} for agent, i in traders.items()},
        )

    def observe(self, agent: str) -> dict[str, Any]:
        """What that trader sees now, whether or not it is its turn."""
        return self._opened().observe(self._traders[agent])

    def action_mask(self, agent: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """An int8 mask for each part of that trader's action."""
        return self._opened().mask(self._traders[agent])

    def _turns(self, actions: Mapping[str, Any]) -> dict[int, list[int]]:
        """The checked actions by trader, in the order in which they reach the book."""
        if not isinstance(actions, Mapping):
            raise ValueError(f"actions must be a dict by agent, got {actions!r:.80}")
        if actions.keys() != self._acting.keys():
            missing = [agent for agent in self._acting if agent not in actions]
            extra = [agent for agent in actions if agent not in self._acting]
            raise ValueError(f"actions must come from the acting traders: missing {missing}, extra {extra}")
        turns = [
            (trader, checked_action(self.action_spaces[agent], actions[agent]).tolist())
            for agent, trader in self._acting.items()
        ]
        if self._tie_break == "random":
            self.rng.shuffle(turns)
        return dict(turns)

    def _schedule(self) -> float:
        """Move the clocks of those who act, choose who is next, and return the time of that."""
        jitter, end = self._jitter, self._market.session_length
        for trader in self._acting.values():
            self._clocks[trader] += self.rng.uniform(1 - jitter, 1 + jitter) if jitter else 1
        times = [clock * interval for clock, interval in zip(self._clocks, self._intervals, strict=True)]
        first = min(times)
        if first >= end * SAME_TIME:
            self._acting = {}
            return end
        self._acting = {agent: i for agent, i in self._traders.items() if times[i] * SAME_TIME <= first}
        return first

    def _adopt(self, dynamics: Any, changed: str) -> None:
        refuse_paid_wash_trades(dynamics, self.n_agents)
        super()._adopt(dynamics, changed)

    def _shows(self, name: str) -> bool:
        return name not in _SINGLE_ONLY and super()._shows(name)
