"""Orders that are filled at the open after the decision."""

import math
import warnings

import numpy as np
import pytest
import torch
from pytest import approx

import sekai
from sekai import PerEnv, finance
from sekai.finance import MarketData
from tests.conformance.cases import bars, history
from tests.reference.shares import equity_at_each_close

NAN = math.nan
pytestmark = pytest.mark.filterwarnings("ignore:there is a gap")


def make(market, closes, opens, **settings):
    """A single env at its first decision, on row 1, that runs to the last row."""
    data = MarketData(closes, fields={"open": opens})
    settings = {"lookback": 1, "episode_length": len(data) - 2, "transaction_cost": 0} | settings
    env = sekai.make(market, data=data, fill="next_open", **settings)
    env.reset(seed=0)
    return env


def batch(market, data, n=1, differentiable=False, **settings):
    settings = {"lookback": 2, "episode_length": len(data) - 3, "fill": "next_open"} | settings
    env = sekai.make_tensor(
        market, n, data=data, dtype=torch.float64, differentiable=differentiable, **settings
    )
    env.reset(seed=0)
    return env


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("market", ["Trading-v0", "Portfolio-v0", "Market-v0"])
def test_equity_is_that_of_shares_bought_at_the_open(market, every):
    rng, is_single = np.random.default_rng(0), market == "Trading-v0"
    data = bars(history(1 if is_single else 3, rows=15))
    actions = rng.integers(3, size=12) if is_single else rng.uniform(-0.3, 0.3, (12, 3))
    targets = actions[:, None] - 1.0 if is_single else actions
    rates, settings = [0.0, 0.01], {} if is_single else {"allow_short": True}
    env = batch(market, data, 2, rebalance_every=every, transaction_cost=PerEnv(rates), **settings)
    equity = [env.step(torch.tensor(np.stack([one, one])))["info", "equity"].tolist() for one in actions]
    for ours, rate in zip(np.transpose(equity), rates, strict=True):
        expected = equity_at_each_close(data.prices[2:], data.field("open")[2:], targets, rate, every)
        assert ours == approx(expected, rel=1e-12)


def test_an_open_at_the_last_close_is_a_fill_at_that_close():
    data = bars(history(3, rows=12))
    data = data.with_fields(open=np.roll(data.prices, 1, axis=0))
    settings = {"allow_short": True, "max_leverage": 2, "cash_rate": "bills", "funding": "funding"}
    at_open, at_close = (batch("Market-v0", data, fill=fill, **settings) for fill in ("next_open", "close"))
    for action in torch.tensor(np.random.default_rng(0).uniform(-1, 1, (9, 1, 3))):
        torch.testing.assert_close(at_open.step(action)["reward"], at_close.step(action)["reward"])


def test_a_gap_can_wipe_out_an_account_before_it_can_trade():
    closes, opens = [100, 100, 100, 100, 100], [100, 100, 100, 250, 100]
    env = make("Trading-v0", closes, opens, transaction_cost=0.01, reward=finance.ProfitAndLoss())
    env.step(0)
    _, reward, terminated, _, info = env.step(2)
    assert terminated and reward == approx(-0.99)
    assert info["equity"] == info["position"] == info["turnover"] == info["cost"] == 0


def test_a_batch_notices_ruin_that_the_closes_alone_rule_out():
    data = MarketData([1.0] * 6, fields={"open": [1, 1, 1, 1e9, 1, 1]})
    settings = {"data": data, "lookback": 2, "episode_length": 3, "positions": (0, 1)}
    assert not sekai.make("Trading-v0", **settings).dynamics.ends_early
    env = sekai.make_tensor("Trading-v0", 1, fill="next_open", **settings)
    env.reset(seed=0)
    assert env.step(torch.tensor([1]))["terminated"].item()
    assert env.elapsed_steps.item() == 0


def test_a_delisting_hits_the_old_weights_and_the_order_lapses():
    closes = [[10, 10], [10, 10], [10, 10], [NAN, 12]]
    opens = [[10, 10], [10, 10], [10, 10], [7, 10]]
    env = make("Market-v0", closes, opens, delisting_return=-0.4)
    env.step([0.5, 0, 0.5])
    info = env.step([0.75, 0.25, 0]).info
    assert info["turnover"] == 0.25 and info["equity"] == approx(0.8 * 1.05)


