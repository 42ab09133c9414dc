"""Drawn parameters: their law, their streams, and how they last through restarts, changes and snapshots."""

import io
import math
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import sekai
from sekai import LogUniform, PerEnv, Uniform, baselines, finance
from sekai._tensors.internals import fallbacks


def values(step, name="sigma"):
    return step["info", "parameters", name]


def maker(n=4, **arguments):
    arguments = {"sigma": Uniform(1, 3), "n_steps": 3, **arguments}
    return sekai.make_tensor("MarketMaking-v0", n, dtype=torch.float64, **arguments)


def test_the_draws_have_their_laws_and_are_independent():
    shared = Uniform(1, 3)
    env = maker(5000, sigma=shared, fill_decay=shared, fill_intensity=LogUniform(1, 1000))
    first, second = env.reset(seed=0), env.reset()
    assert stats.kstest(values(first), stats.uniform(1, 2).cdf).pvalue > 0.01
    assert stats.kstest(values(first, "fill_intensity"), stats.loguniform(1, 1000).cdf).pvalue > 0.01
    columns = [values(first), values(first, "fill_decay"), values(first, "fill_intensity"), values(second)]
    assert (torch.corrcoef(torch.stack(columns)) - torch.eye(4)).abs().max() < 0.05


def test_bounds_for_each_asset_give_each_its_own_draw():
    model = finance.GBM(sigma=Uniform([0.1, 0.5], [0.2, 0.9]))
    first = sekai.make_tensor("Portfolio-v0", 2000, model=model, lookback=100).reset(seed=0)
    sigma, realised = values(first), first["observation", "returns"].std(1) * math.sqrt(252)
    np.testing.assert_allclose(sigma.mean(0), [0.15, 0.7], atol=0.01)
    np.testing.assert_allclose((realised / sigma).mean(0), 1, atol=0.01)
    assert abs(torch.corrcoef(sigma.T)[0, 1]) < 0.06


def test_a_draw_lasts_for_its_episode_and_only_finished_rows_draw_again():
    env = sekai.make_tensor("OptimalExecution-v0", 3, sigma=Uniform(1, 2))
    first = values(env.reset(seed=0))
    assert torch.equal(values(env.step(torch.tensor([[0.1], [1.0], [0.1]]))), first)
    assert (values(env.step(torch.full((3, 1), 0.1))) != first).tolist() == [False, True, False]


def test_an_envs_draws_depend_on_neither_its_batch_nor_its_front_nor_other_parameters():
    whole = values(maker(6).reset(seed=3))
    assert torch.equal(values(maker(2, env_offset=4, fill_decay=Uniform(1, 2)).reset(seed=3)), whole[4:])
    infos = sekai.make_vec("MarketMaking-v0", 6, sigma=Uniform(1, 3)).reset(seed=3).infos
    assert [info["parameters"]["sigma"] for info in infos] == whole.tolist()


def test_drawing_leaves_the_markets_noise_alone():
    drawn, plain = maker(sigma=Uniform(2, 2)), maker(sigma=2.0)
    drawn.reset(seed=0), plain.reset(seed=0)
    for _ in range(7):
        action = torch.full((4, 2), 0.2)
        torch.testing.assert_close(drawn.step(action)["reward"], plain.step(action)["reward"])


def test_one_name_twice_is_told_apart_by_its_path():
    regimes = [finance.GBM(sigma=Uniform(0.1, 0.2)), finance.GBM(mu=Uniform(0, 1), sigma=Uniform(0.4, 0.5))]
    model = finance.RegimeSwitching(regimes, [[0.9, 0.1], [0.1, 0.9]])
    shown = sekai.make("Trading-v0", model=model, transaction_cost=Uniform(0, 0.1)).reset().info["parameters"]
    assert list(shown) == ["model.regimes.0.sigma", "mu", "model.regimes.1.sigma", "transaction_cost"]
    assert shown["model.regimes.0.sigma"] <= 0.2 < shown["model.regimes.1.sigma"]


