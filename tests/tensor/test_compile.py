"""What `compile` does whatever the market."""

import gymnasium
import numpy as np
import pytest
import torch

import sekai
from tests.conformance import how_to
from tests.conformance.graphs import record_builds, record_graphs
from tests.conformance.helpers import assert_same, eventful_run, random_actions, rollout


def execution(num_envs=4, **kwargs):
    return sekai.make_tensor("OptimalExecution-v0", num_envs, n_steps=3, info=False, **kwargs)


@pytest.fixture
def graphs(monkeypatch):
    return record_graphs(monkeypatch)


@pytest.fixture
def builds(monkeypatch):
    return record_builds(monkeypatch)


def test_one_build_serves_many_envs(builds):
    for s0 in range(50, 59):
        assert_same(rollout(execution(s0=s0)), rollout(execution(s0=s0, compile=False)), 1e-6)
    assert len(builds) == 2, "the start and the step"


@pytest.mark.parametrize("make", [sekai.make, sekai.make_vec, sekai.make_tensor])
def test_on_the_cpu_true_is_the_default_kernel_and_false_is_plain_torch(make, builds, graphs):
    plain = rollout(make("OptimalExecution-v0", compile=False))
    assert not builds
    default = rollout(make("OptimalExecution-v0"))
    assert_same(rollout(make("OptimalExecution-v0", compile=True)), default)
    assert_same(default, plain, 1e-5)
    assert len(builds) == 2 and not graphs
    with pytest.raises(ValueError, match="compile"):
        make("OptimalExecution-v0", compile="yes")


def test_a_new_parameter_reaches_the_kernel(builds):
    env = execution()
    rollout(env)
    env.set_attr("fixed_cost", 0.5)
    assert_same(rollout(env), rollout(execution(fixed_cost=0.5, compile=False)), 1e-6)
    assert len(builds) == 2


def test_a_device_without_float64_is_refused():
    for device in ("mps", "mps:0", torch.device("mps")):
        with pytest.raises(ValueError, match="float64"):
            execution(device=device)


def test_compiled_gradients_equal_eager_ones(graphs):
    def gradient(env):
        actions = random_actions(env, 4).requires_grad_()
        return torch.autograd.grad(sum(td["reward"].sum() for td in rollout(env, actions)[1:]), actions)

    compiled = execution(compile=True, differentiable=True)
    assert_same(gradient(compiled), gradient(execution(differentiable=True)), 1e-5)


def test_kernels_take_statistics_and_masks_of_any_layout():
    results = []
    for compile in (True, False):
        market = sekai.make_tensor("Portfolio-v0", 4, n_assets=2, lookback=3, info=False, compile=compile)
        env = sekai.tensor.NormalizeObservation(market)
        rollout(env, random_actions(env, 2))
        env.obs_rms["returns"].mean = torch.arange(6.0).reshape(2, 3).T
        results.append([env.step(torch.ones(4, 3)), env.reset(mask=(torch.arange(8) < 3)[::2])])
    assert_same(*results, 1e-4)


@pytest.mark.parametrize("name", ["sigma", "mu", "dt"])
def test_torch_compile_takes_any_number_of_new_values_without_a_new_graph(graphs, name):
    env = sekai.make_tensor("Trading-v0", 4, lookback=2, compile=True, differentiable=True)
    for value in range(1, 12):
        env.set_attr(name, value / 100)
        expected = rollout(sekai.make_tensor("Trading-v0", 4, lookback=2, **{name: value / 100}))
        assert_same(rollout(env), expected, 1e-5)
    assert len(graphs) == 1


def test_gymnasiums_make_vec_passes_compile_on(builds):
    for compile, count in ((False, 0), (True, 2)):
        bridged = gymnasium.make_vec("sekai/MarketMaking-v0", 3, compile=compile)
        bridged.reset(seed=0)
        bridged.step(np.ones((3, 2)))
        assert len(builds) == count


@pytest.mark.parametrize("id", ["Trading-v0", how_to.ID])
def test_make_vec_passes_compile_on_to_its_single_envs(id, builds):
    for compile, count in ((False, 0), (True, 2)):
        rollout(sekai.make_vec(id, 2, vectorization_mode="sync", compile=compile))
        assert len(builds) == count


def test_make_vec_says_why_it_cannot_compile():
    with pytest.raises(ValueError, match="written in torch"):
        sekai.make_vec("LimitOrderBook-v0", 2, vectorization_mode="sync", compile=True)


def test_an_env_with_its_own_compile_parameter_is_still_given_it(monkeypatch):
    given = []
    monkeypatch.setattr(sekai.registry._entries, "REGISTERED", dict(sekai.registry._entries.REGISTERED))
    sekai.register("own/Jit-v0", lambda compile=True: given.append(compile) or sekai.make("Trading-v0"))
    sekai.make_vec("own/Jit-v0", 2, compile=False)
    assert given == [False, False]


def test_a_model_with_memory_restarts_any_number_of_envs_in_one_build(builds):
    kwargs = {"model": sekai.finance.GARCH(), "lookback": 3, "episode_length": 4, "info": False}
    for num_envs in (17, 35):
        env, plain = (sekai.make_tensor("Trading-v0", num_envs, compile=c, **kwargs) for c in (None, False))
        assert_same(eventful_run(env), eventful_run(plain), 1e-4)
    assert len(builds) == 3, "the start, the step, and what a state shows"


def test_the_rate_of_jumps_builds_nothing(builds):
    for rate in (1, 5, 50):
        kwargs = {"model": sekai.finance.MertonJumpDiffusion(jump_intensity=rate), "lookback": 2}
        env, plain = (sekai.make_tensor("Trading-v0", 4, compile=c, **kwargs) for c in (None, False))
        assert_same(rollout(env), rollout(plain), 1e-5)
    assert len(builds) == 2


def test_a_count_of_steps_that_is_set_in_floats_stays_whole():
    env = sekai.make_vec("MarketMaking-v0", 4, compile=True, max_episode_steps=4)
    env.reset(seed=0)
    env.elapsed_steps = np.arange(4.0)
    assert env.step(np.ones((4, 2))).truncated.tolist() == [False, False, False, True]
    assert env.elapsed_steps.dtype == np.int64
