"""Market environments for reinforcement learning, written once in torch."""

import importlib
from typing import TYPE_CHECKING, Any

from sekai._parameters.values import LogUniform, PerEnv, Uniform
from sekai.checker import check_env
from sekai.core import (
    ActionWrapper,
    Env,
    EnvSpec,
    MAResetResult,
    MAStepResult,
    MultiAgentEnv,
    ObservationWrapper,
    ResetResult,
    RewardWrapper,
    StepResult,
    VecResetResult,
    VecStepResult,
    Wrapper,
)
from sekai.errors import (
    EnvAlreadyRegistered,
    EnvNotFound,
    InvalidAction,
    InvalidObservation,
    LookAheadError,
    ResetRequired,
    SekaiError,
    SpaceMismatch,
    VecEnvClosed,
    VecEnvWorkerError,
)
from sekai.registry import all_specs, deregister, make, make_tensor, make_vec, pprint_registry, register, spec
from sekai.spaces import (
    Box,
    Dict,
    Discrete,
    MaskedBox,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Space,
    Tuple,
    space_utils,
)
from sekai.utils._moments import RunningMeanStd
from sekai.utils.masking import get_action_mask
from sekai.vector import (
    NativeVecEnv,
    ProcVecEnv,
    SyncVecEnv,
    VecActionWrapper,
    VecEnv,
    VecObservationWrapper,
    VecRewardWrapper,
    VecWrapper,
    make_seed_sequence,
    stack_infos,
)
from sekai.wrappers import (
    ActionMaskObservation,
    ClipAction,
    EpisodeStats,
    FlattenObservation,
    FrameStackObservation,
    NormalizeObservation,
    NormalizeReward,
    PadSequenceObservation,
    ParameterObservation,
    RecordEpisodeStatistics,
    RescaleAction,
    TimeAwareObservation,
    TimeLimit,
    TransformObservation,
    TransformReward,
    VecActionMaskObservation,
    VecClipAction,
    VecFlattenObservation,
    VecFrameStackObservation,
    VecNormalizeObservation,
    VecNormalizeReward,
    VecPadSequenceObservation,
    VecParameterObservation,
    VecRecordEpisodeStatistics,
    VecRescaleAction,
    VecTimeAwareObservation,
    VecTransformObservation,
    VecTransformReward,
)

if TYPE_CHECKING:
    from sekai.evaluation import backtest, evaluate

__version__ = "0.1.0"

__all__ = [
    "ActionMaskObservation",
    "ActionWrapper",
    "Box",
    "ClipAction",
    "Dict",
    "Discrete",
    "Env",
    "EnvAlreadyRegistered",
    "EnvNotFound",
    "EnvSpec",
    "EpisodeStats",
    "FlattenObservation",
    "FrameStackObservation",
    "InvalidAction",
    "InvalidObservation",
    "LogUniform",
    "LookAheadError",
    "MAResetResult",
    "MAStepResult",
    "MaskedBox",
    "MultiAgentEnv",
    "MultiBinary",
    "MultiDiscrete",
    "NativeVecEnv",
    "NormalizeObservation",
    "NormalizeReward",
    "ObservationWrapper",
    "PadSequenceObservation",
    "ParameterObservation",
    "PerEnv",
    "ProcVecEnv",
    "RecordEpisodeStatistics",
    "RescaleAction",
    "ResetRequired",
    "ResetResult",
    "RewardWrapper",
    "RunningMeanStd",
    "SekaiError",
    "Sequence",
    "Space",
    "SpaceMismatch",
    "StepResult",
    "SyncVecEnv",
    "TimeAwareObservation",
    "TimeLimit",
    "TransformObservation",
    "TransformReward",
    "Tuple",
    "Uniform",
    "VecActionMaskObservation",
    "VecActionWrapper",
    "VecClipAction",
    "VecEnv",
    "VecEnvClosed",
    "VecEnvWorkerError",
    "VecFlattenObservation",
    "VecFrameStackObservation",
    "VecNormalizeObservation",
    "VecNormalizeReward",
    "VecObservationWrapper",
    "VecPadSequenceObservation",
    "VecParameterObservation",
    "VecRecordEpisodeStatistics",
    "VecRescaleAction",
    "VecResetResult",
    "VecRewardWrapper",
    "VecStepResult",
    "VecTimeAwareObservation",
    "VecTransformObservation",
    "VecTransformReward",
    "VecWrapper",
    "Wrapper",
    "all_specs",
    "backtest",
    "check_env",
    "deregister",
    "evaluate",
    "get_action_mask",
    "make",
    "make_seed_sequence",
    "make_tensor",
    "make_vec",
    "pprint_registry",
    "register",
    "space_utils",
    "spec",
    "stack_infos",
]

# Loaded on first use, so that `import sekai` stays quick and pulls in no optional package.
_LAZY_MODULES = ("baselines", "cli", "compat", "envs", "evaluation", "finance", "plots", "tensor")
_EVALUATION = ("backtest", "evaluate")


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"sekai.{name}")
    if name in _EVALUATION:
        return getattr(importlib.import_module("sekai.evaluation"), name)
    raise AttributeError(f"module 'sekai' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_MODULES, *_EVALUATION})
