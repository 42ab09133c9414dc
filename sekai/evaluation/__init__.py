"""How good a policy is: paired comparisons, backtests and walk-forward studies."""

from sekai.evaluation._backtest import backtest
from sekai.evaluation._backtest_result import Backtest
from sekai.evaluation._decide import decide
from sekai.evaluation._evaluate import evaluate
from sekai.evaluation._export import export
from sekai.evaluation._result import Evaluation
from sekai.evaluation._study import Study
from sekai.evaluation._walk_forward import walk_forward

__all__ = ["Backtest", "Evaluation", "Study", "backtest", "decide", "evaluate", "export", "walk_forward"]
