"""What holds for every market on all three fronts."""

import copy
import pickle

import numpy as np
import pytest
import torch

import sekai
from tests.conformance import how_to
from tests.conformance.cases import HORIZON, MARKETS, N, cases_where, every_case, every_front, every_market
from tests.conformance.helpers import (
    arrays,
    assert_same,
    assert_same_future,
    differ,
    leaves,
    play,
    random_actions,
    rollout,
    under_way,
)


def test_every_registered_market_is_in_the_table():
    built_in = {spec.id for spec in sekai.all_specs() if str(spec.entry_point).startswith("sekai.")}
    assert built_in | {how_to.ID} == set(MARKETS)


@every_case
def test_single_results_have_the_declared_types(case):
    env = case.single()
    results = rollout(env)
    for result in results:
        assert result.observation in env.observation_space
        assert result.info.keys() == results[0].info.keys()
        if isinstance(result, sekai.StepResult):
            assert [type(value) for value in result[1:4]] == [float, bool, bool]
            assert np.isfinite(result.reward)


@every_case
def test_single_episode_ends_by_the_horizon_and_then_needs_a_reset(case):
    env = case.single()
    env.reset(seed=0)
    for elapsed, action in enumerate(random_actions(env, HORIZON), start=1):
        result = env.step(action)
        assert env.elapsed_steps == elapsed
        if result.done:
            break
    assert result.terminated != result.truncated
    assert case.variant.ends_early or elapsed == HORIZON
    with pytest.raises(sekai.ResetRequired):
        env.step(action)


@every_case
def test_vec_results_have_the_declared_types(case):
    env = case.vec()
    first, *steps = rollout(env)
    assert first.observations in env.batch_observation_space
    for step in steps:
        assert step.observations in env.batch_observation_space
        assert [(x.dtype, x.shape) for x in step[1:4]] == [(np.float64, (N,)), (bool, (N,)), (bool, (N,))]
        for info, done in zip(step.infos, step.dones, strict=True):
            assert ("final_observation" in info) == done
            assert not done or info["final_observation"] in env.observation_space


@every_case
def test_fronts_have_the_same_spaces_and_info_keys(case):
    single, vec, tensor = case.single(), case.vec(), case.tensor()
    assert single.observation_space == vec.observation_space == tensor.observation_space
    assert single.action_space == vec.action_space == tensor.action_space
    assert single.spec.id == vec.spec.id == tensor.spec.id == case.id
    keys = set(single.reset(seed=0).info) - case.market.single_only_info
    assert keys == set(vec.reset(seed=0).infos[0]) == set(tensor.reset(seed=0)["info"].keys())


@every_case
@pytest.mark.parametrize("seed", [3, list(range(N))], ids=["one seed", "a seed each"])
def test_vec_equals_tensor_in_float64(case, seed):
    (vec_first, *vec_steps) = rollout(case.vec(), seed=seed)
    (first, *steps) = rollout(case.tensor(dtype=torch.float64), seed=seed)
    assert_same(vec_first.observations, first["observation"], 1e-12)
    assert_same(sekai.stack_infos(vec_first.infos), first["info"], 1e-12)
    for got, td in zip(vec_steps, steps, strict=True):
        assert_same(got[:4], [td[key] for key in ("observation", "reward", "terminated", "truncated")], 1e-12)
        infos = sekai.stack_infos(got.infos)
        assert_same({key: infos[key] for key in td["info"].to_dict()}, td["info"], 1e-12)
        for row in np.flatnonzero(got.dones):
            assert_same(got.infos[row]["final_observation"], td["final_observation"][int(row)], 1e-12)


