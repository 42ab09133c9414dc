"""Wrappers of single and vector envs. Those of tensor envs are in `sekai.tensor`."""

from sekai.utils._exports import lazy_exports

__getattr__, __dir__, __all__ = lazy_exports(__name__)
