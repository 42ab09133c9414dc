"""The memory that kernels keep: results are the caller's, and a state outlives whatever fails."""

import copy
import gc
import multiprocessing
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import sekai
from sekai import tensor
from sekai._engine.kernel import call, memory, native
from tests.conformance.cases import cases_where, is_first
from tests.conformance.helpers import arrays, assert_same, leaves, play, random_actions, rollout, rows_mask

WINDOW = {"n_assets": 4, "lookback": 5, "episode_length": 150}  # wide enough to slide in place


def portfolio(num_envs=5, **kwargs):
    return sekai.make_tensor("Portfolio-v0", num_envs, **WINDOW | kwargs)


@pytest.mark.parametrize("window", [{}, {"n_assets": 20, "lookback": 1}], ids=["five rows", "one row"])
def test_long_episodes_with_refused_steps_and_scribbles_equal_plain_ones(window):
    env, plain = portfolio(**window), portfolio(compile=False, **window)
    actions = random_actions(env, 290)
    expected, results = rollout(plain, actions), [arrays(env.reset(seed=0))]
    for action in actions:
        with pytest.raises(sekai.InvalidAction):
            env.step(action * torch.nan)
        result = env.step(action)
        results.append(arrays(result))
        for leaf in leaves(result).values():
            leaf.fill_(1)
    assert_same(results, expected, 1e-5)
    assert "slid" in {
        leaf.use for leaf in leaves(env._runner.backend._steps[0].built.plan.state).values() if leaf
    }


@pytest.mark.parametrize(
    "kept",
    [
        lambda x: x,
        lambda x: x[1:],
        lambda x: x.detach(),
        lambda x: x.numpy(),
        np.from_dlpack,
        torch.from_dlpack,
    ],
    ids=["itself", "a view", "detached", "an array", "DLPack", "DLPack to torch"],
)
def test_whatever_refers_to_a_result_keeps_it(kept):
    env = portfolio()
    actions = random_actions(env, 6)
    rollout(env, actions[:1])
    held = kept(env.step(actions[1])["reward"])
    expected = arrays(held)
    for action in actions[2:]:
        env.step(action)
    assert_same(held, expected)


def test_a_view_of_a_numpy_result_and_an_unread_info_keep_their_values():
    env, twin = (sekai.make_vec("Portfolio-v0", 5, **WINDOW) for _ in range(2))
    actions = random_actions(env, 6)
    _, *expected = rollout(twin, actions)
    env.reset(seed=0)
    results = (env.step(action) for action in actions)
    held = [(result.observations["returns"][1:].reshape(-1), result.infos) for result in results]
    assert_same(
        [(values, list(infos)) for values, infos in held],
        [(one.observations["returns"][1:].reshape(-1), list(one.infos)) for one in expected],
    )


def test_a_result_that_nothing_refers_to_is_written_again_and_one_that_is_kept_holds_no_other():
    env = portfolio()
    (action,) = random_actions(env, 1)
    rollout(env, [action])
    rewards, addresses = [], set()
    for _ in range(10):
        result = env.step(action)
        rewards.append(result["reward"])
        addresses.add(result["observation", "returns"].data_ptr())
    assert len(addresses) == 2 and len({reward.data_ptr() for reward in rewards}) == 10


