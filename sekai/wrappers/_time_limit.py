"""A cap on the length of episodes."""

from typing import Any

from sekai.core import Env, ResetResult, StepResult, Wrapper
from sekai.errors import ResetRequired
from sekai.utils import _checks


class TimeLimit(Wrapper):
    """Truncates an episode at its `max_episode_steps`-th step, unless that step terminates it."""

    def __init__(self, env: Env, max_episode_steps: int) -> None:
        super().__init__(env)
        self.max_episode_steps = max_episode_steps
        self.elapsed_steps = 0
        self._running = False

    @property
    def max_episode_steps(self) -> int:
        """The limit. A new one applies to the running episode too."""
        return self._limit

    @max_episode_steps.setter
    def max_episode_steps(self, limit: int) -> None:
        self._limit = _checks.count("max_episode_steps", limit)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> ResetResult:
        result = self.env.reset(seed=seed, options=options)
        self.elapsed_steps, self._running = 0, True
        return result

    def step(self, action: Any) -> StepResult:
        if not self._running:
            raise ResetRequired
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.elapsed_steps += 1
        if self.elapsed_steps >= self._limit and not terminated:
            truncated = True
        self._running = not (terminated or truncated)
        return StepResult(obs, reward, terminated, truncated, info)
