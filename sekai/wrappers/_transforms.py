"""Wrappers that apply a user's function."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sekai.core import ObservationWrapper, RewardWrapper
from sekai.vector import VecObservationWrapper, VecRewardWrapper


class Applies:
    """Holds a user's function, in any kind of env."""

    observation_space: Any
    func: Callable[[Any], Any]

    def _take(self, func: Callable[[Any], Any], observation_space: Any = None) -> None:
        if not callable(func):
            raise ValueError(f"func must be callable, got {func!r:.80}")
        self.func = func
        if observation_space is not None:
            self.observation_space = observation_space


class TransformObservation(Applies, ObservationWrapper):
    """Shows `func(observation)`, which lies in `new_observation_space` if that is given."""

    def __init__(self, env: Any, func: Callable[[Any], Any], new_observation_space: Any = None) -> None:
        super().__init__(env)
        self._take(func, new_observation_space)

    def observation(self, obs: Any) -> Any:
        return self.func(obs)


class VecTransformObservation(Applies, VecObservationWrapper):
    """`func` takes a batch; a final observation reaches it as a batch of one. The space is one sub-env's."""

    def __init__(self, venv: Any, func: Callable[[Any], Any], new_observation_space: Any = None) -> None:
        super().__init__(venv)
        self._take(func, new_observation_space)

    def observation(self, obs: Any) -> Any:
        return self.func(obs)


class TransformReward(Applies, RewardWrapper):
    """Pays `func(reward)`."""

    def __init__(self, env: Any, func: Callable[[float], float]) -> None:
        super().__init__(env)
        self._take(func)

    def reward(self, reward: float) -> float:
        return float(self.func(reward))


class VecTransformReward(Applies, VecRewardWrapper):
    """Pays `func(rewards)`, from and to an array (n,)."""

    def __init__(self, venv: Any, func: Callable[[Any], Any]) -> None:
        super().__init__(venv)
        self._take(func)

    def reward(self, rewards: Any) -> Any:
        return np.asarray(self.func(rewards), dtype=np.float64)
