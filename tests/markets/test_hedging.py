"""Hedging-v0 against the plain reference, and its optimum against plain searches."""

import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import sekai
from sekai import baselines, finance
from tests.conformance.cases import history
from tests.conformance.helpers import assert_same, random_actions, rollout
from tests.reference.hedging import Hedging

ID = "Hedging-v0"
UNUSUAL = {"kind": "put", "strike": 52.0, "s0": 50.0, "maturity": 0.5, "sigma": 0.35, "cost": 0.01}
UNUSUAL |= {"implied_volatility": 0.25, "risk_aversion": 0.3}
RULES = (baselines.delta_hedge, baselines.whalley_wilmott)


def arguments(mu=0.0, **terms):
    """A drift needs a model."""
    if not mu:
        return terms
    market = Hedging(**terms)
    terms.pop("sigma", None)
    return terms | {"model": finance.GBM(mu, market.sigma, s0=3.0, dt=market.dt)}


def scores(policies, episodes, **terms):
    env = sekai.make_tensor(ID, episodes, info=False, **arguments(**terms))
    return sekai.evaluate(env, policies, episodes, progress=False)


@pytest.mark.parametrize(
    "terms", [{}, UNUSUAL, {"lookback": 3}, {"implied_volatility": 0.0}, {"sigma": 0.0}], ids=str
)
def test_an_episode_follows_the_reference(terms):
    env, market = sekai.make(ID, n_steps=8, **terms), Hedging(n_steps=8, **terms)
    actions = 1.5 * random_actions(env, 8)
    normals = np.random.default_rng(4).standard_normal(market.lookback + 8)
    first, *expected = market.episode(market.log_return(normals), actions)
    assert_same(env.reset(seed=4), {"observation": first.observation, "info": first.info}, 1e-10)
    assert_same([env.step(action) for action in actions], expected, 1e-10)


@pytest.mark.parametrize("lookback", [0, 3])
def test_a_window_of_a_history_is_scaled_to_s0(lookback):
    prices = pd.Series(7 * history(1)[:, 0], pd.bdate_range("2024", periods=60))
    terms = {"n_steps": 8, "maturity": 8 / 260, "lookback": lookback}
    env = sekai.make(ID, data=prices, **terms)
    actions = random_actions(env, 8)
    expected = Hedging(**terms).episode(np.diff(np.log(prices))[11 - lookback :], actions)
    results = [env.reset(options={"start": prices.index[11]}), *map(env.step, actions)]
    assert [result.info["timestamp"] for result in results] == list(prices.index[11:20])
    assert [result.info["wealth"] for result in results] == approx([one.info["wealth"] for one in expected])
    assert_same([result.observation for result in results], [one.observation for one in expected], 1e-10)


def test_a_gbm_model_gives_the_paths_of_sigma_from_s0():
    model = finance.GBM(0.0, 0.3, s0=5.0, dt=0.25 / 4)
    own, modelled = (
        sekai.make_tensor(ID, 5, n_steps=4, lookback=2, dtype=torch.float64, **source)
        for source in ({"sigma": 0.3}, {"model": model})
    )
    assert_same(rollout(modelled), rollout(own), 1e-10)
    assert modelled.optimal_value() == approx(own.optimal_value())


@pytest.mark.parametrize(("name", "value"), [("implied_volatility", 0.5), ("s0", 50.0), ("maturity", 1.0)])
def test_wealth_ends_as_the_premium_less_the_payoff_whatever_is_set_on_the_way(name, value):
    env = sekai.make(ID, n_steps=6, kind="put", strike=110.0)
    info = env.reset(seed=1).info
    cash = info["option_value"]
    for step in range(6):
        if step == 3:
            setattr(env, name, value)
        held = baselines.optimal(env, None)
        trade = held.item() - info["position"]
        cash -= trade * info["price"] + 0.002 * abs(trade) * info["price"]
        info = env.step(held).info
    payoff = max(110 - info["price"], 0)
    assert payoff > 0 and info["wealth"] == approx(cash + info["position"] * info["price"] - payoff)


