import warnings

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import sekai
from sekai import baselines

MAKING, EXECUTION = "MarketMaking-v0", "OptimalExecution-v0"
SHORT = {"episode_length": 8, "lookback": 5}


def fronts(name, **parameters):
    return (
        sekai.make(name, **parameters),
        sekai.make_vec(name, 2, **parameters),
        sekai.make_tensor(name, 2, **parameters),
    )


def test_known_values_on_every_front():
    for env in fronts(MAKING):
        assert env.optimal_value() == pytest.approx(59.108, abs=5e-4)
        assert env.exact_value(baselines.optimal) == pytest.approx(env.optimal_value(), abs=1e-6)
        assert env.exact_value(baselines.avellaneda_stoikov) == pytest.approx(56.760, abs=5e-4)
        assert env.exact_value(lambda seen: 0 * seen + 1) == pytest.approx(52.869, abs=5e-4)
    for env in fronts(EXECUTION):
        assert env.optimal_value() == pytest.approx(-320.342, abs=5e-4)


def test_every_kind_of_policy_has_the_same_exact_value():
    module = torch.nn.Linear(2, 2)
    module.load_state_dict({"weight": torch.tensor([[1.0, 0.2], [-1.0, 0.2]]), "bias": torch.ones(2)})
    actor = TensorDictModule(module, ["observation"], ["action"])
    for env in fronts(MAKING, n_steps=6, max_inventory=3):
        value = env.exact_value(lambda seen: module(torch.as_tensor(seen)))
        assert [env.exact_value(module), env.exact_value(actor)] == pytest.approx([value, value])
        own = env.exact_value(lambda env, seen: env.avellaneda_stoikov_action())
        assert own == pytest.approx(env.exact_value(baselines.avellaneda_stoikov))
        for bad in (baselines.random, lambda seen: seen[:, :1], lambda seen: seen * np.nan, 3):
            with pytest.raises(ValueError, match="policy"):
                env.exact_value(bad)


@pytest.mark.parametrize("rule", ["exponential", "linear"])
@pytest.mark.parametrize(("intensity", "aversion"), [(3, 0.1), (6, 2.0), (140, 5.0)])
def test_induction_against_a_search_over_all_quotes(rule, intensity, aversion):
    env = sekai.make(
        MAKING,
        n_steps=3,
        max_inventory=5,
        order_size=2,
        max_offset=3.0,
        fill_rule=rule,
        fill_intensity=intensity,
        risk_aversion=aversion,
    )
    offsets = np.linspace(0, 3, 401)
    if rule == "linear":  # the peak can be at the kink where a fill becomes certain
        offsets = np.append(offsets, np.log(intensity / 3) / 1.5)
    chance, values = env.fill_probability(offsets), dict.fromkeys(range(-4, 5, 2), 0.0)
    for _ in range(3):
        later = {q: value - aversion * 2 / 3 * q * q for q, value in values.items()}
        for q in values:
            buy, sell = chance[:, None] * (q < 4), chance * (q > -4)
            total = (
                2 * (buy * offsets[:, None] + sell * offsets)
                + (buy * sell + (1 - buy) * (1 - sell)) * later[q]
            )
            total += buy * (1 - sell) * later.get(q + 2, 0) + sell * (1 - buy) * later.get(q - 2, 0)
            values[q] = total.max()
    assert -1e-9 < env.optimal_value() - values[0] < 1e-3


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        (MAKING, {"n_steps": 30}),
        (MAKING, {"n_steps": 60, "fill_rule": "linear", "order_size": 2, "max_inventory": 5}),
        (MAKING, {"n_steps": 25, "risk_aversion": 1.0, "max_offset": 1.0, "fill_intensity": 30}),
        (EXECUTION, {}),
        (EXECUTION, {"n_steps": 8, "risk_aversion": 0.0}),
        (EXECUTION, {"n_steps": 12, "risk_aversion": 1e-5, "sigma": 0.4}),
    ],
)
def test_simulation_meets_the_optimum_and_no_baseline_beats_it(name, parameters):
    env = sekai.make_tensor(name, 4096, autoreset=False, info=False, **parameters)
    for label, policy in {**baselines.for_env(env), "own": lambda env, _: env.optimal_action()}.items():
        env.reset(seed=0)
        returns = sum(env.step(policy(env, None))["reward"] for _ in range(env.n_steps))
        excess, error = returns.mean() - env.optimal_value(), 4 * returns.std() / 64
        assert (abs(excess) if label == "own" else excess) < error, label


