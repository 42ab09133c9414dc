"""Each wrapper of a single env, against values worked out by hand or in plain NumPy."""

import pickle

import numpy as np
import pytest
from pytest import approx

import sekai
from sekai import space_utils
from tests.wrappers.fakes import ONE, Script, numbers


def seen(env, steps):
    return [env.reset().observation, *(env.step(ONE).observation for _ in range(steps))]


def test_a_frozen_normaliser_stays_put_also_after_saving():
    env = sekai.NormalizeObservation(numbers(1, 3, 5, 5, 5))
    seen(env, 1)
    env.update_running_mean = False
    assert [env.step(ONE).observation[0] for _ in range(3)] == approx([3.0] * 3, abs=1e-3)
    loaded = sekai.NormalizeObservation(numbers(5))
    loaded.load_state_dict(pickle.loads(pickle.dumps(env.state_dict())))
    assert np.ravel(seen(loaded, 2)) == approx([3.0] * 3, abs=1e-3)
    assert env.obs_rms.count == loaded.obs_rms.count == 2.0001


def test_running_statistics_equal_numpys_and_skip_nan():
    values = np.random.default_rng(0).normal(1e4, 2, (60, 3))
    values[::7, 1] = np.nan
    rms = sekai.RunningMeanStd((3,), epsilon=0)
    rms.update(values[:9])
    rms.update(values[9])
    rms.update(values[10:])
    assert (
        rms.mean == approx(np.nanmean(values, 0))
        and rms.var == approx(np.nanvar(values, 0))
        and rms.count == 60
    )
    assert rms.normalize(values[1]) == approx((values[1] - rms.mean) / rms.std)
    rms.update_from_moments(rms.mean + 2, rms.var, 60)
    assert rms.var[0] == approx(values[:, 0].var() + 1)


def test_only_occupied_slots_count_and_padding_is_zero():
    space = sekai.Dict(set=sekai.MaskedBox(1, 9, (1,), max_size=3), kind=sekai.Discrete(4))
    rows = [([[2]], [1]), ([[4], [9]], [0, 2]), ([], [])]
    script = [{"set": space["set"].pack(*row), "kind": 3} for row in rows]
    env = sekai.NormalizeObservation(Script(space, script), clip=1)
    _, full, empty = seen(env, 2)
    assert env.obs_rms["set"].count == approx(3.0001) and env.obs_rms["set"].mean == approx([5], abs=1e-3)
    assert full["set"]["values"][:, 0] == approx([-1 / np.std([2, 4, 9]), 0, 1], abs=1e-3)
    assert not empty["set"]["values"].any() and full["kind"] == 3 and full in env.observation_space


def test_refused_statistics_change_nothing():
    env = sekai.NormalizeObservation(sekai.make("Portfolio-v0"))
    env.reset(seed=0)
    other = sekai.NormalizeObservation(sekai.make("Portfolio-v0")).state_dict()
    other["obs_rms"]["weights"]["var"][0] = np.nan
    for state, cause in ((other, "var"), (other | {"format": 2}, "format"), ({}, "statistics")):
        with pytest.raises(ValueError, match=cause):
            env.load_state_dict(state)
    assert env.obs_rms["returns"].count == 1.0001


def test_rewards_are_divided_by_the_deviation_of_the_discounted_return():
    env, returns = sekai.NormalizeReward(numbers(0, length=2), gamma=0.5), [1, 3.5, 2, 0]
    rewards = []
    for episode in ([1, 3], [2, -1]):
        env.reset()
        rewards += [env.step([action]).reward for action in episode]
    assert rewards[1:] == approx([r / np.std(returns[:k]) for k, r in [(2, 3), (3, 2), (4, -1)]], rel=1e-3)


@pytest.mark.parametrize(("padding", "first"), [("reset", [3, 3, 4]), ("zeros", [0, 3, 4])])
def test_a_frame_stack_holds_one_episode(padding, first):
    env = sekai.FrameStackObservation(numbers(1, 2, 3, 4), 3, padding=padding)
    seen(env, 1)
    assert seen(env, 1)[1][:, 0].tolist() == first


def test_flattening_equals_the_space_utility():
    parts = (sekai.Discrete(3, start=-1), sekai.MultiDiscrete([2, 3]), sekai.MultiBinary(2))
    space = sekai.Dict(z=sekai.MaskedBox(-1, 1, (2, 2), max_size=2), a=sekai.Tuple(parts), seed=0)
    script = [space.sample() for _ in range(5)]
    flat = seen(sekai.FlattenObservation(Script(space, script)), 4)
    np.testing.assert_array_equal(flat, [space_utils.flatten(space, one) for one in script])


def test_time_is_a_share_of_the_limit():
    env = sekai.TimeAwareObservation(sekai.TimeLimit(numbers(7), 4))
    assert np.array(seen(env, 2)).tolist() == [[7, 0], [7, 0.25], [7, 0.5]]
    counted = sekai.TimeAwareObservation(Script(sekai.Discrete(2), [1]), normalize_time=False, dict_key="t")
    assert seen(counted, 3)[3] == {"observation": 1, "t": 3}
    with pytest.raises(ValueError, match="max_episode_steps"):
        sekai.TimeAwareObservation(numbers(7))


