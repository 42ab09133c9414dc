"""One of sekai's envs as one of Gymnasium's."""

import copy
from typing import Any

import gymnasium

from sekai.compat._common._bridge import Bridge
from sekai.compat._common._rendering import book_of
from sekai.compat._common._spaces import space_to_gymnasium
from sekai.core import Env
from sekai.core._env import owns
from sekai.utils import _checks


class GymnasiumEnv(Bridge, gymnasium.Env[Any, Any]):
    """`sekai_env` under Gymnasium's API. `get_wrapper_attr` reaches its attributes, through its wrappers."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, env: Env, *, flatten_keys: bool = False, render_mode: str | None = None) -> None:
        self._hold(env, flatten_keys, render_mode)
        self.metadata = {**env.metadata, **self.metadata}
        self.observation_space = self._observations.space
        self.action_space = space_to_gymnasium(env.action_space)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        seed = None if seed is None else _checks.seed(seed)
        observation, info = self.sekai_env.reset(seed=seed, options=options)
        super().reset(seed=seed)
        if self._recorder:
            self._recorder.record(0, info, book_of(observation), first=True)
        return self._observations.one(observation), copy.deepcopy(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.sekai_env.step(action)
        if self._recorder:
            self._recorder.record(0, info, book_of(observation), first=False)
        observation = self._observations.one(observation)
        return observation, float(reward), bool(terminated), bool(truncated), copy.deepcopy(info)

    def render(self) -> Any:
        """The episode so far as uint8 `(H, W, 3)`, or None without a `render_mode`."""
        return self._recorder.frames()[0] if self._recorder else None

    def close(self) -> None:
        self.sekai_env.close()

    def has_wrapper_attr(self, name: str) -> bool:
        return owns(self, name) or self.sekai_env.has_attr(name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name) if owns(self, name) else self.sekai_env.get_attr(name)

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        if (owns(self, name) and name not in self._passed_on) or not self.sekai_env.has_attr(name):
            return super().set_wrapper_attr(name, value, force=force)
        self.sekai_env.set_attr(name, value)
        return True
