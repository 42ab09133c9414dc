"""The entropic risk of final wealth."""

import numpy as np
import pytest
from pytest import approx
from scipy.special import logsumexp

import sekai
from sekai import baselines
from sekai.evaluation._risk import entropic_risk

# With no aversion to risk in its reward, an episode's return is its final wealth.
NEUTRAL = {"n_steps": 3, "risk_aversion": 0.0}


def evaluate(env, policy=baselines.delta_hedge, episodes=10, **options):
    return sekai.evaluate(env, {"it": policy}, episodes, progress=False, **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sekai.make("Hedging-v0", **NEUTRAL),
        lambda: sekai.make_vec("Hedging-v0", 4, **NEUTRAL),
        lambda: sekai.make_vec("Hedging-v0", 4, vectorization_mode="sync", autoreset=False, **NEUTRAL),
        lambda: sekai.make_tensor("Hedging-v0", 4, info=False, **NEUTRAL),
    ],
    ids=["single", "vec", "sync", "tensor"],
)
def test_it_is_of_the_wealth_that_episodes_end_with(make):
    result = evaluate(make(), risk_aversion=0.7)
    expected = logsumexp(-0.7 * result.returns["it"], b=1 / 10) / 0.7
    assert result["it"]["entropic_risk"] == approx(expected, rel=1e-5)
    assert "entropic(0.7)" in repr(result) and result.to_dict()["risk_aversion"] == 0.7
    neutral = evaluate(make())["it"]
    assert neutral["entropic_risk"] == approx(-neutral["mean"], rel=1e-5)


def test_normal_wealth_has_half_its_variance_times_the_markets_aversion():
    env = sekai.make_tensor("SignalTrading-v0", 20_000, n_steps=4, strengths=(0, 0), risk_aversion=0.4)
    result = evaluate(env, lambda seen: 0 * seen[:, :1] + 1, 20_000)
    # Buying one unit costs 0.5, and four unit shocks follow.
    assert result["it"]["entropic_risk"] == approx(0.5 + 0.4 * 4 / 2, abs=0.07)


def test_the_aversion_is_1_where_no_single_one_is_given():
    book = sekai.make_tensor(
        "BookReplay-v0", 2, data=sekai.finance.BookData.simulate(duration=9), session_length=3
    )
    unlike = sekai.SyncVecEnv(
        [lambda aversion=one: sekai.make("Hedging-v0", n_steps=2, risk_aversion=aversion) for one in (2, 3)]
    )
    assert evaluate(book, baselines.join_both_quotes).risk_aversion == evaluate(unlike).risk_aversion == 1


def test_a_market_without_wealth_has_none():
    result = evaluate("OptimalExecution-v0", baselines.twap)
    assert result.risk_aversion is None and "entropic_risk" not in result.to_frame()
    with pytest.raises(ValueError, match="risk_aversion"):
        evaluate("Hedging-v0", risk_aversion=-1)


def test_neither_a_large_nor_a_tiny_aversion_loses_the_answer():
    wealth = np.array([-5000.0, 1000.0])
    assert entropic_risk(wealth, 10.0) == approx(5000 - np.log(2) / 10, rel=1e-12)
    assert entropic_risk(wealth, 1e-18) == approx(2000, rel=1e-9)