def test_actions_are_clipped_and_rescaled():
    clipped, rescaled = sekai.ClipAction(numbers(0)), sekai.RescaleAction(numbers(0), 0, 10)
    for env, paid in ((clipped, [-1, 2.5, 3]), (rescaled, [-1, 0, 3])):
        env.reset()
        assert [env.step([action]).reward for action in (-5, 2.5, 20)] == paid
        with pytest.raises(sekai.InvalidAction):
            env.step([np.inf])
    assert rescaled.reverse_action([1.0]) == [5]


@pytest.mark.parametrize(("truncate", "kept"), [("tail", [2, 3]), ("head", [1, 2])])
def test_sequences_are_padded_and_cut(truncate, kept):
    space = sekai.Tuple([sekai.Sequence(sekai.Box(0, 9, (1,))), sekai.Discrete(2)])
    script = [((), 1), (([1], [2], [3]), 0)]
    env = sekai.PadSequenceObservation(
        sekai.ActionMaskObservation(Script(space, script)), 2, truncate=truncate
    )
    empty, cut = (one["observation"][0] for one in seen(env, 1))
    assert empty["mask"].tolist() == [0, 0] and cut["values"][:, 0].tolist() == kept
    with pytest.raises(ValueError, match="longer than max_length"):
        seen(sekai.PadSequenceObservation(Script(space, script), 2, truncate="error"), 1)


def test_an_episode_is_recorded_on_its_last_step():
    env = sekai.RecordEpisodeStatistics(sekai.TransformReward(numbers(0, length=2), lambda r: 2 * r))
    for _ in range(2):
        env.reset()
        assert "episode" not in env.step(ONE).info
        assert env.step(ONE).info["episode"] == sekai.EpisodeStats(4.0, 2, True, False)
    assert list(env.return_queue) == [4, 4]


def test_the_wrong_kind_of_env_names_the_right_wrapper():
    single, vec, tensor = (
        sekai.make("Trading-v0"),
        sekai.make_vec("Trading-v0"),
        sekai.make_tensor("Trading-v0"),
    )
    for wrapper, env, right in [
        (sekai.NormalizeObservation, vec, "sekai.VecNormalizeObservation"),
        (sekai.VecNormalizeReward, tensor, "sekai.tensor.NormalizeReward"),
        (sekai.tensor.FlattenObservation, single, "sekai.FlattenObservation"),
        (sekai.ClipAction, tensor, "sekai.tensor.ClipAction"),
        (lambda env: sekai.TimeLimit(env, 3), vec, "max_episode_steps="),
        (sekai.PadSequenceObservation, tensor, "from_numpy"),
        (
            type("Mine", (sekai.RewardWrapper,), {"reward": abs}),
            tensor,
            "subclass sekai.tensor.RewardWrapper",
        ),
        (sekai.ClipAction, type(single), "got the class"),
    ]:
        with pytest.raises(TypeError, match=right):
            wrapper(env)


def test_normalize_refuses_a_wrong_shape_and_a_negative_epsilon():
    rms = sekai.RunningMeanStd((3,))
    with pytest.raises(ValueError, match="shape"):
        rms.normalize(np.ones((3, 2)))
    with pytest.raises(ValueError, match="epsilon"):
        rms.normalize(np.ones(3), epsilon=-2)


def test_a_normaliser_outside_a_frame_stack_skips_empty_slots():
    space = sekai.MaskedBox(-np.inf, np.inf, (1,), max_size=2)
    shown = [space.pack(rows) for rows in ([[10], [20]], [[12]], [[14], [30]], [[16]])]
    env = sekai.NormalizeObservation(sekai.FrameStackObservation(Script(space, shown), 2, padding="zeros"))
    env.reset()
    last = [env.step(ONE) for _ in range(3)][-1].observation
    # By frame and slot. The older frame begins empty, and has not reached the last observation.
    means = [[np.mean([10, 12, 14]), np.mean([20, 30])], [np.mean([10, 12, 14, 16]), np.mean([20, 30])]]
    np.testing.assert_allclose(env.obs_rms["values"].mean[..., 0], means, rtol=1e-3)
    assert last["mask"].tolist() == [[1, 1], [1, 0]] and last["values"][1, 1] == 0
    assert last["values"][0, 1] == pytest.approx(1, rel=1e-2)


@pytest.mark.parametrize("stacks", [0, 1, 2])
@pytest.mark.parametrize("is_a_set", [True, False])
def test_only_the_mask_of_a_masked_box_hides_values_from_a_normaliser(stacks, is_a_set):
    space = sekai.MaskedBox(-np.inf, np.inf, (1,), max_size=2)
    shown = [{"values": np.float32([[x], [x]]), "mask": np.int8([1, 0])} for x in (1, 5, 2, 9)]
    env = Script(space if is_a_set else sekai.spaces.Dict(dict(space.spaces)), shown)
    for _ in range(stacks):
        env = sekai.FrameStackObservation(env, 2)
    env = sekai.NormalizeObservation(env)
    env.reset()
    values = [env.step(ONE) for _ in range(3)][-1].observation["values"]
    assert values[..., 0, :].all()
    np.testing.assert_array_equal(values[..., 1, :], 0 if is_a_set else values[..., 0, :])
