"""Policies to beat. Each is a `policy(env, observation)` for single, vector and tensor envs alike."""

from sekai.utils._exports import lazy_exports

__getattr__, __dir__, __all__ = lazy_exports(__name__)
