import importlib
import pickle
import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces as gym
from gymnasium.utils.env_checker import check_env, data_equivalence

import sekai
from sekai.compat import from_gymnasium, space_from_gymnasium, space_to_gymnasium, to_gymnasium

MARKETS = [spec.id for spec in sekai.all_specs() if str(spec.entry_point).startswith("sekai.")]
SPACES = [
    (sekai.Box([-1, 0], [1, np.inf]), gym.Box(np.float32([-1, 0]), np.float32([1, np.inf]))),
    (sekai.Box(0, 9, (2, 3), np.int16), gym.Box(0, 9, (2, 3), np.int16)),
    (sekai.Discrete(3, start=-1), gym.Discrete(3, start=-1)),
    (sekai.MultiDiscrete([2, 3], start=[1, 0]), gym.MultiDiscrete([2, 3], start=[1, 0])),
    (sekai.MultiBinary((2, 3)), gym.MultiBinary((2, 3))),
    (
        sekai.Tuple([sekai.Discrete(2), sekai.MultiBinary(4)]),
        gym.Tuple([gym.Discrete(2), gym.MultiBinary(4)]),
    ),
    (sekai.Dict({"z": sekai.Discrete(2)}), gym.Dict({"z": gym.Discrete(2)})),
    (sekai.spaces.Sequence(sekai.Box(0, 1), stack=True), gym.Sequence(gym.Box(0, 1), stack=True)),
]


class Showing(sekai.Env):
    """Hands out the same objects at every step."""

    action_space = sekai.Discrete(2)

    def __init__(self, space, observation=None):
        self.observation_space = space
        self.observation = space.sample() if observation is None else observation
        self.info = {"seen": np.zeros(2)}

    def reset(self, *, seed=None, options=None):
        return sekai.ResetResult(self.observation, self.info)

    def step(self, action):
        return sekai.StepResult(self.observation, np.float32(1), np.False_, np.False_, self.info)


class Masked(gymnasium.Env):
    observation_space = gym.Discrete(1)

    def __init__(self, space, name, mask):
        self.action_space = space
        setattr(self, name, lambda: mask)


@pytest.mark.parametrize(("ours", "theirs"), SPACES, ids=str)
def test_spaces_convert_both_ways(ours, theirs):
    there, back = space_to_gymnasium(ours), space_from_gymnasium(theirs)
    assert (type(there), there) == (type(theirs), theirs)
    assert (type(back), back) == (type(ours), ours)
    assert b"sekai" not in pickle.dumps(there)


def test_keys_keep_their_order():
    space = space_to_gymnasium(sekai.Dict(z=sekai.MaskedBox(0, 1, max_size=2), a=sekai.Discrete(2)))
    for kept in (space, space_from_gymnasium(space), gymnasium.vector.utils.batch_space(space, 2)):
        assert (list(kept), list(kept["z"])) == (["z", "a"], ["values", "mask"])
    assert b"sekai" not in pickle.dumps(space)


@pytest.mark.parametrize("flatten_keys", [False, True])
@pytest.mark.parametrize("id", MARKETS)
def test_every_market_passes_gymnasiums_checker(id, flatten_keys):
    env = gymnasium.make(f"sekai/{id}", flatten_keys=flatten_keys)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", message=".*(infinity|symmetric and normalized).*")
        check_env(env.unwrapped)
    assert env.has_wrapper_attr("action_masks") == sekai.make(id).has_attr("action_mask")


def test_an_id_plays_the_markets_own_episode():
    env, own = (
        gymnasium.make("sekai/Portfolio-v0", episode_length=3),
        sekai.make("Portfolio-v0", episode_length=3),
    )
    assert data_equivalence(env.reset(seed=4), tuple(own.reset(seed=4)), exact=True)
    for _ in range(3):
        action = own.action_space.sample()
        result = env.step(action)
        assert data_equivalence(result, tuple(own.step(action)), exact=True)
    assert result[3] is True
    env.set_wrapper_attr("transaction_cost", 0.02)
    assert env.get_wrapper_attr("transaction_cost") == env.unwrapped.sekai_env.transaction_cost == 0.02


