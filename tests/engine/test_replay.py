"""Replayed functions against eager torch."""

import copy
import enum

import numpy as np
import pytest
import torch

import sekai
from sekai._engine.backends.eager import fallbacks
from sekai._engine.backends.replay import Replay
from tests.conformance.cases import cases_where, every_case, every_market
from tests.conformance.helpers import (
    assert_same,
    calls_of_the_market,
    eventful_run,
    play,
    random_actions,
    rollout,
)

replayable = cases_where(lambda case: case.on_device)


def replay_of(function, rows):
    world = sekai.make_tensor("MarketMaking-v0", rows)._batch.world
    return Replay(world, differentiable=False).prepare(function)


def assorted(x, counts):
    picked = x.gather(1, (counts % 3)[:, :2]).clamp(min=0.1) + x.sort(1).values.cumsum(1)[:, 1:]
    mixed = torch.where(counts > 2, counts * 3, counts // 2).amax(1, keepdim=True) * torch.cos(7 * x)
    return {
        "a": picked.log().T,
        "guards": (torch.where(x > 2.5, 7.0, x), torch.where(x.amax() > x, 1.0, 0.0), x[:, :1].sum(1) / 3),
        "b": (torch.where(x > 0, x / 0, 0.0), mixed.float(), torch.maximum(x, -x / x)),
    }


@pytest.mark.parametrize("rows", [1, 1000])
def test_a_replay_equals_torch_on_new_inputs_even_for_operators_it_lacks(rows):
    calls, rng = [], torch.Generator().manual_seed(0)
    replayed = replay_of(lambda *args: calls.append(1) or assorted(*args), rows)
    for scale in (0.1, 1, 4):
        args = (
            (scale * torch.randn(rows, 3, generator=rng)).double().round(decimals=1),
            torch.randint(9, (rows, 3), generator=rng),
        )
        assert_same(replayed(*args), assorted(*args), 1e-13)
    assert len(calls) == 1


@pytest.mark.parametrize("function", [lambda x: x.clone().add_(x), lambda x: x * 2 * float(x[0] > -9)])
def test_a_function_that_cannot_be_traced_runs_in_torch_with_a_warning(function):
    replayed = replay_of(function, 2)
    with pytest.warns(RuntimeWarning, match="declared pure"):
        assert [replayed(torch.full((2,), value)).tolist() for value in (1.0, 2.0)] == [[2, 2], [4, 4]]
    assert fallbacks.total() == 1
    fallbacks.clear()


@replayable
@pytest.mark.parametrize("lookback", [3, 50])
def test_the_single_front_replays_what_torch_computes(case, lookback):
    settings = {"lookback": lookback} if "lookback" in case.variant.kwargs else {}
    fast, eager = case.single(**settings), case.single(**settings)
    eager._runner.market.assign(pure=False)
    actions = random_actions(fast, 30)
    assert_same(rollout(fast, actions), rollout(eager, actions), 1e-11)
    assert not calls_of_the_market(fast) and calls_of_the_market(eager)


@replayable
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_tensor_front_replays_what_torch_computes(case, dtype):
    fast, eager = case.tensor(dtype=dtype), case.tensor(dtype=dtype)
    eager._batch.market.assign(pure=False)
    assert_same(eventful_run(fast), eventful_run(eager), 1e-5 if dtype == torch.float32 else 1e-11)
    assert not calls_of_the_market(fast) and calls_of_the_market(eager)


@every_case
def test_a_large_numpy_batch_equals_the_tensor_front(case):
    """Large arrays have spellings of their own."""
    size = 3 if case.variant.on_host else 700
    vec, env = case.vec(size), case.tensor(size, dtype=torch.float64)
    actions = random_actions(vec, 5)
    for result, td in zip(
        rollout(vec, actions)[1:], rollout(env, torch.from_numpy(actions))[1:], strict=True
    ):
        assert_same((result.observations, result.rewards), (td["observation"], td["reward"]), 1e-9)


def test_a_step_on_which_python_would_raise_is_repeated_in_torch():
    env = sekai.make("Trading-v0", prices=np.array([1.0, 1.0, 5.0]), lookback=1, episode_length=1)
    env.reset(seed=0)
    env._runner._built["step"] = lambda *args: 1 / 0
    assert env.step(0).terminated and fallbacks.total() == 1
    fallbacks.clear()


@every_market
@pytest.mark.parametrize(("front", "size"), [("single", ()), ("vec", (700,)), ("tensor", (700,))])
def test_an_env_first_stepped_in_inference_mode_carries_on_outside(case, front, size):
    env, twin = (getattr(case, front)(*size) for _ in range(2))
    actions = random_actions(env, 6)
    with torch.inference_mode():
        results = rollout(env, actions[:2])
    assert_same(results + play(env, actions[2:]), rollout(twin, actions), 1e-12)


@pytest.mark.parametrize("key", [enum.StrEnum("Name", ["rate"]).rate, "a, _ = v1", "it's\n"], ids=repr)
def test_any_key_passes_through_a_replay(key):
    replayed = replay_of(lambda tree: {key: tree[key] * 2}, 1)
    assert [replayed({key: torch.tensor([x])})[key].item() for x in (1.0, 2.0)] == [2, 4]


def test_a_copy_whose_first_restart_is_partial_continues_bit_for_bit():
    env = sekai.make_vec("Trading-v0", 1500, episode_length=6, positions=(-40, 0, 40))
    actions = random_actions(env, 8)
    rollout(env, actions[:2])
    twin = copy.deepcopy(env)
    for action in actions[2:]:
        both = env.step(action), twin.step(action)
        assert_same(*((result.rewards, sekai.stack_infos(result.infos)["price"]) for result in both))
