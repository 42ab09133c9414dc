"""Wrappers for single environments."""

from sekai.wrappers._time_limit import TimeLimit

__all__ = ["TimeLimit"]
