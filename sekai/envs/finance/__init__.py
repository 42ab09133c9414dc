"""The markets as each kind of env, and helpers for making up prices."""

from sekai.utils._exports import lazy_exports

__getattr__, __dir__, __all__ = lazy_exports(__name__)
