"""The parts that markets are assembled from."""

from sekai.finance import features, metrics, universe
from sekai.finance._account._costs import (
    CompositeCost,
    CostModel,
    FixedCost,
    NoCost,
    ProportionalCost,
    SpreadCost,
    SquareRootImpact,
    TensorCost,
)
from sekai.finance._account._rewards import (
    CompositeReward,
    DifferentialSharpe,
    DrawdownPenalty,
    LogReturn,
    MeanVariance,
    ProfitAndLoss,
    RewardFunction,
    SimpleReturn,
    StepOutcome,
    TensorReward,
    TurnoverPenalty,
)
from sekai.finance._book.exact import Fill, Order, OrderBook, Side, ZeroIntelligenceFlow
from sekai.finance._book.recorded.data import BookData
from sekai.finance._data._market_data import MarketData
from sekai.finance._performance._record import RecordPerformance
from sekai.finance._prices._samplers import EpisodeSampler, FixedStart, RandomStart, SequentialStart
from sekai.finance._prices.models import (
    GARCH,
    GBM,
    BlockBootstrap,
    CointegratedPair,
    Heston,
    ListingProcess,
    MarketModel,
    MeanReverting,
    MertonJumpDiffusion,
    Randomized,
    RegimeSwitching,
    Simulation,
    TensorModel,
    default_market,
)
from sekai.finance._reading.order_flow.read import read_book
from sekai.finance._reading.prices._read import read_prices
from sekai.finance.metrics import (
    PerformanceSummary,
    PnLSummary,
    performance_summary,
    pnl_summary,
)
from sekai.finance.universe import SlotMap

__all__ = [
    "BlockBootstrap",
    "BookData",
    "CointegratedPair",
    "CompositeCost",
    "CompositeReward",
    "CostModel",
    "DifferentialSharpe",
    "DrawdownPenalty",
    "EpisodeSampler",
    "Fill",
    "FixedCost",
    "FixedStart",
    "GARCH",
    "GBM",
    "Heston",
    "ListingProcess",
    "LogReturn",
    "MarketData",
    "MarketModel",
    "MeanReverting",
    "MeanVariance",
    "MertonJumpDiffusion",
    "NoCost",
    "Order",
    "OrderBook",
    "PerformanceSummary",
    "PnLSummary",
    "ProfitAndLoss",
    "ProportionalCost",
    "RandomStart",
    "Randomized",
    "RecordPerformance",
    "RegimeSwitching",
    "RewardFunction",
    "SequentialStart",
    "Side",
    "SimpleReturn",
    "Simulation",
    "SlotMap",
    "SpreadCost",
    "SquareRootImpact",
    "StepOutcome",
    "TensorCost",
    "TensorModel",
    "TensorReward",
    "TurnoverPenalty",
    "ZeroIntelligenceFlow",
    "default_market",
    "features",
    "metrics",
    "performance_summary",
    "pnl_summary",
    "read_book",
    "read_prices",
    "universe",
]
