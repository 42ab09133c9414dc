import numpy as np
import pytest
from gymnasium.spaces import Sequence, Text

import sekai
from sekai import Box, Dict, Discrete, InvalidAction, SpaceMismatch, SyncVecEnv, Tuple


class Echo(sekai.Env):
    """Observes its last action."""

    def __init__(self, space=None):
        self.observation_space = self.action_space = Discrete(3) if space is None else space
        self.closes = 0

    def reset(self, *, seed=None, options=None):
        return sekai.ResetResult(self.observation_space.sample(), {"seed": seed})

    def step(self, action):
        self.action = action
        return sekai.StepResult(action, 0.0, False, False, {})

    def close(self):
        self.closes += 1


def test_seeds():
    expected = [int(child.generate_state(1)[0]) for child in np.random.SeedSequence(7).spawn(3)]
    assert sekai.make_seed_sequence(7, 3) == expected
    vec = SyncVecEnv([Echo] * 3)
    for seed, each in [(7, expected), (None, [None] * 3), ([1, None, 1], [1, None, 1])]:
        assert [info["seed"] for info in vec.reset(seed=seed).infos] == each


def test_any_space_is_batched():
    space = Dict(tape=Sequence(Box(0, 1, (2,)), stack=True), word=Text(3), size=Discrete(3))
    vec = SyncVecEnv([lambda: Echo(space)] * 2)
    vec.reset()
    tapes = (np.zeros((1, 2), np.float32), np.ones((3, 2), np.float32))
    actions = {"tape": tapes, "word": ("a", "bc"), "size": np.array([2, 0])}
    observations = vec.step(actions).observations
    np.testing.assert_equal(observations, actions)
    assert observations in vec.batch_observation_space
    assert not np.shares_memory(observations["tape"][0], vec.envs[0].action["tape"])
    with pytest.raises(InvalidAction, match="sub-env 1"):
        vec.step(actions | {"word": ("z", "too long")})
    assert vec.envs[0].action["word"] == "a"


@pytest.mark.parametrize(
    ("space", "actions", "expected"),
    [
        (Dict({}), {}, [{}, {}]),
        (Tuple(()), (), [(), ()]),
        (Tuple((Discrete(3), Dict({}))), (np.array([2, 0]), {}), [(2, {}), (0, {})]),
    ],
)
def test_an_action_with_an_empty_part_reaches_every_sub_env(space, actions, expected):
    vec = SyncVecEnv([lambda: Echo(space)] * 2)
    vec.reset()
    vec.step(actions)
    assert [env.action for env in vec.envs] == expected


@pytest.mark.parametrize("bad", [[np.nan], [0.5, 0.5], "text", None])
def test_the_sub_env_with_a_bad_action_is_named(bad):
    vec = SyncVecEnv([lambda: Echo(Box(0, 1, (1,)))] * 2)
    vec.reset()
    with pytest.raises(InvalidAction, match="sub-env 1"):
        vec.step([[0.5], bad])


@pytest.mark.parametrize(("space_dtype", "dtype"), [("f4", "f4"), ("f4", "f8"), ("i4", "i4")])
def test_actions_keep_their_dtype(space_dtype, dtype):
    vec = SyncVecEnv([lambda: Echo(Box(0, 1, (1,), np.dtype(space_dtype)))])
    vec.reset()
    vec.step(np.ones((1, 1), dtype))
    assert vec.envs[0].action.dtype == dtype


def test_differing_spaces_are_refused_and_the_envs_closed():
    envs = [Echo(), Echo(Discrete(4))]
    with pytest.raises(SpaceMismatch, match="sub-env 1"):
        SyncVecEnv([lambda env=env: env for env in envs])
    assert [env.closes for env in envs] == [1, 1]


@pytest.mark.parametrize("env_fns", [[], Echo, [Echo()], [lambda env=Echo(): env] * 2])  # noqa: B008
def test_bad_env_fns(env_fns):
    with pytest.raises(ValueError, match="env_fns"):
        SyncVecEnv(env_fns)


@pytest.mark.parametrize("mode", ["sync", "proc"])
def test_a_refused_assignment_is_undone(mode):
    with sekai.make_vec("MarketMaking-v0", 2, vectorization_mode=mode, sigma=2.0) as vec:
        with pytest.raises(ValueError, match="sigma"):
            vec.set_attr("sigma", [3.0, np.nan])
        assert vec.get_attr("sigma") == [2.0, 2.0]


def test_a_mask_that_fails_at_the_end_matters_only_if_it_is_needed():
    class Unmasked(Echo):
        def action_mask(self):
            raise IndexError

    vec = SyncVecEnv([lambda: sekai.TimeLimit(Unmasked(), 1)])
    vec.reset()
    assert vec.step([0]).truncated.all()
    vec._keeps_final_masks = True
    with pytest.raises(IndexError):
        vec.step([0])
