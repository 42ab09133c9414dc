"""Market environments for reinforcement learning, written once in torch."""

import importlib
from typing import Any

from sekai.core import (
    ActionWrapper,
    Env,
    EnvSpec,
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
from sekai.utils.masking import get_action_mask
from sekai.vector import (
    NativeVecEnv,
    VecActionWrapper,
    VecEnv,
    VecObservationWrapper,
    VecRewardWrapper,
    VecWrapper,
    stack_infos,
)
from sekai.wrappers import TimeLimit

__version__ = "0.1.0"

__all__ = [
    "ActionWrapper",
    "Box",
    "Dict",
    "Discrete",
    "Env",
    "EnvAlreadyRegistered",
    "EnvNotFound",
    "EnvSpec",
    "InvalidAction",
    "InvalidObservation",
    "LookAheadError",
    "MaskedBox",
    "MultiBinary",
    "MultiDiscrete",
    "NativeVecEnv",
    "ObservationWrapper",
    "ResetRequired",
    "ResetResult",
    "RewardWrapper",
    "SekaiError",
    "Sequence",
    "Space",
    "SpaceMismatch",
    "StepResult",
    "TimeLimit",
    "Tuple",
    "VecActionWrapper",
    "VecEnv",
    "VecEnvClosed",
    "VecEnvWorkerError",
    "VecObservationWrapper",
    "VecResetResult",
    "VecRewardWrapper",
    "VecStepResult",
    "VecWrapper",
    "Wrapper",
    "all_specs",
    "deregister",
    "get_action_mask",
    "make",
    "make_tensor",
    "make_vec",
    "pprint_registry",
    "register",
    "space_utils",
    "spec",
    "stack_infos",
]

# Loaded on first use, so that `import sekai` stays quick and pulls in no optional package.
_LAZY_MODULES = ("compat", "envs", "finance", "tensor")


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"sekai.{name}")
    raise AttributeError(f"module 'sekai' has no attribute {name!r}")
