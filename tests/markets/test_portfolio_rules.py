"""Constraints, stops, margin, benchmarks and random universes, by hand and against the plain reference."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import sekai
from sekai import baselines, finance
from sekai.finance import MarketData
from tests.conformance.cases import every_front
from tests.conformance.helpers import assert_same, assert_same_future, rollout
from tests.markets.test_market import ACCOUNTS, ASSETS, COSTS, compare, panel, some_actions
from tests.reference import rules as plain

CAPS, GROUPS = np.linspace(0.1, 0.6, ASSETS), [*"xyxzyx"]
GROUP_CAPS = {"x": 0.5, "y": 0.2, "z": 0.9}
CONSTRAINTS = [
    (finance.MaxWeight(CAPS), plain.max_weight(CAPS)),
    (finance.GroupCap(GROUPS, GROUP_CAPS), plain.group_cap(GROUPS, GROUP_CAPS)),
    (finance.MaxTurnover(0.7), plain.max_turnover(0.7)),
    (finance.MinTrade(0.12), plain.min_trade(0.12)),
    (finance.WholeShares(300), plain.whole_shares(300)),
]
FLAT = pd.DataFrame({"a": 30.0, "b": 70.0, "c": 11.0}, pd.bdate_range("2024", periods=8))


def panel_with_bars(seed):
    tables, rng = panel(seed), np.random.default_rng(seed)
    for name, pick, sign in (("high", np.fmax, 1), ("low", np.fmin, -1)):
        extreme = pick(tables["prices"], tables["open"]) * (
            1 + sign * rng.uniform(0, 0.08, tables["open"].shape)
        )
        tables[name] = np.where(rng.random(extreme.shape) < 0.15, np.nan, extreme)
    return tables


def check_a_random_combination(seed, front="tensor"):
    """Returns the episode."""
    rng = np.random.default_rng(seed)
    account = dict(list(ACCOUNTS.values())[seed % len(ACCOUNTS)], gaps=rng.choice(["halt", "delist"]).item())
    levels = {"stop_loss": 0.07, "take_profit": 0.09, "maintenance_margin": rng.choice([0.05, 0.55]).item()}
    account |= {name: level for name, level in levels.items() if rng.random() < 0.7}
    if account.get("allow_short"):
        account["max_position"] = rng.choice([0.6, 1.2]).item()
    chosen = [CONSTRAINTS[place] for place in rng.permutation(5)[: rng.integers(6)]]
    cost, plain_cost = COSTS["sum" if account["gaps"] == "delist" else "per asset"]
    ours = {"constraints": [pair[0] for pair in chosen], "transaction_cost": cost}
    theirs = {"constraints": [pair[1] for pair in chosen], "costs": plain_cost}
    return compare(front, panel_with_bars(seed), some_actions(seed, account), account, ours, theirs, 1e-9)


def test_random_combinations_follow_the_reference():
    episodes = [check_a_random_combination(seed) for seed in range(8)]
    assert (
        sum(step.info["stopped"].sum() for steps in episodes for step in steps if "stopped" in step.info) > 20
    )


@pytest.mark.slow
@every_front
def test_many_more_do_in_every_kind_of_env(front):
    first = 100 * len(front)
    episodes = [check_a_random_combination(seed, front) for seed in range(first, first + 32)]
    assert any(steps[-1].terminated for steps in episodes) and any(steps[-1].truncated for steps in episodes)


def portfolio(*constraints, **parameters):
    settings = {"lookback": 1, "episode_length": 6, "transaction_cost": 0} | parameters
    env = sekai.make("Portfolio-v0", prices=FLAT, constraints=constraints, **settings)
    env.reset(seed=0)
    return env


def test_values_for_each_asset_go_by_name():
    env = portfolio(finance.MaxWeight({"c": 0.05, "b": 0.5, "a": 0.2, "other": 1}))
    assert env.step({"a": 0.4, "b": 0.3, "c": 0.3}).info["weights"] == approx([0.2, 0.3, 0.05, 0.45])
    env.constraints = [finance.GroupCap(pd.Series({"c": 1, "b": 2, "a": 1}), {1: 0.35, 2: 1})]
    assert env.step({"a": 0.4, "b": 0.3, "c": 0.3}).info["weights"] == approx([0.2, 0.3, 0.15, 0.35])


def test_whole_shares_that_are_held_are_not_sold_to_pay_for_costs():
    env = portfolio(finance.WholeShares(), capital=1000, transaction_cost=0.01)
    infos = [env.step(baselines.buy_and_hold(env, None)).info for _ in range(4)]
    assert infos[0]["weights"][:3] == approx([0.33, 0.28, 0.33])
    assert [info["turnover"] for info in infos[1:]] == [0, 0, 0]


class EverySecondStep(finance.TensorConstraint):
    pure = True

    def start(self, zeros):
        return zeros[:, :1]

    def step(self, memory, target, held, inputs):
        return 1 - memory, torch.where(memory > 0, held, target)


def test_a_users_constraint_has_memory_that_counts_only_steps_that_trade():
    env = portfolio(EverySecondStep(), rebalance_every=2)
    weights = [env.step([step / 10, 0, 0, 1 - step / 10]).info["weights"][0] for step in range(1, 7)]
    assert weights == approx([0.1, 0.1, 0.1, 0.1, 0.5, 0.5])


def test_a_users_constraint_that_gives_nan_is_an_error():
    class Broken(finance.TensorConstraint):
        def step(self, memory, target, held, inputs):
            return memory, target / 0 * 0

    with pytest.raises(ValueError, match="a constraint returned a weight that is not finite"):
        portfolio(Broken()).step([1, 1, 1, 1])


def all_on(id, **settings):
    rules = {
        "stop_loss": 0.02,
        "take_profit": 0.03,
        "maintenance_margin": 0.1,
        "reward": finance.ActiveReturn(),
    }
    if id != "Trading-v0":
        rules["constraints"] = [
            finance.MaxWeight(sekai.Uniform(0.1, 0.3)),
            finance.MaxTurnover(0.8),
            EverySecondStep(),
        ]
    if id == "Market-v0":
        rules |= {"universe": "random", "max_assets": 4}
    return sekai.make_tensor(id, 17, lookback=3, episode_length=5, dtype=torch.float64, **rules | settings)


@pytest.mark.parametrize("id", ["Trading-v0", "Portfolio-v0", "Market-v0"])
def test_the_rules_join_the_kernel_and_snapshots(id):
    env, resumed = all_on(id), all_on(id)
    assert_same(rollout(env), rollout(all_on(id, compile=False)), 1e-9)
    resumed.load_state_dict(env.state_dict())
    assert_same_future(env, resumed)
    assert sekai.check_env(env, n_steps=12) == []


def test_gradients_pass_through_the_smooth_rules():
    rules = [finance.MaxWeight(0.3), finance.GroupCap([*"xxyyy"], 0.4), finance.MaxTurnover(0.5)]
    env = all_on("Portfolio-v0", constraints=rules, differentiable=True)

    def total(action):
        env.reset(seed=0)
        return sum(env.step(action.expand(17, 6) ** power)["reward"].sum() for power in (1, 2, 3))

    action = torch.tensor([0.9, 0.15, 0.3, 0.5, 0.2, 0.1], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(total, [action], atol=1e-6)


def trader(closes, position=1, fields=None, **parameters):
    data = MarketData(
        np.array([100.0, *closes]), fields={name: [100, *x] for name, x in (fields or {}).items()}
    )
    settings = {"lookback": 1, "episode_length": len(closes) - 1, "transaction_cost": 0} | parameters
    env = sekai.make("Trading-v0", data=data, positions=(0, position), **settings)
    env.reset(seed=0)
    return env


def test_a_stop_is_measured_from_the_entry_and_without_bars_exits_at_the_close():
    env = trader([100, 110, 96, 90, 45], stop_loss=0.05, transaction_cost=0.01)
    steps = [env.step(1) for _ in range(4)]
    assert [step.observation[-2] for step in steps] == approx([0.1, -0.04, 0, 0])
    assert [step.info["stopped"] for step in steps] == [False, False, True, True]
    assert [step.info["turnover"] for step in steps] == approx([1, 0, 1, 2])
    assert steps[2].info["equity"] == approx(0.9 * 0.99**2) and steps[2].info["position"] == 0


def test_a_stop_after_a_halt_pays_the_last_known_spread():
    data = MarketData([100, 100, 100, np.nan, 80], fields={"spread": [0.02, 0.02, 0.04, np.nan, 0.5]})
    settings = {"lookback": 1, "stop_loss": 0.1, "transaction_cost": finance.SpreadCost()}
    equity = sekai.backtest(baselines.buy_and_hold, data, **settings).equity
    assert equity.tolist() == approx([1, 0.99, 0.99, 0.99 * 0.8 * 0.98])


@pytest.mark.parametrize(("stop_loss", "is_lost"), [(None, True), (0.05, False), (0.097, True)])
def test_a_stop_that_comes_first_prevents_a_liquidation(stop_loss, is_lost):
    bars = {"open": [100, 100], "high": [100, 101], "low": [100, 70]}
    result = trader([100, 100], 10, bars, maintenance_margin=0.005, stop_loss=stop_loss).step(1)
    assert result.terminated == is_lost and result.info["equity"] == approx(0 if is_lost else 0.5)


@pytest.mark.parametrize("position", [1, -1])
def test_a_stop_on_a_fair_bet_earns_nothing(position):
    """Each bar is a fair walk of 40 steps on a grid of prices, on which the levels lie too."""
    tick = 1.001
    ups = np.random.default_rng(0).random((6000, 40)) < 1 / (1 + tick)
    paths = 1000 * tick ** np.where(ups, 1, -1).cumsum().reshape(ups.shape)
    against, towards = (abs(tick ** (-4 * side) - 1) for side in (position, -position))
    opens = np.append(1000, paths[:-1, -1])
    fields = {"open": opens, "high": np.maximum(paths.max(1), opens), "low": np.minimum(paths.min(1), opens)}
    settings = {"lookback": 1, "episode_length": 1, "transaction_cost": 0, "positions": [position]}
    for level in ({"stop_loss": against}, {"take_profit": towards}):
        env = sekai.make_tensor(
            "Trading-v0", 5998, data=MarketData(paths[:, -1], fields=fields), **settings, **level
        )
        env.reset(options={"start": np.arange(1, 5999)})
        info = env.step(torch.zeros(5998, dtype=torch.int64))["info"]
        gains = info["equity"].double() - 1
        assert info["stopped"].double().mean() > 0.3
        assert abs(gains.mean()) < 3 * gains.std() / 5998**0.5


@pytest.mark.parametrize("benchmark", [None, "b", "index"])
def test_the_active_return_is_above_its_benchmark(benchmark):
    prices = pd.DataFrame({"a": [1, 1, 1.1], "b": [1, 1, 0.96], "late": [np.nan, np.nan, 5]})
    data = MarketData(prices, exogenous={"index": [np.nan, np.nan, 0.02]})
    reward = 2 * finance.ActiveReturn(benchmark)
    env = sekai.make("Market-v0", data=data, lookback=1, episode_length=1, transaction_cost=0, reward=reward)
    env.reset(seed=0)
    theirs = {None: 1.03, "b": 0.96, "index": 1.02}[benchmark]
    assert env.step([1, 0, 0, 0]).reward == approx(2 * math.log(1.1 / theirs))


def test_a_numpy_reward_sees_the_weights_and_the_returns():
    class Attribution(finance.RewardFunction):
        def __call__(self, outcome):
            return (outcome.weights * outcome.asset_returns).sum(-1) - outcome.simple_return

    env = sekai.make_vec("Market-v0", 3, reward=Attribution(), transaction_cost=0, delisting_return=-0.5)
    env.reset(seed=0)
    assert env.step(np.ones((3, 11))).rewards == approx([0, 0, 0], abs=1e-12)
    outcome = finance.StepOutcome(0.1, math.expm1(0.1), 1.0, 0, 0, asset_returns=[0.0, 0.1])
    assert finance.ActiveReturn()(outcome) == approx(0.1 - math.log(1.05))


def test_a_random_universe_is_drawn_for_each_episode_and_kept_within_it():
    prices = np.ones((9, 6))
    prices[4:, 5] = np.nan
    settings = {"max_assets": 2, "lookback": 1, "episode_length": 7, "universe": "random"}
    env = sekai.make_tensor("Market-v0", 600, data=prices, **settings)
    env.reset(seed=0)
    seen = [env.slot_assets] + [(env.step(env.sample_action()), env.slot_assets)[1] for _ in range(7)]
    first, last, next_episode = seen[0], seen[6], seen[7]
    assert torch.bincount(first.flatten()).tolist() == approx([200] * 6, abs=45)
    assert (last == first)[first != 5].all() and (last[:, 0] != last[:, 1]).all()
    assert torch.bincount(last[first == 5]).tolist() == approx([40] * 5, abs=25)
    assert (next_episode != first).any(1).double().mean() > 0.9


BARS = MarketData(FLAT, fields={"high": FLAT * 0.9, "low": FLAT})
RAW = MarketData(FLAT, fields={"high": FLAT * 2, "low": FLAT * 2})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (lambda: {"constraints": [finance.MaxWeight(0)]}, "cap must be above 0"),
        (lambda: {"constraints": [finance.MaxWeight([0.1, 0.2])]}, "cap must .* 3"),
        (lambda: {"constraints": [finance.MinTrade({"a": 0.1})]}, "no value for 'b'"),
        (lambda: {"constraints": [finance.GroupCap({"a": 1, "c": 1}, 0.5)]}, "'b' has no group"),
        (lambda: {"constraints": [finance.GroupCap([1, 2, 2], {1: 0.5})]}, "no value for the group 2"),
        (lambda: {"constraints": [0.1]}, "a list of rules"),
        (lambda: {"stop_loss": -0.05}, "stop_loss must be above 0"),
        (lambda: {"data": BARS, "stop_loss": 0.1}, '"high" must not be below "low".*\'a\''),
        (lambda: {"data": RAW, "maintenance_margin": 0.1}, "adjust those for splits"),
        (lambda: {"reward": finance.ActiveReturn("SPY")}, "benchmark 'SPY' is neither"),
        (lambda: {"max_position": 2}, "max_position would have no effect"),
        (lambda: {"universe": "all"}, "universe must be"),
    ],
)
def test_bad_input_names_its_cause(settings, cause):
    with pytest.raises(ValueError, match=cause):
        sekai.make("Market-v0", **{"data": FLAT, "lookback": 1, "episode_length": 2} | settings())


def test_stops_cannot_be_turned_on_in_a_running_env():
    with pytest.raises(ValueError, match="would change the observation"):
        portfolio().stop_loss = 0.1


def test_a_float32_action_for_whole_shares_gets_them_in_a_float64_env():
    settings = {"data": np.full((9, 1), 100.0), "lookback": 1, "episode_length": 2, "transaction_cost": 0}
    env = sekai.make(
        "Portfolio-v0", allow_short=True, constraints=[finance.WholeShares()], capital=1000, **settings
    )
    env.reset(seed=0)
    assert env.step(np.float32([0.7])).info["turnover"] == pytest.approx(0.7)


def test_purchases_that_are_scaled_to_the_gross_limit_are_still_whole_shares():
    rules = [finance.MinTrade([0.5, 0.01]), finance.WholeShares()]
    table = np.full((40, 2), 70.0)
    weights = sekai.decide(lambda _: [[0.2, 0.8, 0]], table, [0.56, 0], constraints=rules, capital=1000)
    assert (weights * 1000 / 70).tolist() == pytest.approx([8, 6])


def test_a_stop_loss_in_percent_is_refused_where_it_could_never_act():
    with pytest.raises(ValueError, match="stop_loss would have no effect: it is a fraction"):
        sekai.make("Portfolio-v0", stop_loss=5)
    sekai.make("Portfolio-v0", stop_loss=5, allow_short=True)
