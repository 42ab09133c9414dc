"""Trading-v0 and Portfolio-v0 against figures worked by hand and against the plain ledger."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

import sekai
from sekai.finance import MarketData
from tests.conformance.cases import every_front, history
from tests.conformance.helpers import arrays, assert_same, random_actions, rollout
from tests.reference.ledger import Step, action_to_weights, portfolio_episode, trading_episode

SHORT, FLAT, LONG = range(3)
CORR = np.array([[1.0, 0.6, -0.3], [0.6, 1.0, 0.1], [-0.3, 0.1, 1.0]])
SETTINGS = {"lookback": 4, "episode_length": 12, "transaction_cost": 0.003}


def one_step(front, prices, action, transaction_cost=0.0):
    """The first observation and the only `Step` of a one-step episode."""
    kwargs = {"prices": prices, "lookback": 1, "episode_length": 1, "transaction_cost": transaction_cost}
    if front == "single":
        first, step = rollout(sekai.make("Trading-v0", **kwargs), [action])[:2]
        return first.observation, Step(*step)
    if front == "vec":
        first, step = rollout(sekai.make_vec("Trading-v0", 1, autoreset=False, **kwargs), [[action]])
        return first.observations[0], Step(*(column[0] for column in step))
    first, step = rollout(sekai.make_tensor("Trading-v0", 1, autoreset=False, **kwargs), [[action]])
    columns = [step[key][0].numpy() for key in Step._fields[:4]]
    return first["observation"][0].numpy(), Step(*columns, arrays(step["info"], 0))


@every_front
def test_a_long_earns_the_return_after_the_one_it_saw(front):
    observation, step = one_step(front, [100, 110, 99], LONG)
    assert observation == approx([0.09531, 0], abs=5e-6)
    assert step.reward == approx(-0.10536, abs=5e-6)
    assert step.truncated and not step.terminated
    assert_same(one_step(front, [100, 110, 500], LONG)[0], observation)


@every_front
def test_a_short_drifts(front):
    _, step = one_step(front, [100, 100, 80], SHORT)
    assert step.reward == approx(0.18232, abs=5e-6)
    assert (step.info["position"], step.observation[-1]) == approx((-2 / 3, -2 / 3), abs=1e-6)


@every_front
@pytest.mark.parametrize(("price", "rate"), [(250, 0.0), (200, 0.0), (100, 1.0), (250, 2.0)])
def test_a_wipe_out_terminates_with_a_finite_reward(front, price, rate):
    _, step = one_step(front, [100, 100, price], SHORT, rate)
    assert step.terminated and not step.truncated
    assert step.reward == approx(math.log(1e-12))
    assert step.info["equity"] == 0
    assert all(np.isfinite(leaf).all() for leaf in arrays(step).values())


@pytest.mark.parametrize(("id", "n_assets"), [("Trading-v0", 1), ("Portfolio-v0", 3)])
def test_nothing_depends_on_later_prices(id, n_assets):
    prices, revised = history(n_assets), history(n_assets)
    revised[16:] *= 1.5
    before, after = (
        rollout(sekai.make_tensor(id, 4, prices=table, **SETTINGS), options={"start": 10})
        for table in (prices, revised)
    )
    assert_same(after[:6], before[:6])
    assert not torch.equal(after[6]["reward"], before[6]["reward"])


def assert_episode(results, expected):
    assert_same(results[0], {"observation": expected[0].observation, "info": expected[0].info}, 1e-11)
    assert_same(results[1 : len(expected)], expected[1:], 1e-11)


def as_arrays(steps):
    """Reference steps with arrays for their lists."""

    def convert(value):
        return {k: convert(v) for k, v in value.items()} if isinstance(value, dict) else np.array(value)

    return [Step(*map(convert, step)) for step in steps]


@pytest.mark.parametrize(
    ("id", "episode", "prices", "kwargs"),
    [
        ("Trading-v0", trading_episode, history(1)[:, 0], {}),
        ("Trading-v0", trading_episode, history(1, volatility=0.2)[:, 0], {"positions": (-4, 0.5, 3)}),
        ("Portfolio-v0", portfolio_episode, history(3), {}),
        ("Portfolio-v0", portfolio_episode, history(3, volatility=0.7), {"allow_short": True}),
    ],
    ids=["trading", "levered", "long only", "long and short"],
)
@pytest.mark.parametrize("seed", range(3))
def test_a_history_follows_the_reference(id, episode, prices, kwargs, seed):
    env = sekai.make(id, prices=prices, **SETTINGS, **kwargs)
    actions = random_actions(env, 12, seed)
    start = 4 + np.random.default_rng(seed).integers(len(prices) - 4 - 12)
    expected = episode(prices, actions, start=start, timestamps=range(len(prices)), **SETTINGS, **kwargs)
    assert_episode(rollout(env, actions, seed), as_arrays(expected))


def gbm_prices(seed, mu, sigma, corr, s0=100.0, dt=1 / 252):
    normals = np.random.default_rng(seed).standard_normal((4 + 12, len(corr))) @ np.linalg.cholesky(corr).T
    moves = (mu - sigma**2 / 2) * dt + sigma * math.sqrt(dt) * normals
    return s0 * np.exp(np.vstack([np.zeros(len(corr)), moves.cumsum(0)]))


def test_simulated_trading_follows_the_reference():
    model = {"mu": 0.3, "sigma": 0.5, "s0": 40.0, "dt": 1 / 52}
    env = sekai.make("Trading-v0", **SETTINGS, **model)
    actions = random_actions(env, 12)
    expected = trading_episode(gbm_prices(3, corr=np.eye(1), **model)[:, 0], actions, dt=1 / 52, **SETTINGS)
    assert_episode(rollout(env, actions, 3), as_arrays(expected))


def test_a_simulated_portfolio_follows_the_reference():
    model = {"mu": np.array([0.1, -0.2, 0.3]), "sigma": np.array([0.2, 0.4, 0.6]), "corr": CORR}
    env = sekai.make("Portfolio-v0", **SETTINGS, **model)
    actions = random_actions(env, 12)
    expected = portfolio_episode(gbm_prices(3, **model), actions, **SETTINGS)
    assert_episode(rollout(env, actions, 3), as_arrays(expected))


def test_batched_returns_have_the_models_moments():
    mu, sigma, size = np.array([0.1, -0.2, 0.3]), np.array([0.2, 0.4, 0.6]), 40_000
    env = sekai.make_tensor("Portfolio-v0", size, mu=mu, sigma=sigma, corr=CORR, dt=1.0, lookback=3)
    env.reset(seed=0)
    window = env.step(env.sample_action())["observation", "returns"].numpy()
    shocks = ((window - (mu - sigma**2 / 2)) / sigma).reshape(size, -1)
    assert shocks.mean(0) == approx(0, abs=4 / math.sqrt(size))
    assert np.cov(shocks.T) == approx(np.kron(np.eye(3), CORR), abs=6 / math.sqrt(size))


@pytest.mark.parametrize(
    "source", [{"prices": history(1)}, {"mu": 0.1, "sigma": 0.3}], ids=["history", "gbm"]
)
def test_a_one_asset_portfolio_equals_trading(source):
    settings = SETTINGS | source | {"dtype": torch.float64}
    trading = sekai.make_tensor("Trading-v0", 8, **settings)
    portfolio = sekai.make_tensor("Portfolio-v0", 8, n_assets=1, allow_short=True, **settings)
    actions = random_actions(trading, 15)
    steps = zip(rollout(trading, actions)[1:], rollout(portfolio, actions[..., None] - 1.0)[1:], strict=True)
    for one, other in steps:
        shared = ("reward", "done", ("info", "equity"), ("info", "cost"), ("info", "turnover"))
        assert_same(one.select(*shared), other.select(*shared), 1e-12)
        seen = other["observation"]
        assert_same(
            one["observation"], torch.cat([seen["returns"][..., 0], seen["weights"][:, :1]], 1), 1e-12
        )


def test_float32_rewards_sum_to_the_log_of_equity_over_a_year():
    env = sekai.make_tensor("Portfolio-v0", 16, lookback=2)
    steps = rollout(env, random_actions(env, 252))[1:]
    assert steps[-1]["truncated"].all()
    assert_same(sum(td["reward"] for td in steps), steps[-1]["info", "equity"].log(), 1e-5)


def test_random_windows_cover_every_start_evenly():
    env = sekai.make_tensor("Trading-v0", 20_000, prices=history(1, rows=10), lookback=2, episode_length=3)
    shares = env.reset(seed=0)["info", "timestamp"].bincount() / 20_000
    assert shares.tolist() == approx([0, 0, 0.2, 0.2, 0.2, 0.2, 0.2], abs=0.012)


@pytest.mark.parametrize("convert", [lambda frame: frame, MarketData.from_pandas], ids=["frame", "data"])
def test_a_dated_history_starts_and_reports_by_date(convert):
    frame = pd.DataFrame(history(2), pd.bdate_range("2021-01-04", periods=60), ["A", "B"])
    kwargs, options = SETTINGS | {"prices": convert(frame)}, {"start": "2021-01-15"}
    first, step = rollout(sekai.make("Portfolio-v0", **kwargs), [np.ones(3)], options=options)
    assert [first.info["timestamp"], step.info["timestamp"]] == list(frame.index[9:11])
    assert step.info["asset_returns"] == approx(frame.pct_change().loc["2021-01-18"].to_numpy())
    assert (
        sekai.make_vec("Portfolio-v0", 2, **kwargs).reset(options=options).infos[1]["timestamp"]
        == frame.index[9]
    )
    assert sekai.make_tensor("Portfolio-v0", 2, **kwargs).reset(options=options)["info", "timestamp"][1] == 9


def test_the_env_keeps_its_own_copy_of_the_prices():
    prices = history(2)
    env = sekai.make_tensor("Portfolio-v0", 2, prices=prices, dtype=torch.float64, **SETTINGS)
    before = rollout(env)
    prices[:] = 1
    assert_same(rollout(env), before)


@pytest.mark.parametrize("make", [sekai.make, sekai.make_vec, sekai.make_tensor])
@pytest.mark.parametrize(
    "prices", [[1, 2], [1, 0, 2], [1, -1, 2], [1, np.nan, 2], [1, np.inf, 2], np.ones((3, 2)), "abc"], ids=str
)
def test_bad_prices(make, prices):
    with pytest.raises(ValueError, match="prices"):
        make("Trading-v0", prices=prices, lookback=1, episode_length=1)


@pytest.mark.parametrize("make", [sekai.make, sekai.make_vec, sekai.make_tensor])
@pytest.mark.parametrize("allow_short", [False, True])
def test_action_to_weights(make, allow_short):
    env = make("Portfolio-v0", n_assets=3, allow_short=allow_short)
    actions = np.random.default_rng(0).uniform(-1.5, 1.5, (20, *env.action_space.shape))
    actions[0], actions[1] = 0, actions[1] / 10
    expected = np.array([action_to_weights(action, allow_short) for action in actions])
    assert_same(env.action_to_weights(actions), expected, 1e-12)
    assert_same(env.action_to_weights(actions[2]), expected[2], 1e-12)
    for bad in (actions[:, 1:], actions * np.nan):
        with pytest.raises(sekai.InvalidAction):
            env.action_to_weights(bad)


def test_call_gives_each_sub_env_whole_weights_when_the_sizes_coincide():
    weights = sekai.make_vec("Portfolio-v0", 6).call("action_to_weights", np.ones(6))
    np.testing.assert_allclose(weights, np.full((6, 6), 1 / 6))
