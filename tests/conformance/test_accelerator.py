"""The path taken on an accelerator. Only the tests marked `cuda` need one."""

import pytest
import torch
from gymnasium import spaces as gym
from torch.utils._python_dispatch import TorchDispatchMode

import sekai
from sekai._engine.kernel.trace import found
from tests.conformance.cases import HORIZON, cases_where, every_case, every_market, is_first
from tests.conformance.helpers import (
    assert_same,
    assert_same_future,
    eventful_run,
    leaves,
    play,
    random_actions,
    rollout,
    rows_mask,
    under_way,
)

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.is_nonzero, aten.nonzero, aten.masked_select, aten.equal}

on_device = cases_where(lambda case: case.on_device)
never_read = cases_where(lambda case: case.on_device and is_first(case))
on_the_clock = cases_where(lambda case: case.on_device and not case.variant.ends_early)


class Trace(TorchDispatchMode):
    """Lists the operators that wait for the device, and those that touch a CPU tensor."""

    def __init__(self):
        super().__init__()
        self.reads, self.on_cpu = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = found(torch.Tensor, [args, kwargs, result])
        by_mask = func.overloadpacket is aten.index and any(t.dtype == torch.bool for t in tensors[1:-1])
        if func.overloadpacket in READS or by_mask:
            self.reads.append(func)
        # A Python number reaches an operator as a CPU tensor without axes, and is passed by value.
        if any(tensor.is_cpu and (tensor.ndim or tensor is result) for tensor in tensors):
            self.on_cpu.append(func)
        return result


def as_on_accelerator(env):
    """Makes a CPU env avoid reading its tensors, as it does on any other device."""
    env._runner.on_cpu = False
    env._runner.common.version += 1
    return env


def test_the_trace_sees_reads_and_stray_tensors():
    with Trace() as trace:
        bool(torch.ones(2).any())
    assert trace.reads and trace.on_cpu
    with Trace() as trace:
        torch.ones(2, device="meta") * 2
    assert not trace.reads and not trace.on_cpu


@on_device
@pytest.mark.parametrize("autoreset", [True, False])
def test_on_meta_nothing_is_read_and_no_cpu_tensor_is_used(case, autoreset):
    """A tensor on the meta device has no values, so any read raises."""
    env = case.tensor(device="meta", autoreset=autoreset)
    env.reset(seed=0)
    mask, action = rows_mask(env, 1), env.sample_action()
    with Trace() as trace:
        results = [*play(env, [action] * (HORIZON + 1)), env.reset(mask=mask), env.step(env.sample_action())]
        results += [env.action_mask(), env.reset()]
    assert trace.on_cpu == []
    assert all(leaf.is_meta for leaf in leaves(results).values())


@on_device
@pytest.mark.parametrize("autoreset", [True, False])
def test_the_accelerators_logic_gives_the_same_episodes(case, autoreset):
    env = as_on_accelerator(case.tensor(autoreset=autoreset))
    assert_same(eventful_run(env), eventful_run(case.tensor(autoreset=autoreset, compile=False)), 1e-6)


@on_the_clock
def test_rows_that_cannot_end_early_are_never_read(case):
    env = as_on_accelerator(under_way(case))
    actions = random_actions(env)
    with Trace() as trace:
        play(env, actions)
    assert trace.reads == []


@on_device
def test_staggered_rows_cost_at_most_one_read_a_step(case):
    env = as_on_accelerator(under_way(case))
    mask = rows_mask(env, 0, 3)
    with Trace() as trace:
        env.reset(mask=mask)
    assert trace.reads == []
    for action in random_actions(env):
        with Trace() as trace:
            env.step(action)
        assert len(trace.reads) <= 1


def check_a_bad_action_raises_later(env, twin, synchronize):
    good, other = random_actions(env, 2).to(env.device)
    bad = good.clone()
    bad[2] = torch.nan if isinstance(env.action_space, gym.Box) else 1000
    td, healthy = env.step(bad), ~rows_mask(env, 2)
    assert all(leaf.isfinite().all() for leaf in leaves(td.exclude("info")).values())
    assert_same(td[healthy], twin.step(good)[healthy], 1e-6)
    with pytest.raises(sekai.InvalidAction, match="earlier step"):
        for _ in range(3):
            synchronize()
            twin.load_state_dict(env.state_dict())
            env.step(other)
    assert_same_future(env, twin)


@cases_where(lambda case: not case.on_device)
def test_a_market_that_reads_the_device_anyway_refuses_a_bad_action_at_once(case):
    env, twin = (as_on_accelerator(under_way(case)) for _ in range(2))
    bad = random_actions(env, 1)[0]
    bad[2] = torch.nan if isinstance(env.action_space, gym.Box) else 1000
    with pytest.raises(sekai.InvalidAction, match="sub-env 2"):
        env.step(bad)
    assert_same_future(env, twin)


@never_read
def test_a_bad_action_is_replaced_and_raises_once_later(case):
    env, twin = (as_on_accelerator(under_way(case)) for _ in range(2))
    check_a_bad_action_raises_later(env, twin, synchronize=lambda: None)


@pytest.mark.cuda
@never_read
def test_on_cuda_a_bad_action_is_replaced_and_raises_once_later(case):
    env, twin = (under_way(case, device="cuda") for _ in range(2))
    check_a_bad_action_raises_later(env, twin, torch.cuda.synchronize)


@pytest.mark.cuda
@every_case
def test_cuda_equals_cpu(case):
    results = eventful_run(case.tensor(device="cuda", dtype=torch.float64))
    assert all(leaf.is_cuda for leaf in leaves(results).values())
    assert_same(results, eventful_run(case.tensor(dtype=torch.float64)), 1e-9)


@pytest.mark.cuda
@every_market
def test_a_snapshot_moves_between_devices(case):
    gpu, cpu = under_way(case, device="cuda", dtype=torch.float64), case.tensor(dtype=torch.float64)
    for source, target in ((gpu, cpu), (cpu, gpu)):
        target.load_state_dict(source.state_dict())
        assert_same(play(target, random_actions(cpu)), play(source, random_actions(cpu)), 1e-9)


@pytest.mark.cuda
@on_the_clock
def test_on_cuda_a_step_never_stalls(case):
    env = case.tensor(device="cuda")
    actions = random_actions(env).cuda()
    rollout(env, actions)
    env.sample_action()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [env.step(env.sample_action()) for _ in actions]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert any(td["done"].all() for td in results)
