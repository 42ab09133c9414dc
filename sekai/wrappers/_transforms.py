"""Wrappers that apply a user's function."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces as gym
from torch import Tensor

from sekai._tensors.trees import Tree
from sekai.core import Env, ObservationWrapper, RewardWrapper
from sekai.tensor._env import TensorEnv
from sekai.tensor._wrapper import TensorObservationWrapper, TensorRewardWrapper
from sekai.vector import VecEnv, VecObservationWrapper, VecRewardWrapper


class _Applies:
    """Holds a user's function, in any kind of env."""

    observation_space: Any
    func: Callable[[Any], Any]

    def _take(self, func: Callable[[Any], Any], observation_space: gym.Space | None = None) -> None:
        if not callable(func):
            raise ValueError(f"func must be callable, got {func!r:.80}")
        self.func = func
        if observation_space is not None:
            self.observation_space = observation_space


class TransformObservation(_Applies, ObservationWrapper):
    """Shows `func(observation)`, which lies in `new_observation_space` if that is given."""

    def __init__(
        self, env: Env, func: Callable[[Any], Any], new_observation_space: gym.Space | None = None
    ) -> None:
        super().__init__(env)
        self._take(func, new_observation_space)

    def observation(self, obs: Any) -> Any:
        return self.func(obs)


class VecTransformObservation(_Applies, VecObservationWrapper):
    """`func` takes a batch; a final observation reaches it as a batch of one. The space is one sub-env's."""

    def __init__(
        self, venv: VecEnv, func: Callable[[Any], Any], new_observation_space: gym.Space | None = None
    ) -> None:
        super().__init__(venv)
        self._take(func, new_observation_space)

    def observation(self, obs: Any) -> Any:
        return self.func(obs)


class TensorTransformObservation(_Applies, TensorObservationWrapper):
    """Shows `func(obs)`, a pure function of any number of envs. The space is one env's."""

    _stored_name = "TransformObservation"

    def __init__(
        self, env: TensorEnv, func: Callable[[Tree], Tree], new_observation_space: gym.Space | None = None
    ) -> None:
        super().__init__(env)
        self._take(func, new_observation_space)

    def observation(self, obs: Tree) -> Tree:
        return self.func(obs)


class TransformReward(_Applies, RewardWrapper):
    """Pays `func(reward)`."""

    def __init__(self, env: Env, func: Callable[[float], float]) -> None:
        super().__init__(env)
        self._take(func)

    def reward(self, reward: float) -> float:
        return float(self.func(reward))


class VecTransformReward(_Applies, VecRewardWrapper):
    """Pays `func(rewards)`, from and to an array (n,)."""

    def __init__(self, venv: VecEnv, func: Callable[[Any], Any]) -> None:
        super().__init__(venv)
        self._take(func)

    def reward(self, rewards: np.ndarray) -> np.ndarray:
        return np.asarray(self.func(rewards), dtype=np.float64)


class TensorTransformReward(_Applies, TensorRewardWrapper):
    """Pays `func(reward)`, a pure function from and to a tensor [N]."""

    _stored_name = "TransformReward"

    def __init__(self, env: TensorEnv, func: Callable[[Tensor], Tensor]) -> None:
        super().__init__(env)
        self._take(func)

    def reward(self, reward: Tensor) -> Tensor:
        return self.func(reward)
