"""Wrappers of batches equal those of single envs, and one another."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from pytest import approx

import sekai
from sekai import tensor
from tests.conformance.cases import CASES, START
from tests.conformance.graphs import record_builds, record_graphs
from tests.conformance.helpers import (
    arrays,
    assert_same,
    assert_same_future,
    eventful_run,
    play,
    random_actions,
    rollout,
)
from tests.conformance.test_accelerator import Trace, as_on_accelerator
from tests.wrappers.fakes import Script, numbers

# Rows end at different times, and the mask changes on most steps.
PANEL = next(case for case in CASES if case.name == "panel")
UNPOOLED = [
    ("FlattenObservation", {}),
    ("FrameStackObservation", {"num_stack": 3}),
    ("FrameStackObservation", {"num_stack": 2, "padding": "zeros"}),
    ("TimeAwareObservation", {"max_episode_steps": 4}),
    ("ActionMaskObservation", {}),
]
POOLED = [("NormalizeObservation", {"clip": 5}), ("NormalizeReward", {})]
MAPPING = [
    ("RescaleAction", {"min_action": [-1, -2, -3, 0], "max_action": 3}),
    ("TransformObservation", {"func": lambda obs: obs | {"account": obs["account"] / 2}}),
    ("TransformReward", {"func": lambda reward: 2 * reward + 1}),
]


def stacked(env):
    env = tensor.RecordEpisodeStatistics(tensor.TimeLimit(env, 3), deque_size=4)
    env = tensor.NormalizeReward(tensor.NormalizeObservation(env))
    env = tensor.TimeAwareObservation(tensor.FrameStackObservation(env, 2))
    return tensor.ActionMaskObservation(tensor.FlattenObservation(env))


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.parametrize("mode", ["native", pytest.param("sync", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "kwargs"),
    [
        *UNPOOLED,
        ("RecordEpisodeStatistics", {}),
        ("ClipAction", {}),
        ("RescaleAction", {"min_action": 2, "max_action": 3}),
    ],
)
def test_wrapping_then_batching_equals_batching_then_wrapping(name, kwargs, mode, autoreset):
    settings = {"sampler": "sequential", "autoreset": autoreset}
    first = PANEL.vec(wrappers=[lambda env: getattr(sekai, name)(env, **kwargs)], **settings)
    second = getattr(sekai, f"Vec{name}")(PANEL.vec(vectorization_mode=mode, **settings), **kwargs)
    assert first.observation_space == second.observation_space
    assert_same(rollout(second, options=START), rollout(first, options=START), 1e-9)


@pytest.mark.parametrize(("name", "kwargs"), UNPOOLED + POOLED + MAPPING)
def test_the_tensor_form_equals_the_vector_form(name, kwargs):
    vec, env = (
        getattr(sekai, f"Vec{name}")(PANEL.vec(), **kwargs),
        getattr(tensor, name)(PANEL.tensor(dtype=torch.float64), **kwargs),
    )
    actions = random_actions(vec)
    (first, *results), (start, *steps) = rollout(vec, actions), rollout(env, torch.from_numpy(actions))
    assert_same(first.observations, start["observation"], 1e-5)
    assert any(0 < result.dones.sum() < vec.num_envs for result in results)
    for result, td in zip(results, steps, strict=True):
        assert_same((result.observations, result.rewards), (td["observation"], td["reward"]), 1e-5)
        for row in np.flatnonzero(result.dones).tolist():
            assert_same(result.infos[row]["final_observation"], td["final_observation"][row], 1e-5)
            assert result.infos[row]["final_observation"] in vec.observation_space


def test_every_observation_counts_once_and_waiting_rows_never():
    plain, env = PANEL.tensor(), tensor.NormalizeObservation(PANEL.tensor())
    first, *steps = rollout(plain)
    rollout(env)
    seen = [
        first["observation"],
        *(td["final_observation"] for td in steps),
        *(td["observation"][td["done"]] for td in steps),
    ]
    values = torch.cat([one["assets", "values"][one["assets", "mask"]] for one in seen]).double()
    assert env.obs_rms["assets"].count == approx(len(values) + 1e-4)
    assert_same(
        (env.obs_rms["assets"].mean, env.obs_rms["assets"].var),
        (values.mean(0), values.var(0, correction=0)),
        1e-4,
    )

    waiting = tensor.NormalizeObservation(PANEL.tensor(autoreset=False))
    rollout(waiting)
    assert waiting.obs_rms["account"].count == approx(int(waiting.elapsed_steps.sum()) + 6.0001)


def test_a_restarted_row_shows_the_new_episodes_mask():
    env = tensor.ActionMaskObservation(PANEL.tensor())
    env.reset(seed=0)
    changed = 0
    for action in random_actions(env):
        td = env.step(action)
        assert td["observation", "action_mask"].equal(env.action_mask())
        assert td["final_observation", "action_mask"].equal(td["final_observation", "assets", "mask"])
        changed += not td["final_observation", "action_mask"].equal(env.action_mask())
    assert changed


def test_recorded_episodes_are_the_sums_of_their_rewards():
    env = tensor.RecordEpisodeStatistics(tensor.TimeLimit(PANEL.tensor(info=False), 3), deque_size=4)
    totals, finished = torch.zeros(6, dtype=torch.float64), []
    for td in rollout(env)[1:]:
        totals += td["reward"]
        assert_same(td["info", "episode", "episode_return"], totals.float())
        assert td["truncated"].equal((td["info", "episode", "episode_length"] == 3) & ~td["terminated"])
        finished += totals[td["done"]].float().tolist()
        totals[td["done"]] = 0
    assert env.episode_count == len(finished) > 4 and env.return_queue.tolist() == finished[-4:]


def test_a_stack_of_wrappers_joins_the_kernels(monkeypatch):
    builds = record_builds(monkeypatch)
    env, eager = (
        stacked(sekai.make_tensor("Portfolio-v0", 6, n_assets=2, lookback=3, compile=c))
        for c in (True, False)
    )
    assert_same(eventful_run(env), eventful_run(eager), 1e-3)
    for one in (env, eager):
        one.set_attr("update_running_mean", False)
    assert_same(rollout(env), rollout(eager), 1e-3)
    assert len(builds) == 3, "the start, the step, and what a state shows"


def test_wrappers_read_nothing_from_the_device():
    env = stacked(sekai.make_tensor("Market-v0", 6, lookback=2, device="meta"))
    env.reset(seed=0)
    action = env.sample_action()
    with Trace() as trace:
        play(env, [action] * 4)
        env.reset(mask=torch.ones(6, dtype=torch.bool, device="meta"))
    assert trace.on_cpu == trace.reads == []
    accelerated, plain = (stacked(PANEL.tensor(dtype=torch.float64)) for _ in range(2))
    assert_same(eventful_run(as_on_accelerator(accelerated)), eventful_run(plain), 1e-9)


@pytest.mark.cuda
def test_compiled_wrappers_on_cuda_equal_those_on_the_cpu():
    env = stacked(PANEL.tensor(dtype=torch.float64, device="cuda", compile=True))
    assert_same(eventful_run(env), eventful_run(stacked(PANEL.tensor(dtype=torch.float64))), 1e-7)


def test_a_wrapped_env_survives_snapshots_copies_and_later_steps():
    env, restored, file = stacked(PANEL.tensor()), stacked(PANEL.tensor()), io.BytesIO()
    results = rollout(env)
    kept = arrays(results)
    torch.save(env.state_dict(), file)
    file.seek(0)
    restored.load_state_dict(torch.load(file, weights_only=True))
    for twin in (restored, pickle.loads(pickle.dumps(env))):
        assert_same_future(twin, copy.deepcopy(env))
    play(env, random_actions(env))
    assert_same(results, kept)
    with pytest.raises(ValueError, match="wrappers"):
        tensor.TimeLimit(PANEL.tensor(), 3).load_state_dict(env.state_dict())


class NoShorts(tensor.MaskWrapper):
    def allowed(self, obs):
        return torch.stack([obs[:, -1] > 5, obs[:, -1] < 5, obs[:, -2] > 0], 1)


class Reversed(tensor.ActionWrapper):
    def action(self, action):
        return 2 - action


@pytest.mark.parametrize("compile", [False, True])
def test_users_wrappers_join_the_graph(compile, monkeypatch):
    record_graphs(monkeypatch)
    env = tensor.ActionMaskObservation(
        NoShorts(sekai.make_tensor("Trading-v0", 50, episode_length=2, compile=compile))
    )
    for td in rollout(env):
        mask, rose = td["observation", "action_mask"], td["observation", "observation"][:, -2] > 0
        assert mask.tolist() == [[False, True, up] for up in rose.tolist()]
    assert mask.gather(1, env.sample_action()[:, None]).all()
    flipped, plain = (
        Reversed(sekai.make_tensor("Trading-v0", 3, compile=compile)),
        sekai.make_tensor("Trading-v0", 3),
    )
    assert_same(rollout(flipped, random_actions(plain)), rollout(plain, 2 - random_actions(plain)), 1e-6)


def test_a_new_action_space_drops_the_inner_mask():
    class AllOrNothing(tensor.ActionWrapper):
        def action(self, action):
            return action[:, None].expand(-1, 4).float()

    env = AllOrNothing(PANEL.tensor())
    env.action_space = sekai.Discrete(2)
    env.reset(seed=0)
    env.step(env.sample_action())
    assert env.action_mask().tolist() == [[True, True]] * 6


def test_statistics_move_between_fronts_through_a_file():
    trained, file = tensor.NormalizeObservation(PANEL.tensor()), io.BytesIO()
    rollout(trained)
    single = sekai.NormalizeObservation(PANEL.single())
    single.load_state_dict(trained.state_dict())
    torch.save(single.state_dict(), file)
    file.seek(0)
    smaller = tensor.NormalizeObservation(PANEL.tensor(2))
    smaller.load_state_dict(torch.load(file, weights_only=True))
    assert smaller.statistics() == trained.statistics()


def test_a_tensor_wrapper_cannot_hide_an_override_from_the_graph():
    with pytest.raises(TypeError, match="Mine overrides action_mask.*base classes"):
        type("Mine", (tensor.Wrapper,), {"action_mask": lambda self: None})


@pytest.mark.parametrize("autoreset", [True, False])
def test_a_lifted_env_equals_the_native_one(autoreset):
    settings = {"dtype": torch.float64, "autoreset": autoreset, "info": False}
    lifted = tensor.from_numpy(lambda: PANEL.single(sampler="sequential"), 6, **settings)
    envs = [
        tensor.ActionMaskObservation(tensor.TimeLimit(env, 3))
        for env in (lifted, PANEL.tensor(sampler="sequential", **settings))
    ]
    assert_same(*map(eventful_run, envs), 1e-6)


def test_a_lifted_env_keeps_the_numbers_in_its_info():
    lifted = tensor.from_numpy(lambda: PANEL.single(sampler=8), 6, dtype=torch.float64)
    actions, native = random_actions(lifted, 1), PANEL.tensor(dtype=torch.float64, sampler=8)
    assert_same(rollout(lifted, actions), rollout(native, actions), 1e-6)


def test_a_lifted_env_is_seeded_by_its_stream_and_padded():
    whole, part = (tensor.from_numpy(lambda: sekai.make("Trading-v0"), n, env_offset=3 - n) for n in (3, 1))
    paths = whole.reset(seed=1)["observation"]
    assert paths[2].equal(part.reset(seed=1)["observation"][0]) and not paths[0].equal(paths[1])

    space = sekai.Sequence(sekai.Box(0, 9, (1,)), max_length=2)
    ragged = tensor.from_numpy(lambda: Script(space, [([4],)]), 2)
    assert ragged.reset()["observation", "mask"].tolist() == [[True, False]] * 2


def test_a_snapshot_names_a_lifted_env_that_cannot_save_itself():
    env = tensor.from_numpy(lambda: numbers(1))
    env.reset()
    with pytest.raises(ValueError, match="Script"):
        env.state_dict()


@pytest.mark.parametrize("accelerated", [False, True])
def test_a_waiting_row_repeats_its_observation_while_the_statistics_move_on(accelerated):
    def make():
        market = sekai.make_tensor("OptimalExecution-v0", 3, autoreset=False)
        env = tensor.FlattenObservation(tensor.NormalizeObservation(market))
        return as_on_accelerator(env) if accelerated else env

    env, restored, action = make(), make(), torch.tensor([[1.0], [0.1], [0.2]])
    env.reset(seed=0)
    first = env.step(action)["observation"]
    last = first[0].clone()
    first.zero_()
    shown = [env.step(action), env.observe(), env.reset(mask=torch.tensor([False, True, False]))]
    restored.load_state_dict(env.state_dict())
    shown += [env.step(action), restored.step(action)]
    assert all(torch.equal(td["observation"][0], last) for td in shown)
    assert not torch.equal(env.reset(mask=torch.tensor([True, False, False]))["observation"][0], last)
