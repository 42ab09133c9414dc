"""Figures from arrays and DataFrames. Each is a `matplotlib.figure.Figure` that pyplot knows nothing of."""

from sekai.utils._exports import lazy_exports

__getattr__, __dir__, __all__ = lazy_exports(__name__)
