"""The tensor front's results, resets and memory, for every market."""

import gc

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from tensordict import TensorDict

import sekai
from sekai._engine.kernel import memory
from tests.conformance.cases import HORIZON, N, cases_where, every_case, every_market
from tests.conformance.helpers import (
    arrays,
    assert_same,
    assert_same_future,
    leaves,
    play,
    random_actions,
    rollout,
    rows_mask,
    under_way,
)

FLAGS = ("terminated", "truncated", "done")


def assert_in_space(space, batch, dtype):
    if isinstance(space, gym.Dict):
        assert set(batch.keys()) == set(space.keys())
        for key, part in space.items():
            assert_in_space(part, batch[key], dtype)
        return
    assert batch.shape == (N, *space.shape)
    assert (batch.dtype == dtype) == (space.dtype.kind == "f")
    assert batch.isfinite().all()
    assert all(row in space for row in map(np.asarray, batch.numpy().astype(space.dtype)))


@every_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_results_have_the_declared_keys_shapes_and_dtypes(case, dtype):
    env = case.tensor(dtype=dtype)
    first, *steps = rollout(env)
    assert set(first.keys()) == {"observation", "info"}
    info_layout = {name: (leaf.shape, leaf.dtype) for name, leaf in leaves(first["info"]).items()}
    for td in (first, *steps):
        assert isinstance(td, TensorDict)
        assert td.batch_size == td["info"].batch_size == (N,)
        assert_in_space(env.observation_space, td["observation"], dtype)
        assert {name: (leaf.shape, leaf.dtype) for name, leaf in leaves(td["info"]).items()} == info_layout
        assert all(leaf.dtype == dtype for leaf in leaves(td).values() if leaf.is_floating_point())
    for td in steps:
        assert set(td.keys()) == {"observation", "final_observation", "reward", "info", *FLAGS}
        assert_in_space(env.observation_space, td["final_observation"], dtype)
        assert td["reward"].shape == (N,)
        assert td["reward"].isfinite().all()
        assert all((td[flag].shape, td[flag].dtype) == ((N,), torch.bool) for flag in FLAGS)
        assert torch.equal(td["done"], td["terminated"] | td["truncated"])


@every_market
def test_results_work_as_ordinary_tensordicts(case):
    steps = rollout(case.tensor())[1:]
    stacked = torch.stack(steps, 1)
    assert stacked.batch_size == (N, len(steps))
    assert_same(stacked[:, 2].clone(), steps[2])
    assert_same(steps[0][1:3], arrays(steps[0], slice(1, 3)))


@every_case
def test_float32_follows_float64(case):
    assert_same(rollout(case.tensor()), rollout(case.tensor(dtype=torch.float64)), 1e-4)


@every_case
def test_episodes_end_when_the_table_says(case):
    env, ended_at = case.tensor(), set()
    env.reset(seed=0)
    for action in random_actions(env):
        elapsed = env.elapsed_steps + 1
        td = env.step(action)
        assert torch.equal(env.elapsed_steps, torch.where(td["done"], 0, elapsed))
        assert not (td["truncated"] & (elapsed < HORIZON)).any()
        ended_at.update(elapsed[td["done"]].tolist())
    assert max(ended_at) == HORIZON
    assert (min(ended_at) < HORIZON) == case.variant.ends_early


@every_case
def test_autoreset_is_a_step_and_then_a_masked_reset(case):
    env, manual = case.tensor(), case.tensor(autoreset=False)
    assert_same(env.reset(seed=0), manual.reset(seed=0))
    for action in random_actions(env):
        td, ended = env.step(action), manual.step(action)
        assert_same(td.exclude("observation"), ended.exclude("observation"))
        assert_same(td["final_observation"], ended["observation"])
        assert_same(td["observation"], manual.reset(mask=ended["done"])["observation"])


@every_case
def test_without_autoreset_finished_rows_wait(case):
    env = case.tensor(autoreset=False)
    steps = rollout(env)[1:]
    assert steps[HORIZON - 1]["done"].all()
    for before, after in zip(steps, steps[1:], strict=False):
        waiting = before["done"]
        assert_same(
            after[waiting].select("observation", *FLAGS), before[waiting].select("observation", *FLAGS)
        )
        assert not after["reward"][waiting].any()
    env.reset(mask=rows_mask(env, 2))
    waited = env.elapsed_steps
    td = env.step(random_actions(env)[0])
    assert torch.equal(env.elapsed_steps - waited, rows_mask(env, 2).long())
    assert td["done"][~rows_mask(env, 2)].all()


@every_case
@pytest.mark.parametrize("rows", [(), (3,), (0, 2, 5), range(N)], ids=str)
def test_a_masked_reset_restarts_just_those_rows(case, rows):
    env, untouched, restarted = (under_way(case) for _ in range(3))
    mask, actions = rows_mask(env, *rows), random_actions(env)
    got = [env.reset(mask=mask), *play(env, actions)]
    kept, fresh = (
        [untouched.observe(), *play(untouched, actions)],
        [restarted.reset(), *play(restarted, actions)],
    )
    assert_same(arrays(got, mask.numpy()), arrays(fresh, mask.numpy()), 1e-6)
    assert_same(arrays(got, ~mask.numpy()), arrays(kept, ~mask.numpy()), 1e-6)


