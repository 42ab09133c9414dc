"""A step as one CUDA graph. Only the tests marked `cuda` capture a real one."""

import contextlib
import gc
import sys
from functools import partial

import pytest
import torch

import sekai
from sekai._engine.backends import compiled, cuda_graph
from sekai._tensors import scan
from sekai._tensors.internals import fallbacks, require_compiler
from tests.conformance.cases import cases_where, every_market
from tests.conformance.graphs import record_graphs
from tests.conformance.helpers import (
    arrays,
    assert_same,
    eventful_run,
    play,
    random_actions,
    rollout,
    rows_mask,
)
from tests.conformance.test_accelerator import as_on_accelerator
from tests.engine.captures import Launches, Refused, capture_on_cpu
from tests.wrappers.test_batches import PANEL, stacked


@pytest.fixture
def replays(monkeypatch):
    return capture_on_cpu(monkeypatch)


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


@cases_where(lambda case: not case.on_device)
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


@pytest.mark.parametrize(
    ("cause", "device"),
    [("a read to the host", "cpu"), ("a CPU tensor", "meta"), ("a changed address", "cpu")],
)
def test_the_stand_in_refuses_what_a_capture_would(replays, cause, device):
    outside = [torch.ones(2)]
    faults = {
        "a read to the host": lambda x: x * x.sum().item(),
        "a CPU tensor": lambda x: x + torch.ones(2).to(device),
        "a changed address": lambda x: x + outside[-1],
    }
    run = partial(lambda fault, x: fault(x), faults[cause], torch.ones(2, device=device))
    with pytest.raises(Refused, match=cause):
        replay, _ = cuda_graph.record(run, torch.device(device))
        replay()
        outside.append(torch.ones(2))
        replay()


@pytest.mark.parametrize("autoreset", [True, False])
@on_device
def test_a_capture_meets_no_cpu_tensor(case, autoreset, replays):
    env = case.tensor(device="meta", compile=True, autoreset=autoreset)
    env.reset(seed=0)
    play(env, [env.sample_action()] * 5)
    env.reset(mask=rows_mask(env, 1))
    assert len(replays) >= 6 or not env.dynamics.pure


def counted(step, replays):
    """(graph replays, the names of the other launches) that `step()` makes."""
    replays.clear()
    with Launches() as launches:
        step()
    return len(replays), launches.names


@pytest.mark.parametrize("bridged", [False, True], ids=["tensor", "torchrl"])
@pytest.mark.parametrize("staggered", [False, True], ids=["together", "staggered"])
@cases_where(lambda case: case.on_device)
def test_a_step_is_one_replay_and_at_most_six_other_launches(case, staggered, bridged, monkeypatch):
    replays = capture_on_cpu(monkeypatch, watched=False)
    env = as_on_accelerator(case.tensor(compile=True))
    bridge, actions = sekai.compat.to_torchrl(env), random_actions(env)
    eventful_run(env)  # which captures every graph
    bridge.step_and_maybe_reset(bridge.rand_action(bridge.reset()))  # TorchRL checks its keys once
    rollout(env, actions[:1])
    if staggered:
        env.reset(mask=rows_mask(env, 0, 3))
    simulates = any(env.dynamics.start_draws)
    counts_finished = simulates and (staggered or env.dynamics.ends_early)
    monkeypatch.setattr(torch, "tensor", lambda *_, **__: pytest.fail("it sends a number to the device"))
    for action in actions:
        td = bridge.full_action_spec.zero().set("action", action)
        step = partial(bridge.step_and_maybe_reset, td) if bridged else partial(env.step, action)
        graphs, others = counted(step, replays)
        restarted = bool((env.elapsed_steps == 0).any())
        assert graphs == 1 + (counts_finished and restarted) and len(others) <= 6, others


def test_without_triton_a_gpu_warns_once_and_runs_eager_kernels(replays, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    monkeypatch.setattr(compiled, "require_compiler", lambda _: require_compiler(torch.device("cuda")))
    monkeypatch.setattr(compiled, "compile_whole", lambda _: pytest.fail("it compiled"))
    with pytest.warns(RuntimeWarning, match="Triton and a C compiler") as caught:
        results = eventful_run(as_on_accelerator(PANEL.tensor(compile=True)))
    assert_same(results, eventful_run(PANEL.tensor()), 1e-5)
    assert len(caught) == 1 and fallbacks.total() == 2, "the step and the restart"
    fallbacks.clear()


def test_a_loop_on_an_accelerator_does_not_count_on_the_host(monkeypatch):
    graphs, rows = record_graphs(monkeypatch), torch.ones(2, 5, 3)
    running_total = compiled.compile_whole(
        lambda x: scan.scan(lambda total, row: (total + row, total), x[:, 0], x)
    )
    last, outputs = running_total(rows)
    assert last.equal(6 * rows[:, 0]) and outputs.equal(rows.cumsum(1))
    called = [str(node.target) for node in graphs[0].graph.nodes]
    assert called.count("invoke_subgraph") == 5 and "scan" not in called


@pytest.mark.parametrize(
    "error", [RuntimeError("operation not permitted when stream is capturing"), MemoryError()]
)
def test_a_capture_that_fails_warns_and_goes_on_uncaptured(replays, monkeypatch, error):
    def fail(run, device):
        raise error

    monkeypatch.setattr(cuda_graph, "record", fail)
    with pytest.warns(RuntimeWarning, match="cannot be captured") as caught:
        results = eventful_run(as_on_accelerator(PANEL.tensor(compile=True)))
    assert_same(results, eventful_run(PANEL.tensor()), 1e-5)
    assert len(caught) == 1 and fallbacks and not replays
    fallbacks.clear()


def test_a_capture_that_fails_restores_the_stream_and_the_garbage_collector(monkeypatch):
    streams = ["the caller's"]

    @contextlib.contextmanager
    def spoilt_graph(graph, stream, **_):
        """As torch's: it raises on leaving, before it goes back to the caller's stream."""
        streams.append(stream)
        yield
        raise RuntimeError("the capture was invalidated")

    fakes = {"device": contextlib.nullcontext, "CUDAGraph": object, "Stream": lambda _: "the capture's"}
    fakes |= {"graph": spoilt_graph, "current_stream": lambda: streams[-1], "set_stream": streams.append}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    with pytest.raises(RuntimeError, match="invalidated"):
        cuda_graph.record(lambda: None, torch.device("cuda"))
    assert streams == ["the caller's", "the capture's", "the caller's"] and gc.isenabled()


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
    bridge.step_and_maybe_reset(bridge.rand_action(bridge.reset()))  # TorchRL checks its keys once
    reads = any(env.dynamics.start_draws)  # the count of finished rows, which comes back as one more copy
    for action in random_actions(env).cuda():
        td = bridge.full_action_spec.zero().set("action", action)
        for step in (partial(env.step, action), partial(bridge.step_and_maybe_reset, td)):
            graphs, others = launches(step)
            print(case, graphs, others)
            assert 1 <= graphs <= 1 + reads and 1 <= others <= 6 + reads
