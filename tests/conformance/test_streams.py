"""The noise of an episode depends on the seed, the env's index and the episode's number, and nothing else."""

import torch

from tests.conformance.cases import HORIZON, N, cases_where, every_case, every_market, is_first
from tests.conformance.helpers import arrays, assert_same, differ, play, random_actions, rollout, rows_mask

# Vectorised and scalar kernels may round the last bit differently.
ROUNDING = 1e-12


def make(case, num_envs=N, **kwargs):
    return case.tensor(num_envs, dtype=torch.float64, **kwargs)


@every_case
def test_a_slice_of_a_batch_equals_a_batch_with_that_offset(case):
    env = make(case, 37)
    actions = random_actions(env)
    whole = rollout(env, actions)
    for rows in (slice(0, 1), slice(0, 5), slice(30, 37)):
        part = make(case, rows.stop - rows.start, env_offset=rows.start)
        assert_same(rollout(part, actions[:, rows]), arrays(whole, rows), ROUNDING)


@every_case
def test_each_env_given_its_own_seed_is_env_zero_of_that_seed(case):
    env, seeds = make(case, 3, env_offset=50), [7, 2**70, 7]
    actions = random_actions(env)
    batch = rollout(env, actions, seeds)
    for row, seed in enumerate(seeds):
        rows = slice(row, row + 1)
        assert_same(arrays(batch, rows), rollout(make(case, 1), actions[:, rows], seed), ROUNDING)


@every_market
def test_seeds_may_be_a_tensor_and_none_leaves_a_stream_alone(case):
    env, twin = make(case, 2), make(case, 2)
    assert_same(rollout(env, seed=torch.tensor([3, 4])), rollout(twin, seed=[3, 4]))
    partly, unseeded = rollout(env, seed=[9, None]), rollout(twin, seed=None)
    assert_same(arrays(partly, 1), arrays(unseeded, 1), ROUNDING)
    assert_same(arrays(partly, 0), arrays(rollout(twin, seed=9), 0), ROUNDING)


@every_case
def test_the_next_episode_does_not_depend_on_the_actions_or_length_of_this_one(case):
    env, idle = make(case, autoreset=False), make(case, autoreset=False)
    rollout(env, random_actions(env, HORIZON, seed=1))
    idle.reset(seed=0)
    assert_same(rollout(env, seed=None), rollout(idle, seed=None))


@every_case
def test_an_env_does_not_feel_the_actions_or_resets_of_others(case):
    env = make(case)
    actions, others = random_actions(env), random_actions(env, seed=1)
    others[:, 2] = actions[:, 2]
    expected = rollout(env, actions)[1:]
    env.reset(seed=0)
    got = []
    for action in others:
        env.reset(mask=rows_mask(env, 0, 3))
        got += play(env, [action])
    assert_same(arrays(got, 2), arrays(expected, 2), ROUNDING)


@cases_where(lambda case: is_first(case) and not case.variant.pinned)  # a history has only so many windows
def test_no_path_repeats_across_envs_episodes_or_neighbouring_seeds(case):
    env = make(case, autoreset=False)
    actions = random_actions(env, 1)[:, :1].expand(-1, N, *env.action_space.shape)
    paths = set()
    for seed in (10, None, None, 11, None, None):
        episode = rollout(env, actions, seed)
        paths |= {b"".join(leaf.tobytes() for leaf in arrays(episode, row).values()) for row in range(N)}
    assert len(paths) == 6 * N


@every_case
def test_finished_rows_restart_on_fresh_paths(case):
    env = make(case)
    actions = random_actions(env, HORIZON)
    assert differ(rollout(env, actions)[1:], play(env, actions))
