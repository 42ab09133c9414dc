"""Batches of environments with NumPy in and out."""

from sekai.utils._exports import lazy_exports

__getattr__, __dir__, __all__ = lazy_exports(__name__)
