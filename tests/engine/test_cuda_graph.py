"""The bookkeeping around a CUDA graph. Only the test marked `cuda` captures a real one."""

import pytest
import torch

from sekai._engine.backends import cuda_graph
from sekai._tensors.trees import tree_map
from tests.conformance.cases import every_market
from tests.conformance.helpers import arrays, assert_same, eventful_run


def record_on_cpu(run, device, replays=None):
    """As a graph does, it reads the same inputs and overwrites the same outputs every time."""
    outputs = run()

    @torch.inference_mode()
    def replay():
        tree_map(torch.Tensor.copy_, outputs, run())
        if replays is not None:
            replays.append(1)

    return replay, outputs


@every_market
def test_fixed_buffers_never_leak_into_results(case, monkeypatch):
    replays = []
    monkeypatch.setattr(cuda_graph, "record", lambda *args: record_on_cpu(*args, replays))
    env = case.tensor()
    programs = env._batch._programs
    env._batch._programs = programs._replace(step=cuda_graph.Captured(programs.step))
    assert_same(eventful_run(env), eventful_run(case.tensor()), 1e-6)
    assert replays


@pytest.mark.cuda
@every_market
def test_replayed_steps_leave_earlier_results_alone(case, monkeypatch):
    recorded, record = [], cuda_graph.record
    monkeypatch.setattr(cuda_graph, "record", lambda *args: recorded.append(1) or record(*args))
    env = case.tensor(device="cuda", compile=True, dtype=torch.float64)
    results = eventful_run(env)
    kept = arrays(results)
    eventful_run(env)
    assert_same(results, kept)
    assert_same(results, eventful_run(case.tensor(dtype=torch.float64)), 1e-9)
    assert len(recorded) == 1


def test_a_graph_captured_in_inference_mode_replays_outside(monkeypatch):
    monkeypatch.setattr(cuda_graph, "record", record_on_cpu)
    captured = cuda_graph.Captured(lambda x: 2 * x)
    with torch.inference_mode():
        assert [captured(torch.tensor([x])).item() for x in range(4)] == [0, 2, 4, 6]
    assert captured(torch.tensor([5])).item() == 10