def test_without_an_open_the_order_is_filled_at_that_rows_close():
    with pytest.warns(UserWarning, match=r"no open for 'asset_0' \(1 of 2 rows, first at 2\)"):
        env = make("Trading-v0", [100, 100, 120, 132], [NAN, NAN, NAN, 126])
    assert [env.step(2).reward, env.step(2).reward] == approx([0, math.log(1.1)])


def test_the_cost_reads_nothing_of_the_bar_that_it_is_paid_in():
    data = bars(history(2, rows=8)).with_fields(volume=np.full((8, 2), 1e4), spread=np.full((8, 2), 0.01))
    later = np.where(np.arange(8) > 3, 3.0, 1.0)[:, None]
    changed = data.with_fields(**{name: data.field(name) * later for name in ("close", "volume", "spread")})
    costs = []
    for one in (data, changed):
        with warnings.catch_warnings(action="ignore"):
            env = batch(
                "Portfolio-v0", one, transaction_cost=finance.SpreadCost() + finance.SquareRootImpact()
            )
        costs.append([env.step(action[None])["info", "cost"].item() for action in torch.eye(3)])
    assert costs[0][:2] == costs[1][:2] and costs[0][2] != costs[1][2]


def test_gradients_reach_the_weights_that_are_held_over_the_gap():
    data = bars(history(2, rows=7))

    def total(actions):
        env = batch(
            "Market-v0",
            data,
            allow_short=True,
            borrow_rate="fee",
            funding="funding",
            rebalance_every=2,
            differentiable=True,
        )
        return sum(env.step(action)["reward"] for action in actions)

    actions = torch.tensor(np.random.default_rng(0).uniform(-0.4, 0.4, (3, 1, 2)), requires_grad=True)
    assert torch.autograd.gradcheck(total, actions, fast_mode=True)


def test_ruin_in_the_gap_leaves_gradients_finite():
    data = MarketData([1.0] * 5, fields={"open": [1, 1, 1, 1, 3]})
    env = batch("Portfolio-v0", data, allow_short=True, differentiable=True)
    action = torch.tensor([[-0.5]], dtype=torch.float64, requires_grad=True)
    first, second = env.step(action), env.step(action)
    (first["reward"] + second["reward"]).backward()
    assert second["terminated"].item() and action.grad.isfinite().all()


@pytest.mark.parametrize(("factor", "rows"), [(1.06, 60), (0.9, 12), (4, 6)])
def test_an_open_on_another_scale_is_pointed_out(factor, rows):
    closes = history(2, rows)
    opens = np.roll(closes, 1, axis=0) * np.random.default_rng(0).normal(1, 0.01, closes.shape)
    with warnings.catch_warnings(action="error"):
        make("Portfolio-v0", closes, opens)
    with pytest.warns(UserWarning, match="not to be adjusted as the close is for 'asset_1'"):
        make("Portfolio-v0", closes, opens * [1, factor])


def test_gaps_that_last_are_no_sign_of_another_scale():
    limit_up = 1.1 ** np.arange(30)
    with warnings.catch_warnings(action="error"):
        make("Trading-v0", limit_up, limit_up)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "a simulated market has only closes"),
        ({"data": [1.0, 2, 3]}, r'read_prices\(..., fields=\["open"\]\)'),
        ({"data": MarketData([1.0, 2, 3], fields={"open": [1, 2, 0]})}, "must be positive.* 0.0 in row 2"),
        ({"data": MarketData([1.0, 2, 3], fields={"open": [NAN] * 3})}, "NaN wherever there is a price"),
    ],
)
@pytest.mark.parametrize("market", ["Trading-v0", "Portfolio-v0", "Market-v0"])
def test_a_market_without_opens_is_refused(market, source, message):
    with pytest.raises(ValueError, match=message):
        sekai.make(market, fill="next_open", lookback=1, episode_length=1, **source)
