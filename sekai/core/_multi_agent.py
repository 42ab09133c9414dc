"""The base class of environments with several agents."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from sekai.core._env import BaseEnv
from sekai.core._results import MAResetResult, MAStepResult


class MultiAgentEnv(BaseEnv, ABC):
    """One environment shared by named agents.

    A subclass sets `possible_agents` and the dicts `observation_spaces` and `action_spaces`, and implements
    `reset` and `step`, which keep `agents` up to date. There is no constructor to call.
    """

    possible_agents: list[str]
    observation_spaces: dict[str, Any]
    action_spaces: dict[str, Any]

    @abstractmethod
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> MAResetResult:
        """Start an episode. An implementation calls `self._set_rng(seed)` before it draws anything."""

    @abstractmethod
    def step(self, actions: Mapping[str, Any]) -> MAStepResult:
        """Take one action for each live agent that was last given an observation."""

    @cached_property
    def agents(self) -> list[str]:
        """The agents whose episode is under way; none before the first reset."""
        return []

    @property
    def num_agents(self) -> int:
        """How many agents are live."""
        return len(self.agents)

    @property
    def max_num_agents(self) -> int:
        """How many agents there can be."""
        return len(self.possible_agents)

    def observation_space(self, agent: str) -> Any:
        """The space of that agent's observations."""
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        """The space of that agent's actions."""
        return self.action_spaces[agent]
