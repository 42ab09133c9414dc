"""Runs an env on random actions and reports where it breaks its contract."""

from sekai.checker._check import check_env

__all__ = ["check_env"]
