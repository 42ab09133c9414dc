"""NumPy wrappers join a market's step, and give the same results over any other env."""

import copy
from unittest import mock

import numpy as np
import pytest

import sekai
import sekai.envs.finance
from sekai._engine.kernel.memory import Declined
from sekai.wrappers._normalize_observation import ScaleObservation
from tests.conformance.helpers import assert_same, random_actions, rollout
from tests.wrappers.test_batches import PANEL

STACK = [
    ("RecordEpisodeStatistics", ()),
    ("NormalizeObservation", ()),
    ("RescaleAction", (-2, 2)),
    ("NormalizeReward", ()),
    ("TimeAwareObservation", (4,)),
    ("RecordEpisodeStatistics", ()),
    ("FrameStackObservation", (2,)),
    ("ActionMaskObservation", ()),
]
both_fronts = pytest.mark.parametrize("prefix", ["", "Vec"])


def stack(prefix, separated=False, **settings):
    """With `separated`, a wrapper of the user's sits under each of sekai's."""
    env = PANEL.vec(max_episode_steps=3, **settings) if prefix else PANEL.single(max_episode_steps=3)
    own = type("Own", (getattr(sekai, prefix + "Wrapper"),), {})
    for name, arguments in STACK:
        env = getattr(sekai, prefix + name)(own(env) if separated else env, *arguments)
    return env


@pytest.mark.parametrize(("prefix", "settings"), [("", {}), ("Vec", {}), ("Vec", {"autoreset": False})])
def test_joined_wrappers_equal_separate_ones(prefix, settings):
    joined, separate = stack(prefix, **settings), stack(prefix, separated=True, **settings)
    assert_same(rollout(joined), rollout(separate), 1e-5)
    assert joined._route.market is joined.unwrapped and separate._route.market is None
    inner = joined
    while hasattr(inner, "_route") or hasattr(inner, "action"):
        if hasattr(inner, "return_queue"):
            assert inner.episode_count == len(inner.return_queue) > 0
        inner = inner.venv if prefix else inner.env


@both_fronts
@pytest.mark.parametrize("separated", [False, True])
def test_a_layer_runs_in_torch_only_to_be_traced(prefix, separated):
    env = stack(prefix, separated)
    (action,) = random_actions(env, 1)
    rollout(env, [action])
    env.reset(seed=0)
    with mock.patch.object(ScaleObservation, "step", side_effect=AssertionError):
        env.step(action)


def test_a_subclass_of_a_market_keeps_its_step_and_mask():
    class Generous(sekai.envs.finance.MarketEnv):
        def step(self, action):
            return super().step(action)._replace(reward=7.0)

        def action_mask(self):
            return 0 * super().action_mask()

    env = sekai.ActionMaskObservation(Generous())
    result = rollout(env, random_actions(env, 1))[1]
    assert result.reward == 7 and not result.observation["action_mask"].any()


def test_a_wrapper_follows_an_env_that_is_swapped_in():
    env = sekai.FlattenObservation(sekai.make("MarketMaking-v0"))
    rollout(env)
    env.env = sekai.make("MarketMaking-v0", n_steps=1)
    assert rollout(env, random_actions(env, 1))[1].terminated


@both_fronts
def test_a_record_around_a_running_episode_counts_from_there(prefix):
    inner = (
        sekai.make_vec("Trading-v0", 1, episode_length=3)
        if prefix
        else sekai.make("Trading-v0", episode_length=3)
    )
    action = np.array([2]) if prefix else 2
    rollout(inner, [action])
    env = getattr(sekai, prefix + "RecordEpisodeStatistics")(inner)
    rewards = [env.step(action)[1] for _ in range(2)]
    assert list(env.length_queue) == [2] and env.return_queue[0] == pytest.approx(np.sum(rewards))


def test_two_wrappers_of_one_env_keep_their_own_states():
    market = sekai.make("Trading-v0")
    short, long = sekai.TimeLimit(market, 2), sekai.TimeLimit(market, 9)
    long.reset(seed=0)
    short.reset(seed=0)
    assert [env.step(1).truncated for env in (short, long, market, short)] == [False, False, False, True]
    assert (short.elapsed_steps, long.elapsed_steps, market.elapsed_steps) == (2, 1, 4)
    with pytest.raises(sekai.ResetRequired):
        short.step(1)
    assert not market.step(1).done


def test_a_limit_around_a_users_env_can_be_changed_and_copied_in_mid_episode():
    env = sekai.TimeLimit(type("Own", (sekai.Wrapper,), {})(sekai.make("Trading-v0")), 9)
    env.reset(seed=0)
    env.step(1)
    env.max_episode_steps = 3
    for one in (copy.deepcopy(env), env):
        assert [one.step(1).truncated for _ in range(2)] == [False, True]
        with pytest.raises(sekai.ResetRequired):
            one.step(1)


@both_fronts
def test_a_layer_that_no_kernel_takes_gives_the_same_in_torch(prefix):
    expected = rollout(stack(prefix, separated=True))
    with mock.patch("sekai._engine.kernel.call.Kernel.__init__", side_effect=Declined):
        assert_same(rollout(stack(prefix, separated=True)), expected, 1e-5)