def test_the_table_follows_the_parameters_and_has_a_limit():
    env, other = (
        sekai.make_vec(MAKING, 2, n_steps=9),
        sekai.make(MAKING, n_steps=9, sigma=5.0, max_inventory=2**24),
    )
    env.reset(seed=0), other.reset(seed=0)
    before = env.optimal_action()
    env.set_attr("sigma", 5.0)
    assert env.optimal_value() == other.optimal_value()
    assert env.optimal_action()[0].tolist() == other.optimal_action().tolist() != before[0].tolist()
    huge = sekai.make(MAKING, n_steps=10**8, max_inventory=10**7)
    with pytest.raises(ValueError, match="limit of 10,000,000"):
        huge.optimal_value()
    assert "optimal" not in baselines.for_env(huge)


@pytest.mark.parametrize(
    ("name", "parameters", "main"),
    [
        ("Trading-v0", {**SHORT, "positions": (2, 1, 0, -0.5)}, "buy_and_hold"),
        ("Portfolio-v0", SHORT, "equal_weight"),
        ("Portfolio-v0", {**SHORT, "allow_short": True}, "equal_weight"),
        ("Market-v0", {**SHORT, "max_assets": 4, "max_leverage": 2}, "equal_weight"),
        ("Market-v0", {**SHORT, "max_assets": 12, "allow_short": True}, "equal_weight"),
        (MAKING, {"n_steps": 8}, "avellaneda_stoikov"),
        (EXECUTION, {}, "almgren_chriss"),
        ("LimitOrderBook-v0", {"warmup": 1.0, "max_quote_offset": 2}, "inventory_skew"),
    ],
)
def test_fronts_agree(name, parameters, main):
    single, native = (
        sekai.make(name, **parameters),
        sekai.make_vec(name, 2, vectorization_mode="native", **parameters),
    )
    sync = sekai.make_vec(name, 2, vectorization_mode="sync", **parameters)
    tensor = sekai.make_tensor(name, 2, dtype=torch.float64, **parameters)
    policies = baselines.for_env(single)
    assert next(iter(policies)) == main
    assert ("regime_oracle" in policies) == (name == "Market-v0")
    single.reset(seed=1), native.reset(seed=1), tensor.reset(seed=1), sync.reset(seed=[1, 2])
    for _ in range(3):
        for label, policy in policies.items():
            one, looped, batch, tensors = (policy(env, None) for env in (single, sync, native, tensor))
            assert all(single.action_space.contains(action) for action in (one, *looped, *batch)), label
            if label != "random":
                np.testing.assert_array_equal(looped[0], one)
                np.testing.assert_allclose(tensors, batch, atol=1e-6)
        for env in (single, sync, native, tensor):
            env.step(policies[main](env, None))


@pytest.mark.parametrize("short", [False, True])
@pytest.mark.parametrize("leverage", [0.5, 1, 3])
def test_allocations_hold_what_they_say(short, leverage):
    env = sekai.make("Market-v0", allow_short=short, max_leverage=leverage, **SHORT)
    env.reset(seed=0)
    assert env.step(baselines.buy_and_hold(env, None)).info["turnover"] == pytest.approx(min(leverage, 1))
    assert env.step(baselines.buy_and_hold(env, None)).info["turnover"] < (0.02 if leverage < 1 else 1e-6)
    assert env.step(baselines.all_cash(env, None)).info["gross_exposure"] == 0


