"""Figures from arrays and DataFrames. Each is a `matplotlib.figure.Figure` that pyplot knows nothing of."""

from sekai.plots._backtest import backtest
from sekai.plots._book_episode import book_episode
from sekai.plots._comparison import comparison
from sekai.plots._markets import depth, liquidation, positions, quotes
from sekai.plots._study import study

__all__ = ["backtest", "book_episode", "comparison", "depth", "liquidation", "positions", "quotes", "study"]
