"""Market environments for reinforcement learning, written once in torch.

Each name is imported on first use, so `import sekai` loads neither torch nor an optional package.
"""

import importlib
from typing import TYPE_CHECKING, Any

# At once, since it offers the markets' ids to `gymnasium.make`.
from sekai import registry as registry

__version__ = "0.1.0"

_SUBMODULES = (
    "baselines",
    "checker",
    "cli",
    "compat",
    "core",
    "dynamics",
    "envs",
    "errors",
    "evaluation",
    "finance",
    "plots",
    "single",
    "spaces",
    "tensor",
    "utils",
    "vector",
    "wrappers",
)

# The public names, by the module that each comes from.
_NAMES = {
    "sekai._parameters.values": ["LogUniform", "PerEnv", "Uniform"],
    "sekai.checker": ["check_env"],
    "sekai.core": [
        "ActionWrapper",
        "Env",
        "EnvSpec",
        "MAResetResult",
        "MAStepResult",
        "MultiAgentEnv",
        "ObservationWrapper",
        "ResetResult",
        "RewardWrapper",
        "StepResult",
        "VecResetResult",
        "VecStepResult",
        "Wrapper",
    ],
    "sekai.errors": [
        "EnvAlreadyRegistered",
        "EnvNotFound",
        "InvalidAction",
        "InvalidObservation",
        "LookAheadError",
        "ResetRequired",
        "SekaiError",
        "SpaceMismatch",
        "VecEnvClosed",
        "VecEnvWorkerError",
    ],
    "sekai.evaluation": ["backtest", "decide", "evaluate", "walk_forward"],
    "sekai.registry": [
        "all_specs",
        "deregister",
        "make",
        "make_tensor",
        "make_vec",
        "pprint_registry",
        "register",
        "spec",
    ],
    "sekai.spaces": [
        "Box",
        "Dict",
        "Discrete",
        "MaskedBox",
        "MultiBinary",
        "MultiDiscrete",
        "Sequence",
        "Space",
        "Tuple",
        "space_utils",
    ],
    "sekai.utils._moments": ["RunningMeanStd"],
    "sekai.utils.masking": ["get_action_mask"],
    "sekai.vector": [
        "NativeVecEnv",
        "ProcVecEnv",
        "SyncVecEnv",
        "VecActionWrapper",
        "VecEnv",
        "VecObservationWrapper",
        "VecRewardWrapper",
        "VecWrapper",
        "make_seed_sequence",
        "stack_infos",
    ],
    "sekai.wrappers": [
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
    ],
}

