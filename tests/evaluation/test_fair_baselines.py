"""A baseline is the same strategy wherever it plays, and obeys what binds the policy beside it."""

import numpy as np
import pytest
import torch

import sekai
from sekai import baselines, finance, tensor
from sekai.utils.masking import action_mask_space
from tests.evaluation.test_causality import prices

ESTIMATING = [
    baselines.inverse_volatility,
    baselines.inverse_volatility(window=40),
    baselines.min_variance(window=40),
    baselines.risk_parity(window=40),
    baselines.top_momentum(window=40, top=3),
    baselines.return_tilt,
]


def name(policy):
    return policy.__name__


def forbidding(entries):
    class Forbids(tensor.MaskWrapper):
        pure = True

        def allowed(self, observation):
            width = action_mask_space(self.action_space).n
            return ~torch.isin(torch.arange(width), torch.tensor(entries))

    return Forbids


class ForbidsTheFirst(sekai.Wrapper):
    def action_mask(self):
        return np.array([0, 1, 1, 1], np.int8)


@pytest.mark.parametrize("policy", [*ESTIMATING, baselines.equal_weight, baselines.buy_and_hold], ids=name)
def test_a_masked_asset_is_as_good_as_absent(policy):
    masked = sekai.backtest({"one": policy}, prices(), wrappers=[forbidding([0])]).equity["one"]
    np.testing.assert_allclose(masked, sekai.backtest(policy, prices()[["y", "z"]]).equity, rtol=1e-9)


@pytest.mark.parametrize("kind", ["single", "sync", "lifted"])
def test_the_mask_of_a_numpy_wrapper_counts(kind):
    def make():
        return ForbidsTheFirst(sekai.make("Portfolio-v0", n_assets=3))

    batches = {
        "sync": lambda: sekai.vector.SyncVecEnv([make] * 2),
        "lifted": lambda: tensor.from_numpy(make, 2),
    }
    env = batches.get(kind, make)()
    env.reset(seed=0)
    assert np.asarray(baselines.equal_weight(env, None)).reshape(-1, 4)[-1].tolist() == [0, 0.5, 0.5, 0]


def test_a_forbidden_choice_becomes_the_nearest_allowed_one():
    trading = forbidding([0])(sekai.make_tensor("Trading-v0", 1, positions=[1, -1, 0.5, 0]))
    book = forbidding([1])(sekai.make_tensor("LimitOrderBook-v0", 1))
    trading.reset(seed=0), book.reset(seed=0)
    assert baselines.buy_and_hold(trading, None).tolist() == [2]
    assert baselines.join_both_quotes(book, None).tolist() == [[0, 1, 1]]


@pytest.mark.parametrize("policy", ESTIMATING, ids=name)
def test_a_stale_price_gets_no_weight(policy):
    table = prices(100)
    table.iloc[50:, 1] = table.iloc[49, 1]
    weights = sekai.backtest(policy, table).weights["y"]
    assert weights.iloc[:20].max() > 0 and (weights.loc[table.index[54] :] == 0).all()


@pytest.mark.parametrize("policy", ESTIMATING[:4], ids=name)
def test_a_price_that_was_stale_does_not_look_safe(policy):
    table = prices(100)
    table.iloc[:60, 1] = table.iloc[59, 1]
    assert (sekai.backtest(policy, table).weights["y"].loc[: table.index[80]] == 0).all()


@pytest.mark.parametrize(
    "policy", [baselines.inverse_volatility, baselines.momentum_tilt, baselines.momentum], ids=name
)
def test_the_lookback_of_a_history_makes_no_difference(policy):
    table = prices(names="x" if policy is baselines.momentum else "xyz")
    short, long = (sekai.backtest(policy, table, lookback=rows).weights.iloc[-20:] for rows in (1, 45))
    np.testing.assert_allclose(short, long)


