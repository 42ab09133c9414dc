"""The markets as each kind of env, and helpers for making up prices."""

from sekai.envs.finance._allocation import (
    MarketEnv,
    MarketTensorEnv,
    MarketVecEnv,
    PortfolioEnv,
    PortfolioTensorEnv,
    PortfolioVecEnv,
    TradingEnv,
    TradingTensorEnv,
    TradingVecEnv,
)
from sekai.envs.finance._market_making import MarketMakingEnv, MarketMakingTensorEnv, MarketMakingVecEnv
from sekai.envs.finance._order_book import LimitOrderBookEnv, LimitOrderBookTensorEnv, LimitOrderBookVecEnv
from sekai.envs.finance._order_book_market import LimitOrderBookMarket
from sekai.envs.finance._replay import (
    BookReplayEnv,
    BookReplayTensorEnv,
    BookReplayVecEnv,
    ExecutionReplayEnv,
    ExecutionReplayTensorEnv,
    ExecutionReplayVecEnv,
)
from sekai.envs.finance._solvable import (
    HedgingEnv,
    HedgingTensorEnv,
    HedgingVecEnv,
    OptimalExecutionEnv,
    OptimalExecutionTensorEnv,
    OptimalExecutionVecEnv,
    SignalTradingEnv,
    SignalTradingTensorEnv,
    SignalTradingVecEnv,
)
from sekai.finance._prices.models._default import default_market
from sekai.finance._prices.models._gbm import random_correlation, sample_window, simulate_gbm

__all__ = [
    "BookReplayEnv",
    "BookReplayTensorEnv",
    "BookReplayVecEnv",
    "ExecutionReplayEnv",
    "ExecutionReplayTensorEnv",
    "ExecutionReplayVecEnv",
    "HedgingEnv",
    "HedgingTensorEnv",
    "HedgingVecEnv",
    "LimitOrderBookTensorEnv",
    "LimitOrderBookVecEnv",
    "LimitOrderBookEnv",
    "LimitOrderBookMarket",
    "MarketEnv",
    "MarketMakingEnv",
    "MarketMakingTensorEnv",
    "MarketMakingVecEnv",
    "MarketTensorEnv",
    "MarketVecEnv",
    "OptimalExecutionEnv",
    "OptimalExecutionTensorEnv",
    "OptimalExecutionVecEnv",
    "PortfolioEnv",
    "PortfolioTensorEnv",
    "PortfolioVecEnv",
    "SignalTradingEnv",
    "SignalTradingTensorEnv",
    "SignalTradingVecEnv",
    "TradingEnv",
    "TradingTensorEnv",
    "TradingVecEnv",
    "default_market",
    "random_correlation",
    "sample_window",
    "simulate_gbm",
]