@pytest.mark.parametrize("terms", [{}, UNUSUAL, {"cost": 0.0}], ids=str)
def test_the_rules_follow_the_reference(terms):
    env, market = sekai.make(ID, n_steps=8, **terms), Hedging(n_steps=8, **terms)
    info = env.reset(seed=0).info
    for step, action in enumerate(random_actions(env, 8)):
        expected = (
            market.greeks(step, info["price"])[1],
            market.whalley_wilmott(step, info["price"], info["position"]),
        )
        assert [rule(env, None).item() for rule in RULES] == approx(expected, abs=1e-6)
        info = env.step(action if step % 2 else np.float32([expected[0]])).info


def test_without_aversion_to_risk_nothing_is_worth_a_cost():
    result = scores(
        [baselines.unhedged, baselines.whalley_wilmott, baselines.optimal], 50, n_steps=5, risk_aversion=0
    )
    assert not result.to_frame()["difference"].any()
    assert result.optimum == approx(0, abs=1e-9)


def test_without_volatility_the_premium_is_earned_bit_by_bit():
    terms = {"n_steps": 5, "sigma": 0.0, "risk_aversion": 0.5}
    earned = sum(step.reward for step in Hedging(**terms).episode(np.zeros(5), np.zeros((5, 1))))
    result = scores(baselines.optimal, 2, **terms)
    assert [result.optimum, result["optimal"]["mean"]] == approx([earned, earned], abs=1e-5)


