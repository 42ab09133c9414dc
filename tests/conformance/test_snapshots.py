"""A snapshot continues identically, or is refused without harm."""

import io

import pytest
import torch

import sekai
from tests.conformance.cases import CASES, N, cases_where, every_case, every_market
from tests.conformance.helpers import (
    arrays,
    assert_same,
    assert_same_future,
    leaves,
    play,
    random_actions,
    rows_mask,
    under_way,
)


def saved(snapshot):
    file = io.BytesIO()
    torch.save(snapshot, file)
    return file.getvalue()


@every_case
@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("staggered", [False, True])
def test_a_saved_snapshot_continues_identically_in_a_new_env(case, autoreset, staggered):
    env, restored = under_way(case, autoreset=autoreset), case.tensor(autoreset=autoreset)
    if staggered:
        env.reset(mask=rows_mask(env, 1, 2))
        play(env, random_actions(env, 3))
    env.sample_action()
    restored.load_state_dict(torch.load(io.BytesIO(saved(env.state_dict())), weights_only=True))
    assert_same(restored.observe(), env.observe())
    assert_same(restored.sample_action(), env.sample_action())
    assert_same_future(restored, env)
    assert_same(restored.reset(), env.reset())


@every_market
def test_a_snapshot_can_rewind_an_env_again_and_again(case):
    env = under_way(case)
    snapshot, actions = env.state_dict(), random_actions(env)
    tensors, expected = arrays(snapshot["tensors"]), play(env, actions)
    for _ in range(2):
        env.load_state_dict(snapshot)
        assert_same(play(env, actions), expected)
    assert_same(snapshot["tensors"], tensors)


@every_market
def test_a_snapshot_shares_no_memory_with_an_env(case):
    source, target = under_way(case), case.tensor()
    snapshot = source.state_dict()
    target.load_state_dict(snapshot)
    for leaf in leaves(snapshot).values():
        if isinstance(leaf, torch.Tensor):
            leaf.fill_(1)
    assert_same_future(source, under_way(case))
    assert_same_future(target, under_way(case))


@cases_where(lambda case: "prices" in case.variant.kwargs)
def test_a_snapshot_holds_no_history_but_knows_its_own(case):
    prices = case.variant.kwargs["prices"]
    short, long = under_way(case), under_way(case, prices=prices.repeat(100, axis=0))
    assert len(saved(long.state_dict())) < len(saved(short.state_dict())) + 200
    revised = prices.copy()
    revised[-1] *= 1.01
    with pytest.raises(ValueError, match="prices|data"):
        case.tensor(prices=revised).load_state_dict(short.state_dict())


@every_market
def test_a_snapshot_needs_a_reset(case):
    with pytest.raises(sekai.ResetRequired):
        case.tensor().state_dict()


@every_market
def test_a_refused_snapshot_leaves_the_env_alone(case):
    def snapshot_of(case, **kwargs):
        other = case.tensor(**kwargs)
        other.reset(seed=1)
        return other.state_dict()

    name, value = case.market.change
    good = snapshot_of(case)
    *intact, (last, tensor) = good["tensors"].items()
    refused = [
        (snapshot_of(case, **{name: value}), name),
        (snapshot_of(case, num_envs=N + 1), "num_envs"),
        (snapshot_of(case, dtype=torch.float64), "dtype"),
        (snapshot_of(next(other for other in CASES if other.id != case.id)), "market"),
        (good | {"format": 999}, "format"),
        (good | {"tensors": dict(intact)}, last),
        (good | {"tensors": dict(intact) | {last: tensor[:1]}}, last),
        *[({key: part for key, part in good.items() if key != lost}, lost) for lost in good],
        (None, "snapshot"),
    ]
    env = under_way(case)
    for snapshot, words in refused:
        with pytest.raises(ValueError, match=words):
            env.load_state_dict(snapshot)
    assert_same_future(env, under_way(case))


def test_a_parameter_that_a_snapshot_lacks_is_taken_as_its_default():
    env = sekai.make_tensor("OptimalExecution-v0", N)
    env.reset(seed=0)
    snapshot, twin = env.state_dict(), sekai.make_tensor("OptimalExecution-v0", N)
    del snapshot["parameters"]["fixed_cost"]
    twin.load_state_dict(snapshot)
    assert_same_future(twin, env)
    with pytest.raises(ValueError, match="fixed_cost"):
        sekai.make_tensor("OptimalExecution-v0", N, fixed_cost=0.5).load_state_dict(snapshot)
