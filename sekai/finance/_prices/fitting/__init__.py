"""Estimators, each of which turns a price history into the arguments of a model's constructor.

Importing this package imports SciPy, which is slow, so the models do that on the first call of `fit`.
"""

from sekai.finance._prices.fitting._closed_forms import gbm_arguments, reverting_arguments
from sekai.finance._prices.fitting._garch import garch_arguments
from sekai.finance._prices.fitting._regimes import regime_arguments

__all__ = ["garch_arguments", "gbm_arguments", "regime_arguments", "reverting_arguments"]
