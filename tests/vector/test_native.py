import pickle
import sys

import numpy as np
import pytest

from sekai.errors import InvalidAction, ResetRequired, VecEnvClosed
from sekai.spaces import Box, Discrete, MultiDiscrete
from sekai.vector import NativeVecEnv, stack_infos


class Walks(NativeVecEnv):
    """Each row walks to 3. Every hook hands out the same buffer, as a careless subclass would."""

    _shared_results = frozenset({"schedule"})

    def __init__(self, n=3, **kwargs):
        super().__init__(n, Box(0, np.inf, (1,)), Discrete(4), **kwargs)
        self.position, self.goal, self.schedule = np.zeros(n), 3, np.arange(n)

    def _reset_envs(self, indices, options):
        self.rng.random()
        if options[0] == {"fail": True}:
            raise ValueError("fail")
        self.position[indices] = [(option or {}).get("start", 0) for option in options]

    def _step(self, actions):
        self.position += actions
        info = {"position": self.position, "more": {"day": np.datetime64("2020-01-01", "ns") + actions}}
        return self.position, self.position >= self.goal, np.zeros(self.num_envs, bool), info

    def _observe(self):
        return self.position[:, None]

    def _reset_infos(self, indices):
        return {"row": indices}

    def distance(self, scale):
        return scale * (self.goal - self.position)


def started(*args, **kwargs):
    vec = Walks(*args, **kwargs)
    vec.reset(seed=0)
    return vec


def test_finished_rows_restart_in_the_same_step():
    vec = started()
    result = vec.step([1, 3, 3])
    assert vec.elapsed_steps.tolist() == [1, 0, 0]
    vec.step([1, 1, 1])
    assert result.observations.tolist() == [[1], [0], [0]]
    assert result.rewards.tolist() == [1, 3, 3]
    assert result.dones.tolist() == [False, True, True]
    assert list(result.infos[0]) == ["position", "more"]
    info = result.infos[-1]
    assert type(info["position"]) is float
    assert type(info["more"]["day"]) is np.datetime64
    assert info["final_observation"].tolist() == [3]
    assert info["final_info"] == {"position": 3.0, "more": info["more"]}
    assert info["reset_info"] == {"row": 2}


def test_finished_rows_freeze_without_autoreset():
    vec = started(autoreset=False, max_episode_steps=3)
    first = vec.step([3, 0, 0])
    assert list(first.infos[0]) == ["position", "more"]
    first.observations[:] = first.terminated[:] = 0
    second = vec.step([1, 1, 1])
    assert second.observations.tolist() == [[3], [1], [1]]
    assert second.rewards.tolist() == [0, 1, 1]
    assert second.infos[0] == stack_infos(second.infos) == {}
    for _ in range(2):
        last = vec.step([1, 1, 2])
        assert last.observations.tolist() == [[3], [2], [3]]
        assert (last.terminated.tolist(), last.truncated.tolist()) == ([1, 0, 1], [0, 1, 0])
        assert vec.elapsed_steps.tolist() == [1, 3, 3]
    assert last.infos == [{}, {}, {}]
    vec.reset()
    assert not vec.step([1, 1, 1]).dones.any()


def test_seeds_and_options():
    vec = Walks()
    result = vec.reset(seed=5, options=[None, {"start": 2}, None])
    assert result.observations.tolist() == [[0], [2], [0]]
    assert result.infos == [{"row": 0}, {"row": 1}, {"row": 2}]
    assert vec.rng.random() == np.random.default_rng(5).random(2)[1]
    draws = []
    for seeds in ([1, 2, 3], np.array([1, 2, 3]), [1, 2, 4]):
        vec.reset(seed=seeds)
        draws.append(vec.rng.random())
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda vec: vec.reset(seed=[1, 2]), ValueError),
        (lambda vec: vec.reset(seed=[1, 2, -3]), ValueError),
        (lambda vec: vec.reset(seed=1, options=[None]), ValueError),
        (lambda vec: vec.reset(seed=1, options={"fail": True}), ValueError),
        (lambda vec: vec.reset(options={"fail": True}), ValueError),
        (lambda vec: vec.step([1, 1, 9]), InvalidAction),
    ],
)
def test_a_refused_call_changes_nothing(call, error):
    vec = started()
    vec.step([1, 1, 1])
    before = pickle.dumps(vec)
    with pytest.raises(error):
        call(vec)
    assert pickle.dumps(vec) == before


def test_life_cycle():
    with Walks() as vec:
        assert vec.batch_action_space == MultiDiscrete([4, 4, 4])
        with pytest.raises(ResetRequired):
            vec.step([0, 0, 0])
    with pytest.raises(VecEnvClosed):
        vec.reset()


def test_attributes():
    vec = started()
    vec.set_attr("position", [0, 1, 2])
    assert vec.call("distance", scale=2) == [6, 4, 2]
    vec.set_attr("position", 1.5)
    assert vec.get_attr("position") == [1.5] * 3
    vec.set_attr("goal", [5, 5, 5])
    with pytest.raises(ValueError, match="goal"):
        vec.set_attr("goal", [5, 6, 7])
    with pytest.raises(ValueError, match="position"):
        vec.set_attr("position", np.zeros(3))
    assert vec.call("goal") == [5, 5, 5]
    assert [row.tolist() for row in vec.call("schedule")] == [[0, 1, 2]] * 3
    assert (vec.has_attr("goal"), vec.has_attr("nothing")) == (True, False)


@pytest.mark.parametrize("actions", [[1, 1, 1], [1, 3, 1], [3, 3, 3]])
@pytest.mark.parametrize("edit", [{}, {"position": -1.0}, {"position": "text"}, {"extra": 1}, {"more": {}}])
def test_stacking_agrees_with_a_plain_list(actions, edit):
    infos = started().step(actions).infos
    if edit:
        infos[1].update(edit)
        assert edit.items() <= infos[1].items()
    np.testing.assert_equal(stack_infos(infos), stack_infos(list(infos)))


def test_stacking_plain_dicts():
    stacked = stack_infos([{"a": 1, "b": [1], "c": 0}, {"a": 2, "b": [1, 2]}])
    assert {key: value.tolist() for key, value in stacked.items()} == {"a": [1, 2], "b": [[1], [1, 2]]}


def test_a_step_makes_no_call_per_sub_env():
    class Quiet(Walks):
        def _reset_envs(self, indices, options):
            self.position[indices] = 0

    def calls(n):
        vec, events = Quiet(n), []
        vec.reset()
        sys.setprofile(lambda *_: events.append(None))
        try:
            stack_infos(vec.step(np.full(n, 3)).infos)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(5_000) < 2 * calls(2)


def test_a_copy_of_the_infos_is_a_list_of_the_same_dicts():
    infos = Walks().reset().infos
    copied = infos.copy()
    assert copied.pop() is infos[2] and len(infos) == 3
