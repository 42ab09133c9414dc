"""How good a policy is: paired comparisons and backtests."""

from sekai.evaluation._backtest import Backtest, backtest
from sekai.evaluation._evaluate import evaluate
from sekai.evaluation._result import Evaluation

__all__ = ["Backtest", "Evaluation", "backtest", "evaluate"]
