import types

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

import sekai
from sekai import finance
from sekai.compat import to_gymnasium
from sekai.vector._infos import LazyInfos
from sekai.vector._wrapper import VecObservationWrapper, VecRewardWrapper

N = 4
MODES = [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP]
MARKETS = [spec.id for spec in sekai.all_specs() if str(spec.entry_point).startswith("sekai.")]


def wild_history(**kwargs):
    """Every episode starts on one row, and leverage ruins some before the horizon."""
    prices = 100 * np.exp(np.random.default_rng(7).normal(0, 1.2, (30, 3)).cumsum(0))
    fixed = {"sampler": finance.FixedStart(2), "lookback": 2, "episode_length": 5}
    return {"data": finance.MarketData(prices), "allow_short": True, "max_leverage": 8.0, **fixed, **kwargs}


class Remembering(finance.RewardFunction):
    """Pays the number of steps that it has seen in this episode."""

    def reset(self, mask=None):
        self.seen = 0.0 if mask is None else np.where(mask, 0.0, self.seen)

    def __call__(self, outcome):
        self.seen = self.seen + 1
        return self.seen


class Climb(sekai.NativeVecEnv):
    """Adds up its actions, and ends at 3."""

    def __init__(self):
        super().__init__(N, sekai.Box(0, 9, (1,)), sekai.Discrete(3))
        self.height = np.zeros(N)

    def _reset_envs(self, indices, options):
        self.height[indices] = 0

    def _step(self, actions):
        self.height += actions
        return self.height, self.height >= 3, np.zeros(N, bool), {"height": self.height}

    def _observe(self):
        return self.height[:, None]


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            assert_same(ours[key], theirs[key])
    elif isinstance(theirs, tuple) or getattr(theirs, "dtype", None) == np.dtype(object):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, str | None):
        assert ours == theirs
    else:
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-9, strict=True)


def assert_plays_alike(ours, theirs, steps=16):
    """Returns which rows finished in each step."""
    assert ours.observation_space == theirs.observation_space and ours.action_space == theirs.action_space
    theirs.action_space.seed(0)
    results, dones = [(ours.reset(seed=0), theirs.reset(seed=0))], []
    for _ in range(steps):
        actions = theirs.action_space.sample()
        results.append((ours.step(actions), theirs.step(actions)))
        dones.append(results[-1][1][2] | results[-1][1][3])
    for pair in results:  # only now, so that a reused buffer shows
        assert_same(*pair)
    ours.close()
    return np.array(dones)


def reference(mode, wrap=lambda env: env, **kwargs):
    makers = [lambda: wrap(gymnasium.make("sekai/Market-v0", **wild_history(**kwargs)))] * N
    return SyncVectorEnv(makers, autoreset_mode=mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "kwargs", [{}, {"flatten_keys": True, "max_episode_steps": 3}], ids=["plain", "limit"]
)
def test_a_native_batch_equals_gymnasiums_own_vector_env(mode, kwargs):
    ours = gymnasium.make_vec("sekai/Market-v0", N, autoreset_mode=mode, **wild_history(**kwargs))
    assert ours.metadata["autoreset_mode"] is mode
    dones = assert_plays_alike(ours, reference(mode, **kwargs))
    assert (dones.any(1) & ~dones.all(1)).sum() > 2


@pytest.mark.parametrize("mode", MODES)
def test_wrapped_batches_equal_it_too(mode):
    def doubled(obs):
        return {**obs, "account": 2 * obs["account"]}

    class Doubled(VecObservationWrapper):
        observation = staticmethod(doubled)

    class Bonus(VecRewardWrapper):
        def reward(self, rewards):
            return rewards + 1

    def wrap(env):
        env = gymnasium.wrappers.TransformObservation(env, doubled, None)
        return gymnasium.wrappers.TransformReward(env, lambda reward: reward + 1)

    vec = Bonus(Doubled(sekai.make_vec("Market-v0", N, **wild_history())))
    assert_plays_alike(to_gymnasium(vec, autoreset_mode=mode), reference(mode, wrap))


