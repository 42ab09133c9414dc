"""MarketMaking-v0 against its exact means and the plain reference."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

import sekai
from tests.conformance.helpers import assert_same, random_actions
from tests.reference.market_making import MarketMaking

ID, SIZE = "MarketMaking-v0", 20_000
UNUSUAL = {"s0": 20.0, "sigma": 0.7, "total_time": 3.0, "fill_intensity": 30.0, "fill_decay": 0.8}


def closed_form(env):
    return env.avellaneda_stoikov_action()


def sessions(policy, **kwargs):
    """Each env's return and final wealth."""
    env = sekai.make_tensor(ID, SIZE, info=False, autoreset=False, **kwargs)
    env.reset(seed=0)
    total = sum(env.step(policy(env))["reward"] for _ in range(env.n_steps))
    return total.double().numpy(), env.wealth.double().numpy()


@pytest.mark.parametrize(
    ("policy", "mean"), [(closed_form, 56.760), (lambda env: torch.ones(SIZE, 2), 52.869)]
)
def test_mean_returns_at_the_defaults(policy, mean):
    returns, _ = sessions(policy)
    assert returns.mean() == approx(mean, abs=4 * returns.std() / math.sqrt(SIZE))


def test_linear_fills_give_the_wealth_in_the_paper():
    _, wealth = sessions(closed_form, fill_rule="linear")
    assert (wealth.mean(), wealth.std()) == approx((64.9, 6.6), abs=0.2)


@pytest.mark.parametrize(("n_steps", "penalty"), [(200, 0.009), (100, 0.018)])
def test_the_penalty_at_inventory_three(n_steps, penalty):
    env = sekai.make(ID, n_steps=n_steps, fill_rule="linear", fill_intensity=1000.0, fill_decay=20.0)
    env.reset(seed=0)
    *_, before, after = (env.step([bid, 5.0]) for bid in (0.0, 0.0, 0.0, 5.0))
    assert before.info["inventory"] == after.info["inventory"] == 3
    assert after.info["wealth"] - before.info["wealth"] - after.reward == approx(penalty)


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        UNUSUAL | {"fill_rule": "linear", "max_offset": 2.0},
        UNUSUAL | {"max_inventory": 5, "order_size": 2},
        {"risk_aversion": 0.0, "sigma": 0.0, "max_inventory": 1},
    ],
    ids=["default", "linear", "tight limit", "riskless"],
)
def test_an_episode_follows_the_reference(kwargs):
    env, market = sekai.make(ID, n_steps=60, **kwargs), MarketMaking(n_steps=60, **kwargs)
    (state, expected), rng = market.reset(), np.random.default_rng(4)
    assert_same(env.reset(seed=4), {"observation": np.array(expected.observation), "info": expected.info})
    for action in random_actions(env, 60):
        quotes = market.avellaneda_stoikov_action(state.step, state.inventory)
        assert env.avellaneda_stoikov_action() == approx(quotes, abs=1e-6)
        assert env.time_remaining == approx(market.total_time - state.step * market.dt)
        state, expected = market.step(state, action, rng.random(2), rng.standard_normal())
        assert_same(env.step(action), expected._replace(observation=np.array(expected.observation)), 1e-11)
        assert env.wealth == approx(expected.info["wealth"], abs=1e-9)
    assert expected.terminated


@pytest.mark.parametrize("make", [sekai.make_vec, sekai.make_tensor])
def test_batched_quotes_follow_each_envs_inventory(make):
    env, market = make(ID, 16, n_steps=20), MarketMaking(n_steps=20)
    with pytest.raises(sekai.ResetRequired):
        env.avellaneda_stoikov_action()
    env.reset(seed=0)
    for action in random_actions(env, 5):
        result = env.step(action)
    info = sekai.stack_infos(result.infos) if make is sekai.make_vec else result["info"]
    expected = [market.avellaneda_stoikov_action(5, held) for held in info["inventory"].tolist()]
    assert len(set(info["inventory"].tolist())) > 1
    assert_same(env.avellaneda_stoikov_action(), np.array(expected), 1e-6)
    assert_same(env.wealth, info["wealth"])


@pytest.mark.parametrize("make", [sekai.make, sekai.make_vec, sekai.make_tensor])
@pytest.mark.parametrize("fill_rule", ["exponential", "linear"])
def test_fill_probability(make, fill_rule):
    kwargs, offsets = {"n_steps": 100, "fill_rule": fill_rule}, [0.0, 0.1, 1.0, 5.0]
    expected = [MarketMaking(**kwargs).fill_probability(offset) for offset in offsets]
    assert make(ID, **kwargs).fill_probability(offsets).tolist() == approx(expected, rel=1e-5)


def test_a_lowered_inventory_limit_keeps_observations_in_their_space():
    env = sekai.make("MarketMaking-v0")
    env.reset(seed=0)
    for _ in range(40):
        env.step([0.0, 5.0])
    env.max_inventory = 1
    result = env.step([0.0, 5.0])
    assert result.info["inventory"] > 1 and result.observation in env.observation_space
