"""In a pass over a history, later rows change no earlier ones, and a policy sees what training showed."""

import numpy as np
import pandas as pd
import pytest

import sekai
from sekai import baselines, finance, tensor

STRATEGIES = {
    "equal": baselines.equal_weight,
    "hold": baselines.buy_and_hold,
    "inverse": baselines.inverse_volatility,
    "tilt": baselines.momentum_tilt,
    "least": baselines.min_variance(window=20),
}


def prices(rows=70, names="xyz"):
    moves = np.random.default_rng(5).normal(0, 0.02, (rows, len(names)))
    return pd.DataFrame(np.exp(moves.cumsum(0)), pd.bdate_range("2021", periods=rows), list(names))


@pytest.mark.parametrize("cost", [1e-3, finance.SquareRootImpact()], ids=["rate", "impact"])
def test_a_late_delisting_changes_no_earlier_row_of_a_study(cost):
    delisted = prices()
    delisted.iloc[-1, 0] = np.nan
    volume = {"volume": np.full(delisted.shape, 1e7)}
    first, second = (
        sekai.backtest(STRATEGIES, finance.MarketData(table, fields=volume), transaction_cost=cost)
        for table in (prices(), delisted)
    )
    assert (first.market, second.market) == ("Portfolio-v0", "Market-v0")
    pd.testing.assert_frame_equal(first.equity[:-1], second.equity[:-1], rtol=1e-12)


def test_one_asset_starts_on_the_same_row_in_every_market():
    first, *others = (
        sekai.backtest(baselines.buy_and_hold, prices(names="x"), market=market).equity
        for market in ("Trading-v0", "Portfolio-v0", "Market-v0")
    )
    for other in others:
        pd.testing.assert_series_equal(first, other)


@pytest.mark.parametrize("wrappers", [[], [tensor.FlattenObservation]], ids=["bare", "wrapped"])
def test_the_data_of_the_env_ends_at_the_decision(wrappers):
    data = finance.MarketData(prices(), fields={"signal": prices()}, exogenous={"rate": np.arange(70.0)})
    seen = []

    def policy(env, observation):
        shown = env.get_attr("data")
        assert len(shown) == len(shown.field("signal")) == len(env.unwrapped.prices)
        np.testing.assert_array_equal(shown.prices, data.prices[: len(shown)])
        seen.append(shown.exogenous_series("rate")[-1])
        return {"x": 1, "y": 0, "z": 0}

    sekai.backtest(policy, data, wrappers=wrappers)
    sekai.decide(policy, data, wrappers=wrappers)
    sekai.walk_forward(lambda *_: policy, data, train_size=50, test_size=7, wrappers=wrappers, progress=False)
    assert seen == [*range(30, 69), *range(30, 70), *range(49, 69)]


@pytest.mark.filterwarnings("error")
def test_a_pass_holds_through_a_gap_unless_it_is_told_otherwise():
    table = pd.DataFrame({"x": [8.0] * 4 + [np.nan] * 2 + [6.0] * 3}, pd.bdate_range("2021", periods=9))
    settings = {"lookback": 1, "transaction_cost": 0}
    study = sekai.walk_forward(
        lambda *_: baselines.buy_and_hold, table, train_size=2, test_size=3, progress=False, **settings
    )
    assert study.equity["policy"].iloc[-1] == pytest.approx(0.75)
    for market in (None, "Market-v0"):
        ends = [
            sekai.backtest(baselines.buy_and_hold, table, market=market, **settings, **gaps).equity.iloc[-1]
            for gaps in ({}, {"gaps": "delist"})
        ]
        assert ends == pytest.approx([0.75, 1])


@pytest.mark.parametrize(("settings", "length"), [({}, 252), ({"episode_length": 7}, 7)])
def test_the_equity_that_is_shown_starts_again_as_in_training(settings, length):
    shown = []

    def policy(observation):
        shown.append(observation["account"][0, 0].item())
        return {"asset_0": 1.0}

    rising = np.exp(0.01 * np.arange(300))
    result = sekai.backtest(policy, rising, market="Market-v0", lookback=1, transaction_cost=0, **settings)
    assert shown == pytest.approx(0.01 * (np.arange(298) % length))
    assert result.equity.iloc[-1] == pytest.approx(np.exp(2.98))