@pytest.mark.parametrize(("mode", "kind"), [(MODES[0], "sync"), (MODES[1], "sync"), (MODES[0], "proc")])
@pytest.mark.slow
def test_batches_of_single_envs_equal_it_too(mode, kind):
    workers = {"num_workers": 1} if kind == "proc" else {}
    with sekai.make_vec(
        "Market-v0", N, vectorization_mode=kind, vector_kwargs=workers, **wild_history()
    ) as vec:
        assert_plays_alike(to_gymnasium(vec, autoreset_mode=mode), reference(mode))


@pytest.mark.parametrize("mode", MODES)
def test_wrappers_with_memory_skip_the_paused_step(mode):
    def wrapped(env, prefix):
        for name in ("FlattenObservation", "TimeAwareObservation"):
            env = getattr(sekai.wrappers, prefix + name)(env)
        return getattr(sekai.wrappers, prefix + "FrameStackObservation")(env, 3)

    kwargs = wild_history(max_episode_steps=4)
    ours = to_gymnasium(wrapped(sekai.make_vec("Market-v0", N, **kwargs), "Vec"), autoreset_mode=mode)
    makers = [lambda: to_gymnasium(wrapped(sekai.make("Market-v0", **kwargs), ""))] * N
    assert_plays_alike(ours, SyncVectorEnv(makers, autoreset_mode=mode))


def test_ragged_observations_and_uneven_infos():
    class Growing(sekai.Env):
        observation_space, action_space = (
            sekai.spaces.Sequence(sekai.Box(0, 2), stack=True),
            sekai.Discrete(3),
        )

        def reset(self, *, seed=None, options=None):
            self.rows = np.zeros((0, 1), np.float32)
            return sekai.ResetResult(self.rows, {"note": "new"})

        def step(self, action):
            self.rows = np.append(self.rows, np.float32([[action]]), axis=0)
            info = {"last": {f"took {action}": len(self.rows)}} if action else {}
            return sekai.StepResult(self.rows, 1.0, action == 2, False, info)

    for mode in MODES:
        theirs = SyncVectorEnv([lambda: to_gymnasium(Growing())] * N, autoreset_mode=mode)
        assert assert_plays_alike(
            to_gymnasium(sekai.SyncVecEnv([Growing] * N), autoreset_mode=mode), theirs
        ).any()


def test_a_numpy_reward_does_not_remember_the_paused_step():
    env = to_gymnasium(sekai.make_vec("Trading-v0", 2, episode_length=2, reward=Remembering()))
    env.reset(seed=0)
    assert [env.step([0, 0])[1][0] for _ in range(6)] == [1, 2, 0, 1, 2, 0]


def test_a_users_native_env_pauses():
    env = to_gymnasium(Climb())
    env.reset()
    steps = [env.step(np.array([2, 1, 0, 2])) for _ in range(5)]
    assert [step[0][0, 0] for step in steps] == [step[1][0] for step in steps] == [2, 4, 0, 2, 4]
    assert [step[0][1, 0] for step in steps] == [1, 2, 3, 0, 1]
    assert steps[2][4]["_height"].tolist() == [False, True, True, False]
    assert env.sekai_env.elapsed_steps.tolist() == [0, 1, 5, 0]


def test_a_native_env_that_cannot_pause_says_so():
    class Hidden(Climb):
        state = types.SimpleNamespace()
        height = property(
            lambda self: self.state.height, lambda self, new: setattr(self.state, "height", new)
        )

    env = to_gymnasium(Hidden())
    env.reset()
    for _ in range(2):
        env.step(np.full(N, 2))
    with pytest.raises(ValueError, match="SAME_STEP"):
        env.step(np.full(N, 2))


def test_reset_drops_a_pending_restart():
    env = to_gymnasium(Climb())
    for _ in range(2):
        env.reset(options={"reset_mask": np.ones(N, bool)})
        assert [env.step(np.full(N, 2))[1][0] for _ in range(2)] == [2, 4]


