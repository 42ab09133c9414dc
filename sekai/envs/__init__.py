"""The public classes of the built-in environments."""

from sekai.envs import finance

__all__ = ["finance"]
