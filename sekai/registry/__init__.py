"""Environments by id: register one once, then make it as a single, vector or tensor env."""

from sekai.utils._exports import lazy_exports

__getattr__, __dir__, __all__ = lazy_exports(__name__)
