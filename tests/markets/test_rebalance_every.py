"""With `rebalance_every=k`, the action counts on every k-th step and the weights drift in between."""

import numpy as np
import pytest
import torch
from pytest import approx

import sekai
from sekai import finance
from tests.conformance.cases import history

PRICES = history(2, rows=12, volatility=0.1)


class Subscription(finance.TensorCost):
    """Charges whether or not anything is traded."""

    def step(self, memory, trades, inputs):
        return None, torch.full_like(trades[:, 0], 0.01)


@pytest.mark.parametrize("market", ["Portfolio-v0", "Market-v0"])
def test_the_same_shares_are_held_between_trades(market):
    env = sekai.make(market, data=PRICES, lookback=1, episode_length=10, rebalance_every=3)
    env.reset(seed=0)
    shares, cash = np.zeros(2), 1.0
    for step, scores in enumerate(np.random.default_rng(0).random((10, 3), np.float32)):
        info, prices = env.step(scores).info, PRICES[step + 1]
        if step % 3:
            assert info["turnover"] == info["cost"] == 0
        else:
            equity, weights = shares @ prices + cash, scores.astype(float) / scores.sum(dtype=float)
            equity -= 1e-3 * np.abs(weights[:2] * equity - shares * prices).sum()
            shares, cash = weights[:2] * equity / prices, weights[2] * equity
        assert info["equity"] == approx(shares @ PRICES[step + 2] + cash, rel=1e-12)


@pytest.mark.parametrize("market", ["Portfolio-v0", "Market-v0"])
def test_each_env_counts_the_steps_of_its_own_episode(market):
    env = sekai.make_tensor(market, 2, data=PRICES, lookback=1, episode_length=5, rebalance_every=2)
    env.reset(seed=0)
    env.step(torch.tensor([[1.0, 1, 2]] * 2))
    dynamics, state = env._current()
    state = state._replace(elapsed=torch.tensor([1, 2]))
    assert dynamics.trades_now(state).tolist() == [False, True]
    weights = dynamics.weights_by_asset(state, torch.tensor([[1.0, 0, 0]] * 2))
    assert weights.tolist() == [state.account.weights[0].tolist(), [1, 0]]


def test_no_cost_model_charges_between_trades():
    settings = {"lookback": 1, "episode_length": 4, "transaction_cost": Subscription()}
    env = sekai.make("Trading-v0", data=PRICES[:, 0], rebalance_every=3, **settings)
    env.reset(seed=0)
    assert [env.step(2).info["cost"] for _ in range(4)] == [0.01, 0, 0, 0.01]


def test_a_short_that_drifts_can_be_wiped_out_by_moves_that_a_daily_trader_survives():
    prices = [1, 1, 1.5, 2.25, 2.25]
    for every, ends in ((1, [False, False]), (3, [False, True])):
        env = sekai.make_tensor(
            "Trading-v0", 1, data=prices, lookback=1, episode_length=3, rebalance_every=every
        )
        env.reset(seed=0)
        assert [env.step(torch.tensor([0]))["terminated"].item() for _ in range(2)] == ends
        assert env.dynamics.ends_early == ends[1]


@pytest.mark.parametrize("every", [0, 1.5, "2", True])
def test_it_is_a_positive_whole_number(every):
    with pytest.raises(ValueError, match="rebalance_every must be"):
        sekai.make("Trading-v0", rebalance_every=every)
