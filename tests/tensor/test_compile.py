"""What `compile=True` does whatever the market."""

import os
import pickle
import subprocess
import sys

import pytest
import torch

import sekai
from tests.conformance.graphs import record_graphs
from tests.conformance.helpers import assert_same, assert_same_future, random_actions, rollout


def execution(num_envs=4, **kwargs):
    return sekai.make_tensor("OptimalExecution-v0", num_envs, n_steps=3, info=False, **kwargs)


@pytest.fixture
def graphs(monkeypatch):
    return record_graphs(monkeypatch)


def test_one_build_serves_many_envs(graphs):
    for s0 in range(50, 59):
        assert_same(rollout(execution(compile=True, s0=s0)), rollout(execution(s0=s0)), 1e-6)
    assert len(graphs) == 2, "the step, and the restart of some rows"


@pytest.mark.parametrize("kwargs", [{"num_envs": 1}, {"num_envs": 2}, {"autoreset": False}], ids=str)
def test_one_graph_serves_tiny_batches_and_waiting_rows(graphs, kwargs):
    assert_same(rollout(execution(compile=True, **kwargs)), rollout(execution(**kwargs)), 1e-6)
    assert len(graphs) == 1


def test_a_new_parameter_reaches_the_compiled_step(graphs):
    env = execution(compile=True)
    rollout(env)
    env.set_attr("fixed_cost", 0.5)
    assert_same(rollout(env), rollout(execution(fixed_cost=0.5)), 1e-6)


def test_a_compiled_env_pickles_and_stays_compiled(graphs):
    env = execution(compile=True)
    rollout(env)
    assert_same_future(pickle.loads(pickle.dumps(env)), env)
    assert len(graphs) == 2


def test_compiled_gradients_equal_eager_ones(graphs):
    def gradient(env):
        actions = random_actions(env, 4).requires_grad_()
        return torch.autograd.grad(sum(td["reward"].sum() for td in rollout(env, actions)[1:]), actions)

    compiled = execution(compile=True, differentiable=True)
    assert_same(gradient(compiled), gradient(execution(differentiable=True)), 1e-5)


WITHOUT_A_COMPILER = """
import warnings, torch, sekai

def reward(**kwargs):
    env = sekai.make_tensor("MarketMaking-v0", 8, **kwargs)
    env.reset(seed=0)
    return env.step(env.sample_action())["reward"]

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(all(torch.equal(reward(compile=True), reward()) for _ in range(2)))
print(sum("C++ compiler" in str(warning.message) for warning in caught))
"""


@pytest.mark.slow
def test_without_a_compiler_it_warns_once_and_runs_eager(tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "missing"), "PATH": str(tmp_path)}
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_A_COMPILER], env=environment, capture_output=True, text=True
    )
    assert run.stdout.split() == ["True", "1"], run.stderr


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
