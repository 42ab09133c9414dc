"""The base classes of environments with one agent and with several."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from sekai.core._results import MAResetResult, MAStepResult, ResetResult, StepResult
from sekai.core._spec import EnvSpec
from sekai.utils import _checks


def owns(layer: object, name: str) -> bool:
    """Like `hasattr`, but runs no property, since one may need an episode to be under way."""
    return hasattr(type(layer), name) or hasattr(layer, name)


def attribute_of(env: Any, name: str, default: Any) -> Any:
    """`env.get_attr(name)`, or `default` if there is none. A vector env gives its first sub-env's."""
    if not env.has_attr(name):
        return default
    return env.get_attr(name)[0] if env._kind == "vec" else env.get_attr(name)


class AnyEnv:
    """What all kinds of env share: a spec, attributes by name and a way to close."""

    spec: EnvSpec | None = None
    metadata: dict[str, Any] = {}

    @property
    def unwrapped(self) -> Any:
        """The env inside all wrappers."""
        return self

    def has_attr(self, name: str) -> bool:
        """Whether this env, or one that it wraps, has the attribute."""
        return owns(self, name)

    def get_attr(self, name: str) -> Any:
        """The attribute of the outermost layer that has it."""
        return getattr(self, name)

    def set_attr(self, name: str, value: object) -> None:
        """Set the attribute on the outermost layer that has it.

        A name that none has goes to this layer, unless that is a market or a built-in wrapper of one.
        """
        setattr(self, name, value)

    def _action_in_order(self, action: Any, num_envs: int | None) -> Any:
        """An action for `num_envs` envs, or for one if None, by position even if it was given by name."""
        return action

    def close(self) -> None:
        """Release whatever the env holds."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class BaseEnv(AnyEnv):
    """An env that draws from a generator, whatever its number of agents."""

    @cached_property
    def rng(self) -> np.random.Generator:
        """The env's source of randomness; it starts from fresh entropy until a seed is given."""
        return np.random.default_rng()

    def _set_rng(self, seed: int | None) -> None:
        """Make `rng` a new `default_rng(seed)`. With None, the current generator carries on."""
        if seed is not None:
            self.rng = np.random.default_rng(_checks.seed(seed))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}{'' if self.spec is None else ' ' + self.spec.id}>"


class Env(BaseEnv, ABC):
    """One environment.

    A subclass sets `observation_space` and `action_space` and implements `reset` and `step`. There is no
    constructor to call.
    """

    observation_space: Any
    action_space: Any
    _kind = "single"

    @abstractmethod
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        """Start an episode. An implementation calls `self._set_rng(seed)` before it draws anything."""

    @abstractmethod
    def step(self, action: Any) -> StepResult:
        """Take one action."""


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
