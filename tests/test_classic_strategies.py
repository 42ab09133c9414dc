"""The strategies with a window of their own, against closed forms and SciPy's general optimiser."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import sekai
from sekai import baselines
from sekai.baselines import _classic, _weightings

OF_RISK = [baselines.inverse_volatility, baselines.min_variance, baselines.risk_parity]
ALL = [*OF_RISK, baselines.top_momentum]


def each(strategies):
    return pytest.mark.parametrize("strategy", strategies, ids=lambda one: one.__name__)


def history(rows, assets, seed=0):
    """Prices that share two factors, and whose volatilities differ."""
    rng = np.random.default_rng(seed)
    moves = rng.normal(size=(rows, 2)) @ rng.normal(0.6, 0.6, (2, assets)) + rng.normal(size=(rows, assets))
    return 100 * np.exp((moves * rng.uniform(0.005, 0.03, assets)).cumsum(0))


def simple(prices):
    return prices[1:] / prices[:-1] - 1


def weights(policy, prices, market="Portfolio-v0", **parameters):
    """What the env makes of the policy's action on the last row of `prices`, by asset."""
    data = np.vstack([prices, prices[-1:]])
    env = sekai.make_tensor(
        market, 1, dtype=torch.float64, data=data, lookback=1, episode_length=1, **parameters
    )
    env.reset(0, {"start": len(prices) - 1})
    dynamics, state = env._current()
    return dynamics.weights_by_asset(state, policy(env, None))[0].numpy()


def on_the_simplex(loss, n):
    spends_all = {"type": "eq", "fun": lambda w: w.sum() - 1}
    found = minimize(loss, np.full(n, 1 / n), bounds=[(0, 1)] * n, constraints=spends_all, tol=1e-15)
    return found.x


def expected(strategy, returns):
    """By the definitions, from simple returns [W, A] with nothing missing."""
    n = returns.shape[1]
    covariance = np.cov(returns.T) / returns.var()
    if strategy is baselines.min_variance:
        return on_the_simplex(lambda w: w @ covariance @ w, n)
    if strategy is baselines.risk_parity:
        return on_the_simplex(lambda w: np.var(w * (covariance @ w) / (w @ covariance @ w)), n)
    if strategy is baselines.inverse_volatility:
        scores = 1 / returns.std(0)
    else:
        growth = (1 + returns).prod(0)
        scores = growth >= np.sort(growth)[-int(np.ceil(n / 5))]
    return scores / scores.sum()


@each(ALL)
@pytest.mark.parametrize(("assets", "window"), [(2, 10), (7, 40), (20, 250)])
def test_weights_by_their_definitions(strategy, assets, window):
    prices = history(300, assets, seed=assets)
    wanted = expected(strategy, simple(prices)[-window:])
    np.testing.assert_allclose(weights(strategy(window=window), prices), wanted, atol=1e-5)


def test_closed_forms_for_two_assets():
    prices = history(61, 2, seed=3)
    (first, shared), (_, second) = np.cov(simple(prices).T)
    least = (second - shared) / (first + second - 2 * shared)
    assert 0 < least < 1
    assert weights(baselines.min_variance(60), prices)[0] == pytest.approx(least, abs=1e-7)
    parity = second**0.5 / (first**0.5 + second**0.5)
    assert weights(baselines.risk_parity(60), prices)[0] == pytest.approx(parity, abs=1e-9)


def test_the_conditions_of_optimality_with_more_assets_than_returns():
    prices = 100 * np.exp(np.log(history(61, 150) / 100) + np.log(history(61, 1, seed=1) / 100))
    covariance = np.cov(simple(prices).T)
    least = weights(baselines.min_variance(60), prices)
    assert least.min() == 0
    assert least.sum() == pytest.approx(1)
    assert (covariance @ least).min() >= least @ covariance @ least * (1 - 1e-5) > 0
    parity = weights(baselines.risk_parity(60), prices)
    np.testing.assert_allclose(parity * (covariance @ parity), parity @ covariance @ parity / 150, rtol=1e-6)


@each(OF_RISK)
def test_a_perfect_hedge_and_duplicates(strategy):
    returns = simple(history(31, 2))
    hedged = np.vstack([[1, 1], (1 + returns[:, :1] * [1, -3]).cumprod(0)])
    np.testing.assert_allclose(weights(strategy(30), hedged), [0.75, 0.25], atol=1e-6)
    twice = weights(strategy(30), history(31, 2, seed=3)[:, [0, 1, 0]])
    assert twice[0] == pytest.approx(twice[2], abs=1e-6)
    assert twice[0] > 0.01


@each(OF_RISK)
def test_a_constant_price_gets_no_weight(strategy):
    prices = history(31, 3)
    stale = np.column_stack([prices, np.full(31, 5.0), 1.0001 ** np.arange(31)])
    np.testing.assert_allclose(
        weights(strategy(30), stale), [*weights(strategy(30), prices), 0, 0], atol=1e-9
    )
    np.testing.assert_allclose(weights(strategy(30), stale[:, 3:]), [0, 1])


