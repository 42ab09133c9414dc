"""One of sekai's envs as one of Gymnasium's."""

import copy
from typing import Any

import gymnasium
import numpy as np

from sekai.compat._common._parameters import PassesParameters
from sekai.compat._common._rendering import Recorder, book_of
from sekai.compat._common._spaces import Observations, flat_mask, space_to_gymnasium
from sekai.core import Env
from sekai.core._env import owns
from sekai.utils import _checks


def checked_render_mode(render_mode: Any) -> str | None:
    """`render_mode`, if the bridges can draw in it."""
    if render_mode not in (None, "rgb_array"):
        raise ValueError(f"render_mode must be None or 'rgb_array', got {render_mode!r:.80}")
    return render_mode


class GymnasiumEnv(PassesParameters, gymnasium.Env[Any, Any]):
    """`sekai_env` under Gymnasium's API. `get_wrapper_attr` reaches its attributes, through its wrappers."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, env: Env, *, flatten_keys: bool = False, render_mode: str | None = None) -> None:
        self.render_mode = checked_render_mode(render_mode)
        self.sekai_env = env
        self._recorder = Recorder(env, 1) if render_mode else None
        self.metadata = {**env.metadata, **self.metadata}
        self._observations = Observations(env.observation_space, flatten_keys)
        self.observation_space = self._observations.space
        self.action_space = space_to_gymnasium(env.action_space)
        # Maskable algorithms take the mere presence of this name to mean that there is a mask.
        if env.has_attr("action_mask"):
            self.action_masks = self._action_masks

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

    def _action_masks(self) -> np.ndarray:
        """Which actions are allowed now, as one flat bool array."""
        return flat_mask(self.sekai_env)