def test_rules_against_the_observation():
    env = sekai.make("Portfolio-v0", **SHORT)
    scores = np.append(1 / env.reset(seed=0).observation["returns"].std(0), 0)
    np.testing.assert_allclose(baselines.inverse_volatility(env, None), scores / scores.sum(), atol=1e-5)
    env = sekai.make_vec("Trading-v0", 16, **SHORT)
    seen, *_ = env.reset(seed=0)
    np.testing.assert_array_equal(baselines.momentum(env, None), 1 + (seen[:, :-1].sum(1) > 0))
    env = sekai.make_vec("Market-v0", 64, exogenous=["regime"], **SHORT)
    seen, *_ = env.reset(seed=0)
    np.testing.assert_allclose(baselines.regime_oracle(env, None)[:, -1], seen["market"][:, -1, 0], atol=1e-6)
    assert not (baselines.random(env, None)[:, :-1] * (1 - seen["assets"]["mask"])).any()


def test_the_wrong_market_is_named():
    env = sekai.make("Trading-v0", positions=(0, 1))
    with pytest.raises(ValueError, match="OptimalExecution-v0 or ExecutionReplay-v0, not for Trading-v0"):
        baselines.twap(env, None)
    with pytest.raises(ValueError, match="short position"):
        baselines.always_short(env, None)


@pytest.mark.slow
def test_gradient_descent_finds_the_schedule():
    market = sekai.make_tensor("OptimalExecution-v0", 512, n_steps=5, differentiable=True, autoreset=False)
    logits = torch.zeros(5, requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.1, maximize=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    market.reset(seed=0)
    for _ in range(150):
        market.reset()
        gain = sum(market.step(fraction.expand(512, 1))["reward"].mean() for fraction in logits.sigmoid())
        optimizer.zero_grad()
        gain.backward()
        optimizer.step()
        schedule.step()
    best = market.almgren_chriss_actions()[:-1, 0]
    torch.testing.assert_close(logits.sigmoid()[:-1], best, atol=0.01, rtol=0)
    assert (best - 0.5).abs().max() > 0.04  # it did not start there


@pytest.mark.parametrize("name", ["Market-v0", "LimitOrderBook-v0"])
def test_an_observation_wrapper_changes_no_action(name):
    env = sekai.wrappers.FlattenObservation(sekai.make(name))
    observation = env.reset(seed=0).observation
    for policy in baselines.for_env(env).values():
        env.action_space.seed(0)
        action = policy(env, observation)
        env.action_space.seed(0)
        np.testing.assert_array_equal(action, policy(env.unwrapped, None))


def test_a_tilt_says_what_it_follows():
    prices = np.exp(np.random.default_rng(0).normal(0, 0.05, (20, 3)).cumsum(0))
    signal = np.tile([0.3, -0.2, 0.1], (20, 1))
    data = sekai.finance.MarketData(prices, fields={"momentum": signal, "value": -signal})
    plain, featured = (
        sekai.make("Market-v0", data=data, features=names, sampler=0, **SHORT)
        for names in ([], ["value", "momentum"])
    )
    plain.reset(), featured.reset()

    def follows(policy, env, trend):
        scores = np.exp(3 * trend)
        return policy(env, None) == pytest.approx([*scores / scores.sum(), 0], abs=1e-6)

    with warnings.catch_warnings(action="error"):
        assert follows(baselines.momentum_tilt, plain, np.log(prices[5] / prices[0]))
        assert follows(baselines.return_tilt, featured, np.log(prices[5] / prices[0]))
        assert follows(baselines.feature_tilt("momentum"), featured, signal[0])
        assert follows(baselines.feature_tilt("value"), featured, -signal[0])
        assert follows(baselines.momentum_tilt, featured, np.log(prices[5] / prices[0]))
        assert follows(baselines.return_tilt(window=2), featured, np.log(prices[5] / prices[3]))
    with pytest.raises(ValueError, match="needs the feature 'value'"):
        baselines.feature_tilt("value")(plain, None)
    with pytest.raises(ValueError, match="feature must be the name"):
        baselines.feature_tilt(2)