@each(ALL)
def test_one_asset_and_a_short_history(strategy):
    prices = history(20, 4)
    assert weights(strategy(10), prices[:, :1]).tolist() == [1]
    np.testing.assert_allclose(weights(strategy(), prices, "Market-v0").sum(), 1)
    np.testing.assert_allclose(weights(strategy(250), prices), expected(strategy, simple(prices)), atol=1e-5)
    if strategy in OF_RISK:
        np.testing.assert_allclose(weights(strategy(250), prices[:2]), [0.25] * 4)


@each(ALL)
def test_no_later_row_is_read(strategy):
    prices = history(40, 4)
    changed = np.vstack([prices[:25], history(15, 4, seed=1)])
    one, other = (sekai.backtest(strategy(30), data, lookback=1).weights for data in (prices, changed))
    np.testing.assert_array_equal(one[:24], other[:24])  # the decisions on rows 1 to 24
    assert not np.allclose(one[24:], other[24:])


@each(ALL)
@pytest.mark.parametrize("max_assets", [None, 9])
def test_newcomers_wait_and_delisted_assets_are_left_out(strategy, max_assets):
    prices = history(60, 6)
    prices[:45, 1] = prices[-1:, 2] = np.nan
    prices[:19, 4] = np.nan  # which leaves it just the window
    wanted = np.zeros(6)
    wanted[[0, 3, 4, 5]] = expected(strategy, simple(prices[-41:, [0, 3, 4, 5]]))
    found = weights(strategy(40), prices, "Market-v0", max_assets=max_assets)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_short_gap_does_not_shut_an_asset_out():
    prices = history(41, 3)
    prices[10, 0] = prices[10:14, 1] = np.nan  # 38 and 35 of 40 returns
    scores = [1, 0, 1] / np.nanstd(simple(prices), 0, ddof=1)
    found = weights(baselines.inverse_volatility(40), prices, "Market-v0")
    np.testing.assert_allclose(found, scores / scores.sum())


@each(ALL)
def test_slots_that_change_hands(strategy):
    prices = history(50, 5)
    prices[30:, 0] = np.nan  # asset 3 takes its slot, and asset 4 never gets one
    found = sekai.backtest(strategy(20), prices, max_assets=3, lookback=1).weights.to_numpy()
    np.testing.assert_allclose(found[-2], [0, *expected(strategy, simple(prices[-22:-1, 1:4])), 0], atol=1e-5)
    np.testing.assert_allclose(found[:-1].sum(1), 1)


@each(ALL)
def test_cash_while_nothing_is_listed(strategy):
    prices = history(20, 2)
    prices[-1] = np.nan
    assert weights(strategy(10), prices, "Market-v0").tolist() == [0, 0]


@each(ALL)
@pytest.mark.parametrize("terms", [{"allow_short": True}, {"max_leverage": 2}, {"max_leverage": 0.5}])
def test_it_neither_borrows_nor_sells_short(strategy, terms):
    prices = history(30, 4)
    wanted = weights(strategy(20), prices) * min(terms.get("max_leverage", 1), 1)
    np.testing.assert_allclose(weights(strategy(20), prices, "Market-v0", **terms), wanted, atol=1e-12)


def test_top_and_skip():
    prices = np.array([[1, 1, 1, 1], [1.3, 1.2, 1.1, 0.9], [0.5, 1.2, 1.3, 2.0]])
    assert weights(baselines.top_momentum(2, top=2), prices).tolist() == [0, 0, 0.5, 0.5]
    assert weights(baselines.top_momentum(2, top=2, skip=1), prices).tolist() == [0.5, 0.5, 0, 0]
    assert weights(baselines.top_momentum(2, top=9), prices).tolist() == [0.25] * 4
    assert weights(baselines.top_momentum(1), prices).tolist() == [0, 0, 0, 1]


@each(ALL)
@pytest.mark.parametrize("market", ["Portfolio-v0", "Market-v0"])
def test_every_front_and_every_env_of_a_batch(strategy, market, monkeypatch):
    monkeypatch.setattr(_classic, "_NUMBERS_AT_ONCE", 200)  # two envs at a time
    prices, starts, policy = history(60, 4), [25, 8, 50], strategy(20)
    wanted = [[*expected(strategy, simple(prices[: row + 1])[-20:]), 0] for row in starts]
    given = {"data": prices, "lookback": 2, "episode_length": 3}
    batches = (
        sekai.make_vec(market, 3, **given),
        sekai.make_vec(market, 3, vectorization_mode="sync", **given),
        sekai.make_tensor(market, 3, **given),
    )
    for env in batches:
        env.reset(seed=0, options=[{"start": row} for row in starts])
        np.testing.assert_allclose(policy(env, None), wanted, atol=2e-5)
    env = sekai.make(market, **given)
    env.reset(seed=0, options={"start": starts[0]})
    assert policy(env, None) in env.action_space
    np.testing.assert_allclose(policy(env, None), wanted[0], atol=2e-5)


