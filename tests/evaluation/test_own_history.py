"""A user's market on a history: the one of docs/new_market.md, beside Trading-v0."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import sekai
from sekai import tensor
from sekai.dynamics import EpisodeWindows
from sekai.finance import MarketData
from tests.conformance import how_to
from tests.pages import ROOT, blocks

_PAGE = dict(vars(how_to))
_SOURCE = next(
    block for block in blocks(ROOT / "docs" / "new_market.md", "python") if "class Timing" in block
)
exec(_SOURCE.partition("sekai.register")[0], _PAGE)
Timing, ID = _PAGE["Timing"], "test/Timing-v0"

evaluate = partial(sekai.evaluate, progress=False)
MOVES = np.random.default_rng(0).normal(0, 0.01, 60)
PRICES = pd.Series(np.exp(MOVES.cumsum()), pd.bdate_range("2024", periods=60), name="SPY")
every_front = pytest.mark.parametrize("make", [sekai.make, sekai.make_vec, sekai.make_tensor])


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(sekai.registry._entries, "REGISTERED", dict(sekai.registry._entries.REGISTERED))
    sekai.register(ID, Timing)


def all_in(observation):
    return 0 * observation + 1


def seen(result):
    return np.asarray(result["observation"] if hasattr(result, "keys") else result[0]).item()


@every_front
def test_its_intervals_are_those_of_a_built_in_market(make):
    own = evaluate(make(ID, data=PRICES, episode_length=5), all_in, 30)
    built_in = sekai.make_tensor(
        "Trading-v0", 30, prices=PRICES, lookback=1, episode_length=5, transaction_cost=0
    )
    expected = evaluate(built_in, sekai.baselines.buy_and_hold, 30)
    assert own.independent_episodes == expected.independent_episodes < 12
    for column in ("mean", "ci_low", "ci_high"):
        assert own["all_in"][column] == approx(expected["buy_and_hold"][column], abs=1e-6)


@every_front
def test_it_takes_a_start_and_a_new_sampler(make):
    env, returns = make(ID, data=PRICES), PRICES.pct_change()
    assert seen(env.reset(options={"start": "2024-01-13"})) == approx(returns["2024-01-15"])
    with pytest.raises(ValueError, match="rows 1 to 39"):
        env.reset(options={"start": 40})
    env.sampler = 7
    assert seen(env.reset()) == approx(returns.iloc[8])
    with pytest.raises(ValueError, match="would change the episodes' windows"):
        env.episode_length = 30
    assert env.episode_length == 20


def test_a_backtest_without_weights_or_costs():
    result = sekai.backtest(all_in, PRICES, market=ID)
    assert result.equity.to_numpy() == approx(PRICES.iloc[1:].to_numpy() / PRICES.iloc[1])
    assert list(result.frame.index) == list(PRICES.index[1:])
    assert result.weights.empty and np.isnan(result.summary.total_cost) and "nan" not in str(result)
    assert ID in str(result) and result.plot().axes


def test_a_backtest_with_weights_and_an_equity_in_currency():
    class Reporting(Timing):
        def info(self, state, details):
            return {"equity": 1e6 * state.equity}

        def weights_by_asset(self, state, action):
            return 0 * state.equity[:, None] if action is None else action.clamp(0, 1)

    sekai.register("test/Reporting-v0", Reporting)
    result = sekai.backtest(lambda _: [[3.0]], PRICES, market="test/Reporting-v0")
    assert result.weights["SPY"].tolist() == [1] * 58 + [0]
    assert result.equity.iloc[-1] == approx(PRICES.iloc[-1] / PRICES.iloc[1])


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"info": lambda *_: {}}, "equity"),
        ({"episode_windows": lambda _: None}, "declares no episode_windows"),
        ({"episode_windows": lambda _: (1, 2)}, "must return EpisodeWindows"),
    ],
)
def test_a_backtest_says_what_the_market_lacks(methods, cause):
    sekai.register("test/Lacking-v0", type("Lacking", (Timing,), methods))
    with pytest.raises(ValueError, match=cause):
        sekai.backtest(all_in, PRICES, market="test/Lacking-v0")


def test_a_backtest_refuses_a_simulated_market():
    with pytest.raises(ValueError, match="trades a price history"):
        sekai.backtest(all_in, PRICES, market="MarketMaking-v0")


@dataclass(frozen=True, eq=False, kw_only=True)
class Holding(how_to.Spread):
    table: Any = None


class Simulated(Holding):
    def episode_windows(self):
        return None


@pytest.mark.parametrize(
    ("market", "table", "warns"),
    [
        *(
            (Holding, table, True)
            for table in (MarketData(PRICES), PRICES[:9], MOVES, [*MOVES], torch.ones(99, 2))
        ),
        *((Holding, table, False) for table in (None, np.eye(4), ["name"] * 99, np.float64(1))),
        (Simulated, MOVES, False),
    ],
)
def test_a_history_without_windows_gets_a_warning(market, table, warns):
    env = tensor.DynamicsTensorEnv(market(table=table, n_steps=2), 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        evaluate(env, sekai.baselines.random, 2)
    assert any("table looks like a history" in str(one.message) for one in caught) == warns


class Replay(sekai.Env):
    observation_space = action_space = sekai.Box(0.0, 1.0, (1,))

    def __init__(self):
        self.moves = MOVES

    def reset(self, *, seed=None, options=None):
        self.row = (options or {}).get("start", 0)
        return sekai.ResetResult(np.zeros(1, np.float32), {})

    def step(self, action):
        return sekai.StepResult(np.zeros(1, np.float32), self.moves[self.row + 1], False, True, {})


def test_a_numpy_env_can_declare_its_windows_too():
    class Declaring(Replay):
        def episode_windows(self):
            return EpisodeWindows(self.moves, 1, sampler="sequential")

    with pytest.warns(UserWarning, match="Replay.moves"):
        evaluate(Replay(), all_in, 2)
    result = evaluate(Declaring(), all_in, 118)
    assert result.returns["all_in"].tolist() == [*MOVES[1:]] * 2
    assert result.independent_episodes == approx(59)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"data": None}, "data must be"),
        ({"episode_length": 60}, "60 rows"),
        ({"episode_length": 0}, "episode_length"),
        ({"lookback": -1}, "lookback"),
        ({"sampler": 55}, "only 55 windows"),
    ],
)
def test_bad_windows_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        EpisodeWindows(**{"data": MOVES, "episode_length": 5} | arguments)
