"""Interest rates and funding that are read from the data."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from pytest import approx

import sekai
from sekai import PerEnv, finance
from sekai.finance import MarketData
from tests.conformance.cases import history

NAN = math.nan
FLAT = MarketData(np.ones((5, 2)))
SETTINGS = {"lookback": 1, "episode_length": 3, "transaction_cost": 0, "dt": 0.5, "allow_short": True}


def infos(data, weights, **rates):
    env = sekai.make("Market-v0", data=data, **SETTINGS | rates)
    env.reset(seed=0)
    return [env.step(weights).info for _ in range(3)]


def financing(data, weights, **rates):
    return [info["financing"] for info in infos(data, weights, **rates)]


def test_a_rate_is_the_last_one_known_at_the_decision():
    steps = infos(FLAT.with_exogenous(bills=[0.1, NAN, 0.2, NAN, 0.9]), [0, 0], cash_rate="bills")
    assert [info["cash_rate"] for info in steps] == [0.1, 0.2, 0.2]
    assert steps[-1]["equity"] == approx(1.05 * 1.1 * 1.1)


def test_each_asset_has_its_own_fee_and_one_without_any_pays_the_median():
    data = FLAT.with_fields(fee=[[NAN, NAN], [0.2, NAN], [NAN, 0.8], [0.4, NAN], [0.9, 0.9]])
    assert financing(data, [-0.5, -0.25], borrow_rate="fee") == approx([-0.075, -0.15, -0.2])


def test_longs_pay_and_shorts_earn_the_funding_of_the_row_that_they_reach():
    data = FLAT.with_fields(funding=[[0.5, 0.5], [0.5, 0.5], [0.02, 0], [NAN, 0.04], [-0.02, NAN]])
    assert financing(data, [0.5, -0.25], funding="funding") == approx([-0.01, 0.01, 0.01])


@pytest.mark.parametrize("rates", [{"funding": "paid"}, {"borrow_rate": "paid", "dt": 2}])
def test_a_batch_notices_ruin_by_financing(rates):
    data = FLAT.with_fields(paid=np.full((5, 2), 0.6 if "dt" in rates else -0.6))
    env = sekai.make_tensor("Market-v0", 1, data=data, max_leverage=2, **SETTINGS | rates)
    env.reset(seed=0)
    assert env.step(-torch.ones(1, 2))["terminated"].item() and env.elapsed_steps.item() == 0


def test_a_rate_can_be_changed_to_a_series_and_back():
    env = sekai.make("Market-v0", data=FLAT.with_exogenous(bills=[0.2] * 5), **SETTINGS)
    assert "cash_rate" not in env.reset(seed=0)[1]
    with pytest.raises(ValueError, match="not among"):
        env.cash_rate = "bonds"
    env.cash_rate = "bills"
    assert env.step([0, 0]).info["financing"] == 0.1
    env.cash_rate = 0.4
    assert env.step([0, 0]).info["financing"] == 0.2


def test_a_few_rates_above_one_are_pointed_out():
    with pytest.warns(UserWarning, match="reaches 2.4, or 240% a year"):
        infos(FLAT.with_exogenous(bills=[0.1, 0.1, 0.3, 1.5, 2.4]), [0, 0], cash_rate="bills")


SIDE_DATA = FLAT.with_exogenous(
    percent=[4.5] * 5, late=[NAN, NAN, 0, 0, 0], curve=np.zeros((5, 2)), both=[0] * 5, negative=[-0.1] * 5
).with_fields(both=np.zeros((5, 2)), large=np.full((5, 2), 3), empty=np.full((5, 2), NAN))


@pytest.mark.parametrize(
    ("rates", "message"),
    [
        ({"cash_rate": "percent"}, "typically 4.5, or 450% a year"),
        ({"borrow_rate": "large"}, "divide one that is in percent by 100"),
        ({"margin_rate": "late"}, "no value on or before row 1"),
        ({"borrow_rate": "empty"}, "no value on or before row 1"),
        ({"cash_rate": "curve"}, "one column, but it has 2"),
        ({"cash_rate": "large"}, "not among the data's exogenous series"),
        ({"borrow_rate": "both"}, "both a field and an exogenous series"),
        ({"borrow_rate": "negative"}, "must not be negative"),
        ({"funding": "percent"}, "not among the data's fields"),
        ({"funding": "large"}, "between -1 and 1"),
        ({"funding": "empty"}, "NaN wherever"),
        ({"funding": 0.01}, "must be the name of a field"),
        ({"cash_rate": "late", "data": None}, "a simulated market has none"),
        ({"funding": "both", "data": None}, "a simulated market has none"),
    ],
)
def test_a_rate_that_cannot_be_used_is_refused(rates, message):
    with pytest.raises(ValueError, match=message):
        sekai.make("Market-v0", **SETTINGS | {"data": SIDE_DATA} | rates)


PRICES, BILLS = history(1, rows=22)[:, 0], np.linspace(0, 0.5, 22)
MARKET = {"data": MarketData(PRICES, exogenous={"bills": BILLS}), "lookback": 1, "episode_length": 20}
MARKET |= {"transaction_cost": 0}


def half(observation):
    return {"asset_0": 0.5}


def sharpe(*paths):
    """Of half in the asset, over episodes that each have the annual rates (20,) of one of `paths`."""
    moves = PRICES[2:] / PRICES[1:-1] - 1
    excess = np.concatenate([0.5 * moves + (0.5 * rates - rates.mean()) / 252 for rates in paths])
    return excess.mean() / excess.std(ddof=1) * 252**0.5


@pytest.mark.parametrize(
    "make",
    [
        sekai.make,
        sekai.make_vec,
        partial(sekai.make_vec, num_envs=2, vectorization_mode="sync"),
        partial(sekai.make_tensor, info=False),
    ],
)
def test_evaluate_measures_above_the_episodes_mean_rate(make):
    result = sekai.evaluate(make("Market-v0", cash_rate="bills", **MARKET), half, 1, progress=False)
    assert result.risk_free == approx(BILLS[1:-1].mean())
    assert result["half"]["sharpe"] == approx(sharpe(BILLS[1:-1]), rel=1e-4)


@pytest.mark.parametrize("make", [sekai.make_vec, sekai.make_tensor])
def test_evaluate_measures_each_env_above_its_own_rate(make):
    result = sekai.evaluate(
        make("Market-v0", 2, cash_rate=PerEnv([0, 0.4]), **MARKET), half, 2, progress=False
    )
    assert result["half"]["sharpe"] == approx(sharpe(np.zeros(20), np.full(20, 0.4)), rel=1e-4)


def test_evaluate_measures_each_episode_above_its_own_draw():
    env = sekai.make_tensor("Market-v0", 3, cash_rate=sekai.Uniform(0, 0.5), **MARKET)
    drawn = env.reset(seed=0)["info", "parameters", "cash_rate"].tolist()
    result = sekai.evaluate(env, half, 3, progress=False)
    assert result["half"]["sharpe"] == approx(sharpe(*(np.full(20, rate) for rate in drawn)), rel=1e-4)


def test_evaluate_keeps_the_rate_while_other_envs_have_finished():
    data = MarketData([1, 1, 3, 3, 3, 3], exogenous={"bills": [0.1] * 6})
    settings = {"lookback": 1, "episode_length": 4, "allow_short": True, "autoreset": False}
    env = sekai.make_vec("Market-v0", 2, vectorization_mode="sync", data=data, cash_rate="bills", **settings)
    result = sekai.evaluate(env, lambda _: np.array([[-1.0], [0.0]]), 2, progress=False)
    assert result.risk_free == approx(0.1)


@pytest.mark.parametrize(
    ("rate", "rates"), [("bills", BILLS[1:-1]), (sekai.Uniform(0.3, 0.3), np.full(20, 0.3))]
)
def test_record_performance_measures_above_the_episodes_mean_rate(rate, rates):
    env = finance.RecordPerformance(sekai.make("Market-v0", cash_rate=rate, **MARKET))
    env.reset(seed=0)
    for _ in range(20):
        env.step([0.5, 0.5])
    assert env.last_summary.sharpe_ratio == approx(sharpe(rates))