@pytest.mark.parametrize("mode", MODES)
def test_no_dict_is_built_for_a_sub_env(mode, monkeypatch):
    monkeypatch.delattr(LazyInfos, "_build")
    env = gymnasium.make_vec("sekai/Market-v0", N, autoreset_mode=mode, **wild_history())
    env.reset(seed=0)
    assert all(env.step(env.action_space.sample())[4]["_equity"].all() for _ in range(7))


@pytest.mark.parametrize("vectorization_mode", [None, "sync"])
@pytest.mark.parametrize("id", MARKETS)
def test_every_id_runs_under_gymnasiums_vector_wrappers(id, vectorization_mode):
    bridge = gymnasium.make_vec(f"sekai:sekai/{id}", 2, vectorization_mode, max_episode_steps=2)
    assert isinstance(bridge, SyncVectorEnv) == (vectorization_mode == "sync")
    env = wrappers.NormalizeObservation(wrappers.FlattenObservation(wrappers.RecordEpisodeStatistics(bridge)))
    env = wrappers.DictInfoToList(env)
    env.reset(seed=0)
    env.action_space.seed(0)
    steps = [env.step(env.action_space.sample()) for _ in range(5)]
    assert [step[4][0].get("episode", {}).get("l") for step in steps] == [None, 2, None, None, 2]
    assert steps[4][4][1]["episode"]["r"] == pytest.approx(steps[3][1][1] + steps[4][1][1])


def test_one_seed_counts_up_by_sub_env():
    env = gymnasium.make_vec("sekai/Trading-v0", 3)
    assert_same(env.reset(seed=5), env.reset(seed=[5, 6, 7]))


def test_attributes_and_masks():
    env = gymnasium.make_vec("sekai/Market-v0", 3)
    observations, _ = env.reset(seed=0)
    assert env.action_masks().dtype == bool
    assert np.array_equal(env.action_masks()[:, :-1], observations["assets"]["mask"])
    assert np.array_equal(env.call("action_masks"), env.action_masks())
    env.set_attr("max_leverage", (0.5,) * 3)
    assert env.get_attr("max_leverage") == (0.5,) * 3
    assert not hasattr(gymnasium.make_vec("sekai/Trading-v0", 3), "action_masks")
    env.close()
    assert env.sekai_env.closed


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="autoreset_mode"):
        to_gymnasium(Climb(), autoreset_mode=AutoresetMode.DISABLED)
    with pytest.raises(ValueError, match="autoreset=False"):
        to_gymnasium(sekai.make_vec("Trading-v0", 2, autoreset=False))
    with pytest.raises(ValueError, match="partial reset"):
        to_gymnasium(Climb()).reset(options={"reset_mask": np.arange(N) == 0})


@pytest.mark.parametrize("mode", [None, "rgb_array"])
def test_sub_envs_render_as_those_of_gymnasium_do(mode):
    env = sekai.compat.to_gymnasium(sekai.make_vec("Trading-v0", 2), render_mode=mode)
    env.reset(seed=0)
    assert env.get_attr("render_mode") == env.call("render_mode") == (mode, mode)
    assert [None if frame is None else frame.shape[-1] for frame in env.call("render")] == [mode and 3] * 2


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_markets_own_arrays_equal_the_copies_made_under_a_wrapper_and_stay_as_they_are(mode):
    def results(wrap):
        vec = wrap(sekai.make_vec("Market-v0", 3, episode_length=3, lookback=2, max_assets=3))
        envs = sekai.compat.to_gymnasium(vec, autoreset_mode=mode, flatten_keys=True)
        envs.reset(seed=0)
        steps = [envs.step(np.ones((3, 4))) for _ in range(9)]
        assert all(step[0] in envs.observation_space for step in steps)
        return steps

    assert data_equivalence(results(lambda vec: vec), results(sekai.vector.VecWrapper), exact=True)
