"""OptimalExecution-v0 against its exact means and the plain reference."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

import sekai
from tests.conformance.helpers import assert_same, random_actions, rollout
from tests.reference.execution import Execution, actions_of

ID, SIZE = "OptimalExecution-v0", 20_000
TWAP = 1 / torch.arange(25, 0, -1.0)[:, None]
UNUSUAL = {"initial_inventory": 3e4, "s0": 12.0, "sigma": 0.3, "total_time": 2.0, "risk_aversion": 1e-4}

every_maker = pytest.mark.parametrize("make", [sekai.make, sekai.make_vec, sekai.make_tensor])


@pytest.mark.parametrize(("optimal", "mean"), [(True, -320.342), (False, -419.524)])
def test_exact_and_simulated_means_at_the_defaults(optimal, mean):
    env = sekai.make_tensor(ID, SIZE, dtype=torch.float64)
    schedule = env.almgren_chriss_actions() if optimal else TWAP.double()
    steps = rollout(env, schedule[:, None].expand(-1, SIZE, 1))[1:]
    assert [bool(td["done"].any()) for td in steps] == [False] * 24 + [True]

    shortfall, variance = map(float, env.expected_shortfall([td["info", "shares_sold"][0] for td in steps]))
    assert -1e4 * (shortfall + 1e-6 * variance) / 5e7 == approx(mean, abs=5e-4)
    returns = sum(td["reward"] for td in steps).numpy()
    assert returns.mean() == approx(mean, abs=4 * returns.std() / math.sqrt(SIZE))
    assert float(steps[-1]["info", "implementation_shortfall"].var()) == approx(variance, rel=0.04)


@pytest.mark.parametrize("kwargs", [{}, UNUSUAL, {"n_steps": 1}], ids=["default", "unusual", "one step"])
@pytest.mark.parametrize("scale", [0.2, 1.0], ids=["patient", "hasty"])
def test_an_episode_follows_the_reference(kwargs, scale):
    env, market = sekai.make(ID, **kwargs), Execution(**kwargs)
    (state, expected), rng = market.reset(), np.random.default_rng(4)
    assert_same(env.reset(seed=4), {"observation": np.array(expected.observation), "info": expected.info})
    actions = iter(scale * random_actions(env, market.n_steps))
    while not expected.terminated:
        action = next(actions)
        state, expected = market.step(state, action, rng.standard_normal())
        assert_same(env.step(action), expected._replace(observation=np.array(expected.observation)), 1e-10)


def test_selling_at_once_terminates():
    step = rollout(sekai.make(ID), [[1.0]])[1]
    assert (step.reward, step.terminated, step.truncated) == (approx(-2512.5), True, False)


def test_no_volatility_leaves_observations_finite():
    env = sekai.make_tensor(ID, 4, sigma=0.0)
    assert all(td["observation"].isfinite().all() for td in rollout(env))


@every_maker
@pytest.mark.parametrize("kwargs", [{}, UNUSUAL, {"risk_aversion": 0.0}, {"n_steps": 1}], ids=str)
def test_closed_forms_equal_the_solved_optimum(make, kwargs):
    env, market = make(ID, **kwargs), Execution(**kwargs)
    holdings = market.almgren_chriss_trajectory()
    assert_same(env.almgren_chriss_trajectory(), np.array(holdings), 1e-10)
    assert_same(env.almgren_chriss_actions(), np.array(actions_of(holdings)), 1e-6)
    trades = -np.diff(holdings)
    mean, variance = map(float, env.expected_shortfall(trades))
    assert (mean, variance) == approx(market.expected_shortfall(trades), rel=1e-5)


def test_extreme_risk_aversion_sells_at_once_without_overflow():
    holdings = sekai.make(ID, risk_aversion=1e6, n_steps=500).almgren_chriss_trajectory()
    assert holdings == approx([1e6] + [0] * 500, abs=1)


@every_maker
@pytest.mark.parametrize(
    "trades", [[1e6], [1.0] * 25, [np.nan] * 25, "all"], ids=["short", "sum", "nan", "text"]
)
def test_bad_trades(make, trades):
    with pytest.raises(ValueError, match="trades"):
        make(ID).expected_shortfall(trades)


def test_the_gradient_vanishes_at_the_optimal_schedule():
    env = sekai.make_tensor(ID, SIZE, dtype=torch.float64, differentiable=True, info=False)

    def slope(schedule):
        schedule = schedule.double().requires_grad_()
        steps = rollout(env, schedule[:, None].expand(-1, SIZE, 1))[1:]
        return torch.autograd.grad(sum(td["reward"].mean() for td in steps), schedule)[0].abs().max()

    assert slope(env.almgren_chriss_actions()) < 0.02 * slope(TWAP)


def test_a_position_that_underflows_float32_does_not_end_the_episode():
    env = sekai.make_tensor("OptimalExecution-v0", 1)
    env.reset(seed=0)
    done = [bool(env.step(torch.full((1, 1), 0.99))["done"]) for _ in range(env.n_steps)]
    assert done == [False] * 24 + [True]


def test_a_parameter_whose_square_overflows_is_refused():
    with pytest.raises(ValueError, match="sigma must be at most"):
        sekai.make("OptimalExecution-v0", sigma=1e200)
