"""The lookback of a built step, which is written one row at a time."""

import copy
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import sekai
from sekai._tensors.windows import SlidingBuffer
from tests.conformance.graphs import record_graphs
from tests.conformance.helpers import arrays, assert_same, leaves, play, random_actions, rollout


def slid(buffer, window, row):
    _, place, after = buffer.advance(window)
    place.copy_(row)
    return after


@pytest.mark.parametrize("length", [1, 2, 5])
def test_a_buffer_slides_as_a_copy_would_and_spares_the_window_that_it_was_given(length):
    generator = torch.Generator().manual_seed(length)
    window = torch.randn(3, length, 2, generator=generator)
    buffer, expected = SlidingBuffer(window), window.clone()
    for _ in range(200):
        row, event = torch.randn(3, 2, generator=generator), torch.randint(8, (), generator=generator)
        if event == 0:  # a step that is dropped
            slid(buffer, window, -row)
            assert window.equal(expected)
        elif event == 1:  # a restart
            window = torch.randn(3, length, 2, generator=generator)
            expected = window.clone()
        elif event == 2:
            window = window.detach()  # the same rows as another tensor
        before, window = window, slid(buffer, window, row)
        assert before.equal(expected)
        expected = torch.cat([expected[:, 1:], row[:, None]], 1)
        assert window.equal(expected)


@pytest.fixture
def graphs(monkeypatch):
    return record_graphs(monkeypatch)


def portfolio(**kwargs):
    return sekai.make_tensor("Portfolio-v0", 5, n_assets=2, lookback=3, episode_length=20, **kwargs)


def test_long_episodes_with_refused_steps_and_scribbles_equal_eager_ones(graphs):
    env, eager = portfolio(compile=True), portfolio()
    actions = random_actions(env, 45)
    expected, results = rollout(eager, actions), [arrays(env.reset(seed=0))]
    for action in actions:
        with pytest.raises(sekai.InvalidAction):
            env.step(action * torch.nan)
        result = env.step(action)
        results.append(arrays(result))
        for tensor in leaves(result).values():
            tensor.fill_(1)
    assert_same(results, expected, 1e-5)
    assert len(graphs) == 2, "the step and the start"


def test_snapshots_copies_and_evaluations_keep_their_own_window(graphs):
    env = portfolio(compile=True)
    actions = random_actions(env, 12)
    rollout(env, actions[:2])
    snapshot, twin = env.state_dict(), copy.deepcopy(env)
    sekai.evaluate(env, lambda _: actions[0], episodes=5)
    future = arrays(play(env, actions))
    env.load_state_dict(snapshot)
    assert_same(play(env, actions), future)
    assert_same(play(twin, actions), future)


@pytest.mark.slow
def test_an_env_and_its_wrapper_can_be_stepped_in_turn(graphs):
    results = []
    for compile in (True, False):
        inner = portfolio(compile=compile)
        outer = sekai.tensor.NormalizeReward(inner)
        outer.reset(seed=0)
        turns = [outer, inner, inner, outer, outer, outer, outer, inner] * 3
        results.append(
            [env.step(action) for env, action in zip(turns, random_actions(outer, 24), strict=True)]
        )
    assert_same(*results, 1e-4)


@pytest.mark.parametrize(("market", "builds"), [("OptimalExecution-v0", 2), ("MarketMaking-v0", 1)])
@pytest.mark.slow
def test_a_cheap_start_is_built_only_for_a_market_with_short_episodes(graphs, market, builds):
    env, eager = (sekai.make_tensor(market, 3, n_steps=4, compile=c) for c in (True, False))
    actions = 0.1 * random_actions(env, 5)
    assert_same(rollout(env, actions), rollout(eager, actions), 1e-4)
    assert len(graphs) == builds


@pytest.mark.slow
def test_a_start_that_simulates_is_built_when_the_first_episode_ends(graphs):
    env, actions = portfolio(compile=True), random_actions(portfolio(), 41)
    rollout(env, actions[:19])
    assert len(graphs) == 1
    assert_same(rollout(env, actions), rollout(portfolio(), actions), 1e-5)
    assert len(graphs) == 2


@pytest.mark.slow
def test_an_env_sent_down_a_pipe_keeps_its_own_window(graphs):
    env = portfolio(compile=True)
    actions = random_actions(env, 12)
    rollout(env, actions[:2])
    expected = arrays(env.observe())
    received = ForkingPickler.loads(ForkingPickler.dumps(env))
    play(env, actions)
    assert_same(received.observe(), expected)
