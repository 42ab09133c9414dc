"""Subclasses of Gymnasium's spaces, with masked sampling."""

from sekai.spaces import space_utils  # noqa: F401 (it registers the spaces with Gymnasium)
from sekai.utils._exports import lazy_exports

__getattr__, __dir__, __all__ = lazy_exports(__name__)