@pytest.mark.slow
def test_an_id_needs_no_import_and_no_optional_package():
    code = (
        "import sys, gymnasium; gymnasium.make('sekai:sekai/Trading-v0').reset(seed=0); "
        "assert not {'stable_baselines3', 'torchrl', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_loading_the_registry_again_leaves_the_ids_alone():
    before = gymnasium.spec("sekai/Trading-v0")
    found = importlib.util.find_spec("sekai.registry")
    found.loader.exec_module(importlib.util.module_from_spec(found))
    assert gymnasium.spec("sekai/Trading-v0") is before


def test_results_are_new_and_of_gymnasiums_types():
    inner = Showing(sekai.Box(0, 1, (2,)), np.zeros(2, np.float64))
    env = to_gymnasium(inner)
    env.reset(seed=np.int64(1))
    observation, reward, terminated, truncated, info = env.step(0)
    inner.observation += 1
    inner.info["seen"] += 1
    assert observation in env.observation_space
    assert not observation.any() and not info["seen"].any()
    assert [type(value) for value in (reward, terminated, truncated)] == [float, bool, bool]
    assert not hasattr(env, "action_masks")


@pytest.mark.parametrize(
    ("space", "keys"),
    [
        (sekai.MaskedBox(0, 1, max_size=2), ["observation_values", "observation_mask"]),
        (
            sekai.Dict({"b": sekai.Tuple([sekai.Box(0, 1)] * 2), "a.x": sekai.Discrete(2)}),
            ["b_0", "b_1", "a_x"],
        ),
        (sekai.Dict(items=sekai.Box(0, 1), cash=sekai.Box(0, 1)), ["observation_items", "cash"]),
    ],
)
def test_flat_keys(space, keys):
    env = to_gymnasium(Showing(space), flatten_keys=True)
    observation, _ = env.reset()
    assert list(observation) == list(env.observation_space) == keys
    assert np.array_equal(
        gym.flatten(env.observation_space, observation), gym.flatten(space, env.sekai_env.observation)
    )


def test_bad_input_is_refused():
    clash = sekai.Dict(a=sekai.Dict(b=sekai.Discrete(2)), a_b=sekai.Discrete(2))
    with pytest.raises(ValueError, match="both flatten to 'a_b'"):
        to_gymnasium(Showing(clash), flatten_keys=True)
    with pytest.raises(ValueError, match="render_mode"):
        to_gymnasium(Showing(clash), render_mode="human")
    with pytest.raises(TypeError, match="TensorEnv"):
        to_gymnasium(sekai.make_tensor("Trading-v0"))
    with pytest.raises(TypeError, match="single"):
        from_gymnasium(gymnasium.make_vec("CartPole-v1"))
    with pytest.raises(TypeError, match="space"):
        space_to_gymnasium(3)


def test_a_gymnasium_env_plays_its_own_episode():
    env, own = from_gymnasium(gymnasium.make("CartPole-v1")), gymnasium.make("CartPole-v1")
    assert isinstance(env.observation_space, sekai.Box) and not env.has_attr("action_mask")
    for inner in (env.set_attr, own.set_wrapper_attr):
        inner("gravity", 30.0)
    result = env.reset(seed=2)
    assert np.array_equal(result.observation, own.reset(seed=2)[0])
    while not result.done:
        result = env.step(1)
        assert data_equivalence(tuple(result), own.step(1), exact=True)
    assert env.get_attr("gravity") == 30.0
    assert env.rng.random() == own.np_random.random()
    with pytest.raises(sekai.ResetRequired):
        env.step(1)


@pytest.mark.parametrize(
    ("space", "name", "mask", "only"),
    [
        (gym.Discrete(3, start=5), "action_masks", [False, True, False], 6),
        (gym.Discrete(3), "action_mask", np.int8([0, 0, 1]), 2),
        (gym.MultiDiscrete([2, 3]), "action_masks", np.array([0, 1, 1, 0, 0], bool), [1, 0]),
        (gym.MultiDiscrete([2, 3]), "action_mask", (np.int8([1, 0]), np.int8([0, 0, 1])), [0, 2]),
    ],
)
def test_a_mask_goes_there_and_back(space, name, mask, only):
    env = from_gymnasium(gymnasium.Wrapper(Masked(space, name, mask)))
    assert all(np.array_equal(env.action_space.sample(mask=env.action_mask()), only) for _ in range(10))
    flat = to_gymnasium(sekai.Wrapper(env)).action_masks()
    assert flat.dtype == bool and np.array_equal(flat, np.hstack(mask))
