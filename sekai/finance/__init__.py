"""The parts that markets are assembled from."""

from sekai.finance._data import MarketData

__all__ = ["MarketData"]