def test_a_single_env_follows_its_seed_and_stays_on_its_fast_path():
    before = dict(fallbacks)
    env = sekai.make("Trading-v0", sigma=Uniform(0.1, 0.9), lookback=2000)
    draws = []
    for seed in (0, None, 0):
        observation, info = env.reset(seed=seed)
        draws.append(info["parameters"]["sigma"])
        assert observation[:-1].std() * math.sqrt(252) == pytest.approx(draws[-1], rel=0.06)
        assert env.step(0).info["parameters"] == {"sigma": draws[-1]}
    assert draws[0] == draws[2] != draws[1]
    assert fallbacks == before


def test_the_exact_book_runs_on_its_draws():
    flow = finance.ZeroIntelligenceFlow(limit_rate=Uniform(5, 9))
    env = sekai.make("LimitOrderBook-v0", flow=flow, inventory_penalty=Uniform(1, 2), warmup=1)
    first = env.reset(seed=0).info
    _, reward, _, _, info = env.step([0, 0, 2])
    assert info["parameters"] == first["parameters"] != env.reset().info["parameters"]
    assert reward == pytest.approx(info["wealth"] - info["parameters"]["inventory_penalty"])


@pytest.mark.parametrize("mode", ["native", "sync", pytest.param("proc", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("market", "name"), [("MarketMaking-v0", "sigma"), ("LimitOrderBook-v0", "warmup")])
def test_each_sub_env_gets_its_entry_of_a_sweep(mode, market, name):
    with sekai.make_vec(market, 3, vectorization_mode=mode, **{name: PerEnv([3, 1, 2])}) as env:
        assert [info["parameters"][name] for info in env.reset(seed=0).infos] == [3, 1, 2]


def test_setting_a_parameter_keeps_the_running_draws_of_the_others():
    env = maker(n_steps=50)
    first = values(env.reset(seed=0))
    env.fill_decay = Uniform(5, 6)
    step = env.step(env.sample_action())
    assert torch.equal(values(step), first) and (values(step, "fill_decay") >= 5).all()
    env.sigma, env.fill_decay = 0.0, 1.0
    before = step["info", "mid_price"]
    step = env.step(env.sample_action())
    assert "parameters" not in step["info"] and torch.equal(step["info", "mid_price"], before)


@pytest.mark.parametrize("market", ["MarketMaking-v0", "LimitOrderBook-v0"])
def test_setting_a_parameter_of_a_single_env(market):
    kept, changed = ("sigma", "risk_aversion") if market == "MarketMaking-v0" else ("warmup", "maker_fee")
    env = sekai.make(market, **{kept: Uniform(1, 2)})
    first = env.reset(seed=0).info["parameters"]
    setattr(env, changed, Uniform(0.1, 0.2))
    shown = env.step(env.action_space.sample()).info["parameters"]
    assert shown[kept] == first[kept] and 0.1 <= shown[changed] <= 0.2


def test_a_snapshot_holds_the_draws():
    def make(high=0.09):
        model = finance.GARCH(alpha=Uniform(0, high), mu=PerEnv([0, 1]))
        return sekai.make_tensor("Trading-v0", 2, model=model, episode_length=3, lookback=2)

    env, other, file = make(), make(), io.BytesIO()
    env.reset(seed=0)
    env.step(torch.tensor([0, 2]))
    torch.save(env.state_dict(), file)
    file.seek(0)
    other.load_state_dict(torch.load(file, weights_only=True))
    copied = pickle.loads(pickle.dumps(env))
    for _ in range(5):
        steps = [one.step(torch.tensor([2, 0])) for one in (env, other, copied)]
        assert (steps[0] == steps[1]).all() and (steps[0] == steps[2]).all()
    with pytest.raises(ValueError, match="of another env: its model"):
        make(0.05).load_state_dict(env.state_dict())


def test_torchrl_takes_the_parameters_into_its_specs():
    from torchrl.envs.utils import check_env_specs

    env = sekai.compat.to_torchrl(sekai.tensor.ParameterObservation(maker()))
    check_env_specs(env)
    shown = env.rollout(6, break_when_any_done=False)["observation"][..., -1]
    assert (shown[:, 0] == shown[:, 2]).all() and (shown[:, 2] != shown[:, 3]).all()


def test_gradients_pass_through_a_market_with_draws():
    env = sekai.make_tensor(
        "OptimalExecution-v0", 4, temporary_impact=Uniform(1e-6, 9e-6), differentiable=True
    )
    impact, action = (
        values(env.reset(seed=0), "temporary_impact"),
        torch.full((4, 1), 0.9, requires_grad=True),
    )
    env.step(action)["reward"].sum().backward()
    assert action.grad[:, 0].argsort().tolist() == impact.argsort(descending=True).tolist()


class TestKnownAnswers:
    @pytest.mark.parametrize(
        ("market", "policy"),
        [
            ("MarketMaking-v0", baselines.avellaneda_stoikov),
            ("MarketMaking-v0", baselines.optimal),
            ("OptimalExecution-v0", baselines.almgren_chriss),
            ("Hedging-v0", baselines.whalley_wilmott),
            ("Hedging-v0", baselines.optimal),
            ("SignalTrading-v0", baselines.myopic),
            ("SignalTrading-v0", baselines.markowitz),
            ("SignalTrading-v0", baselines.optimal),
        ],
    )
    def test_a_baseline_uses_each_envs_own_values(self, market, policy):
        def actions(risk_aversion):
            env = sekai.make_vec(market, 3, n_steps=9, risk_aversion=risk_aversion)
            env.reset(seed=0)
            env.step(np.full((3, *env.action_space.shape), 0.1))
            return policy(env, None)

        low, high = actions(0.0), actions(0.5)
        np.testing.assert_allclose(actions(PerEnv([0.5, 0, 0.5])), [high[0], low[1], high[2]], rtol=1e-6)
        assert not np.allclose(low, high)

    @pytest.mark.parametrize("market", ["MarketMaking-v0", "OptimalExecution-v0"])
    def test_each_env_has_its_own_optimum(self, market):
        def optimum(sigma):
            return sekai.make(market, n_steps=9, sigma=sigma).optimal_value()

        sweep = sekai.make_vec(market, 2, n_steps=9, sigma=PerEnv([4, 1]))
        assert sweep.optimal_value().tolist() == sweep.call("optimal_value") == [optimum(4), optimum(1)]
        single = sekai.make(market, n_steps=9, sigma=Uniform(1, 4))
        drawn = single.reset(seed=0).info["parameters"]["sigma"]
        assert single.optimal_value() == optimum(drawn)

    def test_a_steps_length_is_shown_as_a_range(self):
        assert repr(maker(total_time=Uniform(3, 6)).dt) == "Uniform(1.0, 2.0)"
        with pytest.raises(ValueError, match="maturity cannot differ between envs"):
            sekai.make("Hedging-v0", model=finance.GBM(), maturity=Uniform(50 / 252, 1))

    def test_exact_value_is_each_envs_own(self):
        env = maker(2, sigma=PerEnv([4, 1]))
        torch.testing.assert_close(env.exact_value(baselines.optimal), env.optimal_value())

    def test_too_many_combinations_are_refused(self):
        env = maker(300)
        env.reset(seed=0)
        with pytest.raises(ValueError, match="300, beyond the limit of 256"):
            env.optimal_value()

    @pytest.mark.parametrize("make", [sekai.make_tensor, partial(sekai.make_vec, vectorization_mode="sync")])
    def test_evaluate_weighs_the_envs_of_a_sweep_equally(self, make):
        def result(n, fixed_cost):
            env = make("OptimalExecution-v0", n, fixed_cost=fixed_cost, sigma=0, n_steps=2)
            return sekai.evaluate(env, baselines.twap, 2, progress=False)

        sweep = result(3, PerEnv([0, 1, 5]))
        assert sweep.episodes == 3 and sweep["twap"]["mean"] == pytest.approx(result(1, 2)["twap"]["mean"])

    def test_evaluate_leaves_out_what_would_be_solved_for_every_draw(self):
        table = sekai.evaluate(maker(), baselines.for_env(maker()), 8, progress=False).to_frame()
        assert "avellaneda_stoikov" in table.index and "optimal" not in table.index
        assert "regret" not in table or table["regret"].isna().all()

    def test_a_drawn_cash_rate_is_each_episodes_risk_free_rate(self):
        env = sekai.make_tensor("Market-v0", 2, cash_rate=Uniform(0, 0.1), episode_length=3)
        drawn = env.reset(seed=0)["info", "parameters", "cash_rate"]
        result = sekai.evaluate(env, baselines.all_cash, 2, progress=False)
        assert result.risk_free == pytest.approx(drawn.mean().item()) and result["all_cash"]["sharpe"] == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Uniform(2, 1), "low must not exceed high"),
        (lambda: Uniform(0, math.inf), "high of Uniform must be finite"),
        (lambda: Uniform([0, 1], [1, 2, 3]), "2 values for low, but 3 for high"),
        (lambda: Uniform(pd.Series({"A": 0.0}), 1), "cannot be matched to assets by name"),
        (lambda: LogUniform(0, 1), "low of LogUniform must be above 0"),
        (lambda: PerEnv(1.0), "one value for each env"),
        (lambda: PerEnv([]), "non-empty"),
        (lambda: maker(sigma=Uniform(-1, 1)), "sigma must be at least 0, got -1"),
        (lambda: maker(sigma=PerEnv([1, 2, -3, 4])), "sigma must be at least 0, got -3"),
        (lambda: maker(sigma=PerEnv([1, 2])), "has 2 values, but there are 4 envs"),
        (lambda: maker(sigma=PerEnv([1] * 4), s0=PerEnv([1] * 3)), "lengths differ"),
        (lambda: maker(sigma=Uniform([1, 2], 3)), "sigma must be a finite number"),
        (lambda: sekai.make("Trading-v0", sigma=Uniform([1, 2], 3)), "sigma must be a finite number"),
        (lambda: sekai.make("Trading-v0", transaction_cost=Uniform(-1, 0)), "transaction_cost must be at"),
        (lambda: finance.GARCH(alpha=Uniform(0, 0.2), beta=Uniform(0, 0.9)), "alpha . beta must be below 1"),
        (lambda: finance.GBM(corr=Uniform(-0.9, 0), n_assets=3), "positive semi-definite"),
        (lambda: finance.GBM(dt=Uniform(0.1, 1)), "dt cannot differ between envs: it is the calendar"),
        (lambda: finance.GBM(n_assets=Uniform(1, 2)), "n_assets cannot differ"),
        (lambda: finance.MertonJumpDiffusion(jump_intensity=Uniform(0, 1e4)), "beyond the limit of 5"),
        (lambda: finance.ProportionalCost(Uniform(0, 1))([0.5]), "only an env can price"),
        (lambda: finance.ZeroIntelligenceFlow(mean_size=Uniform(1, 2)), "mean_size cannot differ"),
        (lambda: sekai.make("Portfolio-v0", n_assets=65, corr=Uniform(0, 1)), "beyond the limit of 64"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_sweep_is_judged_by_the_values_that_meet_in_one_env():
    model = finance.GARCH(alpha=PerEnv([0.05, 0.6]), beta=PerEnv([0.9, 0.3]))
    variance = model.simulate(np.random.default_rng(0), 0, n_paths=2).state["variance"]
    np.testing.assert_allclose(variance.ravel(), [1e-6 / 0.05, 1e-6 / 0.1])


def test_a_model_on_the_host_cannot_hide_draws():
    model = finance.RegimeSwitching(
        [finance.GBM(sigma=Uniform(0, 1)), finance.Randomized(lambda rng: finance.GBM())], [[0.5, 0.5]] * 2
    )
    with pytest.raises(ValueError, match="sigma cannot differ between envs.*runs on the host"):
        sekai.make("Trading-v0", model=model)


def test_ruin_is_noticed_although_only_the_top_of_a_range_allows_it():
    env = sekai.make_tensor("Trading-v0", 2, sigma=PerEnv([0.01, 30.0]), episode_length=50)
    env.reset(seed=0)
    ruins = sum(env.step(torch.zeros(2, dtype=torch.int64))["terminated"].long() for _ in range(40))
    assert ruins[0] == 0 < ruins[1]
    assert (env.step(torch.ones(2, dtype=torch.int64))["info", "equity"] > 0).all()
