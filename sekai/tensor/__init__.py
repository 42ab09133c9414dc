"""Batches of environments on one device, with tensors in and TensorDicts out."""

from sekai.utils._exports import lazy_exports

__getattr__, __dir__, __all__ = lazy_exports(__name__)