@every_market
def test_a_seeded_masked_reset_reseeds_just_those_rows(case):
    env, untouched = under_way(case), under_way(case)
    mask, actions = rows_mask(env, 1, 4), random_actions(env)
    first, steps = env.reset(seed=8, mask=mask), play(env, actions)
    assert_same(
        arrays([first, *steps], mask.numpy()), arrays(rollout(case.tensor(), seed=8), mask.numpy()), 1e-6
    )
    assert_same(arrays(steps, ~mask.numpy()), arrays(play(untouched, actions), ~mask.numpy()), 1e-6)


@every_market
def test_bad_masks(case):
    with pytest.raises(sekai.ResetRequired):
        case.tensor().reset(mask=torch.arange(N) == 0)
    env = under_way(case)
    for mask in (torch.ones(N), torch.arange(N), torch.ones(N + 1, dtype=torch.bool), True, "all"):
        with pytest.raises(ValueError, match="mask"):
            env.reset(seed=1, mask=mask)
    assert_same_future(env, under_way(case))


@every_market
def test_an_action_may_come_in_a_tensordict(case):
    env, actions = case.tensor(), random_actions(case.tensor())
    assert_same(rollout(env, [TensorDict(action=a, batch_size=[N]) for a in actions]), rollout(env, actions))
    with pytest.raises(sekai.InvalidAction, match="'action'"):
        env.step(TensorDict(move=actions[0], batch_size=[N]))


@every_case
def test_info_false_drops_only_the_info(case):
    assert_same(rollout(case.tensor(info=False)), [td.exclude("info") for td in rollout(case.tensor())])


@every_case
def test_sampled_actions_lie_in_the_space_and_obey_the_mask(case):
    env = under_way(case)
    space = env.action_space
    for _ in range(HORIZON + 1):
        mask, action = env.action_mask(), env.sample_action()
        assert mask.dtype == torch.bool
        assert_in_space(space, action, env.dtype)
        if isinstance(space, gym.Box):
            assert not action.reshape(N, -1)[~mask].any()
        else:
            sizes = np.ravel(space.n if isinstance(space, gym.Discrete) else space.nvec)
            assert mask.shape == (N, sizes.sum())
            assert mask.gather(1, action.reshape(N, -1) + torch.tensor(sizes.cumsum() - sizes)).all()
        env.step(action)


@every_market
def test_sampling_follows_the_seed_and_leaves_the_market_alone(case):
    env, twin = under_way(case), under_way(case)
    samples = [env.sample_action() for _ in range(3)]
    assert not torch.equal(samples[0], samples[1])
    assert_same_future(env, twin)
    env.reset(seed=5)
    twin.reset(seed=5)
    assert_same(env.sample_action(), twin.sample_action())


@cases_where(lambda case: isinstance(case.single().action_space, gym.Box))
def test_no_graph_is_kept_by_default(case):
    env = case.tensor()
    results = rollout(env, random_actions(env).requires_grad_())
    assert not any(leaf.requires_grad for leaf in leaves([results, env.observe()]).values())


@cases_where(lambda case: case.market.differentiable)
def test_gradients_match_finite_differences_across_restarts(case):
    env = case.tensor(2, dtype=torch.float64, differentiable=True, info=False)
    actions = random_actions(env, HORIZON + 2).double().requires_grad_()

    def rewards(actions):
        return torch.stack([td["reward"] for td in rollout(env, actions)[1:]])

    assert torch.autograd.grad(rewards(actions).sum(), actions)[0].any()
    assert torch.autograd.gradcheck(rewards, actions, fast_mode=True)


@cases_where(lambda case: case.market.differentiable)
def test_detach_stops_gradients(case):
    env = case.tensor(differentiable=True)
    actions = random_actions(env, 2).requires_grad_()
    second_action_counts = "rebalance_every" not in case.variant.kwargs
    for detach in (False, True):
        rollout(env, actions[:1])
        if detach:
            env.detach()
        (gradient,) = torch.autograd.grad(env.step(actions[1])["reward"].sum(), actions)
        assert gradient[1].any() == second_action_counts
        assert gradient[0].any() != detach


def footprint(env):
    """The number of objects that `env` reaches, and the bytes in its tensors and arrays."""
    seen, pending, size = {}, [env], 0
    while pending:
        item = pending.pop()
        if id(item) in seen or callable(item):
            continue
        seen[id(item)] = item
        if isinstance(item, torch.Tensor):
            size += item.untyped_storage().nbytes()
        elif isinstance(item, np.ndarray):
            size += item.nbytes
        pending += gc.get_referents(item)
    return np.array([len(seen), size])


@every_market
@pytest.mark.parametrize("front", ["vec", "tensor"])
@pytest.mark.slow
def test_memory_is_flat_over_a_thousand_episodes(case, front):
    env = getattr(case, front)(20)
    # A kernel makes the views of a sliding window when it first reaches each place in its two areas, and
    # forgets its states at the end of each area. So both counts are taken at the same point of that round.
    actions = random_actions(env, 2 * memory._SLIDES)
    assert len(actions) >= 50 * HORIZON
    rollout(env, actions[: 2 * HORIZON])
    play(env, actions)
    env.reset()
    objects, size = footprint(env)
    play(env, actions)
    env.reset()
    # Anything kept for each step, or for each batch of episodes, adds 50 objects or more.
    assert footprint(env)[0] < objects + 20
    assert footprint(env)[1] <= size
