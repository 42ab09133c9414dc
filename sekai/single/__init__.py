"""One env of a market, with NumPy in and out."""

from sekai.single._env import DynamicsEnv

__all__ = ["DynamicsEnv"]
