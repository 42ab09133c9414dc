"""Figures from arrays and DataFrames. Each is a `matplotlib.figure.Figure` that pyplot knows nothing of."""

from sekai.plots._markets import book_episode, depth, liquidation, positions, quotes
from sekai.plots._results import backtest, comparison, study

__all__ = ["backtest", "book_episode", "comparison", "depth", "liquidation", "positions", "quotes", "study"]
