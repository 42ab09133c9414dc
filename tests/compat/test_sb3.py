import pickle
import sys

import numpy as np
import pytest
from gymnasium import spaces as gym
from gymnasium.utils.env_checker import data_equivalence

import sekai
from sekai import finance
from sekai.compat import to_gymnasium, to_sb3

sb3 = pytest.importorskip("stable_baselines3")
MaskablePPO = pytest.importorskip("sb3_contrib").MaskablePPO
vec_env = sb3.common.vec_env

QUICK = {"n_steps": 16, "batch_size": 16, "n_epochs": 1, "seed": 0, "device": "cpu"}


class Rotating(sekai.NativeVecEnv):
    """Allows one value of each action entry, which it does not show, and refuses any other."""

    def __init__(self, num_envs, action_space):
        super().__init__(num_envs, sekai.Discrete(2, start=7), action_space, max_episode_steps=5)
        self.allowed, self.taken = np.zeros((num_envs, *action_space.shape), int), 0

    def _reset_envs(self, indices, options):
        self.allowed[indices] = self.rng.integers(3, size=self.allowed[indices].shape)

    def _step(self, actions):
        assert np.array_equal(actions, self.allowed + self.action_space.start)
        self.allowed, self.taken = self.rng.integers(3, size=self.allowed.shape), self.taken + 1
        return np.ones(self.num_envs), *np.zeros((2, self.num_envs), bool), {}

    def _observe(self):
        return np.full(self.num_envs, 8)

    def action_mask(self):
        return np.eye(3, dtype=np.int8)[self.allowed]


