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
    TimeAwareObservation,
    VecActionMaskObservation,
    VecFlattenObservation,
    VecFrameStackObservation,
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
    "VecRecordEpisodeStatistics",
    "VecRescaleAction",
    "VecTimeAwareObservation",
    "VecTransformObservation",
    "VecTransformReward",
]
