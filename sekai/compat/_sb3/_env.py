"""One of sekai's vector envs as one of Stable-Baselines3's."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces as gym
from stable_baselines3.common.vec_env import base_vec_env as sb3

from sekai.compat._common._bridge import Bridge
from sekai.compat._common._infos import (
    as_dicts,
    entries_of,
    final_observations,
    own_infos,
    plain_columns,
    reset_infos,
)
from sekai.compat._common._spaces import space_to_gymnasium
from sekai.spaces._parts import parts_of
from sekai.vector import VecEnv
from sekai.vector._infos import Info


class SB3VecEnv(Bridge, sb3.VecEnv):
    """`sekai_env` under Stable-Baselines3's vector API."""

    def __init__(self, vec: VecEnv, render_mode: str | None = None) -> None:
        self._hold(vec, flatten_keys=True, render_mode=render_mode)
        parts = [part for _, part in parts_of(self._observations.space)]
        self._has_discrete_parts = any(isinstance(part, gym.Discrete | gym.MultiDiscrete) for part in parts)
        self._actions: Any = None
        # The sub-envs' attributes as Stable-Baselines3 expects them, which `vec` lacks or means otherwise.
        self._own = {"render_mode", "observation_space", "action_space"}
        if "action_masks" in vars(self):
            self._own.add("action_masks")
        action_space = _zero_based(space_to_gymnasium(vec.action_space))
        super().__init__(vec.num_envs, _zero_based(self._observations.space), action_space)

    def reset(self) -> Any:
        seeds = None if all(seed is None for seed in self._seeds) else self._seeds
        options = [one or None for one in self._options]
        observations, infos = self.sekai_env.reset(seed=seeds, options=options)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = self._dicts(infos)
        if self._recorder:
            self._recorder.record_batch(dict(enumerate(self.reset_infos)), observations, True)
        return _from_zero(self._observations.space, self._observations.batch(observations))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> sb3.VecEnvStepReturn:
        result = self.sekai_env.step(_from_start(self.sekai_env.action_space, self._actions))
        if self._recorder:
            self._recorder.record_step(result)
        done, infos = result.dones, self._dicts(result.infos)
        if np.count_nonzero(done):
            for i, final in final_observations(result.infos, done).items():
                infos[i]["terminal_observation"] = self._shown(final, self._observations.one)
                infos[i]["TimeLimit.truncated"] = not result.terminated[i]
            for i, info in as_dicts(reset_infos(result.infos, done)).items():
                self.reset_infos[i] = info
        observations = self._shown(result.observations, self._observations.batch)
        return observations, np.array(result.rewards, dtype=np.float32), done, infos

    def get_images(self) -> list[np.ndarray | None]:
        return list(self._recorder.frames()) if self._recorder else [None] * self.num_envs

    def close(self) -> None:
        self.sekai_env.close()

    def has_attr(self, attr_name: str) -> bool:
        return attr_name in self._own or self.sekai_env.has_attr(attr_name)

    def get_attr(self, attr_name: str, indices: sb3.VecEnvIndices = None) -> list[Any]:
        if attr_name in self._own:
            return self._chosen([getattr(self, attr_name)] * self.num_envs, indices)
        return self._chosen(self.sekai_env.get_attr(attr_name), indices)

    def set_attr(self, attr_name: str, value: object, indices: sb3.VecEnvIndices = None) -> None:
        values = [value] * self.num_envs if self._is_all(indices) else self.sekai_env.get_attr(attr_name)
        for i in self._get_indices(indices):
            values[i] = value
        self.sekai_env.set_attr(attr_name, values)

    def env_method(
        self, method_name: str, *method_args: Any, indices: sb3.VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of the sub-envs. It runs in all of them, and `indices` chooses among the results."""
        if method_name == "action_masks":
            return self._chosen(self.action_masks(), indices)
        if (method_args or method_kwargs) and not self._is_all(indices):
            raise ValueError(f"{method_name} runs in every sub-env, so its arguments cannot go to only some")
        return self._chosen(self.sekai_env.call(method_name, *method_args, **method_kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type, indices: sb3.VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def _shown(self, observation: Any, copied: Callable[[Any], Any]) -> Any:
        """One observation of a step or a batch, in `observation_space`."""
        flat = self._observations.flat(observation) if self._takes_arrays_as_they_are else copied(observation)
        return _from_zero(self._observations.space, flat) if self._has_discrete_parts else flat

    def _dicts(self, infos: Any) -> list[Info]:
        if self._takes_arrays_as_they_are and (columns := plain_columns(infos)) is not None:
            return list(entries_of(columns, self.num_envs))
        found = as_dicts(own_infos(infos, np.ones(self.num_envs, dtype=bool)))
        return [found.get(i) or {} for i in range(self.num_envs)]

    def _chosen(self, values: Any, indices: sb3.VecEnvIndices) -> list[Any]:
        return [values[i] for i in self._get_indices(indices)]

    def _is_all(self, indices: sb3.VecEnvIndices) -> bool:
        return set(self._get_indices(indices)) == set(range(self.num_envs))


def _zero_based(space: gym.Space) -> gym.Space:
    """Stable-Baselines3 ignores a discrete space's `start`."""
    if isinstance(space, gym.Dict):
        return gym.Dict({key: _zero_based(part) for key, part in space.items()}, sort_keys=False)
    if isinstance(space, gym.Discrete):
        return gym.Discrete(space.n)
    if isinstance(space, gym.MultiDiscrete):
        return gym.MultiDiscrete(space.nvec, space.dtype)
    return space


def _from_zero(space: gym.Space, value: Any) -> Any:
    """An element of `space`, or a batch, in `_zero_based(space)`."""
    if isinstance(space, gym.Dict):
        return {key: _from_zero(part, value[key]) for key, part in space.items()}
    return value - space.start if isinstance(space, gym.Discrete | gym.MultiDiscrete) else value


def _from_start(space: gym.Space, actions: Any) -> Any:
    """A policy's actions in `space`."""
    if isinstance(space, gym.Discrete | gym.MultiDiscrete):
        return actions + space.start
    if isinstance(space, gym.MultiBinary) and np.isin(actions, (0, 1)).all():
        return np.asarray(actions, dtype=space.dtype)  # policies draw these as floats
    return actions
