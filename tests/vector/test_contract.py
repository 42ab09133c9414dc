"""What every vector env promises, on the native, sync and proc ones alike."""

import numpy as np
import pytest

import sekai
from sekai import Box, Discrete, InvalidAction, ResetRequired, VecEnvClosed


def start_of(options):
    if set(options or {}) - {"start"}:
        raise ValueError(f"unknown options {options}")
    return (options or {}).get("start", 0)


class Walk(sekai.Env):
    """Walks to 3. It hands out the same buffers every time, as a careless env would."""

    observation_space, action_space = Box(0, np.inf, (1,)), Discrete(4)

    def __init__(self):
        self.position, self.mask, self.goal = np.zeros(1), np.ones(4, np.int8), 3
        self.info = {"position": self.position}

    def reset(self, *, seed=None, options=None):
        self.position[:] = start_of(options)
        return sekai.ResetResult(self.position, self.info)

    def step(self, action):
        self.position += action
        return sekai.StepResult(self.position, int(action), self.position[0] >= self.goal, False, self.info)

    def action_mask(self):
        self.mask[:] = np.arange(4) >= self.position
        return self.mask

    def distance(self, scale):
        return scale * (self.goal - self.position[0])


class Walks(sekai.NativeVecEnv):
    def __init__(self, num_envs, **kwargs):
        super().__init__(num_envs, Walk.observation_space, Walk.action_space, **kwargs)
        self.position, self.goal = np.zeros((num_envs, 1)), np.full(num_envs, 3)

    def _reset_envs(self, indices, options):
        self.position[indices, 0] = list(map(start_of, options))

    def _step(self, actions):
        self.position[:, 0] += actions
        ended = self.position[:, 0] >= self.goal
        return actions, ended, np.zeros_like(ended), {"position": self.position}

    def _observe(self):
        return self.position

    def _reset_infos(self, indices):
        return {"position": self.position[indices]}

    def action_mask(self):
        return (np.arange(4) >= self.position).astype(np.int8)

    def distance(self, scale):
        return scale * (self.goal - self.position[:, 0])


@pytest.fixture(params=["native", "sync", "proc"])
def make(request):
    sekai.register("Walk-v0", Walk, vector_entry_point=Walks)
    made = []

    def make(**kwargs):
        options = {"num_workers": 2} if request.param == "proc" else None
        made.append(
            sekai.make_vec("Walk-v0", 3, vectorization_mode=request.param, vector_kwargs=options, **kwargs)
        )
        return made[-1]

    yield make
    sekai.deregister("Walk-v0")
    for vec in made:
        vec.close()


def test_finished_rows_restart_and_nothing_returned_changes(make):
    vec = make()
    first = vec.reset(options=[None, {"start": 1}, None])
    result = vec.step([1, 3, 3])
    vec.step([1, 1, 1])
    vec.reset()
    assert first.observations.tolist() == [[0], [1], [0]]
    assert first.infos[1]["position"] == [1]
    assert result.observations.tolist() == [[1], [0], [0]]
    assert (result.rewards.tolist(), result.rewards.dtype) == ([1, 3, 3], np.float64)
    assert (result.dones.tolist(), result.terminated.dtype) == ([False, True, True], bool)
    assert result.infos[0] == {"position": [1]}
    ending = {"final_observation": [4], "final_info": {"position": [4]}, "reset_info": {"position": [0]}}
    assert result.infos[1] == {"position": [4], **ending}


def test_finished_rows_freeze_without_autoreset(make):
    vec = make(autoreset=False, max_episode_steps=2)
    vec.reset()
    first = vec.step([3, 0, 0])
    assert first.infos[0] == {"position": [3]}
    first.observations[:] = 9
    assert vec.step([1, 1, 3]).rewards.tolist() == [0, 1, 3]
    last = vec.step([1, 1, 1])
    assert (last.observations.tolist(), last.rewards.tolist()) == ([[3], [1], [3]], [0, 0, 0])
    assert (last.terminated.tolist(), last.truncated.tolist()) == ([1, 0, 1], [0, 1, 0])
    assert last.infos == [{}, {}, {}]
    vec.reset()
    assert not vec.step([1, 1, 1]).dones.any()


