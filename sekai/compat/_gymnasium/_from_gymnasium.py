"""One of Gymnasium's envs as one of sekai's."""

from typing import Any

import gymnasium
import numpy as np

from sekai.compat._common._spaces import sampling_mask, space_from_gymnasium
from sekai.core import Env, ResetResult, StepResult
from sekai.core._env import owns
from sekai.errors import ResetRequired
from sekai.utils import _checks


def from_gymnasium(env: gymnasium.Env[Any, Any]) -> Env:
    """A sekai `Env` that runs `env`. An `action_masks` or `action_mask` method becomes `action_mask`."""
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"from_gymnasium takes a single gymnasium.Env, got {type(env).__name__}")
    return FromGymnasium(env)


class FromGymnasium(Env):
    """`gymnasium_env` under sekai's API. `get_attr` reaches its attributes, through its wrappers."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.gymnasium_env = env
        self.observation_space = space_from_gymnasium(env.observation_space)
        self.action_space = space_from_gymnasium(env.action_space)
        self.metadata = dict(env.metadata)
        self._running = False
        for name in ("action_mask", "action_masks"):
            if env.has_wrapper_attr(name) and callable(env.get_wrapper_attr(name)):
                self._mask_method, self.action_mask = name, self._action_mask

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        result = self.gymnasium_env.reset(seed=None if seed is None else _checks.seed(seed), options=options)
        self._running = True
        return ResetResult(*result)

    def step(self, action: Any) -> StepResult:
        if not self._running:
            raise ResetRequired
        observation, reward, terminated, truncated, info = self.gymnasium_env.step(action)
        self._running = not (terminated or truncated)
        return StepResult(observation, float(reward), bool(terminated), bool(truncated), info)

    def close(self) -> None:
        self.gymnasium_env.close()

    @property
    def rng(self) -> np.random.Generator:
        """The Gymnasium env's `np_random`."""
        return self.gymnasium_env.np_random

    @rng.setter
    def rng(self, rng: np.random.Generator) -> None:
        self.gymnasium_env.np_random = rng

    def has_attr(self, name: str) -> bool:
        return owns(self, name) or self._is_inner(name)

    def get_attr(self, name: str) -> Any:
        return self.gymnasium_env.get_wrapper_attr(name) if self._is_inner(name) else getattr(self, name)

    def set_attr(self, name: str, value: object) -> None:
        if self._is_inner(name):
            self.gymnasium_env.set_wrapper_attr(name, value)
        else:
            setattr(self, name, value)

    def _is_inner(self, name: str) -> bool:
        # An `action_mask` that is data, not a method, must not pass for sekai's.
        return name != "action_mask" and not owns(self, name) and self.gymnasium_env.has_wrapper_attr(name)

    def _action_mask(self) -> Any:
        """int8 in the form that the action space samples with: 1 where an action is allowed."""
        return sampling_mask(self.action_space, self.gymnasium_env.get_wrapper_attr(self._mask_method)())
