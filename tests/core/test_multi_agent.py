import numpy as np
import pytest

import sekai


class Pair(sekai.MultiAgentEnv):
    possible_agents = ["a", "b"]
    observation_spaces = {"a": sekai.Discrete(2), "b": sekai.Discrete(3)}
    action_spaces = {"a": sekai.Discrete(4), "b": sekai.Discrete(5)}
    closed = False

    def reset(self, *, seed=None, options=None):
        self._set_rng(seed)
        self.agents = ["a", "b"]
        return sekai.MAResetResult({"a": 0, "b": 0}, {"a": {}, "b": {}})

    def step(self, actions):
        self.agents = ["b"]
        flags = {"a": True, "b": False}
        return sekai.MAStepResult({"b": 1}, {"a": 1.0, "b": 0.0}, flags, dict.fromkeys(flags, False), {})

    def close(self):
        self.closed = True


def test_a_subclass_needs_no_constructor():
    with Pair() as env:
        assert (env.num_agents, env.max_num_agents) == (0, 2)
        assert env.agents is not Pair().agents
        start = env.reset(seed=3)
        assert (start.all_done, start.any_done, env.num_agents) == (False, False, 2)
        assert env.rng.random() == np.random.default_rng(3).random()
        assert (env.observation_space("b").n, env.action_space("a").n) == (3, 4)
        env.step({"a": 0, "b": 0})
        assert (env.num_agents, env.closed) == (1, False)
    assert env.closed


@pytest.mark.parametrize(
    ("terminated", "truncated", "all_done", "any_done"),
    [
        ({}, {}, False, False),
        ({"a": False, "b": False}, {"a": False, "b": False}, False, False),
        ({"a": False, "b": False}, {"a": np.True_, "b": False}, False, True),
        ({"a": True, "b": False}, {"a": False, "b": True}, True, True),
    ],
)
def test_either_flag_ends_an_agents_episode(terminated, truncated, all_done, any_done):
    result = sekai.MAStepResult({}, {}, terminated, truncated, {})
    assert result.all_done is all_done
    assert result.any_done is any_done
