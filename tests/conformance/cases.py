"""The markets under test. A new market joins every conformance test by adding a row to `MARKETS`."""

from dataclasses import dataclass, field

import numpy as np
import pytest

import sekai
from sekai import finance
from tests.conformance import how_to
from tests.conformance.prices import RandomWalk, bars, history, panel, some_gbm, with_side_data
from tests.markets.order_flow import random_messages, recording

N = 6  # envs in a batch
HORIZON = 4  # every variant's episodes end by this step
STEPS = 2 * HORIZON + 1


@dataclass(frozen=True)
class Variant:
    kwargs: dict
    ends_early: bool = False  # random actions end some episodes before the horizon
    pinned: dict | None = None  # reset options that leave nothing to chance
    on_host: bool = False  # a part runs in NumPy, and so reads from the device
    other_values: dict = field(default_factory=dict)  # beyond the market's


@dataclass(frozen=True)
class Market:
    variants: dict[str, Variant]  # the first is the one that inductor compiles
    change: tuple[str, object]  # a parameter that can be set, and a value that alters rewards
    bad: dict[str, list]  # parameters, and values that are refused
    other_values: dict  # numbers that differ from those of every variant, and need no other build
    read_only: tuple[str, ...] = ()
    differentiable: bool = False
    one_graph: bool = True  # False for a market whose step reads from the device
    single_only_info: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Case:
    id: str
    name: str
    market: Market
    variant: Variant

    def __str__(self):
        return f"{self.id}-{self.name}"

    @property
    def on_device(self):
        return self.market.one_graph and not self.variant.on_host

    def single(self, **kwargs):
        return sekai.make(self.id, **self.variant.kwargs | kwargs)

    def vec(self, num_envs=N, **kwargs):
        return sekai.make_vec(self.id, num_envs, **self.variant.kwargs | kwargs)

    def tensor(self, num_envs=N, **kwargs):
        return sekai.make_tensor(self.id, num_envs, **self.variant.kwargs | kwargs)

    @property
    def other_values(self):
        return self.market.other_values | self.variant.other_values


WINDOW = {"episode_length": HORIZON, "lookback": 3}
START = {"start": 11}
SIDE_DATA = {"features": ["signal"], "exogenous": ["curve"], "defined_flags": True}
BAD_LEDGER = {
    "episode_length": [0, 2.5],
    "lookback": [-1, "3"],
    "transaction_cost": [-0.1, np.nan],
    "sigma": [-0.2, np.inf],
    "dt": [0.0],
    "sampler": ["best", -1],
    "capital": [0.0],
    "reward": ["sharpe"],
    "model": ["gbm"],
    "features": [["unknown"], 3],
    "exogenous": [["unknown"]],
    "defined_flags": ["yes"],
    "fill": ["open", None],
    "rebalance_every": [0, 1.5],
}
OTHER_LEDGER = {"episode_length": 3, "capital": 3e5}
OTHER_COST = {"transaction_cost": 0.004}
WITH_MEMORY = finance.LogReturn() - 0.5 * finance.DrawdownPenalty() + 1e-4 * finance.DifferentialSharpe(0.3)
THIN_FLOW = finance.ZeroIntelligenceFlow(limit_rate=1, market_rate=1, cancel_rate=0.02)
SMALL_BOOK = {"warmup": 0.25, "max_inventory": 2, "levels": 2, "max_trades": 3}
RECORDED = {"data": recording(random_messages(0)), "session_length": HORIZON, "levels": 2, "max_trades": 3}
AT_TEN = {"start": "2024-03-05 10:00:10"}
INSTRUMENTS = [RECORDED["data"], recording(random_messages(1), levels=3)]
DESK = RECORDED | {"data": INSTRUMENTS, "features": [one.bars(2)[["vwap", "trades"]] for one in INSTRUMENTS]}
DESK |= {"max_improvement": 2, "quote_sizes": (1, 3), "maker_fee_per_lot": -0.002, "taker_fee_per_lot": 0.003}
BAD_REPLAY = {
    "data": ["day.csv"],
    "session_length": [0.0, 2.5, 1e6],
    "latency": [-0.1, 1.0],
    "order_size": [0],
}
BAD_REPLAY |= {"recovery_time": [-1.0], "taker_fee": [np.nan], "sampler": ["best", 10**6]}
BAD_REPLAY |= {"max_improvement": [-1], "quote_sizes": [2, (), (1, 0), (1.5,)], "maker_fee_per_lot": [np.nan]}
OTHER_REPLAY = {
    "session_length": 3,
    "recovery_time": 2.0,
    "maker_fee": -1e-4,
    "taker_fee": 2e-4,
    "taker_fee_per_lot": 0.001,
    "order_size": 2,
}
ONE_ON_HOST = finance.Randomized(some_gbm)
CHURNING = finance.ListingProcess(finance.GBM(n_assets=5), listing_rate=60, delisting_rate=60)

