"""Batches of environments with NumPy in and out."""

from sekai.vector._base import VecEnv
from sekai.vector._infos import stack_infos
from sekai.vector._market import DynamicsVecEnv
from sekai.vector._native import NativeVecEnv
from sekai.vector._proc import ProcVecEnv
from sekai.vector._split import make_seed_sequence
from sekai.vector._sync import SyncVecEnv
from sekai.vector._wrapper import VecActionWrapper, VecObservationWrapper, VecRewardWrapper, VecWrapper

__all__ = [
    "DynamicsVecEnv",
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
]
