"""Wrappers have the same names, arguments and attributes on every front."""

import inspect

import numpy as np
import pytest
import torch

import sekai
from sekai import tensor
from tests.conformance.test_accelerator import as_on_accelerator
from tests.wrappers.fakes import numbers

SINGLE = [name for name in sekai.wrappers.__all__ if not name.startswith(("Vec", "EpisodeStats"))]


def wrapped(front, name, *args):
    if front == "single":
        return getattr(sekai, name)(sekai.make("MarketMaking-v0"), *args)
    if front == "vec":
        return getattr(sekai, f"Vec{name}")(sekai.make_vec("MarketMaking-v0", 2), *args)
    return getattr(tensor, name)(sekai.make_tensor("MarketMaking-v0", 2), *args)


def arguments(cls):
    return [(one.name, one.kind, one.default) for one in inspect.signature(cls).parameters.values()][1:]


@pytest.mark.parametrize("name", SINGLE)
def test_every_form_takes_the_same_arguments(name):
    if name != "TimeLimit":  # an argument of make_vec
        assert arguments(getattr(sekai, f"Vec{name}")) == arguments(getattr(sekai, name))
    if name != "PadSequenceObservation":  # a tensor is never ragged
        assert arguments(getattr(tensor, name)) == arguments(getattr(sekai, name))


@pytest.mark.parametrize("front", ["single", "vec", "tensor"])
@pytest.mark.parametrize(
    ("name", "args", "setting", "value"),
    [
        ("FrameStackObservation", [3], "num_stack", 3),
        ("TimeAwareObservation", [5], "dict_key", "time"),
        ("ActionMaskObservation", [], "key", "action_mask"),
        ("NormalizeReward", [0.5], "gamma", 0.5),
    ],
)
def test_a_fixed_setting_can_be_read_but_not_set(front, name, args, setting, value):
    env = wrapped(front, name, *args)
    with pytest.raises(AttributeError, match=f"{setting} is read-only"):
        env.set_attr(setting, value * 2)
    assert env.get_attr(setting) == ([value] * 2 if front == "vec" else value)


@pytest.mark.parametrize(
    "make",
    [
        lambda **limit: sekai.make("Trading-v0", **limit),
        lambda **limit: sekai.make_vec("Trading-v0", 2, **limit),
        lambda **limit: sekai.make_vec("Trading-v0", 2, vectorization_mode="sync", **limit),
        lambda **limit: tensor.FlattenObservation(sekai.make_tensor("Trading-v0", 2, **limit)),
        lambda **limit: tensor.from_numpy(lambda: sekai.make("Trading-v0", **limit), 2),
    ],
)
def test_a_new_time_limit_is_checked_and_applies_at_once(make):
    env = make(max_episode_steps=9)

    def truncates():
        result = env.step([1, 1] if hasattr(env, "num_envs") else 1)
        return np.asarray(result.truncated if isinstance(result, tuple) else result["truncated"]).all()

    env.reset(seed=0)
    assert not truncates()
    env.set_attr("max_episode_steps", 3)
    with pytest.raises(ValueError, match="max_episode_steps"):
        env.set_attr("max_episode_steps", 2.5)
    assert [truncates(), truncates()] == [False, True]
    if hasattr(env, "num_envs"):
        assert [truncates() for _ in range(3)] == [False, False, True]


def test_tensor_actions_are_clipped_and_rescaled():
    # These envs pay their action, which lies in [-1, 3].
    clipped = tensor.ClipAction(tensor.from_numpy(lambda: numbers(0), 3))
    rescaled = tensor.RescaleAction(tensor.from_numpy(lambda: numbers(0), 3), 0, 10)
    for env, paid in ((clipped, [-1, 2.5, 3]), (rescaled, [-1, 0, 3])):
        env.reset()
        assert env.step(torch.tensor([[-5], [2.5], [20]]))["reward"].tolist() == pytest.approx(paid, abs=1e-6)
    assert rescaled.reverse_action(torch.ones(3, 1)).tolist() == [[5]] * 3


def test_an_invalid_rescaled_action_is_replaced_by_a_harmless_one():
    env = tensor.RescaleAction(as_on_accelerator(sekai.make_tensor("OptimalExecution-v0", 2)), -1, 1)
    env = tensor.FlattenObservation(env)
    env.reset(seed=0)
    sold = env.step(torch.tensor([[torch.nan], [0.0]]))["info", "shares_sold"]
    assert sold[0] == 0 < sold[1]


def test_a_snapshot_knows_the_range_of_rescaled_actions():
    env = wrapped("tensor", "RescaleAction", -1, 1)
    env.reset(seed=0)
    wrapped("tensor", "RescaleAction", -1, 1).load_state_dict(env.state_dict())
    with pytest.raises(ValueError, match="wrappers"):
        wrapped("tensor", "RescaleAction", 0, 1).load_state_dict(env.state_dict())


@pytest.mark.parametrize("front", ["single", "vec", "tensor"])
@pytest.mark.parametrize("bounds", [(np.nan, 1), (1, 0), ([0, 0, 0], 1), (0, np.inf)])
def test_a_bad_range_is_named(front, bounds):
    with pytest.raises(ValueError, match="min_action"):
        wrapped(front, "RescaleAction", *bounds)


def test_attributes_reach_lifted_envs():
    env = tensor.FlattenObservation(tensor.from_numpy(lambda: numbers(0), 2))
    env.set_attr("length", 1)
    env.reset()
    assert env.get_attr("length") == 1 and env.step(torch.ones(2, 1))["terminated"].all()


def test_a_value_that_one_lifted_env_refuses_reaches_none():
    makers = [lambda size=size: sekai.make("MarketMaking-v0", order_size=size) for size in (1, 5)]
    env = tensor.from_numpy(makers)
    with pytest.raises(ValueError, match="order_size"):
        env.set_attr("max_inventory", 3)
    assert [one.max_inventory for one in env.envs] == [50, 50]