@each(ALL)
def test_a_simulated_market_has_only_its_lookback(strategy):
    env = sekai.make_tensor("Portfolio-v0", 2, lookback=30)
    shown = env.reset(0)["observation"]["returns"].double().expm1().numpy()
    wanted = [expected(strategy, returns[-20:]) for returns in shown]
    np.testing.assert_allclose(strategy(20)(env, None)[:, :-1], wanted, atol=2e-5)
    with pytest.raises(ValueError, match="needs 31 returns.*lookback of 30"):
        strategy(31)(env, None)
    with pytest.raises(ValueError, match="not for Trading-v0"):
        strategy(window=20)(sekai.make("Trading-v0"), None)


def test_names_defaults_and_bad_settings():
    prices = history(300, 3)
    uncalled = [
        baselines.min_variance,
        baselines.min_variance(250),
        baselines.top_momentum(60, top=2, skip=5),
    ]
    env = sekai.make_tensor("Portfolio-v0", 4, data=prices, episode_length=3)
    returns = sekai.evaluate(env, uncalled, 4, progress=False).returns
    assert list(returns) == ["min_variance", "min_variance_250", "top_2_momentum_skip_5_of_60"]
    np.testing.assert_array_equal(returns["min_variance"], returns["min_variance_250"])
    for settings in ({"window": 0}, {"window": 2.5}, {"window": 10**7}, {"top": 0}, {"skip": 250}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            baselines.top_momentum(**settings)
    with pytest.raises(ValueError, match="window must be at least 2"):
        baselines.risk_parity(window=1)
    with pytest.raises(TypeError, match="by keyword"):
        baselines.top_momentum(60, 3)


def test_the_strategies_of_the_command_line():
    strategies, prices = _classic.classic_strategies(20), history(40, 4)
    assert weights(strategies.pop("equal_weight"), prices).tolist() == [0.25] * 4
    assert list(strategies) == [one.__name__ for one in ALL]
    for policy, strategy in zip(strategies.values(), ALL, strict=True):
        np.testing.assert_allclose(
            weights(policy, prices), expected(strategy, simple(prices)[-20:]), atol=1e-5
        )


def test_guessing_solves_a_batch_as_least_squares_does_one_env_at_a_time(monkeypatch):
    rng = np.random.default_rng(0)
    returns = rng.normal(0, 0.01, (50, 60, 12)) * rng.uniform(0.5, 2, 12) + rng.normal(0, 0.01, (50, 60, 1))
    returns[::2, :, 3] = np.nan
    with monkeypatch.context() as patch:
        patch.setattr(_weightings, "nnls", None)  # it must not be needed
        guessed = _weightings.min_variance(returns)
    monkeypatch.setattr(_weightings, "_MOST_GUESSES", 0)
    np.testing.assert_allclose(guessed, _weightings.min_variance(returns), atol=1e-12)
    assert 0.2 < (guessed > 0).mean() < 0.8


@pytest.mark.parametrize("make", [sekai.make_vec, sekai.make_tensor])
def test_each_row_of_a_history_is_weighed_once_however_many_envs_pass_it(make, monkeypatch):
    weighed, solve = [], _weightings.min_variance
    monkeypatch.setattr(_weightings, "min_variance", lambda x: weighed.append(len(x)) or solve(x))
    prices = np.exp(np.random.default_rng(0).normal(0, 0.01, (60, 3)).cumsum(0))
    env = make("Portfolio-v0", 40, data=prices, lookback=9, episode_length=20, compile=False)
    policy = baselines.min_variance(window=9)
    env.reset(seed=0)
    for _ in range(30):
        env.step(policy(env, None))
    assert 20 < sum(weighed) <= 60


def test_envs_on_one_history_share_their_weights_but_not_across_slots():
    prices = np.exp(np.random.default_rng(0).normal(0, [0.01, 0.02, 0.03, 0.04], (40, 4)).cumsum(0))
    settings = {"data": prices, "max_assets": 2, "universe": "random", "lookback": 9, "episode_length": 20}
    env, policy = sekai.make_tensor("Market-v0", 30, **settings), baselines.min_variance(window=9)
    alone = [sekai.make_tensor("Market-v0", 1, env_offset=index, **settings) for index in (0, 7, 29)]
    for one in (env, *alone):
        one.reset(seed=0)
    for _ in range(4):
        action = policy(env, None)
        for index, one in zip((0, 7, 29), alone, strict=True):
            torch.testing.assert_close(policy(one, None)[0], action[index])
            one.step(action[index, None])
        env.step(action)
