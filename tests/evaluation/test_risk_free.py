"""Neither interest nor rounding counts as skill."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import sekai
from sekai import baselines, tensor

evaluate = partial(sekai.evaluate, progress=False)
PRICES = np.exp(np.random.default_rng(0).normal(0, 0.02, 42).cumsum())
MOVES = PRICES[2:] / PRICES[1:-1] - 1
MARKET = {"data": PRICES, "lookback": 1, "episode_length": 40, "transaction_cost": 0}


def tenth(observation):
    return {"asset_0": 0.1}


def sharpe(excess, periods=252):
    return excess.mean() / excess.std(ddof=1) * periods**0.5


@pytest.mark.parametrize("make", [sekai.make, sekai.make_vec, sekai.make_tensor])
def test_a_tenth_in_the_asset_has_the_assets_own_sharpe_ratio(make):
    env = make("Market-v0", cash_rate=0.05, **MARKET)
    result = evaluate(env, tenth, 1)
    assert result["tenth"]["sharpe"] == approx(sharpe(MOVES - 0.05 / 252), rel=1e-3)
    assert result.risk_free == result.to_dict()["risk_free"] == 0.05 and "above 5.00%" in str(result)
    for rate in (0, 0.02):
        exact = sharpe(0.1 * MOVES + (0.9 * 0.05 - rate) / 252)
        assert evaluate(env, tenth, 1, risk_free=rate)["tenth"]["sharpe"] == approx(exact, rel=1e-3)


def test_each_sub_env_has_its_own_rate():
    env = sekai.make_vec("Market-v0", 2, vectorization_mode="sync", **MARKET)
    env.set_attr("cash_rate", [0.0, 0.2])
    result = evaluate(env, [tenth, baselines.all_cash], 2)
    assert result["tenth"]["sharpe"] == approx(sharpe(np.append(MOVES, MOVES - 0.2 / 252)))
    assert result["all_cash"]["sharpe"] == 0


@pytest.mark.parametrize("risk_free", [None, 0.0, 0.1])
@pytest.mark.parametrize(
    "make",
    [
        lambda: sekai.make_tensor("Market-v0", 2, cash_rate=0.03, episode_length=60),
        lambda: sekai.make_tensor("Market-v0", 2, cash_rate=0.03, episode_length=60, dt=1 / 525_960),
        lambda: sekai.make_vec("Market-v0", 2, cash_rate=0.03, episode_length=60, dt=1 / 525_960),
        lambda: tensor.from_numpy(partial(sekai.make, "Market-v0", cash_rate=0.3, **MARKET), 2),
    ],
)
def test_cash_has_no_sharpe_ratio_and_no_volatility(make, risk_free):
    row = evaluate(make(), baselines.all_cash, 2, risk_free=risk_free)["all_cash"]
    assert (row["sharpe"], row["volatility"]) == (0, 0)


def test_a_tiny_position_in_float64_is_still_risk():
    env = sekai.make_tensor("Market-v0", 1, dtype=torch.float64, cash_rate=0.05, **MARKET)
    row = evaluate(env, {"tiny": lambda _: {"asset_0": 1e-6}}, 1)["tiny"]
    assert row["sharpe"] == approx(sharpe(MOVES - 0.05 / 252), rel=1e-4)


@pytest.mark.parametrize(
    ("options", "periods", "step"),
    [({}, 252, 1 / 252), ({"dt": 1 / 12}, 12, 1 / 12), ({"periods_per_year": 52}, 52, 1 / 252)],
)
def test_a_backtests_ratios_are_above_the_interest_that_it_earned(options, periods, step):
    result = sekai.backtest(tenth, PRICES, lookback=1, transaction_cost=0, cash_rate=0.05, **options)
    excess = MOVES - 0.05 * step
    assert result.summary.sharpe_ratio == approx(sharpe(excess, periods))
    shortfall = np.mean(excess.clip(max=0) ** 2) ** 0.5
    assert result.summary.sortino_ratio == approx(excess.mean() / shortfall * periods**0.5)


def test_a_backtest_takes_another_rate_and_names_its_market():
    def hold(observation):
        return torch.tensor([2])

    result = sekai.backtest(hold, pd.Series(PRICES), lookback=1, transaction_cost=0, risk_free=0.04)
    assert result.summary.sharpe_ratio == approx(sharpe(MOVES - 0.04 / 252))
    assert result.market == "Trading-v0" and "on Trading-v0" in str(result) and "above 4.00%" in str(result)
    cash = sekai.backtest(baselines.all_cash, PRICES, lookback=1, cash_rate=0.04)
    assert (cash.market, cash.summary.sharpe_ratio) == ("Market-v0", 0)


def test_a_bad_rate_is_named():
    for run in (partial(evaluate, "Market-v0", tenth), partial(sekai.backtest, tenth, PRICES)):
        with pytest.raises(ValueError, match="risk_free"):
            run(risk_free=np.nan)
