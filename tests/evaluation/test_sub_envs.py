"""`evaluate` sees each sub-env's wrappers and market, wherever the sub-env lives."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from pytest import approx

import sekai
from sekai import baselines, tensor
from sekai.envs.finance import OptimalExecutionEnv
from sekai.vector import ProcVecEnv, SyncVecEnv

evaluate = partial(sekai.evaluate, progress=False)
# A fork has its parent's kernels, where any other worker would take a second to build its first.
in_a_worker = partial(ProcVecEnv, num_workers=1, context="fork")
BATCHES = {"sync": SyncVecEnv, "proc": in_a_worker, "lifted": tensor.from_numpy}
every_batch = pytest.mark.parametrize("batch", BATCHES.values(), ids=BATCHES)
PRICES = 100 * np.exp(np.random.default_rng(0).normal(0, 0.02, 40).cumsum())


def trading(prices=PRICES, **settings):
    return sekai.make(
        "Trading-v0", prices=prices, lookback=1, episode_length=4, transaction_cost=0, **settings
    )


def execution(**settings):
    return sekai.make("OptimalExecution-v0", n_steps=3, **settings)


def long(env, observation):
    return np.full(env.num_envs, 2)


def half(env, observation):
    return np.full((env.num_envs, 1), 0.5)


@every_batch
def test_nested_normalisers_are_frozen_and_their_scale_undone(batch):
    def make(variance, learns):
        inner = sekai.NormalizeReward(trading())
        inner.return_rms.var, inner.update_running_mean = variance, learns
        outer = sekai.NormalizeReward(sekai.NormalizeObservation(inner))
        outer.return_rms.var = 0.25
        return outer

    def statistics(env):
        if isinstance(env, tensor.TensorEnv):
            return [[one.statistics(), one.env.statistics(), one.env.env.statistics()] for one in env.envs]
        return [[one.statistics(), one.env.statistics()] for one in env.get_attr("env")], env.call(
            "statistics"
        )

    with batch([partial(make, 9.0, True), partial(make, 0.01, False)]) as env:
        env.reset(seed=0), env.step([2, 2])
        before = statistics(env)
        result = evaluate(env, long, 7)
        assert statistics(env) == before
    exact = np.log(PRICES[result.starts + 4] / PRICES[result.starts])
    assert result.returns["long"].to_numpy() == approx(exact, abs=1e-6)
    assert result.independent_episodes < 7


def test_a_failing_policy_leaves_the_workers_learning():
    with BATCHES["proc"]([lambda: sekai.NormalizeReward(trading())] * 2) as env:
        with pytest.raises(ZeroDivisionError):
            evaluate(env, lambda _: 1 / 0, 2)
        assert env.get_attr("update_running_mean") == [True, True]


class Taxed(OptimalExecutionEnv):
    def step(self, action):
        result = super().step(action)
        return result._replace(reward=result.reward - 1)


@every_batch
@pytest.mark.parametrize(
    ("second", "applies"),
    [
        (lambda: sekai.NormalizeReward(execution(max_episode_steps=3)), True),
        (lambda: execution(sigma=3.0), False),
        (lambda: execution(max_episode_steps=2), False),
        (lambda: sekai.TransformReward(execution(), abs), False),
        (lambda: Taxed(n_steps=3), False),
    ],
)
def test_regret_needs_one_optimum_for_all(batch, second, applies):
    with batch([execution, second]) as env:
        result = evaluate(env, half, 4)
    assert result.optimum == (execution().optimal_value() if applies else None)
    assert ("regret" in result.to_frame()) == applies


@pytest.mark.parametrize(
    ("base", "hook", "applies"),
    [
        (sekai.ObservationWrapper, {"observation": lambda self, obs: -obs}, True),
        (sekai.RewardWrapper, {"reward": lambda self, reward: -reward}, False),
        (sekai.FlattenObservation, {"step": lambda self, action: self.env.step(action)}, False),
        (tensor.ObservationWrapper, {"observation": lambda self, obs: -obs}, True),
        (tensor.RewardWrapper, {"reward": lambda self, reward: -reward}, False),
        (tensor.StepWrapper, {}, False),
    ],
)
def test_a_users_wrapper_keeps_the_optimum_unless_it_can_change_rewards(base, hook, applies):
    env = execution() if issubclass(base, sekai.Env) else sekai.make_tensor("OptimalExecution-v0", n_steps=3)
    result = evaluate(type("OwnObservation", (base,), hook)(env), baselines.twap, 1)
    assert result.optimum == (execution().optimal_value() if applies else None)


def test_a_market_with_other_rules_inherits_no_optimum():
    @dataclass(frozen=True, eq=False, kw_only=True)
    class Rebated(type(execution().dynamics)):
        def step(self, state, action, noise):
            state, outcome = super().step(state, action, noise)
            return state, outcome._replace(reward=outcome.reward + 1)

    assert evaluate(tensor.DynamicsTensorEnv(Rebated(n_steps=3), 2), baselines.twap, 2).optimum is None


def test_each_sub_env_plays_windows_of_its_own_history():
    short = 3 * PRICES[:7]
    env = SyncVecEnv([trading, partial(trading, short), partial(trading, None, sigma=0.0, mu=0.252)])
    result = evaluate(env, long, 20)
    returns, starts = result.returns["long"].to_numpy(), result.starts
    for row, prices in enumerate([PRICES, short]):
        assert returns[row::3] == approx(np.log(prices[starts[row::3] + 4] / prices[starts[row::3]]))
    assert returns[2::3] == approx(0.004) and set(starts[2::3]) == {-1}
    shared = (1 - np.abs(starts[:, None] - starts) / 4).clip(min=0) * np.outer(starts >= 0, starts >= 0)
    np.fill_diagonal(shared, 1)
    assert result.independent_episodes == approx(400 / shared.sum())
    assert math.isfinite(result["long"]["ci_high"])
