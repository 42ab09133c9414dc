"""Models of prices."""

from sekai.finance._prices.models._base import MarketModel, Simulation, TensorModel
from sekai.finance._prices.models._bootstrap import BlockBootstrap
from sekai.finance._prices.models._composite import Randomized
from sekai.finance._prices.models._default import default_market
from sekai.finance._prices.models._gbm import GBM
from sekai.finance._prices.models._jumps import MertonJumpDiffusion
from sekai.finance._prices.models._listings import ListingProcess
from sekai.finance._prices.models._regimes import RegimeSwitching
from sekai.finance._prices.models._reverting import CointegratedPair, MeanReverting
from sekai.finance._prices.models._volatility import GARCH, Heston

__all__ = [
    "GARCH",
    "GBM",
    "BlockBootstrap",
    "CointegratedPair",
    "Heston",
    "ListingProcess",
    "MarketModel",
    "MeanReverting",
    "MertonJumpDiffusion",
    "Randomized",
    "RegimeSwitching",
    "Simulation",
    "TensorModel",
    "default_market",
]