if TYPE_CHECKING:
    # The same names, for editors and type checkers. A test keeps the two lists alike.
    from sekai import baselines as baselines
    from sekai import checker as checker
    from sekai import cli as cli
    from sekai import compat as compat
    from sekai import core as core
    from sekai import dynamics as dynamics
    from sekai import envs as envs
    from sekai import errors as errors
    from sekai import evaluation as evaluation
    from sekai import finance as finance
    from sekai import plots as plots
    from sekai import single as single
    from sekai import spaces as spaces
    from sekai import tensor as tensor
    from sekai import utils as utils
    from sekai import vector as vector
    from sekai import wrappers as wrappers
    from sekai._parameters.values import LogUniform as LogUniform
    from sekai._parameters.values import PerEnv as PerEnv
    from sekai._parameters.values import Uniform as Uniform
    from sekai.checker import check_env as check_env
    from sekai.core import ActionWrapper as ActionWrapper
    from sekai.core import Env as Env
    from sekai.core import EnvSpec as EnvSpec
    from sekai.core import MAResetResult as MAResetResult
    from sekai.core import MAStepResult as MAStepResult
    from sekai.core import MultiAgentEnv as MultiAgentEnv
    from sekai.core import ObservationWrapper as ObservationWrapper
    from sekai.core import ResetResult as ResetResult
    from sekai.core import RewardWrapper as RewardWrapper
    from sekai.core import StepResult as StepResult
    from sekai.core import VecResetResult as VecResetResult
    from sekai.core import VecStepResult as VecStepResult
    from sekai.core import Wrapper as Wrapper
    from sekai.errors import EnvAlreadyRegistered as EnvAlreadyRegistered
    from sekai.errors import EnvNotFound as EnvNotFound
    from sekai.errors import InvalidAction as InvalidAction
    from sekai.errors import InvalidObservation as InvalidObservation
    from sekai.errors import LookAheadError as LookAheadError
    from sekai.errors import ResetRequired as ResetRequired
    from sekai.errors import SekaiError as SekaiError
    from sekai.errors import SpaceMismatch as SpaceMismatch
    from sekai.errors import VecEnvClosed as VecEnvClosed
    from sekai.errors import VecEnvWorkerError as VecEnvWorkerError
    from sekai.evaluation import backtest as backtest
    from sekai.evaluation import decide as decide
    from sekai.evaluation import evaluate as evaluate
    from sekai.evaluation import walk_forward as walk_forward
    from sekai.registry import all_specs as all_specs
    from sekai.registry import deregister as deregister
    from sekai.registry import make as make
    from sekai.registry import make_tensor as make_tensor
    from sekai.registry import make_vec as make_vec
    from sekai.registry import pprint_registry as pprint_registry
    from sekai.registry import register as register
    from sekai.registry import spec as spec
    from sekai.spaces import Box as Box
    from sekai.spaces import Dict as Dict
    from sekai.spaces import Discrete as Discrete
    from sekai.spaces import MaskedBox as MaskedBox
    from sekai.spaces import MultiBinary as MultiBinary
    from sekai.spaces import MultiDiscrete as MultiDiscrete
    from sekai.spaces import Sequence as Sequence
    from sekai.spaces import Space as Space
    from sekai.spaces import Tuple as Tuple
    from sekai.spaces import space_utils as space_utils
    from sekai.utils._moments import RunningMeanStd as RunningMeanStd
    from sekai.utils.masking import get_action_mask as get_action_mask
    from sekai.vector import NativeVecEnv as NativeVecEnv
    from sekai.vector import ProcVecEnv as ProcVecEnv
    from sekai.vector import SyncVecEnv as SyncVecEnv
    from sekai.vector import VecActionWrapper as VecActionWrapper
    from sekai.vector import VecEnv as VecEnv
    from sekai.vector import VecObservationWrapper as VecObservationWrapper
    from sekai.vector import VecRewardWrapper as VecRewardWrapper
    from sekai.vector import VecWrapper as VecWrapper
    from sekai.vector import make_seed_sequence as make_seed_sequence
    from sekai.vector import stack_infos as stack_infos
    from sekai.wrappers import ActionMaskObservation as ActionMaskObservation
    from sekai.wrappers import ClipAction as ClipAction
    from sekai.wrappers import EpisodeStats as EpisodeStats
    from sekai.wrappers import FlattenObservation as FlattenObservation
    from sekai.wrappers import FrameStackObservation as FrameStackObservation
    from sekai.wrappers import NormalizeObservation as NormalizeObservation
    from sekai.wrappers import NormalizeReward as NormalizeReward
    from sekai.wrappers import PadSequenceObservation as PadSequenceObservation
    from sekai.wrappers import ParameterObservation as ParameterObservation
    from sekai.wrappers import RecordEpisodeStatistics as RecordEpisodeStatistics
    from sekai.wrappers import RescaleAction as RescaleAction
    from sekai.wrappers import TimeAwareObservation as TimeAwareObservation
    from sekai.wrappers import TimeLimit as TimeLimit
    from sekai.wrappers import TransformObservation as TransformObservation
    from sekai.wrappers import TransformReward as TransformReward
    from sekai.wrappers import VecActionMaskObservation as VecActionMaskObservation
    from sekai.wrappers import VecClipAction as VecClipAction
    from sekai.wrappers import VecFlattenObservation as VecFlattenObservation
    from sekai.wrappers import VecFrameStackObservation as VecFrameStackObservation
    from sekai.wrappers import VecNormalizeObservation as VecNormalizeObservation
    from sekai.wrappers import VecNormalizeReward as VecNormalizeReward
    from sekai.wrappers import VecPadSequenceObservation as VecPadSequenceObservation
    from sekai.wrappers import VecParameterObservation as VecParameterObservation
    from sekai.wrappers import VecRecordEpisodeStatistics as VecRecordEpisodeStatistics
    from sekai.wrappers import VecRescaleAction as VecRescaleAction
    from sekai.wrappers import VecTimeAwareObservation as VecTimeAwareObservation
    from sekai.wrappers import VecTransformObservation as VecTransformObservation
    from sekai.wrappers import VecTransformReward as VecTransformReward
else:
    # Hidden from type checkers, which cannot read a computed `__all__` and would accept any misspelt name.
    _HOMES = {name: module for module, names in _NAMES.items() for name in names}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"sekai.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'sekai' has no attribute {name!r}")
        value = getattr(importlib.import_module(_HOMES[name]), name)
        globals()[name] = value  # so that the next use is a plain look-up
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_SUBMODULES, *_HOMES})
