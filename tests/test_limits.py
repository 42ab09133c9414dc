"""Absurd sizes are refused before memory is spent on them, and large real ones are not.

The calls run in one child process, under a cap on its memory, so that a missing check cannot hurt the host.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import sekai
from sekai import baselines, finance, spaces, tensor, wrappers
from sekai.envs.finance import LimitOrderBookMarket, random_correlation, simulate_gbm
from sekai.finance import ZeroIntelligenceFlow as Flow

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")

ROOT = Path(__file__).parents[1]
MARGIN = 512 * 2**20  # bytes beyond the size of the process after its imports
RNG = np.random.default_rng(0)
TRADING, PORTFOLIO, MARKET = "Trading-v0", "Portfolio-v0", "Market-v0"
MAKING, EXECUTION, BOOK = "MarketMaking-v0", "OptimalExecution-v0", "LimitOrderBook-v0"
HEDGING, SIGNALS = "Hedging-v0", "SignalTrading-v0"
ENVS, ELEMENTS, WINDOW, PATH = 2**26, 2**33, 10**8, 250_000_000
HISTORY = np.ones((400, 500))
ON_HOST = finance.Randomized(lambda rng: finance.GBM(n_assets=10))


class OwnSampler(finance.RandomStart):
    """A subclass runs on the host."""


def call(function, *args, **kwargs):
    return lambda: function(*args, **kwargs)


def advance(until, **rates):
    book, flow = finance.OrderBook(), Flow(**rates)
    flow.initialise(book, RNG, mid=1000)
    flow.advance(book, RNG, until)


def helper(id, name, *args, **kwargs):
    return lambda: getattr(sekai.make(id, **kwargs), name)(*args)


def read_endless_messages():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "messages.csv"
        path.write_text("34200.5,1,7,100,200100,1\n" * 10_000)
        os.truncate(path, 2 * 10**10)  # a hole, which takes no room on the disk
        finance.read_book(path)


def set_sampler():
    sekai.make_tensor(TRADING, 2**20 + 1, prices=HISTORY[:, 0]).sampler = OwnSampler()


# (id, keywords, what the error names, the limit)
ON_EVERY_FRONT = [
    *[(id, {"lookback": 10**9}, "lookback", 10**6) for id in (TRADING, PORTFOLIO, MARKET)],
    *[(id, {"episode_length": 10**12}, "episode_length", 10**9) for id in (TRADING, PORTFOLIO, MARKET)],
    *[(id, {"n_steps": 10**12}, "n_steps", 10**9) for id in (MAKING, EXECUTION, HEDGING, SIGNALS)],
    *[(id, {"lookback": 10**9}, "lookback", 10**6) for id in (HEDGING, SIGNALS)],
    (SIGNALS, {"n_assets": 10**9}, "n_assets", 10**4),
    (SIGNALS, {"strengths": np.ones(10**4)}, "strengths", 1000),
    *[(SIGNALS, {name: range(10**10)}, name, 1000) for name in ("strengths", "half_lives")],
    *[(id, {"rebalance_every": 10**12}, "rebalance_every", 10**9) for id in (PORTFOLIO, MARKET)],
    *[(PORTFOLIO, {name: range(10**10)}, name, 10**6) for name in ("features", "exogenous")],
    (
        SIGNALS,
        {"n_assets": 10**4, "lookback": 10**5, "observe_signals": False},
        "lookback x n_assets",
        WINDOW,
    ),
    (PORTFOLIO, {"n_assets": 10**9}, "n_assets", 10**4),
    (PORTFOLIO, {"n_assets": 10**4, "lookback": 10**5}, "lookback x assets", WINDOW),
    (PORTFOLIO, {"model": ON_HOST, "episode_length": 10**8}, "episode_length", PATH),
    (MARKET, {"max_assets": 10**9}, "max_assets", 10**4),
    (MARKET, {"max_assets": 10**4, "lookback": 10**5}, "max_assets x lookback", WINDOW),
    (MAKING, {"max_inventory": 10**9}, "max_inventory", 2**24),
    (BOOK, {"levels": 10**9}, "levels", 1000),
    (BOOK, {"max_trades": 10**9}, "max_trades", 10**4),
    (BOOK, {"max_quote_offset": 10**9}, "max_quote_offset", 10**4),
    (BOOK, {"order_size": 10**9}, "order_size", 10**6),
    (BOOK, {"max_inventory": 10**12}, "max_inventory", 10**8),
    (BOOK, {"capacity": 10**9}, "capacity", 2**16),
    (BOOK, {"decision_interval": 1e-12}, "decision_interval", 10**9),
    (BOOK, {"decision_interval": 1e-320}, "decision_interval", 10**9),
    (BOOK, {"warmup": 1e12}, "warmup", 10**9),
    (BOOK, {"warmup": 1e7}, "warmup", 10**8),
    (BOOK, {"session_length": 1e7, "decision_interval": 1e7}, "decision_interval", 10**8),
    (BOOK, {"flow": Flow(limit_rate=1e6)}, "the flow", 10**9),
    (BOOK, {"flow": Flow(limit_rate=5e5, cancel_rate=0)}, "resting orders", 10**7),
]
# (id, num_envs, keywords, what the error names, the limit)
ON_BATCHES = [
    *[(id, 10**12, {}, "num_envs", ENVS) for id in (TRADING, PORTFOLIO, MARKET, MAKING, EXECUTION, BOOK)],
    (TRADING, 10**7, {"lookback": 10**4}, "num_envs x lookback", ELEMENTS),
    (PORTFOLIO, 10**6, {"n_assets": 100, "lookback": 1000}, "num_envs x lookback x assets", ELEMENTS),
    (PORTFOLIO, 10**7, {"prices": HISTORY}, "num_envs x the size of an observation", ELEMENTS),
    (MARKET, 10**6, {"max_assets": 10**4}, "num_envs x the size of an observation", ELEMENTS),
    (MARKET, 10**7, {"model": finance.GBM(n_assets=500), "max_assets": 1}, "num_envs x lookback", ELEMENTS),
    (MARKET, ENVS, {"data": HISTORY, "max_assets": 1}, "num_envs x assets", ELEMENTS),
    (PORTFOLIO, 10**4, {"model": ON_HOST, "episode_length": 10**6}, "num_envs x (lookback", ELEMENTS),
    (PORTFOLIO, 2 * 10**6, {"model": ON_HOST}, "num_envs, with a model", 2**20),
    (TRADING, 10**7, {"prices": HISTORY[:, 0], "sampler": OwnSampler()}, "num_envs, with a sampler", 2**20),
    (HEDGING, 10**7, {"lookback": 10**4}, "num_envs x the size of an observation", ELEMENTS),
    (SIGNALS, 10**7, {"n_assets": 1000}, "num_envs x the random numbers", ELEMENTS),
    (
        SIGNALS,
        10**4,
        {"n_assets": 10**4, "lookback": 3000, "observe_signals": False},
        "num_envs x the random",
        ELEMENTS,
    ),
    (
        HEDGING,
        2 * 10**6,
        {"model": finance.Randomized(lambda rng: finance.GBM())},
        "num_envs, with a model",
        2**20,
    ),
    (BOOK, 10**7, {"capacity": 2**16}, "num_envs x capacity", ELEMENTS),
    (BOOK, 10**7, {"max_trades": 10**4}, "num_envs x the size of an observation", ELEMENTS),
    (BOOK, 2, {"flow": Flow(limit_rate=1e5)}, "capacity", 2**16),
]
BATCHES = (sekai.make_vec, sekai.make_tensor)
# name: (call, what the error names, the limit)
ABSURD = {
    **{
        f"{make.__name__} {id} {'+'.join(kwargs)} {index}": (call(make, id, *size, **kwargs), *error)
        for index, (id, kwargs, *error) in enumerate(ON_EVERY_FRONT)
        for make, size in ((sekai.make, ()), *((make, (2,)) for make in BATCHES))
    },
    **{
        f"{make.__name__} {id} x {size} {'+'.join(kwargs)}": (call(make, id, size, **kwargs), *error)
        for id, size, kwargs, *error in ON_BATCHES
        for make in BATCHES
    },
    "sync": (call(sekai.make_vec, MAKING, 10**7, vectorization_mode="sync"), "num_envs", 2**17),
    "workers": (call(sekai.make_vec, MAKING, 10**4, vectorization_mode="proc"), "num_workers", 1024),
    "lifted": (call(tensor.from_numpy, call(sekai.make, MAKING), 10**7), "num_envs", 2**16),
    "a sampler set later": (set_sampler, "num_envs, with a sampler", 2**20),
    "traders": (call(LimitOrderBookMarket, 10**9), "n_agents", 10**4),
    "their decisions": (call(LimitOrderBookMarket, decision_intervals=[1, 1e-12]), "interval", 10**9),
    **{name: (call(Flow, **{name: 10**12}), name, 10**6) for name in ("limit_rate", "market_rate")},
    "cancel_rate": (call(Flow, cancel_rate=1e300), "cancel_rate", 10**6),
    "max_offset": (call(Flow, max_offset=10**9), "max_offset", 10**4),
    "advance": (call(advance, 1e12), "until", 10**8),
    "advance, no cancels": (call(advance, 2e6, cancel_rate=0), "resting orders", 10**7),
    "initialise": (call(Flow().initialise, finance.OrderBook(), RNG, mid=9, levels=10**9), "levels", 10**6),
    "depth": (call(finance.OrderBook().depth, 10**12), "levels", 10**7),
    "a recording": (call(finance.BookData.simulate, duration=1e12), "duration", 500_000_000),
    "its levels": (call(finance.BookData.simulate, levels=10**9), "levels", 1000),
    "levels to read": (call(finance.read_book, [], levels=10**9), "levels", 1000),
    "messages to read": (read_endless_messages, "messages.csv", 500_000_000),
    "optimum": (helper(MAKING, "optimal_value", n_steps=10**9, max_inventory=10**7), "inventories", 10**7),
    "exact value": (helper(MAKING, "exact_value", np.abs, n_steps=10**6, max_inventory=1), "steps", 10**5),
    **{
        name: (helper(EXECUTION, name, n_steps=10**9), "n_steps", 10**7)
        for name in ("almgren_chriss_actions", "almgren_chriss_trajectory", "optimal_value")
    },
    "best hedge": (helper(HEDGING, "optimal_value", n_steps=10**9), "n_steps x the prices", 400_000),
    "of a wild price": (helper(HEDGING, "optimal_value", sigma=1e6), "sigma", 3),
    "best trading": (helper(SIGNALS, "optimal_value", n_steps=10**9), "n_steps", 10**5),
    "simulate_gbm": (call(simulate_gbm, RNG, 10**9), "n_steps x assets", PATH),
    "a wide path": (call(finance.GBM(n_assets=5000).simulate, RNG, 10**6), "n_steps x assets", PATH),
    "a stepped path": (call(finance.Heston().simulate, RNG, 10**8), "n_steps", 10**7),
    "a host path": (call(ON_HOST.simulate, RNG, 10**9), "n_steps x assets", PATH),
    "paths": (call(finance.GBM().simulate, RNG, 1, n_paths=10**9), "n_paths", ENVS),
    "long paths": (call(finance.default_market().simulate, RNG, 10**5, n_paths=10**5), "n_paths x", ELEMENTS),
    **{
        model.__name__: (call(model, n_assets=10**9), "n_assets", 10**4)
        for model in (finance.GBM, finance.GARCH, finance.Heston, finance.MeanReverting)
        + (finance.MertonJumpDiffusion, finance.default_market)
    },
    "jumps": (call(finance.MertonJumpDiffusion, jump_intensity=[1e8] * 10**4), "jump_intensity", 2**24),
    "random_correlation": (call(random_correlation, RNG, 10**6), "n is", 10**4),
    "PerEnv": (call(sekai.PerEnv, range(10**10)), "PerEnv", ENVS),
    "a wide PerEnv": (call(sekai.PerEnv, np.broadcast_to(0.1, (10**6, 10**4))), "PerEnv", PATH),
    "Uniform": (call(sekai.Uniform, 0, range(10**10)), "the high of Uniform", ENVS),
    "history": (call(finance.GBM().history, 10**10), "n_rows x assets", PATH),
    "regimes": (call(finance.RegimeSwitching.fit, HISTORY, n_regimes=10**9), "n_regimes", 10),
    "fields": (call(finance.read_prices, "prices.csv", fields=range(10**10)), "fields", 10**6),
    "window": (call(baselines.min_variance, window=10**12), "window", 10**6),
    "SlotMap": (call(finance.SlotMap, 10**12), "max_slots", 2**24),
    "Box": (call(spaces.Box, 0, 1, (10**9,)), "shape", PATH),
    "statistics": (call(sekai.RunningMeanStd, (10**9,)), "shape", PATH),
    "one-hot": (call(sekai.space_utils.flatten_space, spaces.Discrete(10**12)), "flattened", PATH),
    "a batch of choices": (
        call(sekai.space_utils.batch_space, spaces.MultiDiscrete([2] * 1000), 10**7),
        "batch",
        ELEMENTS,
    ),
    "wide sync": (
        call(sekai.make_vec, TRADING, 10**5, vectorization_mode="sync", lookback=10**6),
        "num_envs x",
        10**9,
    ),
    "wide traders": (call(LimitOrderBookMarket, 10**4, max_trades=10**4), "n_agents x", 10**8),
    "many stacks": (
        lambda: tensor.FrameStackObservation(sekai.make_tensor(TRADING, 10**5), 10**5),
        "num_envs x",
        ELEMENTS,
    ),
    "MaskedBox": (call(spaces.MaskedBox, 0, 1, (3,), max_size=10**12), "MaskedBox", PATH),
    "stack": (lambda: wrappers.FrameStackObservation(sekai.make(MAKING), 10**9), "num_stack", 10**6),
    "wide stack": (
        lambda: tensor.FrameStackObservation(sekai.make_tensor(TRADING, lookback=10**5), 10**6),
        "a stack of observations",
        PATH,
    ),
    "queue": (lambda: tensor.RecordEpisodeStatistics(sekai.make_tensor(MAKING), 10**12), "deque_size", 10**7),
    "evaluate": (call(sekai.evaluate, MAKING, episodes=10**12), "episodes", 10**7),
}
LARGE = {
    "a million dealers": call(sekai.make_tensor, MAKING, 2**20),
    "a million portfolios": call(sekai.make_vec, PORTFOLIO, 2**20, n_assets=50, lookback=60),
    "a year of 500 assets": call(sekai.make_tensor, PORTFOLIO, 2**16, n_assets=500, lookback=252),
    "5,000 listings": lambda: sekai.make(MARKET, model=finance.default_market(5000), lookback=1260),
    "few slots on a wide history": call(
        sekai.make_tensor, MARKET, 2**20, data=HISTORY, max_assets=20, lookback=100
    ),
    "a year of seconds": call(sekai.make, TRADING, episode_length=365 * 86_400, lookback=86_400),
    "a busy day": call(sekai.make, BOOK, flow=Flow(5000, 500), session_length=23_400, decision_interval=1e-3),
    "many books": call(sekai.make_tensor, BOOK, 2**18, levels=50),
    "100 traders": call(LimitOrderBookMarket, 100),
    "a schedule by the second": helper(EXECUTION, "optimal_value", n_steps=5 * 23_400),
    "ten years of minutes": call(simulate_gbm, RNG, 10**6),
}


def outcome(attempt):
    try:
        attempt()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "accepted"


def cap_memory():
    import resource

    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + MARGIN, resource.getrlimit(resource.RLIMIT_AS)[1]))


def main():
    import torch

    torch.set_num_threads(1)  # each thread takes address space
    cap_memory()
    attempts = {name: row[0] for name, row in ABSURD.items()} | LARGE | {"cap": call(np.empty, MARGIN)}
    print(json.dumps({name: outcome(attempt) for name, attempt in attempts.items()}))


def test_absurd_sizes_are_refused_with_the_limit_named_and_large_ones_are_accepted():
    child = subprocess.run(
        [sys.executable, "-m", "tests.test_limits"], cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert child.returncode == 0, child.stderr
    outcomes = json.loads(child.stdout)
    assert "MemoryError" in outcomes["cap"]

    def names(text, what, limit):
        return (
            text.startswith("ValueError") and what in text and limit in numbers_in(text.split("limit of")[-1])
        )

    assert {name: outcomes[name] for name, row in ABSURD.items() if not names(outcomes[name], *row[1:])} == {}
    assert {name: outcomes[name] for name in LARGE} == dict.fromkeys(LARGE, "accepted")


def numbers_in(text):
    return {int(digits.replace(",", "")) for digits in re.findall(r"\d+(?:,\d{3})*", text)}


def test_every_limit_is_documented():
    assert {limit for *_, limit in ABSURD.values()} <= numbers_in((ROOT / "docs/limits.md").read_text())


if __name__ == "__main__":
    main()


@pytest.mark.parametrize(
    "make",
    [
        lambda: sekai.make_tensor("Portfolio-v0", 10**6, n_assets=10_000),
        lambda: sekai.make_vec("Portfolio-v0", 10**6, n_assets=10_000),
        lambda: sekai.make_vec("Portfolio-v0", 10**5, n_assets=10_000, vectorization_mode="sync"),
        lambda: sekai.make_tensor("Market-v0", 1000, max_assets=10_000, lookback=5000),
    ],
)
def test_a_batch_is_refused_before_its_market_builds_anything_large(make):
    sekai.make("Portfolio-v0")  # for its imports
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="num_envs x .* beyond the limit"):
            make()
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
