"""Batches of environments with NumPy in and out."""

from sekai.vector._base import VecEnv
from sekai.vector._infos import stack_infos
from sekai.vector._market import DynamicsVecEnv
from sekai.vector._native import NativeVecEnv

__all__ = ["DynamicsVecEnv", "NativeVecEnv", "VecEnv", "stack_infos"]