@pytest.mark.parametrize(
    "terms",
    [
        {},
        UNUSUAL,
        {"mu": 0.4, "kind": "put", "risk_aversion": 0.05},
        {"implied_volatility": 0.0, "strike": 103.0},
        # So large an expected gain that paying a cost raises the reward.
        {"sigma": 0.05, "implied_volatility": 0.4, "risk_aversion": 2.0, "cost": 0.02},
    ],
    ids=["default", "unusual", "drift", "no implied volatility", "not concave"],
)
def test_the_optimum_of_two_steps_equals_a_search(terms):
    env = sekai.make(ID, **arguments(n_steps=2, **terms))
    assert env.optimal_value() == approx(Hedging(n_steps=2, **terms).optimum_of_two_steps(), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("terms", [{}, UNUSUAL | {"mu": -0.2}], ids=["default", "unusual"])
def test_the_optimum_without_cost_is_the_sum_of_the_best_steps(terms):
    terms = terms | {"n_steps": 4, "cost": 0.0}
    value = sekai.make(ID, **arguments(**terms)).optimal_value()
    assert value == approx(Hedging(**terms).optimum_without_cost(), rel=1e-3)


@pytest.mark.parametrize("terms", [UNUSUAL, {"mu": 0.5, "risk_aversion": 0.1}, {"cost": 0.0}], ids=str)
def test_the_optimal_actions_earn_the_optimal_value(terms):
    result = scores([baselines.optimal, *RULES], 20_000, n_steps=8, **terms).to_frame()
    assert abs(result.loc["optimal", "regret"]) < 4 * result.loc["optimal", "std_error"]
    assert (result["difference"].iloc[1:] < 0).all()


@pytest.mark.slow
def test_known_values_at_the_defaults():
    result = scores([baselines.optimal, baselines.delta_hedge], 100_000)
    assert result.optimum == approx(-0.5140, abs=3e-4)
    for name, value in (("optimal", -0.5140), ("delta_hedge", -0.6777)):
        assert result[name]["mean"] == approx(value, abs=4 * result[name]["std_error"])


def test_the_optimum_trades_only_from_outside_its_band():
    env = sekai.make_vec(ID, 500, n_steps=8, risk_aversion=0.1)
    env.reset(seed=0)
    for action in random_actions(env, 4):
        info = sekai.stack_infos(env.step(np.abs(action)).infos)
    (low, high), held = env.no_trade_band(info["price"], 4).T, info["position"]
    trade = env.optimal_action()[:, 0] - held
    # Within a cell of the grid from an edge, the interpolation blurs it.
    inside, below, above = (low + 0.04 < held) & (held < high - 0.04), held < low, held > high
    assert inside.any() and np.abs(trade[inside]).max() < 0.002
    assert trade[below] == approx((low - held)[below], abs=0.02)
    assert trade[above] == approx((high - held)[above], abs=0.02)
    for bad, words in (((100.0, 8), "step"), (([100.0, 0.0], 1), "prices"), ((math.nan, 1), "prices")):
        with pytest.raises(ValueError, match=words):
            env.no_trade_band(*bad)


@pytest.mark.parametrize(
    ("source", "words"),
    [({"data": history(1)}, "data"), ({"model": finance.Heston(dt=0.25 / 4)}, "a Heston model")],
    ids=["data", "model"],
)
def test_only_gbm_has_an_optimum(source, words):
    env = sekai.make_tensor(ID, 4, n_steps=4, **source)
    env.reset(seed=0)
    for ask in (env.optimal_value, env.optimal_action, lambda: baselines.optimal(env, None)):
        with pytest.raises(ValueError, match=f"only under GBM, and these prices come from {words}"):
            ask()
    result = sekai.evaluate(env, episodes=20, progress=False)
    assert list(result.returns) == ["delta_hedge", "whalley_wilmott", "unhedged", "random"]
    assert "regret" not in result.to_frame()
    assert (result.independent_episodes < 20) == ("data" in source)


@pytest.mark.parametrize("source", ["model", "data"])
def test_the_option_ages_as_its_prices_move(source):
    daily = finance.MarketData(pd.Series(history(1)[:, 0], pd.bdate_range("2024", periods=60)))
    given, dt = (
        ({"model": finance.GBM()}, 1 / 252) if source == "model" else ({"data": daily}, 81 / 365.25 / 59)
    )
    for settings, steps in (({}, 50), ({"n_steps": 20}, 20), ({"maturity": 0.1}, round(0.1 / dt))):
        env = sekai.make(ID, **given, **settings)
        assert env.n_steps == steps and env.dt == pytest.approx(dt, rel=0.02)
    with pytest.raises(ValueError, match="give only one of the two"):
        sekai.make(ID, maturity=0.25, n_steps=50, **given)
    with pytest.raises(ValueError, match="maturity cannot differ between envs"):
        sekai.make_tensor(ID, 2, maturity=sekai.Uniform(0.1, 0.2), **given)


def test_setting_the_maturity_or_the_steps_of_a_model_sets_the_other():
    env = sekai.make(ID, model=finance.GBM(dt=0.01))
    env.n_steps = 30
    assert env.maturity == pytest.approx(0.3)
    env.maturity = 0.2
    assert env.n_steps == 20


def test_a_snapshot_of_an_option_that_aged_by_another_clock_goes_on_by_that_of_its_prices():
    env, other = (sekai.make_tensor(ID, 2, model=finance.GBM(), n_steps=steps) for steps in (40, 41))
    env.reset(seed=0)
    snapshot = env.state_dict()
    snapshot["format"], snapshot["parameters"]["maturity"] = 2, "0.5"
    env.load_state_dict(snapshot)
    assert env.step(env.sample_action())["info", "dt"].tolist() == pytest.approx([1 / 252] * 2)
    with pytest.raises(ValueError, match="of another env"):
        other.load_state_dict(snapshot)


@pytest.mark.parametrize(
    "terms",
    [{"sigma": 300.0}, {"implied_volatility": 1e6}, {"s0": 1e-15}, {"strike": 1e12}]
    + [{"sigma": 0.0, "implied_volatility": 0.0, "cost": cost} for cost in (0.0, 0.1)],
    ids=str,
)
def test_extreme_terms_leave_results_and_gradients_finite(terms):
    env = sekai.make_tensor(ID, 64, n_steps=4, differentiable=True, autoreset=False, **terms)
    scale, total = torch.ones((), requires_grad=True), 0
    env.reset(seed=0)
    for _ in range(4):
        result = env.step(scale * baselines.whalley_wilmott(env, None))
        assert result["observation"].isfinite().all()
        total = total + result["reward"].mean()
    assert total.isfinite() and torch.autograd.grad(total, scale)[0].isfinite()


@pytest.mark.slow
def test_making_an_env_does_not_import_scipy():
    code = "import sys, sekai; sekai.make('Hedging-v0').reset(seed=0); assert 'scipy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
