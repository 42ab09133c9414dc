"""The tensor front's own arguments, options and sampling."""

import pytest
import torch
from pytest import approx

import sekai
from tests.conformance.cases import history
from tests.conformance.helpers import assert_same, random_actions, rollout


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "abacus"),
        ("dtype", torch.float16),
        ("dtype", "float32"),
        ("compile", "yes"),
        ("info", None),
        ("autoreset", "False"),
        ("differentiable", "no"),
        ("env_offset", -1),
    ],
    ids=str,
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(ValueError, match=name):
        sekai.make_tensor("MarketMaking-v0", 2, **{name: value})


def test_defaults():
    env = sekai.make_tensor("MarketMaking-v0", 3)
    assert (env.num_envs, env.device.type, env.dtype, env.autoreset) == (3, "cpu", torch.float32, True)


@pytest.mark.parametrize(
    "options",
    [{"start": [5, 9, 7]}, {"start": torch.tensor([5, 9, 7])}, [{"start": 5}, {"start": 9}, {"start": 7}]],
    ids=["list", "tensor", "dicts"],
)
def test_each_env_can_have_its_own_start(options):
    env = sekai.make_tensor("Portfolio-v0", 3, prices=history(2), lookback=2, episode_length=3, sampler=0)
    assert env.reset(options=options)["info", "timestamp"].tolist() == [5, 9, 7]
    assert env.reset()["info", "timestamp"].tolist() == [2, 2, 2]
    mask = torch.tensor([False, False, True])
    assert env.reset(options=options, mask=mask)["info", "timestamp"].tolist() == [2, 2, 7]


def test_actions_may_be_arrays_lists_or_another_precision():
    env = sekai.make_tensor("MarketMaking-v0", 3)
    actions = random_actions(env, 2)
    for converted in (actions.numpy(), actions.tolist(), actions.double()):
        assert_same(rollout(env, converted), rollout(env, actions))


@pytest.mark.parametrize("id", ["Portfolio-v0", "MarketMaking-v0", "OptimalExecution-v0"])
@pytest.mark.parametrize("huge", [torch.tensor(3e38), torch.tensor(1e300, dtype=torch.float64)], ids=str)
def test_a_huge_action_is_mapped_to_the_bound(id, huge):
    env = sekai.make_tensor(id, 3)
    bound = torch.tensor(env.action_space.high).expand(3, -1)
    assert_same(rollout(env, [huge.expand(bound.shape)]), rollout(env, [bound]), 1e-6)


def test_sampled_actions_are_uniform():
    trading = sekai.make_tensor("Trading-v0", 30_000, lookback=1)
    trading.reset(seed=0)
    assert (trading.sample_action().bincount() / 30_000).tolist() == approx([1 / 3] * 3, abs=0.012)
    dealer = sekai.make_tensor("MarketMaking-v0", 30_000)
    dealer.reset(seed=0)
    quotes = dealer.sample_action()
    assert quotes.mean(0).tolist() == approx([2.5, 2.5], abs=0.04)
    assert quotes.T.cov().flatten().tolist() == approx([25 / 12, 0, 0, 25 / 12], abs=0.05)
