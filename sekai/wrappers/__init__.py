"""The built-in wrappers. Each has a module with its arithmetic and its class for each kind of env.

This package exports those of single and vector envs. `sekai.tensor` exports `TensorX` as `X`.
"""

from sekai.utils._exports import lazy_exports

__getattr__, __dir__, __all__ = lazy_exports(__name__)
