"""Bridges to other libraries. Each loads its library when it is first used."""

from sekai.utils._exports import lazy_exports

__getattr__, __dir__, __all__ = lazy_exports(__name__)
