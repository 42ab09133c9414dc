"""The environment interface: base classes, results and registry entries."""

from sekai.core._env import Env
from sekai.core._multi_agent import MultiAgentEnv
from sekai.core._results import (
    MAResetResult,
    MAStepResult,
    ResetResult,
    StepResult,
    VecResetResult,
    VecStepResult,
)
from sekai.core._spec import EnvSpec
from sekai.core._wrapper import ActionWrapper, ObservationWrapper, RewardWrapper, Wrapper

__all__ = [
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
]
