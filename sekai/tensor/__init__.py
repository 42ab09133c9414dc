"""Batches of environments on one device, with tensors in and TensorDicts out."""

from sekai.tensor._env import TensorEnv
from sekai.tensor._market import DynamicsTensorEnv

__all__ = ["DynamicsTensorEnv", "TensorEnv"]
