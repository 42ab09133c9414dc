"""Batches of environments on one device, with tensors in and TensorDicts out."""

from sekai.tensor._env import TensorEnv
from sekai.tensor._lifted import from_numpy
from sekai.tensor._market import DynamicsTensorEnv
from sekai.tensor._wrapper import ActionWrapper, MaskWrapper, ObservationWrapper, RewardWrapper, Wrapper
from sekai.tensor._wrappers import (
    ActionMaskObservation,
    FlattenObservation,
    FrameStackObservation,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    TimeAwareObservation,
    TimeLimit,
)

__all__ = [
    "ActionMaskObservation",
    "ActionWrapper",
    "DynamicsTensorEnv",
    "FlattenObservation",
    "FrameStackObservation",
    "MaskWrapper",
    "NormalizeObservation",
    "NormalizeReward",
    "ObservationWrapper",
    "RecordEpisodeStatistics",
    "RewardWrapper",
    "TensorEnv",
    "TimeAwareObservation",
    "TimeLimit",
    "Wrapper",
    "from_numpy",
]