@pytest.mark.parametrize("settings", [{}, {"max_leverage": 3}, {"allow_short": True}, {"max_assets": 2}])
def test_buy_and_hold_keeps_its_shares_at_the_open(settings):
    closes = prices()
    opens = closes * np.exp(np.random.default_rng(0).normal(0, 0.02, closes.shape))
    data = finance.MarketData(closes, fields={"open": opens})
    env = sekai.make("Market-v0", data=data, fill="next_open", episode_length=40, sampler=0, **settings)
    env.reset(seed=0)
    infos = [env.step(baselines.buy_and_hold(env, None)).info for _ in range(40)]
    assert [info["turnover"] for info in infos[1:]] == [0] * 39
    growth = (closes.iloc[60] / opens.iloc[21]).iloc[: settings.get("max_assets", 3)].mean()
    assert infos[-1]["equity"] == pytest.approx(0.999 * growth)


def test_a_wrapper_binds_a_baseline_alone_and_in_a_study():
    class Capped(tensor.ActionWrapper):
        def action(self, action):
            weights = action[:, :-1].clamp(max=0.2)
            return torch.cat([weights, 1 - weights.sum(-1, keepdim=True)], -1)

    wrappers = [Capped, lambda env: tensor.RescaleAction(env, -1, 1), forbidding([2])]
    alone = sekai.backtest(baselines.equal_weight, prices(), wrappers=wrappers)
    study = sekai.backtest([baselines.equal_weight], prices(), wrappers=wrappers)
    for result in (alone, study.backtests["equal_weight"]):
        np.testing.assert_allclose(result.weights[:-1], [[0.2, 0.2, 0]] * 39)


def test_baselines_invest_what_a_halt_leaves_free():
    table = prices()
    table.iloc[40:45, 0] = np.nan
    for leverage in (1, 2):
        weights = sekai.backtest(baselines.equal_weight, table, max_leverage=leverage).weights.iloc[10:15]
        np.testing.assert_allclose(weights.sum(axis=1), 1)
        np.testing.assert_allclose(weights["y"], weights["z"])


@pytest.mark.parametrize("policy", ESTIMATING[1:5], ids=name)
@pytest.mark.parametrize("market", ["Portfolio-v0", "Market-v0"])
def test_rows_that_are_weighed_ahead_get_the_weights_that_they_get_alone(policy, market):
    table = np.exp(np.random.default_rng(0).normal(0, 0.02, (150, 4)).cumsum(0))
    if market == "Market-v0":
        table[:70, 1] = table[110:, 2] = np.nan
    whole = sekai.backtest(policy, table, market=market).weights
    for row in (45, 75, 100, 130):
        alone = sekai.decide(policy, table[: row + 1], market=market)
        np.testing.assert_allclose(whole.loc[row], alone, atol=1e-14)


@pytest.mark.parametrize(
    "policy",
    [baselines.return_tilt(2), baselines.min_variance(3), baselines.top_momentum(1, top=3)],
    ids=name,
)
def test_a_stale_price_gets_no_weight_under_a_short_window(policy):
    table = np.exp(np.random.default_rng(0).normal(0, 0.02, (60, 3)).cumsum(0))
    table[40:, 0] = table[40, 0]
    weights = sekai.decide(policy, table)
    assert weights.iloc[0] == 0 and weights.sum() == pytest.approx(1)


@pytest.mark.parametrize("policy", [baselines.inverse_volatility, baselines.min_variance(20)], ids=name)
def test_with_nothing_to_estimate_from_equity_goes_to_the_prices_that_are_not_stale(policy):
    table = np.stack([np.ones(60), 1.01 ** np.arange(60), 1.02 ** np.arange(60)], 1)
    assert sekai.decide(policy, table).tolist() == pytest.approx([0, 0.5, 0.5])


@pytest.mark.parametrize("policy", [baselines.inverse_volatility, baselines.risk_parity(10)], ids=name)
def test_evaluate_plays_a_baseline_as_a_direct_call_does(policy):
    env = sekai.make_tensor("Market-v0", 5, episode_length=9, dtype=torch.float64)
    both = {"kernel": policy, "direct": lambda env, observation: policy(env, observation)}
    results = sekai.evaluate(env, both, 5).to_frame()["mean"]
    assert results["kernel"] == pytest.approx(results["direct"], abs=1e-10)
