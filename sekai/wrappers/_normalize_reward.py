"""Rewards divided by the running deviation of the return."""

import math
from typing import Any

import torch
from torch import Tensor

from sekai._engine.layer import Layer
from sekai._engine.state import Frame
from sekai.tensor._statistics import Statistics
from sekai.utils import _checks as check
from sekai.utils._moments import RunningMeanStd, deviation, merged, moments_of
from sekai.vector import VecEnv
from sekai.wrappers._layered import LayeredVecWrapper, LayeredWrapper, Setting, layer_dtype
from sekai.wrappers._statistics import HoldsStatistics, NumpyNormalizer, TensorNormalizer


class ScaleReward(Layer):
    """Divides rewards by the deviation of the discounted return, which is each env's state."""

    reads_reward = True
    varying = ("gamma", "epsilon")

    def __init__(self, gamma: float, epsilon: float, dtype: torch.dtype) -> None:
        self.gamma = check.real("gamma", gamma, at_least=0, at_most=1)
        self.epsilon, self._dtype = check.real("epsilon", epsilon, above=0), dtype

    def start(self, shared: Statistics, frame: Frame, counted: Tensor) -> tuple[Tensor, Statistics, Frame]:
        return torch.zeros_like(counted, dtype=self._dtype), shared, frame

    def step(
        self, own: Tensor, shared: Statistics, frame: Frame, counted: Tensor
    ) -> tuple[Tensor, Statistics, Frame]:
        reward = frame.reward.detach()
        finite = reward.abs() < math.inf
        returns = self.gamma * own + torch.where(finite, reward, 0.0)
        moments = merged(shared.moments[0], moments_of(returns, counted & finite & shared.learning))
        scaled = frame.reward / deviation(moments, self.epsilon, reward)
        return returns, Statistics((moments,), shared.learning), frame._replace(reward=scaled)


class HoldsReturnStatistics(HoldsStatistics):
    """What the reward normalisers of all kinds of env share."""

    _statistics_name = "return_rms"
    gamma = Setting()

    def __init__(self, env: Any, gamma: float = 0.99, epsilon: float = 1e-8) -> None:
        super().__init__(env)
        self._add_with_statistics(ScaleReward(gamma, epsilon, layer_dtype(env)), {(): ()})

    @property
    def return_rms(self) -> RunningMeanStd:
        """Of the discounted return."""
        return self._store.holders

    @return_rms.setter
    def return_rms(self, holder: RunningMeanStd) -> None:
        self._replace_holders(holder)


class NormalizeReward(HoldsReturnStatistics, NumpyNormalizer, LayeredWrapper):
    """Divides rewards by the running deviation of the return discounted by `gamma`, without centring."""


class VecNormalizeReward(HoldsReturnStatistics, NumpyNormalizer, LayeredVecWrapper):
    """`NormalizeReward` with one set of statistics for all sub-envs."""

    def __init__(self, venv: VecEnv, gamma: float = 0.99, epsilon: float = 1e-8) -> None:
        super().__init__(venv, gamma, epsilon)


class TensorNormalizeReward(HoldsReturnStatistics, TensorNormalizer):
    """Divides rewards by the running deviation of the return discounted by `gamma`, without centring."""