@cases_where(lambda case: case.variant.pinned)
def test_all_fronts_agree_on_a_history(case):
    options = case.variant.pinned
    vec, tensor = case.vec(autoreset=False), case.tensor(dtype=torch.float64, autoreset=False)
    actions = random_actions(vec, HORIZON)
    batches, tds = rollout(vec, actions, 1, options), rollout(tensor, actions, 2, options)
    for row in range(N):
        results = rollout(case.single(), actions[:, row], 3, options)
        for result, batch, td in zip(results, batches, tds, strict=False):
            assert_same(result.observation, td["observation"][row], 1e-12)
            assert_same(result.observation, arrays(batch.observations, row), 1e-12)
            assert_same(result.info, td["info"][row], 1e-12)
            assert_same(result.info, batch.infos[row], 1e-12)
            if isinstance(result, sekai.StepResult):
                assert_same(
                    result[1:4], [td[key][row] for key in ("reward", "terminated", "truncated")], 1e-12
                )
                assert_same(result[1:4], [column[row] for column in batch[1:4]], 1e-12)
            if result.done:
                break


@every_case
@every_front
def test_a_seed_fixes_all_later_episodes(case, front):
    env = getattr(case, front)()
    first, other = rollout(env, seed=1), rollout(env, seed=2)
    assert_same(rollout(env, seed=1), first)
    assert differ(first, other)


@every_market
@every_front
def test_unseeded_envs_differ(case, front):
    envs = [getattr(case, front)() for _ in range(2)]
    assert differ(*(rollout(env, seed=None) for env in envs))


@every_market
@every_front
def test_global_generators_are_left_alone(case, front):
    before = torch.get_rng_state(), np.random.get_state()[1:3]
    rollout(getattr(case, front)())
    assert_same((torch.get_rng_state(), np.random.get_state()[1:3]), before)


@every_case
@every_front
def test_results_and_actions_never_change_later(case, front):
    env = getattr(case, front)()
    actions = random_actions(env)
    results = [env.reset(seed=0)]
    copies = [arrays(results[0])]
    for action in actions:
        for result in play(env, [action]):
            results.append(result)
            copies.append(arrays(result))
    env.reset(seed=1)
    assert_same(results, copies)
    assert_same(actions, random_actions(env))


def scribble(tree):
    for leaf in leaves(tree).values():
        if isinstance(leaf, torch.Tensor | np.ndarray):
            leaf[...] = 1


@every_case
@pytest.mark.parametrize(
    ("front", "kwargs"),
    [("single", {}), *[(front, {"autoreset": on}) for front in ("vec", "tensor") for on in (True, False)]],
    ids=str,
)
def test_writing_into_results_and_actions_does_not_disturb_the_env(case, front, kwargs):
    env, twin = getattr(case, front)(**kwargs), getattr(case, front)(**kwargs)
    scribble(env.reset(seed=0))
    twin.reset(seed=0)
    for action in random_actions(env, HORIZON if kwargs.get("autoreset") is False else HORIZON + 2):
        expected, results = play(twin, [copy.deepcopy(action)]), play(env, [action])
        assert_same(results, expected)
        scribble([results, action])


@every_case
@every_front
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))], ids=["copy", "pickle"]
)
def test_a_clone_continues_identically_and_independently(case, front, clone):
    env = under_way(case, front)
    assert_same_future(clone(env), env)


@every_market
@every_front
def test_setting_a_parameter_equals_making_the_env_with_it(case, front):
    name, value = case.market.change
    env = getattr(case, front)()
    before = rollout(env)
    env.set_attr(name, value)
    assert env.get_attr(name) == ([value] * N if front == "vec" else value)
    assert_same(rollout(env), rollout(getattr(case, front)(**{name: value})))
    assert_same(rollout(getattr(case, front)()), before)
    assert differ(rollout(env), before)


@every_market
def test_setting_a_parameter_applies_from_the_next_step_of_the_running_episode(case):
    env, twin = under_way(case), under_way(case)
    env.set_attr(*case.market.change)
    assert_same(env.observe(), twin.observe())
    action = random_actions(env)[0]
    assert differ(env.step(action)["reward"], twin.step(action)["reward"])