@pytest.mark.parametrize("on_a_history", [False, True])
def test_snapshots_copies_pipes_and_evaluations_keep_their_own_state(on_a_history):
    prices = sekai.finance.GBM(n_assets=4).simulate(np.random.default_rng(0), 5000).prices
    env = portfolio(prices=prices if on_a_history else None)
    actions = random_actions(env, 12)
    rollout(env, actions[:2])
    snapshot, twins = env.state_dict(), [copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    twins.append(ForkingPickler.loads(ForkingPickler.dumps(env)))  # which moves the market's tensors
    _scribbled = [torch.full((size,), torch.nan) for size in (1, 4, 16, 20_004) * 8]
    sekai.evaluate(env, lambda _: actions[0], episodes=5, progress=False)
    future = arrays(play(env, actions))
    env.load_state_dict(snapshot)
    for one in (env, *twins):
        assert_same(play(one, actions), future)


def test_a_copy_whose_first_restart_is_partial_continues_bit_for_bit():
    env = sekai.make_vec("Trading-v0", 300, episode_length=6, positions=(-40, 0, 40))
    actions = random_actions(env, 8)
    rollout(env, actions[:2])
    twin = copy.deepcopy(env)
    results = play(env, actions[2:])
    assert_same(results, play(twin, actions[2:]))
    assert 0 < results[0].dones.sum() < 300


def test_an_env_and_its_wrapper_can_be_stepped_in_turn():
    results = []
    for compile in (None, False):
        inner = portfolio(compile=compile)
        outer = tensor.NormalizeReward(inner)
        outer.reset(seed=0)
        turns = [outer, inner, inner, outer, outer, outer, outer, inner] * 3
        results.append(
            [env.step(action) for env, action in zip(turns, random_actions(outer, 24), strict=True)]
        )
    assert_same(*results, 1e-4)


def test_changing_between_kernels_and_states_takes_no_more_and_more_memory():
    env = portfolio(autoreset=False, episode_length=2)
    actions = random_actions(env, 3)
    for seed in range(20):
        rollout(env, actions, seed)
        env.reset(mask=rows_mask(env, 1))
        env.load_state_dict(env.state_dict())
        play(env, actions[:1])
    assert all(len(step.built.states._areas) <= 2 for step in env._runner.backend._steps)


def busy(num_envs=100):
    """With sums over envs, scattered restarts, and a last block that overlaps."""
    market = sekai.make_tensor("Trading-v0", num_envs, lookback=17, positions=(-40, 0, 40), episode_length=9)
    return tensor.NormalizeReward(tensor.NormalizeObservation(market))


@pytest.fixture
def threaded(monkeypatch):
    """Even a small batch takes three threads. The list gains the number of threads of each stage."""
    counts, real = [], native.side_by_side
    monkeypatch.setattr(call, "_WORK_FOR_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(native, "side_by_side", lambda jobs: counts.append(len(jobs)) or real(jobs))
    return counts


def assert_freed_when_dropped(make, monkeypatch):
    """Counting references must be enough, as a loop may make many large envs between two collections."""
    rollout(make())  # the first of its kind is traced, which does leave cycles
    allocated, real = [], memory.allocate

    def allocate(*form):
        array, address = real(*form)
        allocated.append(weakref.ref(array))
        return array, address

    monkeypatch.setattr(memory, "allocate", allocate)
    gc.disable()
    try:
        env = make()
        rollout(env)
        backend = weakref.ref(env._runner.backend)
        del env
        assert backend() is None and not [array for array in allocated if array() is not None]
    finally:
        gc.enable()
    return len(allocated)


@pytest.mark.parametrize("compile", [None, False])
@cases_where(is_first, quick=lambda case: case.id == "Portfolio-v0")
def test_a_dropped_env_frees_its_memory_at_once(case, compile, monkeypatch):
    assert_freed_when_dropped(lambda: case.tensor(5, compile=compile), monkeypatch)


@pytest.mark.parametrize(
    "make",
    [busy, lambda: sekai.make_vec("Portfolio-v0", 5, **WINDOW), lambda: sekai.make("Portfolio-v0", **WINDOW)],
    ids=["wrapped", "vector", "single"],
)
def test_so_does_every_kind_of_env_even_on_threads(make, monkeypatch, threaded):
    assert assert_freed_when_dropped(make, monkeypatch) > 0


def test_threads_change_no_bit(request):
    expected = rollout(busy())
    counts = request.getfixturevalue("threaded")
    assert_same(rollout(busy()), expected)
    assert max(counts) == 3


def test_a_large_batch_takes_torchs_threads_and_a_small_one_does_not(monkeypatch):
    counts, real = [], native.side_by_side
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(native, "side_by_side", lambda jobs: counts.append(len(jobs)) or real(jobs))
    for num_envs, threads in ((100, 1), (30_000, 2)):
        env = busy(num_envs)
        rollout(env, random_actions(env, 1))
        assert max(counts, default=1) == threads


def test_after_a_ctrl_c_no_thread_is_still_writing():
    release, finished = threading.Event(), []

    def interrupted():
        threading.Timer(0.05, release.set).start()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        native.side_by_side([interrupted, lambda: finished.append(release.wait(30))])
    assert finished == [True]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*")
def test_a_forked_process_goes_on_with_threads_of_its_own_and_leaves_its_parent_alone(threaded):
    env = busy()
    actions = random_actions(env, 6)
    rollout(env, actions[:2])
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: theirs.send(arrays(play(env, actions)))
    )
    child.start()
    try:
        assert ours.poll(60)
        assert_same(ours.recv(), play(env, actions))
    finally:
        child.kill()


def test_threads_may_build_and_step_their_own_envs_together():
    def run(compile):
        return rollout(sekai.make_tensor("Market-v0", 3, lookback=7, compile=compile))

    with ThreadPoolExecutor(3) as pool:
        first, second, plain = pool.map(run, [None, True, False])
    assert_same(first, second)
    assert_same(first, plain, 1e-4)