def test_bad_input_changes_nothing(make):
    vec = make()
    with pytest.raises(ResetRequired):
        vec.step([0, 0, 0])
    vec.reset()
    vec.step([1, 1, 1])
    for error, words, call in [
        (InvalidAction, "sub-env 2", lambda: vec.step([1, 1, 4])),
        (InvalidAction, "shape", lambda: vec.step([1, 1])),
        (ValueError, "seed", lambda: vec.reset(seed=[1, 2])),
        (ValueError, "options", lambda: vec.reset(options=[None])),
        (ValueError, "typo", lambda: vec.reset(options={"typo": 1})),
        (AttributeError, "nothing", lambda: vec.call("nothing")),
        (AttributeError, "nothing", lambda: vec.get_attr("nothing")),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert vec.step([1, 0, 1]).observations.tolist() == [[2], [1], [2]]
    vec.close()
    for call in (vec.reset, lambda: vec.step([0, 0, 0]), lambda: vec.call("goal")):
        with pytest.raises(VecEnvClosed):
            call()


def test_attributes(make):
    vec = make(max_episode_steps=5)
    vec.reset()
    vec.set_attr("goal", [4, 5, 6])
    assert vec.call("distance", scale=2) == [8, 10, 12]
    vec.set_attr("goal", 7)
    assert vec.get_attr("goal") == vec.call("goal") == [7, 7, 7]
    assert (vec.has_attr("goal"), vec.has_attr("nothing")) == (True, False)
    assert vec.spec.id == "Walk-v0"


def test_final_masks_are_those_before_the_restart(make):
    vec = make()
    vec._keeps_final_masks = True
    vec.reset()
    vec.step([1, 3, 0])
    assert {index: mask.tolist() for index, mask in vec._final_masks.items()} == {1: [0, 0, 0, 1]}
    assert vec.call("action_mask")[1].tolist() == [1, 1, 1, 1]
    vec.step([0, 0, 0])
    assert vec._final_masks == {}


class Twice(sekai.VecObservationWrapper):
    def __init__(self, venv):
        super().__init__(venv)
        self.observation_space, self.factor = Box(0, np.inf, (2,)), 10

    def observation(self, obs):
        return np.concatenate([obs, self.factor * obs], axis=1)


class Eager(sekai.VecActionWrapper):
    def action(self, actions):
        return np.add(actions, 1)


class Negated(sekai.VecRewardWrapper):
    def reward(self, rewards):
        return -rewards


def test_wrappers(make):
    inner = make()
    vec = Negated(Eager(Twice(inner)))
    assert (vec.unwrapped, vec.num_envs, vec.autoreset, vec.spec) == (inner, 3, True, inner.spec)
    assert vec.batch_observation_space.shape == vec.reset().observations.shape == (3, 2)
    assert vec.batch_action_space is inner.batch_action_space
    vec.set_attr("factor", 100)
    vec.set_attr("goal", [9, 3, 9])
    assert (vec.get_attr("factor"), inner.has_attr("factor")) == ([100] * 3, False)
    assert vec.call("distance", 1) == [9, 3, 9]
    result = vec.step([0, 2, 2])
    assert result.observations.tolist() == [[1, 100], [0, 0], [3, 300]]
    assert result.rewards.tolist() == [-1, -3, -3]
    assert result.infos[1]["final_observation"].tolist() == [3, 300]
    vec.close()
    assert vec.closed and inner.closed


def test_a_vector_wrapper_refuses_a_single_env():
    with pytest.raises(TypeError, match="vector env"):
        Negated(Walk())


@pytest.mark.parametrize("mode", ["sync", "proc"])
def test_a_history_with_fixed_starts_gives_the_native_results(mode):
    rng = np.random.default_rng(0)
    market = {"prices": np.exp(rng.normal(0, 0.01, (40, 2)).cumsum(0)), "lookback": 3, "episode_length": 3}
    native = sekai.make_vec("Portfolio-v0", 2, sampler=5, **market)
    options = [{"start": 4}, {"start": 20}]
    with sekai.make_vec("Portfolio-v0", 2, vectorization_mode=mode, sampler=5, **market) as vec:
        pairs = [(vec.reset(options=options), native.reset(options=options))]
        for actions in rng.random((7, *native.batch_action_space.shape)):
            pairs.append((vec.step(actions), native.step(actions)))
    assert sum(ours.dones.sum() for ours, _ in pairs) == 4
    for ours, theirs in pairs:
        assert_close((*ours[:-1], ours.infos), (*theirs[:-1], list(theirs.infos)))


def assert_close(ours, theirs):
    if isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        assert_close(list(ours.values()), [theirs[key] for key in ours])
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair)
    else:
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12, strict=True)
