"""Wrappers that rescale by running statistics."""

from collections.abc import Mapping
from typing import Any

import torch

from sekai._layers.normalization import ScaleObservation, ScaleReward
from sekai._layers.statistics import HoldsObservationStatistics, HoldsReturnStatistics, HoldsStatistics
from sekai.wrappers._layered import CPU, LayeredVecWrapper, LayeredWrapper


class _Saves(HoldsStatistics):
    def state_dict(self) -> dict[str, Any]:
        """A copy of the statistics and of `update_running_mean`."""
        return self.statistics()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what the normaliser of any kind of env saved."""
        self.load_statistics(state)


class NormalizeObservation(HoldsObservationStatistics, _Saves, LayeredWrapper):
    """Updates running statistics with each observation, standardises it, and limits it to ±`clip`.

    Every Box has its own statistics, and other parts pass through. A MaskedBox has one set for its occupied
    slots, and its padding is exactly zero. An integer Box becomes float32.
    """

    def __init__(self, env: Any, epsilon: float = 1e-8, *, clip: float | None = None) -> None:
        super().__init__(env)
        self._use(self._storing(ScaleObservation(env.observation_space, epsilon, clip, torch.float64), CPU))


class VecNormalizeObservation(HoldsObservationStatistics, _Saves, LayeredVecWrapper):
    """`NormalizeObservation` with one set of statistics for all sub-envs. A final observation counts once."""

    def __init__(self, venv: Any, epsilon: float = 1e-8, *, clip: float | None = None) -> None:
        super().__init__(venv)
        self._use(self._storing(ScaleObservation(venv.observation_space, epsilon, clip, torch.float64), CPU))


class NormalizeReward(HoldsReturnStatistics, _Saves, LayeredWrapper):
    """Divides rewards by the running deviation of the return discounted by `gamma`, without centring."""

    def __init__(self, env: Any, gamma: float = 0.99, epsilon: float = 1e-8) -> None:
        super().__init__(env)
        self._use(self._storing(ScaleReward(gamma, epsilon, torch.float64), CPU))


class VecNormalizeReward(HoldsReturnStatistics, _Saves, LayeredVecWrapper):
    """`NormalizeReward` with one set of statistics for all sub-envs."""

    def __init__(self, venv: Any, gamma: float = 0.99, epsilon: float = 1e-8) -> None:
        super().__init__(venv)
        self._use(self._storing(ScaleReward(gamma, epsilon, torch.float64), CPU))
