import numpy as np
import pytest

from sekai.core import (
    ActionWrapper,
    Env,
    EnvSpec,
    ObservationWrapper,
    ResetResult,
    RewardWrapper,
    StepResult,
    Wrapper,
)
from sekai.errors import ResetRequired
from sekai.spaces import Discrete
from sekai.wrappers import TimeLimit


class Walk(Env):
    observation_space, action_space = Discrete(100), Discrete(10)
    goal, closed = 50, False

    def reset(self, *, seed=None, options=None):
        self._set_rng(seed)
        self.position = 0
        return ResetResult(0, {})

    def step(self, action):
        self.position += action
        return StepResult(self.position, float(action), self.position >= self.goal, False, {})

    def close(self):
        self.closed = True


def test_the_generator_follows_the_last_seed():
    env = Wrapper(Walk())
    assert 0 <= env.rng.random() < 1
    env.reset(seed=4)
    first = env.rng.random()
    env.reset()
    with pytest.raises(ValueError, match="seed"):
        env.reset(seed=1.5)
    assert [first, env.rng.random()] == np.random.default_rng(4).random(2).tolist()


def test_attributes_are_searched_but_not_forwarded():
    inner = Walk()
    with Wrapper(Wrapper(inner)) as env:
        assert not hasattr(env, "goal")
        env.set_attr("goal", 3)
        env.set_attr("label", "x")
        assert (inner.goal, env.get_attr("goal"), env.label) == (3, 3, "x")
        assert env.has_attr("goal")
        assert not env.env.has_attr("label")
        env.action_space = Discrete(2)
        assert env.env.action_space == Discrete(10)
        assert env.unwrapped is inner
    assert inner.closed
    with pytest.raises(TypeError, match="sekai.Env"):
        Wrapper("Trading-v0")


def test_wrapper_hooks():
    class Shift(ObservationWrapper):
        def observation(self, obs):
            return obs + 10

    class Double(ActionWrapper):
        def action(self, action):
            return 2 * action

    class Negate(RewardWrapper):
        def reward(self, reward):
            return -reward

    env = Shift(Double(Negate(Walk())))
    assert env.reset() == (10, {})
    assert env.step(3) == (16, -6.0, False, False, {})


def test_time_limit():
    env = TimeLimit(Walk(), 2)
    for action, flags in [(1, (False, True)), (25, (True, False))]:
        with pytest.raises(ResetRequired):
            env.step(1)
        assert not env.reset().done
        assert not env.step(action).done
        assert env.step(action)[2:4] == flags


@pytest.mark.parametrize(
    ("id", "parts"), [("lab/My-Env-v12", ("lab", "My-Env", 12)), ("Plain", (None, "Plain", None))]
)
def test_spec_splits_its_id(id, parts):
    spec = EnvSpec(id, Walk)
    assert (spec.namespace, spec.name, spec.version) == parts


def test_spec_refuses_bad_fields():
    with pytest.raises(ValueError, match="id must"):
        EnvSpec("two words", Walk)
    with pytest.raises(ValueError, match="max_episode_steps"):
        EnvSpec("Walk", Walk, max_episode_steps=0)
