"""Compiled markets equal eager ones, from graphs that are built once."""

import torch

from tests.conformance.cases import cases_where, is_first
from tests.conformance.graphs import record_graphs
from tests.conformance.helpers import arrays, assert_same, eventful_run, play, random_actions, rollout


def check_compiled(case, graphs, tolerance, dtype=torch.float32):
    env, eager = case.tensor(compile=True, dtype=dtype), case.tensor(dtype=dtype)
    assert not graphs, "compilation is lazy"
    actions = random_actions(env)
    rollout(env, actions[:1])
    assert graphs or not case.on_device

    results = eventful_run(env)
    built = len(graphs)
    copies = arrays(results)
    assert_same(results, eventful_run(eager), tolerance)

    env.load_state_dict(eager.state_dict())
    strided = actions.movedim(1, -1).contiguous().movedim(-1, 1)
    assert_same(play(env, strided), play(eager, actions), tolerance)
    seeds, options = list(range(env.num_envs)), case.variant.pinned
    with torch.no_grad():
        assert_same(rollout(env, actions, seeds, options), rollout(eager, actions, seeds, options), tolerance)
    env.step(env.sample_action())

    assert_same(results, copies)
    if case.on_device:
        assert built <= 3, "the step, the start, and the restart of some rows"
        for num_envs, run in ((37, eventful_run), (1, rollout)):
            other = case.other_values | {"num_envs": num_envs, "dtype": dtype}
            assert_same(run(case.tensor(compile=True, **other)), run(case.tensor(**other)), tolerance)
    assert len(graphs) == built


@cases_where(is_first, quick=lambda case: False)  # each takes a minute or more
def test_inductor(case, monkeypatch):
    check_compiled(case, record_graphs(monkeypatch, inductor=True), 1e-4)


@cases_where(lambda case: not is_first(case), quick=lambda case: case.name in ("history", "costly"))
def test_tracing(case, monkeypatch):
    check_compiled(case, record_graphs(monkeypatch), 1e-12, torch.float64)


@cases_where(
    lambda case: is_first(case) and case.on_device, quick=lambda case: case.id == "OptimalExecution-v0"
)
def test_a_compiled_numpy_batch_shows_what_a_plain_one_does(case, monkeypatch):
    graphs = record_graphs(monkeypatch)
    results, expected = rollout(case.vec(compile=True)), rollout(case.vec())
    assert_same(results, expected, 1e-12)
    assert graphs and list(results[-1].infos[0]) == list(expected[-1].infos[0])
