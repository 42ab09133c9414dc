"""The envs whose snapshots and statistics are stored.

`python -m tests.compatibility.stored` writes the files that are missing, and never touches one that exists.
An entry stands for a user's program, so it stays as it is once it has a file.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch

import sekai
from sekai import finance, tensor
from sekai.tensor import _snapshot
from sekai.wrappers import _statistics as statistics
from tests.conformance.helpers import leaves

SNAPSHOTS, STATISTICS = (Path(__file__).with_name(name) for name in ("snapshots", "statistics"))
RECORDING = Path(__file__).with_name("books") / "format_1" / "short.npz"
N, HORIZON = 2, 4
WINDOW = {"episode_length": HORIZON, "lookback": 3}
SIDE_DATA = {"features": ["spread"], "exogenous": ["rate"], "defined_flags": True}


def prices(n_assets):
    """(20, n_assets) from whole numbers, and so the same on every machine."""
    return 100 + np.arange(20 * n_assets).reshape(20, n_assets) ** 2 % 23 / 4


def panel():
    closes = prices(3)
    closes[:6, 1] = closes[9:, 2] = np.nan
    return finance.MarketData(
        closes,
        fields={"volume": 1e5 * prices(3), "spread": prices(3) / 1e5},
        timestamps=np.datetime64("2020-01-01") + np.arange(20),
        assets=["A", "B", "C"],
        exogenous={"rate": np.arange(20) / 1000},
    )


def make(id, **parameters):
    return sekai.make_tensor(id, N, dtype=torch.float64, **parameters)


def portfolio(model, **parameters):
    return make("Portfolio-v0", model=model, **WINDOW, **parameters)


def on_a_panel():
    cost = finance.SpreadCost() + finance.SquareRootImpact() + finance.FixedCost(5.0)
    reward = finance.LogReturn() - 0.5 * finance.DrawdownPenalty() + 1e-4 * finance.DifferentialSharpe(0.3)
    terms = {"transaction_cost": cost, "reward": reward, "sampler": "sequential"}
    return make("Market-v0", data=panel(), max_assets=2, exogenous=["rate"], **terms, **WINDOW)


def at_the_next_open():
    data = panel().with_fields(open=prices(3) + 0.1, funding=prices(3) / 1e6)
    terms = {"fill": "next_open", "cash_rate": "rate", "funding": "funding", "rebalance_every": 2}
    return make("Market-v0", data=data, **terms, **WINDOW)


def under_rules():
    closes = prices(3)
    closes[6:9, 1] = np.nan
    data = finance.MarketData(closes, fields={"high": closes * 1.02, "low": closes * 0.97})
    rules = {"constraints": [finance.MaxWeight(0.4), finance.MaxTurnover(0.6)], "stop_loss": 0.04}
    terms = {"gaps": "halt", "max_assets": 2, "universe": "random", "reward": finance.ActiveReturn()}
    return make("Market-v0", data=data, **rules, **terms, **WINDOW)


def varied():
    model = finance.GARCH(omega=sekai.LogUniform(1e-6, 1e-5), mu=sekai.Uniform([0, 1], [1, 2]))
    return tensor.ParameterObservation(portfolio(model, transaction_cost=sekai.PerEnv([0.001, 0.002])))


def order_book(**traders):
    flow = finance.ZeroIntelligenceFlow(limit_rate=1, market_rate=1, cancel_rate=0.02)
    session = {"session_length": HORIZON / 2, "decision_interval": 0.5, "warmup": 0.25}
    return make("LimitOrderBook-v0", flow=flow, levels=2, max_trades=3, **session, **traders)


def recorded(id, **parameters):
    terms = {"session_length": HORIZON, "levels": 2, "max_trades": 3, "latency": 0.25, "taker_fee": 1e-4}
    return make(id, data=finance.BookData.load(RECORDING), **terms, **parameters)


def on_a_desk():
    data = finance.BookData.load(RECORDING)
    terms = {
        "side": "both",
        "initial_inventory": sekai.Uniform(50, 90),
        "max_improvement": 2,
        "quote_sizes": (1, 3),
    }
    features = [data.bars(1)[["volume"]], data.bars(2)[["volume"]]]
    return make("ExecutionReplay-v0", data=[data, data], features=features, session_length=HORIZON, **terms)


class Doubled(tensor.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


def wrapped():
    env = tensor.RecordEpisodeStatistics(tensor.TimeLimit(make("Trading-v0", **WINDOW), 3), deque_size=3)
    env = tensor.NormalizeObservation(tensor.TimeAwareObservation(env), clip=5.0)
    env = tensor.FlattenObservation(tensor.FrameStackObservation(env, 2))
    return tensor.NormalizeReward(Doubled(tensor.ActionMaskObservation(env)), gamma=0.9)


def transformed():
    env = tensor.ClipAction(tensor.RescaleAction(make("MarketMaking-v0", n_steps=HORIZON), -1.0, 1.0))
    return tensor.TransformReward(tensor.TransformObservation(env, torch.tanh), torch.tanh)


ENVS = {
    "trading": lambda: make("Trading-v0", **WINDOW),
    "portfolio": lambda: make("Portfolio-v0", n_assets=3, **WINDOW),
    "market": lambda: make("Market-v0", **WINDOW),
    "market_making": lambda: make("MarketMaking-v0", n_steps=HORIZON),
    "execution": lambda: make("OptimalExecution-v0", n_steps=HORIZON),
    "order_book": order_book,
    "traders": lambda: order_book(n_agents=2, latency=0.2, tie_break="random"),
    "book_replay": lambda: recorded("BookReplay-v0", order_size=3),
    "execution_replay": lambda: recorded("ExecutionReplay-v0"),
    "desk": on_a_desk,
    "hedging": lambda: make("Hedging-v0", n_steps=HORIZON, lookback=2),
    "hedging_history": lambda: make("Hedging-v0", n_steps=HORIZON, kind="put", data=prices(1)),
    "signals": lambda: make("SignalTrading-v0", n_steps=HORIZON),
    "hidden_signals": lambda: make(
        "SignalTrading-v0", n_steps=HORIZON, n_assets=2, corr=0.3, observe_signals=False, lookback=3
    ),
    "history": lambda: make("Portfolio-v0", prices=prices(2), **WINDOW),
    "panel": on_a_panel,
    "next_open": at_the_next_open,
    "rules": under_rules,
    "features": lambda: make("Trading-v0", data=panel().select("A"), **SIDE_DATA, **WINDOW),
    "varied": varied,
    "wrapped": wrapped,
    "transformed": transformed,
    "heston": lambda: portfolio(finance.Heston(n_assets=2), reward=finance.MeanVariance(3.0)),
    "garch": lambda: portfolio(finance.GARCH(), reward=finance.SimpleReturn()),
    "jumps": lambda: portfolio(
        finance.MertonJumpDiffusion(jump_intensity=99), reward=finance.ProfitAndLoss()
    ),
    "reverting": lambda: portfolio(finance.MeanReverting(), transaction_cost=finance.NoCost()),
    "pair": lambda: portfolio(finance.CointegratedPair(), transaction_cost=finance.ProportionalCost(0.01)),
    "bootstrap": lambda: portfolio(finance.BlockBootstrap(prices(2) / 1e4, block_size=3)),
}


def intraday():
    opens = pd.bdate_range("2023-03-06", periods=5) + pd.Timedelta(hours=10)
    times = np.concatenate([pd.date_range(start, periods=4, freq="h") for start in opens])
    return make("Market-v0", data=finance.MarketData(prices(2), timestamps=times), **WINDOW)


def narrow():
    return tensor.RecordEpisodeStatistics(sekai.make_tensor("Market-v0", N, cash_rate=0.03, **WINDOW))


def labelled():
    rates = pd.Series({"B": 0.002, "A": 0.001})
    return make(
        "Portfolio-v0", prices=pd.DataFrame(prices(2), columns=["A", "B"]), transaction_cost=rates, **WINDOW
    )


# Envs that a later release corrected, so that their files in format_1/corrected go on with other numbers.
CORRECTED = {"intraday": intraday, "narrow": narrow, "labelled": labelled}

NORMALIZERS = {"observation": "NormalizeObservation", "reward": "NormalizeReward"}
NORMALIZED = {"id": "Market-v0", **WINDOW}


def under_way(env):
    """In the middle of the second episode."""
    env.reset(seed=11)
    for _ in range(HORIZON + 1):
        env.step(env.sample_action())
    return env


def snapshot_file(name):
    env = under_way((ENVS | CORRECTED)[name]())
    snapshot, observed = env.state_dict(), dict(leaves(env.observe()))
    actions, results = [], []
    for _ in range(HORIZON + 1):
        actions.append(env.sample_action())
        results.append(env.step(actions[-1]))
    future = {"actions": torch.stack(actions), "results": dict(leaves(torch.stack(results)))}
    return {"snapshot": snapshot, "observed": observed, **future}


def statistics_file(name):
    env = under_way(getattr(tensor, NORMALIZERS[name])(make(**NORMALIZED)))
    env.update_running_mean = False
    return env.statistics()


def write_new(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        torch.save(content, file)


def write_missing(snapshots=SNAPSHOTS, saved_statistics=STATISTICS):
    for folder, version, names, content in [
        (snapshots, _snapshot.FORMAT, ENVS, snapshot_file),
        (saved_statistics, statistics.FORMAT, NORMALIZERS, statistics_file),
    ]:
        for name in names:
            path = folder / f"format_{version}" / f"{name}.pt"
            if path.exists():
                print("refusing to overwrite", path)
            else:
                write_new(path, content(name))
                print("wrote", path)


if __name__ == "__main__":
    write_missing()
