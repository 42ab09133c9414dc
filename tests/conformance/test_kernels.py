"""Every market's kernels equal plain torch, and are built once."""

import pytest
import torch

from tests.conformance.cases import cases_where, every_case, every_market, is_first
from tests.conformance.graphs import record_builds, record_graphs
from tests.conformance.helpers import (
    arrays,
    assert_same,
    calls_of_the_market,
    eventful_run,
    leaves,
    play,
    random_actions,
    rollout,
)


@cases_where(lambda case: case.on_device)
@pytest.mark.parametrize("lookback", [3, pytest.param(50, marks=pytest.mark.slow)])
def test_a_single_env_equals_torch(case, lookback):
    settings = {"lookback": lookback} if "lookback" in case.variant.kwargs else {}
    fast, plain = case.single(**settings), case.single(**settings)
    plain._runner.set_compile(False)
    actions = random_actions(fast, 30)
    assert_same(rollout(fast, actions), rollout(plain, actions), 1e-11)
    assert not calls_of_the_market(fast) and calls_of_the_market(plain)


@every_case
@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)], ids=str
)
def test_a_tensor_env_equals_torch_and_gives_c_order(case, dtype):
    fast, plain = case.tensor(dtype=dtype), case.tensor(dtype=dtype, compile=False)
    results = eventful_run(fast), eventful_run(plain)
    assert_same(*results, 1e-5 if dtype == torch.float32 else 1e-11)
    assert all(
        leaf.is_contiguous() for leaf in leaves([results, fast.observe(), fast.action_mask()]).values()
    )
    if case.on_device:
        assert not calls_of_the_market(fast) and calls_of_the_market(plain)
        assert fast._runner.backend._start.built or not fast._runner.backend._opens_in_a_kernel


@every_case
def test_a_large_numpy_batch_equals_torch_and_gives_c_order(case):
    size = 3 if case.variant.on_host else 37
    fast, plain = case.vec(size), case.vec(size, compile=False)
    results = rollout(fast, random_actions(fast, 5)), rollout(plain, random_actions(fast, 5))
    assert_same(*results, 1e-9)
    assert all(leaf.flags.c_contiguous for leaf in leaves([one[-1].observations for one in results]).values())


@cases_where(lambda case: case.on_device)
def test_the_size_of_the_batch_changes_no_bit(case):
    env = case.tensor(37, dtype=torch.float64)
    actions = random_actions(env)
    whole = rollout(env, actions)
    for rows in (slice(3, 4), slice(30, 36), slice(20, 37)):
        part = case.tensor(rows.stop - rows.start, env_offset=rows.start, dtype=torch.float64)
        assert_same(rollout(part, actions[:, rows]), arrays(whole, rows))


@cases_where(lambda case: case.on_device)
def test_one_build_serves_other_sizes_and_values(case, monkeypatch):
    builds = record_builds(monkeypatch)
    env = case.tensor()
    assert not builds, "nothing is built before it is needed"
    eventful_run(env)
    built, other = len(builds), case.other_values | {"num_envs": 11}
    assert_same(eventful_run(case.tensor(**other)), eventful_run(case.tensor(compile=False, **other)), 1e-4)
    assert 0 < len(builds) == built <= 3, "the start, the step, and what a state shows"


@every_market
@pytest.mark.parametrize("front", ["single", "vec", "tensor"])
def test_an_env_first_stepped_in_inference_mode_carries_on_outside(case, front):
    env, twin = (getattr(case, front)() for _ in range(2))
    actions = random_actions(env, 6)
    with torch.inference_mode():
        results = rollout(env, actions[:2])
    assert_same(results + play(env, actions[2:]), rollout(twin, actions))


@cases_where(lambda case: case.on_device and is_first(case), quick=lambda case: case.id == "Portfolio-v0")
def test_torch_compile_takes_a_step_with_gradients_as_one_graph(case, monkeypatch):
    graphs = record_graphs(monkeypatch)
    env = case.tensor(compile=True, differentiable=True, dtype=torch.float64)
    assert_same(eventful_run(env), eventful_run(case.tensor(dtype=torch.float64)), 1e-11)
    assert 1 <= len(graphs) <= 2, "one more once the state has gradients"
