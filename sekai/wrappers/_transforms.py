"""Wrappers that apply a user's function."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces as gym
from torch import Tensor

from sekai.core import ObservationWrapper, RewardWrapper
from sekai.tensor._wrapper import TensorObservationWrapper, TensorRewardWrapper
from sekai.vector import VecEnv, VecObservationWrapper, VecRewardWrapper


class _Applies:
    """Holds a user's function, in any kind of env."""

    func: Callable[[Any], Any]

    def __init__(self, env: Any, func: Callable[[Any], Any]) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        if not callable(func):
            raise ValueError(f"func must be callable, got {func!r:.80}")
        self.func = func


class _TransformsObservations(_Applies):
    observation_space: Any

    def __init__(
        self, env: Any, func: Callable[[Any], Any], new_observation_space: gym.Space | None = None
    ) -> None:
        super().__init__(env, func)
        if new_observation_space is not None:
            self.observation_space = new_observation_space

    def observation(self, obs: Any) -> Any:
        return self.func(obs)


class TransformObservation(_TransformsObservations, ObservationWrapper):
    """Shows `func(observation)`, which lies in `new_observation_space` if that is given."""


class VecTransformObservation(_TransformsObservations, VecObservationWrapper):
    """`func` takes a batch; a final observation reaches it as a batch of one. The space is one sub-env's."""

    def __init__(
        self, venv: VecEnv, func: Callable[[Any], Any], new_observation_space: gym.Space | None = None
    ) -> None:
        super().__init__(venv, func, new_observation_space)


class TensorTransformObservation(_TransformsObservations, TensorObservationWrapper):
    """Shows `func(obs)`, a pure function of any number of envs. The space is one env's."""

    _stored_name = "TransformObservation"


class TransformReward(_Applies, RewardWrapper):
    """Pays `func(reward)`."""

    def reward(self, reward: float) -> float:
        return float(self.func(reward))


class VecTransformReward(_Applies, VecRewardWrapper):
    """Pays `func(rewards)`, from and to an array (n,)."""

    def __init__(self, venv: VecEnv, func: Callable[[Any], Any]) -> None:
        super().__init__(venv, func)

    def reward(self, rewards: np.ndarray) -> np.ndarray:
        return np.asarray(self.func(rewards), dtype=np.float64)


class TensorTransformReward(_Applies, TensorRewardWrapper):
    """Pays `func(reward)`, a pure function from and to a tensor [N]."""

    _stored_name = "TransformReward"

    def reward(self, reward: Tensor) -> Tensor:
        return self.func(reward)
