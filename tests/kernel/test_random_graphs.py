"""Random graphs, shapes and batch sizes against torch, in memory that faults one byte past either end."""

import ctypes
import math
import mmap
import subprocess
import sys

import numpy as np
import pytest
import torch

from sekai._engine.kernel import loops, memory, native, plans
from tests.conformance.cases import cases_where, is_first
from tests.conformance.helpers import assert_same, play, random_actions, rollout, rows_mask
from tests.kernel.random_graphs import random_function, random_inputs
from tests.kernel.running import Built

needs_mprotect = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")


def beside_a_guard(shape, dtype, at_the_end):
    """As `memory.allocate`, but the page after the array, or the one before it, cannot be touched."""
    size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, (size // page + 3) * page), np.uint8)
    pages[:] = 0xA5
    for guard in (pages[:page], pages[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(page), 0) == 0
    first = len(pages) - page - size if at_the_end else page
    # Through a tensor, so that views refer to the array itself, as they do to one of `allocate`.
    tensor = torch.from_numpy(pages[first : first + size].view(str(dtype)[6:]).reshape(tuple(shape)))
    return tensor.numpy(), pages.ctypes.data + first


def guard_memory(monkeypatch, at_the_end):
    """Returns a function that copies a tensor into such memory."""
    monkeypatch.setattr(memory, "allocate", lambda *form: beside_a_guard(*form, at_the_end))
    return lambda tensor: torch.from_numpy(memory.allocate(tensor.shape, tensor.dtype)[0]).copy_(tensor)


def check(seed, monkeypatch):
    function, inputs = random_function(seed), random_inputs(seed)
    for at_the_end in (True, False) if sys.platform != "win32" else (None,):
        guarded = torch.clone if at_the_end is None else guard_memory(monkeypatch, at_the_end)
        try:
            built = Built(function, *inputs)
        except plans.Unavailable as reason:
            assert "loop" in str(reason)
            return
        for given in (inputs, [-x.flip(0) for x in inputs]):
            torch.testing.assert_close(built(*map(guarded, given)), function(*given), rtol=0, atol=0)


@pytest.mark.parametrize(
    "seed", [*range(24), *(pytest.param(s, marks=pytest.mark.slow) for s in range(24, 400))]
)
def test_a_random_graph_equals_torch(seed, monkeypatch):
    if seed % 2:  # so that these small values too lie in memory with a guard
        monkeypatch.setattr(loops, "_ON_THE_STACK", 0)
    check(seed, monkeypatch)


@needs_mprotect
@pytest.mark.parametrize("at_the_end", [True, False])
@cases_where(lambda case: case.on_device, quick=lambda case: is_first(case) and case.id == "Market-v0")
def test_a_market_stays_within_its_buffers(case, at_the_end, monkeypatch):
    def run(place):
        env = case.tensor(37)
        actions = [place(action) for action in random_actions(env, 140)]  # windows slide to their end
        return [*rollout(env, actions[:3]), env.reset(mask=rows_mask(env, 0, 36)), *play(env, actions)[-3:]]

    expected = run(torch.clone)
    assert_same(run(guard_memory(monkeypatch, at_the_end)), expected)


@needs_mprotect
@pytest.mark.slow
def test_the_guard_stops_a_read_one_byte_past_the_end():
    program = (
        "import ctypes, torch; from tests.kernel.test_random_graphs import beside_a_guard;"
        "array, address = beside_a_guard((3,), torch.uint8, True);"
        "print(ctypes.string_at(address, 3), flush=True); ctypes.string_at(address, 4)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "xa5" in done.stdout and done.returncode < 0


@pytest.mark.parametrize(
    ("triple", "cpu", "wanted", "unwanted"),
    [
        ("aarch64-unknown-linux-gnu", "neoverse-n1", ".4s", "xmm"),
        ("arm64-apple-darwin", "apple-m1", ".4s", "xmm"),
        ("x86_64-unknown-linux-gnu", "znver4", "zmm", ".4s"),
        ("x86_64-unknown-linux-gnu", "x86-64", "xmm", "ymm"),
    ],
)
@cases_where(lambda case: case.on_device and is_first(case), quick=lambda case: case.id == "MarketMaking-v0")
def test_the_code_builds_for_other_processors(case, triple, cpu, wanted, unwanted):
    env = case.tensor(37)
    rollout(env, random_actions(env, 1))
    backend, machine = env._runner.backend, native.target_machine(triple, cpu)
    for function in (backend._steps[0], backend._start):
        assembly = machine.emit_assembly(native.optimised(function.built.plan.text, machine))
        assert unwanted not in assembly and "stage3" in assembly
    assert wanted in machine.emit_assembly(native.optimised(backend._steps[0].built.plan.text, machine))


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs an x86")
@cases_where(lambda case: case.on_device and is_first(case), quick=lambda case: case.id == "Hedging-v0")
def test_code_for_a_processor_without_avx_or_fma_gives_the_same_results(case, monkeypatch):
    expected, real = rollout(case.tensor(37, compile=False)), native.target_machine
    monkeypatch.setattr(native, "target_machine", lambda triple, *_: real(triple, "x86-64"))
    monkeypatch.setattr(native, "machine_code", native.MachineCode)
    assert_same(rollout(case.tensor(37)), expected, 1e-4)
