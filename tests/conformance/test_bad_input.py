"""Bad input gets the same error on every front, and leaves the env as it was."""

import numpy as np
import pytest
from gymnasium import spaces as gym

import sekai
from tests.conformance.cases import N, cases_where, every_case, every_front, every_market, is_first
from tests.conformance.helpers import assert_same_future, random_actions, under_way


def bad_actions(space, good):
    """(action, words of the error) for each way to spoil the valid action `good`."""

    def ending_in(value):
        action = good.copy()
        action.flat[-1] = value
        return action

    yield good[None], "shape"
    yield np.stack([good, good], -1), "shape"
    yield None, "expected"
    yield "buy", "expected"
    if isinstance(space, gym.Box):
        yield from ((ending_in(value), "not finite") for value in (np.nan, np.inf, -np.inf))
        yield good.astype(complex), "finite numbers"
    else:
        yield from ((ending_in(value), "out of range") for value in (-1, 1000))
        yield good + 0.5, "integer"


@every_market
@every_front
def test_a_step_needs_a_reset(case, front):
    env = getattr(case, front)()
    with pytest.raises(sekai.ResetRequired, match="reset"):
        env.step(random_actions(env)[0])


@every_market
@every_front
def test_bad_actions(case, front):
    env = under_way(case, front)
    for action, words in bad_actions(env.action_space, np.asarray(random_actions(env)[0])):
        with pytest.raises(sekai.InvalidAction, match=words):
            env.step(action)
    assert_same_future(env, under_way(case, front))


@every_market
@pytest.mark.parametrize("front", ["vec", "tensor"])
def test_the_error_names_the_env_with_the_bad_action(case, front):
    env = under_way(case, front)
    action = random_actions(env)[0]
    action[4] = np.nan if isinstance(env.action_space, gym.Box) else -1
    with pytest.raises(sekai.InvalidAction, match="sub-env 4"):
        env.step(action)


@every_market
@every_front
def test_bad_seeds(case, front):
    env = under_way(case, front)
    for seed in (-1, 1.5, "7", True, [1, 2], [0] * (N - 1) + [-1]):
        with pytest.raises(ValueError, match="seed"):
            env.reset(seed=seed)
    assert_same_future(env, under_way(case, front))


@every_case
@every_front
def test_bad_options(case, front):
    env = under_way(case, front)
    starts = [({"start": start}, "start") for start in (0, 10**6, 11.5)]
    for options, words in [({"strat": 11}, "strat"), (7, "options"), ([{}, {}], "options"), *starts]:
        with pytest.raises(ValueError, match=words):
            env.reset(seed=1, options=options)
    assert_same_future(env, under_way(case, front))


@every_market
def test_bad_parameters_get_one_message_on_every_front(case):
    for name, values in case.market.bad.items():
        for value in values:
            messages = set()
            for make in (case.single, case.vec, case.tensor):
                with pytest.raises(ValueError, match=name) as error:
                    make(**{name: value})
                messages.add(str(error.value))
            assert len(messages) == 1


@every_market
@every_front
def test_an_unknown_parameter_is_named(case, front):
    with pytest.raises(TypeError, match="colour"):
        getattr(case, front)(colour="red")


@every_market
@every_front
def test_setting_a_bad_value(case, front):
    env, name = under_way(case, front), case.market.change[0]
    for value in case.market.bad[name]:
        with pytest.raises(ValueError, match=name):
            env.set_attr(name, value)
    assert_same_future(env, under_way(case, front))


@cases_where(lambda case: is_first(case) and case.market.read_only)
@every_front
def test_parameters_that_size_the_state_are_read_only(case, front):
    env = under_way(case, front)
    for name in case.market.read_only:
        with pytest.raises(AttributeError, match=name):
            env.set_attr(name, 2)
        with pytest.raises(AttributeError, match=name):
            setattr(env, name, 2)
    assert_same_future(env, under_way(case, front))


@every_market
@pytest.mark.parametrize("front", ["vec", "tensor"])
def test_bad_batch_sizes(case, front):
    for num_envs in (0, -1, 2.5, 10**12):
        with pytest.raises(ValueError, match="num_envs"):
            getattr(case, front)(num_envs)
