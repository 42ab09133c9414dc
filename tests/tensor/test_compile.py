"""What `compile=True` does whatever the market."""

import pickle

import gymnasium
import numpy as np
import pytest
import torch

import sekai
from sekai._tensors import kernels
from tests.conformance.graphs import record_graphs
from tests.conformance.helpers import assert_same, assert_same_future, eventful_run, random_actions, rollout


def execution(num_envs=4, **kwargs):
    return sekai.make_tensor("OptimalExecution-v0", num_envs, n_steps=3, info=False, **kwargs)


@pytest.fixture
def graphs(monkeypatch):
    return record_graphs(monkeypatch)


def test_one_build_serves_many_envs(graphs):
    for s0 in range(50, 59):
        assert_same(rollout(execution(compile=True, s0=s0)), rollout(execution(s0=s0)), 1e-6)
    assert len(graphs) == 3, "the step, the start, and the restart of some rows"


@pytest.mark.parametrize(
    ("kwargs", "builds"), [({"num_envs": 1}, 2), ({"num_envs": 2}, 3), ({"autoreset": False}, 1)], ids=str
)
def test_one_step_graph_serves_tiny_batches_and_waiting_rows(graphs, kwargs, builds):
    env, eager = (execution(compile=compile, dtype=torch.float64, **kwargs) for compile in (True, False))
    assert_same(rollout(env), rollout(eager), 1e-12)
    assert len(graphs) == builds, "the step, a start if all rows finish together, and a restart if some do"


def test_a_new_parameter_reaches_the_compiled_step(graphs):
    env = execution(compile=True)
    rollout(env)
    env.set_attr("fixed_cost", 0.5)
    assert_same(rollout(env), rollout(execution(fixed_cost=0.5)), 1e-6)


def test_a_compiled_env_pickles_and_stays_compiled(graphs):
    env = execution(compile=True)
    rollout(env)
    assert_same_future(pickle.loads(pickle.dumps(env)), env)
    assert len(graphs) == 3


def test_compiled_gradients_equal_eager_ones(graphs):
    def gradient(env):
        actions = random_actions(env, 4).requires_grad_()
        return torch.autograd.grad(sum(td["reward"].sum() for td in rollout(env, actions)[1:]), actions)

    compiled = execution(compile=True, differentiable=True)
    assert_same(gradient(compiled), gradient(execution(differentiable=True)), 1e-5)


@pytest.mark.slow
def test_compiled_kernels_take_statistics_and_masks_of_any_layout():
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


def test_make_vec_compiles_too_and_its_bridges_with_it(graphs):
    kwargs = {"num_envs": 3, "lookback": 2, "episode_length": 4}
    plain = sekai.make_vec("Portfolio-v0", **kwargs)
    assert_same(rollout(sekai.make_vec("Portfolio-v0", compile=True, **kwargs)), rollout(plain), 1e-12)
    assert len(graphs) == 2, "the step and the start"
    bridged = gymnasium.make_vec("sekai/Portfolio-v0", compile=True, **kwargs | {"lookback": 3})
    bridged.reset(seed=0)
    bridged.step(random_actions(plain)[0])
    assert len(graphs) == 3


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"compile": True, "vectorization_mode": "sync"}, "native batch.*'sync'"),
        ({"compile": True, "wrappers": [sekai.FlattenObservation]}, "native batch.*wrappers"),
        ({"compile": "yes"}, "compile"),
    ],
)
def test_make_vec_says_why_it_cannot_compile(kwargs, cause):
    with pytest.raises(ValueError, match=cause):
        sekai.make_vec("Trading-v0", 2, **kwargs)


def test_an_env_with_its_own_compile_parameter_is_still_given_it(monkeypatch):
    given = []
    monkeypatch.setattr(sekai.registry, "_specs", dict(sekai.registry._specs))
    sekai.register("own/Jit-v0", lambda compile=True: given.append(compile) or sekai.make("Trading-v0"))
    sekai.make_vec("own/Jit-v0", 2, compile=False)
    assert given == [False, False]


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 5e-7), (torch.float64, 1e-15)])
def test_the_compiled_cosine_is_as_exact_as_torchs(dtype, error, monkeypatch):
    turns = torch.linspace(0, 1, 10_001, dtype=dtype)
    monkeypatch.setattr(kernels, "is_traced", lambda: True)
    assert (kernels.cos_of_turns(turns) - torch.cos(2 * torch.pi * turns.double())).abs().max() < error


@pytest.mark.slow
def test_a_model_with_memory_restarts_any_number_of_rows_in_one_build(monkeypatch):
    graphs = record_graphs(monkeypatch, inductor=True)
    kwargs = {"model": sekai.finance.GARCH(), "lookback": 3, "episode_length": 4, "info": False}
    for num_envs in (6, 35):
        env, eager = (sekai.make_tensor("Trading-v0", num_envs, compile=c, **kwargs) for c in (True, False))
        assert_same(eventful_run(env), eventful_run(eager), 1e-4)
    assert len(graphs) == 3, "the step, the start, and the restart of some rows"


def test_a_count_of_steps_that_is_set_in_floats_stays_whole(graphs):
    env = sekai.make_vec("MarketMaking-v0", 4, compile=True, max_episode_steps=4)
    env.reset(seed=0)
    env.elapsed_steps = np.arange(4.0)
    assert env.step(np.ones((4, 2))).truncated.tolist() == [False, False, False, True]
    assert env.elapsed_steps.dtype == np.int64
