"""Environments that change another environment."""

from abc import abstractmethod
from typing import Any

import numpy as np

from sekai.core._assignments import LooksInside
from sekai.core._env import Env
from sekai.core._kinds import require_kind
from sekai.core._results import ResetResult, StepResult


class FromInner:
    """An attribute that reads through to the wrapped env until the wrapper assigns its own."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        return self if wrapper is None else getattr(getattr(wrapper, wrapper._held_as), self._name)


class WrapsEnv(LooksInside):
    """What a wrapper of any kind passes on to the env inside."""

    observation_space: Any = FromInner()
    action_space: Any = FromInner()
    spec: Any = FromInner()
    metadata: Any = FromInner()

    @property
    def unwrapped(self) -> Any:
        return self._inner_env().unwrapped

    def _action_in_order(self, action: Any, num_envs: int | None) -> Any:
        env = self._inner_env()
        has_same_entries = self.action_space.shape == env.action_space.shape
        return env._action_in_order(action, num_envs) if has_same_entries else action

    def close(self) -> None:
        self._inner_env().close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}{self._inner_env()!r}>"


class Wrapper(WrapsEnv, Env):
    """An env around `env`, whose spaces, `spec`, `metadata` and `rng` it passes on.

    Other attributes are not forwarded: reach them with `get_attr`, `set_attr` or `unwrapped`. On the
    built-in wrappers, an assignment goes to the env inside that has the name.
    """

    env: Env

    def __init__(self, env: Env) -> None:
        require_kind(self, env, "single")
        self.env = env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> StepResult:
        return self.env.step(action)

    @property
    def rng(self) -> np.random.Generator:
        """The wrapped env's generator."""
        return self.env.rng

    @rng.setter
    def rng(self, rng: np.random.Generator) -> None:
        self.env.rng = rng


class ObservationWrapper(Wrapper):
    """Passes every observation through `observation`. Set `observation_space` if that changes it."""

    @abstractmethod
    def observation(self, obs: Any) -> Any:
        """What the agent sees in place of `obs`."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        obs, info = self.env.reset(seed=seed, options=options)
        return ResetResult(self.observation(obs), info)

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return StepResult(self.observation(obs), reward, terminated, truncated, info)


class ActionWrapper(Wrapper):
    """Passes every action through `action`. Set `action_space` if that changes it."""

    @abstractmethod
    def action(self, action: Any) -> Any:
        """The wrapped env's action for the agent's `action`."""

    def reverse_action(self, action: Any) -> Any:
        """The inverse of `action`, for a subclass that has one."""
        raise NotImplementedError(f"{type(self).__name__} does not define reverse_action")

    def step(self, action: Any) -> StepResult:
        return self.env.step(self.action(action))


class RewardWrapper(Wrapper):
    """Passes every reward through `reward`."""

    @abstractmethod
    def reward(self, reward: float) -> float:
        """What the agent gets in place of `reward`."""

    def step(self, action: Any) -> StepResult:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return StepResult(obs, self.reward(reward), terminated, truncated, info)