class NoShorts(sekai.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.taken = []

    def action_mask(self):
        return np.int8([0, 1, 1])

    def step(self, action):
        self.taken.append(int(action))
        return self.env.step(action)


def test_it_equals_sb3s_own_vector_env():
    prices = 100 * np.exp(np.random.default_rng(7).normal(0, 0.3, (30, 3)).cumsum(0))
    kwargs = {"data": finance.MarketData(prices), "sampler": finance.FixedStart(2), "lookback": 2}
    kwargs |= {"episode_length": 3, "allow_short": True, "max_leverage": 6.0}
    ours = to_sb3(sekai.make_vec("Market-v0", 4, **kwargs))
    theirs = vec_env.DummyVecEnv(
        [lambda: to_gymnasium(sekai.make("Market-v0", **kwargs), flatten_keys=True)] * 4
    )
    assert list(ours.observation_space) == ["assets_values", "assets_mask", "portfolio", "account"]
    assert b"sekai" not in pickle.dumps((ours.observation_space, ours.action_space))
    for env in (ours, theirs):
        env.set_options([{"start": 4}, {}, {"start": 9}, {}])
    np.testing.assert_equal(ours.reset(), dict(theirs.reset()))
    rng, endings = np.random.default_rng(0), set()
    for _ in range(12):
        actions = rng.uniform(-3, 3, (4, 3)).astype(np.float32)
        got, expected = ours.step(actions), theirs.step(actions)
        np.testing.assert_equal(got[:3], (dict(expected[0]), *expected[1:3]))
        for info, wanted in zip(got[3], expected[3], strict=True):
            endings.add(info.get("TimeLimit.truncated"))
            np.testing.assert_equal(
                info.pop("terminal_observation", 0), wanted.pop("terminal_observation", 0)
            )
            assert info.pop("TimeLimit.truncated", False) == wanted.pop("TimeLimit.truncated")
            assert info.keys() == wanted.keys()
            assert all(np.allclose(info[key], wanted[key], rtol=1e-9) for key in wanted)
        np.testing.assert_equal(ours.reset_infos, theirs.reset_infos)
    assert endings == {None, False, True}


def test_seeds_apply_once():
    env = to_sb3(sekai.make_vec("Trading-v0", 3))
    env.seed(5)
    first = env.reset()
    assert np.array_equal(first, sekai.make_vec("Trading-v0", 3).reset(seed=[5, 6, 7]).observations)
    assert not np.array_equal(first, env.reset())


def test_ppo_trains_on_a_changing_universe():
    env = vec_env.VecMonitor(to_sb3(sekai.make_vec("Market-v0", 4, episode_length=6, lookback=3)))
    model = sb3.PPO("MultiInputPolicy", env, **QUICK)
    before = model.policy.parameters_to_vector()
    after = model.learn(64).policy.parameters_to_vector()
    assert np.isfinite(after).all() and not np.array_equal(before, after)
    assert [episode["l"] for episode in model.ep_info_buffer] == [6] * 8


@pytest.mark.parametrize(
    "space", [sekai.Discrete(3, start=-1), sekai.MultiDiscrete([3, 3], start=[2, 0])], ids=str
)
def test_maskable_ppo_obeys_a_batchs_mask(space):
    vec = Rotating(3, space)
    env = to_sb3(vec)
    assert not np.any(env.action_space.start)
    assert env.observation_space == gym.Discrete(2) and env.reset().tolist() == [1, 1, 1]
    MaskablePPO("MlpPolicy", env, **QUICK).learn(96)
    assert vec.taken == 32


def test_maskable_ppo_obeys_a_single_envs_mask():
    env = NoShorts(sekai.make("Trading-v0", episode_length=8))
    MaskablePPO("MlpPolicy", to_gymnasium(env), **QUICK).learn(48)
    assert set(env.taken) == {1, 2}


def test_attributes():
    env = to_sb3(sekai.make_vec("MarketMaking-v0", 3))
    assert not env.has_attr("action_masks")
    env.set_attr("sigma", 4)
    assert env.get_attr("sigma", [0, 2]) == [4, 4]
    with pytest.raises(ValueError, match="shared"):
        env.set_attr("sigma", 5, indices=1)
    with pytest.raises(ValueError, match="only some"):
        env.env_method("step", [0, 0, 0], indices=1)
    env.close()
    assert env.sekai_env.closed


def test_bad_input_is_refused(monkeypatch):
    with pytest.raises(TypeError, match="to_gymnasium"):
        to_sb3(sekai.make("Trading-v0"))
    with pytest.raises(ValueError, match="autoreset=False"):
        to_sb3(sekai.make_vec("Trading-v0", autoreset=False))
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    with pytest.raises(ImportError, match=r"sekai\[sb3\]"):
        to_sb3(sekai.make_vec("Trading-v0"))


@pytest.mark.parametrize("bridge", ["to_sb3", "to_gymnasium"])
def test_its_logger_reads_our_episode_statistics(bridge):
    from stable_baselines3 import A2C

    if bridge == "to_sb3":
        recorded = sekai.VecRecordEpisodeStatistics(sekai.make_vec("Trading-v0", 2, episode_length=4))
    else:
        recorded = sekai.RecordEpisodeStatistics(sekai.make("Trading-v0", episode_length=4))
    model = A2C("MlpPolicy", getattr(sekai.compat, bridge)(recorded), n_steps=4, device="cpu").learn(16)
    assert [one["r"] for one in model.ep_info_buffer] == pytest.approx(list(recorded.return_queue), abs=1e-6)
    assert [one["l"] for one in model.ep_info_buffer] == [4] * 4


def test_a_markets_own_arrays_equal_the_copies_made_under_a_wrapper_and_stay_as_they_are():
    def results(wrap):
        env = sekai.compat.to_sb3(
            wrap(sekai.make_vec("Market-v0", 3, episode_length=3, lookback=2, max_assets=3))
        )
        env.seed(0)
        env.reset()
        steps = [env.step(np.ones((3, 4))) for _ in range(7)]
        assert all(type(step[3]) is list and type(step[3][0]) is dict for step in steps)
        return steps

    assert data_equivalence(results(lambda vec: vec), results(sekai.vector.VecWrapper), exact=True)
