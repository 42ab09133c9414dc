"""Wrappers of single and vector envs. Those of tensor envs are in `sekai.tensor`."""

from sekai.wrappers._actions import ClipAction, RescaleAction, VecClipAction, VecRescaleAction
from sekai.wrappers._episodes import (
    EpisodeStats,
    RecordEpisodeStatistics,
    TimeLimit,
    VecRecordEpisodeStatistics,
)
from sekai.wrappers._normalize import (
    NormalizeObservation,
    NormalizeReward,
    VecNormalizeObservation,
    VecNormalizeReward,
)
from sekai.wrappers._observations import (
    ActionMaskObservation,
    FlattenObservation,
    FrameStackObservation,
    ParameterObservation,
    TimeAwareObservation,
    VecActionMaskObservation,
    VecFlattenObservation,
    VecFrameStackObservation,
    VecParameterObservation,
    VecTimeAwareObservation,
)
from sekai.wrappers._padding import PadSequenceObservation, VecPadSequenceObservation
from sekai.wrappers._transforms import (
    TransformObservation,
    TransformReward,
    VecTransformObservation,
    VecTransformReward,
)

__all__ = [
    "ActionMaskObservation",
    "ClipAction",
    "EpisodeStats",
    "FlattenObservation",
    "FrameStackObservation",
    "NormalizeObservation",
    "NormalizeReward",
    "PadSequenceObservation",
    "ParameterObservation",
    "RecordEpisodeStatistics",
    "RescaleAction",
    "TimeAwareObservation",
    "TimeLimit",
    "TransformObservation",
    "TransformReward",
    "VecActionMaskObservation",
    "VecClipAction",
    "VecFlattenObservation",
    "VecFrameStackObservation",
    "VecNormalizeObservation",
    "VecNormalizeReward",
    "VecPadSequenceObservation",
    "VecParameterObservation",
    "VecRecordEpisodeStatistics",
    "VecRescaleAction",
    "VecTimeAwareObservation",
    "VecTransformObservation",
    "VecTransformReward",
]
