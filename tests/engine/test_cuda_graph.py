"""A step as one CUDA graph. Only the tests marked `cuda` capture a real one."""

from functools import partial

import pytest
import torch

import sekai
from sekai._engine import backends
from sekai._engine.backends import compiled, cuda_graph
from sekai._tensors.internals import copy_all
from sekai._tensors.trees import leaves
from tests.conformance.cases import CASES, cases_where, every_market
from tests.conformance.helpers import arrays, assert_same, eventful_run, play, random_actions, rollout
from tests.conformance.test_accelerator import Trace, as_on_accelerator
from tests.wrappers.test_batches import PANEL, stacked


@pytest.fixture
def replays(monkeypatch):
    """Gives the CPU the backends of CUDA, with a stand-in for the capture. The list gains each replay."""
    calls = []

    def record(run, device):
        state = leaves(run.args[1])
        before = [leaf.clone() for leaf in state]
        with Trace() as trace:
            outputs = run()
        assert trace.reads == [], "a real capture refuses to read from the device"
        copy_all(state, before)  # and it runs nothing

        # As a graph does, it reads the same inputs and overwrites the same outputs every time.
        @torch.inference_mode()
        def replay():
            copy_all(leaves(outputs), leaves(run()))
            calls.append(1)

        return replay, outputs

    monkeypatch.setattr(cuda_graph, "record", record)
    monkeypatch.setattr(compiled, "compile_whole", lambda function: function)
    monkeypatch.setitem(backends._TABLE, ("cpu", True, True), backends._TABLE["cuda", True, True])
    return calls


on_device = cases_where(lambda case: case.on_device)


@pytest.mark.parametrize("autoreset", [True, False])
@on_device
def test_fixed_buffers_never_leak_into_results(case, autoreset, replays):
    env = as_on_accelerator(case.tensor(compile=True, autoreset=autoreset, dtype=torch.float64))
    assert_same(eventful_run(env), eventful_run(case.tensor(autoreset=autoreset, dtype=torch.float64)), 1e-11)
    assert replays


def test_wrappers_keep_their_state_in_the_buffers(replays):
    env, eager = (stacked(PANEL.tensor(compile=flag, dtype=torch.float64)) for flag in (True, False))
    assert_same(eventful_run(as_on_accelerator(env)), eventful_run(eager), 1e-9)
    assert_same(env.get_attr("return_queue"), eager.get_attr("return_queue"), 1e-9)
    assert replays


def test_a_books_moves_are_captured_for_the_whole_batch_whatever_comes_first(replays):
    (book,) = (case for case in CASES if case.id == "LimitOrderBook-v0")
    env = book.tensor(compile=True)
    sekai.compat.to_torchrl(env)  # which starts one book, for its specs
    assert not replays
    assert_same(eventful_run(env), eventful_run(book.tensor()))
    assert replays


@cases_where(lambda case: case.variant.on_host)
def test_a_step_that_the_host_checks_is_not_taken_in_place(case, replays):
    env = as_on_accelerator(case.tensor(compile=True))
    assert_same(eventful_run(env), eventful_run(case.tensor()), 1e-5)
    assert not replays


def test_evaluate_puts_back_a_state_that_was_stepped_in_place(replays):
    env, twin = (as_on_accelerator(PANEL.tensor(compile=True)) for _ in range(2))
    actions = random_actions(env)
    for one in (env, twin):
        rollout(one, actions[:2])
    sekai.evaluate(env, episodes=6, progress=False)
    assert_same(play(env, actions), play(twin, actions))


def test_a_graph_captured_in_inference_mode_replays_outside(replays):
    env, eager = as_on_accelerator(PANEL.tensor(compile=True)), PANEL.tensor()
    actions = random_actions(env)
    with torch.inference_mode():
        results = rollout(env, actions[:2])
    assert_same(results + play(env, actions[2:]), rollout(eager, actions), 1e-5)


def launches(step):
    """(graph replays, other launches) that `step()` makes on the GPU."""
    with torch.profiler.profile(activities=[*torch.profiler.supported_activities()]) as profile:
        step()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.name.startswith("cu")]
    graphs = sum("GraphLaunch" in name for name in names)
    return graphs, sum(any(word in name for word in ("LaunchKernel", "Memcpy", "Memset")) for name in names)


@pytest.mark.cuda
@every_market
def test_on_cuda_a_step_is_a_replay_and_leaves_earlier_results_alone(case):
    env = case.tensor(device="cuda", compile=True)
    results = eventful_run(env)
    kept = arrays(results)
    eventful_run(env)
    assert_same(results, kept)
    assert_same(results, eventful_run(case.tensor()), 1e-4)
    if not (case.on_device and env.dynamics.pure):
        return
    bridge = sekai.compat.to_torchrl(env)
    for action in random_actions(env).cuda():
        td = bridge.full_action_spec.zero().set("action", action)
        for step in (partial(env.step, action), partial(bridge.step_and_maybe_reset, td)):
            graphs, others = launches(step)
            print(case, graphs, others)
            assert 1 <= graphs <= 1 + any(env.dynamics.start_draws) and 1 <= others <= 6