MARKETS = {
    "Trading-v0": Market(
        {
            "levered": Variant(
                WINDOW | {"positions": (-20, 0, 20), "sigma": 0.8},
                ends_early=True,
                other_values=OTHER_COST | {"positions": (-15, 1, 30), "sigma": 0.6, "mu": -0.2, "dt": 0.01},
            ),
            "simulated": Variant(WINDOW, other_values={"sigma": 0.4, "s0": 7.0}),
            "history": Variant(
                WINDOW | {"prices": history(1)[:, 0]},
                pinned=START,
                other_values={"prices": history(1, 41)[:, 0]},
            ),
            "features": Variant(
                WINDOW | SIDE_DATA | {"data": with_side_data(1)},
                pinned=START,
                other_values={"data": with_side_data(1, 41)},
            ),
            "next_open": Variant(
                WINDOW | {"data": bars(history(1)), "fill": "next_open"},
                pinned=START,
                other_values={"data": bars(history(1, 41))},
            ),
        },
        change=("reward", finance.MeanVariance(30.0)),
        bad=BAD_LEDGER | {"positions": [(), (0, np.nan)], "s0": [0.0], "mu": [np.nan]},
        other_values=OTHER_LEDGER,
        read_only=("episode_length", "lookback", "model"),
    ),
    "Portfolio-v0": Market(
        {
            "simulated": Variant(
                WINDOW | {"n_assets": 3},
                other_values=OTHER_COST | {"mu": [0.1, 0.0, -0.3], "sigma": 0.5, "corr": 0.6},
            ),
            "history": Variant(
                WINDOW | {"prices": history(3)}, pinned=START, other_values={"prices": history(3, 90)}
            ),
            "heston": Variant(
                WINDOW | {"model": finance.Heston(n_assets=2), "reward": WITH_MEMORY},
                other_values={"model": finance.Heston(n_assets=2, mu=0.3)},
            ),
            "host": Variant(WINDOW | {"model": RandomWalk()}, on_host=True),
            "features": Variant(WINDOW | SIDE_DATA | {"data": with_side_data(3)}, pinned=START),
            "drifting": Variant(
                WINDOW | {"n_assets": 3, "rebalance_every": 3}, other_values={"rebalance_every": 2}
            ),
            "squeezed": Variant(
                WINDOW | {"prices": history(2, volatility=1.2), "allow_short": True},
                ends_early=True,
                pinned=START,
            ),
        },
        change=("reward", finance.MeanVariance(30.0)),
        bad=BAD_LEDGER | {"n_assets": [0], "allow_short": ["no"], "corr": [2.0, -0.9]},
        other_values=OTHER_LEDGER,
        read_only=("episode_length", "lookback", "model"),
        differentiable=True,
    ),
    "Market-v0": Market(
        {
            "default": Variant(WINDOW | {"exogenous": ["regime"], "privileged_state": True}),
            "churning": Variant(WINDOW | {"model": CHURNING, "max_assets": 3, "delisting_return": -0.3}),
            "panel": Variant(
                WINDOW
                | {"data": panel(), "max_assets": 4, "features": ["spread"], "exogenous": ["rate"]}
                | {
                    "transaction_cost": finance.SpreadCost() + finance.SquareRootImpact(),
                    "reward": WITH_MEMORY,
                }
                | {"allow_short": True, "max_leverage": 3, "cash_rate": 0.02, "borrow_rate": 0.05}
                | {"delisting_return": -1},
                ends_early=True,
                pinned=START,
            ),
            "next_open": Variant(
                WINDOW
                | {"data": bars(panel().prices), "fill": "next_open", "rebalance_every": 2}
                | {"allow_short": True, "cash_rate": "bills", "borrow_rate": "fee", "funding": "funding"},
                pinned=START,
                other_values={"cash_rate": "bills", "rebalance_every": 3},
            ),
        },
        change=("reward", finance.MeanVariance(30.0)),
        bad={name: values for name, values in BAD_LEDGER.items() if name != "sigma"}
        | {"max_assets": [0], "max_leverage": [0.0], "borrow_rate": [-0.1], "delisting_return": [-2, [0, 0]]}
        | {"cash_rate": ["unknown"], "funding": ["unknown", 0.01]},
        other_values=OTHER_LEDGER | {"cash_rate": 0.04},
        read_only=("episode_length", "lookback", "model", "max_assets"),
        differentiable=True,
    ),
    "MarketMaking-v0": Market(
        {
            "exponential": Variant({"n_steps": HORIZON, "max_inventory": 2}),
            "linear": Variant({"n_steps": HORIZON, "fill_rule": "linear", "order_size": 2}),
        },
        change=("risk_aversion", 0.5),
        bad={
            "n_steps": [0, 2.5],
            "sigma": [-1.0, np.nan],
            "total_time": [0.0],
            "fill_intensity": [-1.0],
            "fill_decay": [0.0],
            "fill_rule": ["cubic"],
            "risk_aversion": [-0.1],
            "max_inventory": [0],
            "order_size": [0, 1000],
            "max_offset": [0.0],
        },
        other_values={"n_steps": 3, "sigma": 1.5, "s0": 80.0, "fill_decay": 1.1, "max_inventory": 4}
        | {"fill_intensity": 2.5, "total_time": 0.7, "risk_aversion": 0.3, "max_offset": 2.0},
    ),
    "OptimalExecution-v0": Market(
        {"simulated": Variant({"n_steps": HORIZON}, ends_early=True)},
        change=("fixed_cost", 0.5),
        bad={
            "n_steps": [0, True],
            "initial_inventory": [0.0],
            "s0": [-50.0],
            "sigma": [-1.0, np.inf],
            "temporary_impact": [0.0, 1e-9],
            "permanent_impact": [-1e-7],
            "fixed_cost": [-0.1],
            "risk_aversion": [-1e-6],
        },
        other_values={"n_steps": 3, "sigma": 0.5, "s0": 80.0, "initial_inventory": 4e5, "total_time": 2.0}
        | {"temporary_impact": 4e-6, "permanent_impact": 1e-7, "fixed_cost": 0.01, "risk_aversion": 3e-6},
        differentiable=True,
    ),
    "LimitOrderBook-v0": Market(
        {
            "thin": Variant(
                {"flow": THIN_FLOW, "session_length": HORIZON / 2, "decision_interval": 0.5} | SMALL_BOOK
            ),
            "costly": Variant(
                {"session_length": HORIZON, "latency": 0.3, "maker_fee": -1e-4, "taker_fee": 2e-4}
                | SMALL_BOOK
            ),
        },
        change=("inventory_penalty", 0.5),
        bad={
            "flow": ["fast"],
            "mid_price": [0, 100.5],
            "session_length": [0.0, np.inf],
            "decision_interval": [-1.0],
            "levels": [0],
            "order_size": [0, 1000],
            "inventory_penalty": [-0.1],
            "warmup": [np.nan],
            "capacity": [10],
            "latency": [-0.1, 1.0],
            "maker_fee": [np.nan, 2.0],
            "taker_fee": ["low"],
        },
        other_values={"inventory_penalty": 0.3},
        read_only=("levels", "session_length"),
        one_graph=False,
    ),
    "BookReplay-v0": Market(
        {
            "costly": Variant(RECORDED | {"latency": 0.25, "max_inventory": 2}, pinned=AT_TEN),
            "at once": Variant(RECORDED, pinned=AT_TEN),
            "desk": Variant(DESK | {"max_inventory": 4}, pinned=AT_TEN | {"recording": 1}),
        },
        change=("inventory_penalty", 0.5),
        bad=BAD_REPLAY | {"max_inventory": [0], "inventory_penalty": [-0.1], "close_out": ["no"]},
        other_values=OTHER_REPLAY | {"inventory_penalty": 0.3, "max_inventory": 5},
        read_only=("data", "levels", "session_length", "latency"),
    ),
    "ExecutionReplay-v0": Market(
        {
            "selling": Variant(RECORDED | {"initial_inventory": 9}, ends_early=True, pinned=AT_TEN),
            "buying": Variant(RECORDED | {"side": "buy", "latency": 0.25}, pinned=AT_TEN),
            "desk": Variant(DESK | {"side": "both"}),
        },
        change=("taker_fee", 0.01),
        bad=BAD_REPLAY | {"side": ["short"], "initial_inventory": [0, 2.5], "max_slices": [0]},
        other_values=OTHER_REPLAY | {"initial_inventory": 14},
        read_only=("data", "side", "initial_inventory"),
    ),
    "Hedging-v0": Market(
        {
            "simulated": Variant(
                {"n_steps": HORIZON, "lookback": 2},
                other_values={"sigma": 0.4, "maturity": 0.5, "n_steps": 3},
            ),
            "put": Variant({"n_steps": HORIZON, "kind": "put"}, other_values={"sigma": 0.0}),
            "history": Variant(
                {"n_steps": HORIZON, "lookback": 3, "data": history(1)[:, 0]},
                pinned=START,
                other_values={"data": history(1, 41)[:, 0], "n_steps": 3},
            ),
            "heston": Variant({"n_steps": HORIZON, "maturity": HORIZON / 252, "model": finance.Heston()}),
            "host": Variant(
                {"n_steps": HORIZON, "maturity": HORIZON / 252, "model": ONE_ON_HOST}, on_host=True
            ),
        },
        change=("cost", 0.05),
        bad={
            "kind": ["straddle"],
            "strike": [0.0, np.inf],
            "s0": [-100.0],
            "maturity": [0.0],
            "n_steps": [0, 2.5],
            "sigma": [-0.2, np.nan],
            "implied_volatility": [-0.2],
            "cost": [-0.1, np.nan],
            "risk_aversion": [-1.0],
            "lookback": [-1],
            "sampler": ["best"],
            "model": ["gbm", finance.GBM(n_assets=2), finance.ListingProcess(finance.GBM(), min_listed=0)],
            "data": [history(2), history(1, 5)],
        },
        other_values={"strike": 7.5, "s0": 7.0, "implied_volatility": 0.3, "cost": 0.0, "risk_aversion": 3.0},
        read_only=("lookback", "model", "data"),
        differentiable=True,
    ),
    "SignalTrading-v0": Market(
        {
            "correlated": Variant(
                {"n_steps": HORIZON, "n_assets": 3, "corr": 0.4, "max_position": 2.0},
                other_values={"corr": -0.2},
            ),
            "hidden": Variant({"n_steps": HORIZON, "observe_signals": False, "lookback": 3}),
        },
        change=("cost", 0.5),
        bad={
            "n_assets": [0, 2.5],
            "corr": [1.0, -0.5, np.nan, np.eye(3)],
            "n_steps": [0],
            "strengths": [(), (0.1,), (0.1, -0.1)],
            "half_lives": [(3, 0), (3, 30, 300), "slow"],
            "risk_aversion": [-0.1],
            "cost": [-1.0, np.inf],
            "max_position": [0.0],
            "observe_signals": ["no"],
            "lookback": [0],
        },
        other_values={"n_steps": 3, "strengths": (0.3, 0.0), "half_lives": (1, 8)}
        | {"risk_aversion": 0.5, "cost": 0.2, "max_position": 1.5},
        read_only=("n_assets", "observe_signals", "lookback"),
        differentiable=True,
    ),
    how_to.ID: Market(
        {"simulated": Variant({"n_steps": HORIZON})},
        change=("cost", 0.5),
        bad={"n_steps": [0, 2.5], "persistence": [1.0], "cost": [-0.1, np.nan]},
        other_values={},  # it declares no number as varying
        read_only=("n_steps",),
        differentiable=True,
    ),
}

CASES = [
    Case(id, name, row, variant) for id, row in MARKETS.items() for name, variant in row.variants.items()
]


def is_first(case):
    return case.name == next(iter(case.market.variants))


def cases_where(condition, quick=is_first):
    """Parametrizes a test's `case`. Each builds kernels, so `make test` runs only the `quick` ones."""
    chosen = [
        pytest.param(case, id=str(case), marks=() if quick(case) else pytest.mark.slow)
        for case in CASES
        if condition(case)
    ]
    return pytest.mark.parametrize("case", chosen)


every_case = cases_where(lambda case: True)
every_market = cases_where(is_first)
every_front = pytest.mark.parametrize("front", ["single", "vec", "tensor"])
