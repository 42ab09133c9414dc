"""Batches of environments on one device, with tensors in and TensorDicts out."""

from sekai.tensor._env import TensorEnv
from sekai.tensor._lifted import from_numpy
from sekai.tensor._market import DynamicsTensorEnv
from sekai.tensor._wrapper import ActionWrapper, MaskWrapper, ObservationWrapper, RewardWrapper, Wrapper
from sekai.tensor._wrappers import (
    ActionMaskObservation,
    ClipAction,
    FlattenObservation,
    FrameStackObservation,
    NormalizeObservation,
    NormalizeReward,
    ParameterObservation,
    RecordEpisodeStatistics,
    RescaleAction,
    TimeAwareObservation,
    TimeLimit,
    TransformObservation,
    TransformReward,
)

__all__ = [
    "ActionMaskObservation",
    "ActionWrapper",
    "ClipAction",
    "DynamicsTensorEnv",
    "FlattenObservation",
    "FrameStackObservation",
    "MaskWrapper",
    "NormalizeObservation",
    "NormalizeReward",
    "ObservationWrapper",
    "ParameterObservation",
    "RecordEpisodeStatistics",
    "RescaleAction",
    "RewardWrapper",
    "TensorEnv",
    "TimeAwareObservation",
    "TimeLimit",
    "TransformObservation",
    "TransformReward",
    "Wrapper",
    "from_numpy",
]
