"""The references reproduce figures that are known by hand or from the papers."""

import math

import numpy as np
import pytest
from pytest import approx

from tests.reference.execution import Execution, actions_of
from tests.reference.hedging import Hedging
from tests.reference.ledger import action_to_weights, portfolio_episode, trading_episode
from tests.reference.market_making import MarketMaking, State
from tests.reference.signal_trading import SignalTrading

SHORT, FLAT, LONG = range(3)
ONE_FREE_STEP = {"lookback": 1, "episode_length": 1, "transaction_cost": 0.0}
NO_FILL, FILL = 0.999, 0.0


def test_long_earns_the_return_after_the_one_it_saw():
    reset, step = trading_episode([100, 110, 99], [LONG], **ONE_FREE_STEP)
    assert reset.observation == approx([0.09531, 0], abs=5e-6)
    assert step.reward == approx(-0.10536, abs=5e-6)
    assert (step.terminated, step.truncated) == (False, True)
    assert trading_episode([100, 110, 500], [LONG], **ONE_FREE_STEP)[0] == reset


def test_short_drifts():
    _, step = trading_episode([100, 100, 80], [SHORT], **ONE_FREE_STEP)
    assert step.reward == approx(0.18232, abs=5e-6)
    assert step.info["position"] == approx(-2 / 3)


@pytest.mark.parametrize(("price", "rate"), [(250, 0.0), (100, 1.0), (250, 2.0)])
def test_wipe_out_terminates_with_the_floored_reward(price, rate):
    _, step = trading_episode([100, 100, price], [SHORT], lookback=1, episode_length=1, transaction_cost=rate)
    assert (step.terminated, step.truncated) == (True, False)
    assert step.reward == approx(-27.631021)
    assert step.info["equity"] == step.info["position"] == 0


def test_action_to_weights():
    assert action_to_weights([1, 3, -2, 0]) == [0.25, 0.75, 0, 0]
    assert action_to_weights([0, 0, 0]) == [0, 0, 1]
    assert action_to_weights([0.8, -0.6, 0.2], allow_short=True) == approx([0.5, -0.375, 0.125, 0.75])
    assert action_to_weights([3, -1], allow_short=True) == [0.5, -0.5, 1]


def test_portfolio_step_by_hand():
    prices = [[10, 10], [10, 10], [12, 9]]
    _, step = portfolio_episode(prices, [[2, 1, 1]], lookback=1, episode_length=1, transaction_cost=0.01)
    assert step.info["turnover"] == 0.75
    assert step.info["equity"] == approx(0.9925 * 1.075)
    assert step.observation["weights"] == approx([0.6 / 1.075, 0.225 / 1.075, 0.25 / 1.075])


def test_one_asset_portfolio_equals_trading():
    prices, actions = [100, 101, 98, 103, 99, 104], [LONG, SHORT, SHORT, FLAT]
    trading = trading_episode(prices, actions, lookback=1)
    portfolio = portfolio_episode(
        [[p] for p in prices], [[a - 1] for a in actions], lookback=1, allow_short=True
    )
    assert [step.reward for step in portfolio] == [step.reward for step in trading]
    assert sum(step.reward for step in trading) == approx(math.log(trading[-1].info["equity"]))


def test_market_making_exact_means():
    market = MarketMaking()
    assert market.avellaneda_stoikov_action(0, 0) == approx([0.8453852] * 2)
    assert market.mean_return(market.avellaneda_stoikov_action) == approx(56.760, abs=5e-4)
    assert market.mean_return(lambda step, inventory: [1.0, 1.0]) == approx(52.869, abs=5e-4)


def test_linear_fills_give_the_wealth_in_the_paper():
    market = MarketMaking(fill_rule="linear")
    assert market.final_wealth(market.avellaneda_stoikov_action) == approx((64.9, 6.6), abs=0.1)
    assert MarketMaking(fill_rule="linear", n_steps=100).fill_probability(0.0) == 1


@pytest.mark.parametrize(("n_steps", "penalty"), [(200, 0.009), (100, 0.018)])
def test_inventory_penalty(n_steps, penalty):
    _, step = MarketMaking(n_steps=n_steps).step(State(0, 100.0, 3, 0.0), [1, 1], [NO_FILL, NO_FILL], 0.0)
    assert step.reward == approx(-penalty)


@pytest.mark.parametrize(("inventory", "after"), [(4, 2), (-4, -2), (2, 2)])
def test_no_fill_passes_the_inventory_limit(inventory, after):
    market = MarketMaking(max_inventory=5, order_size=2)
    state, _ = market.step(State(0, 100.0, inventory, 0.0), [1, 1], [FILL, FILL], 0.0)
    assert state.inventory == after


def test_stepped_market_making_averages_to_the_exact_mean():
    market, rng = MarketMaking(n_steps=10, max_inventory=3, order_size=2), np.random.default_rng(0)
    totals = np.zeros(2000)
    for episode in range(len(totals)):
        state, step = market.reset()
        while not step.terminated:
            action = market.avellaneda_stoikov_action(state.step, state.inventory)
            state, step = market.step(state, action, rng.random(2), rng.standard_normal())
            totals[episode] += step.reward
    error = totals.std() / math.sqrt(len(totals))
    assert totals.mean() == approx(market.mean_return(market.avellaneda_stoikov_action), abs=4 * error)


def test_execution_exact_means():
    market = Execution()
    assert market.mean_return(market.almgren_chriss_trajectory()) == approx(-320.342, abs=5e-4)
    assert market.mean_return(market.twap_trajectory()) == approx(-419.524, abs=5e-4)
    assert Execution(risk_aversion=0).almgren_chriss_trajectory() == approx(market.twap_trajectory())


def test_noiseless_execution_earns_the_exact_mean():
    market = Execution()
    state, _ = market.reset()
    steps = []
    for action in actions_of(market.almgren_chriss_trajectory()):
        state, step = market.step(state, action, 0.0)
        steps.append(step)
    assert sum(step.reward for step in steps) == approx(-320.342, abs=5e-4)
    assert steps[-1].info["implementation_shortfall"] == approx(958_704, abs=0.5)
    assert [step.terminated for step in steps] == [False] * 24 + [True]


def test_selling_at_once_ends_the_episode():
    market = Execution()
    _, step = market.step(market.reset()[0], [7.0], 1.5)
    assert step.terminated
    assert step.reward == approx(-2512.5)


def test_the_premium_and_one_hedged_step_by_hand():
    assert (
        Hedging().greeks(0, 100.0)[0] == Hedging(kind="put").greeks(0, 100.0)[0] == approx(3.98776, abs=5e-6)
    )
    _, step = Hedging(n_steps=1).episode([math.log(1.1)], [[0.5]])
    gain = 0.5 * 10 - (10 - 3.98776) - 0.002 * 100 * 0.5
    assert (step.info["wealth"], step.reward) == approx((gain, gain - gain**2 / 2), abs=2e-5)


def test_signal_trading_exact_means():
    values = [SignalTrading().linear_policy(cost)[0] for cost in (None, 1.0, 0.0)]
    assert values == approx([7.8805, 6.1971, -37.7904], abs=5e-5)
