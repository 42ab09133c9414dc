"""The kernels that a GPU would run equal eager torch, are few, and compile for an H100."""

import os
import subprocess
import sys

import torch

from sekai import tensor
from tests.conformance.cases import HORIZON, cases_where, is_first
from tests.conformance.helpers import assert_same, eventful_run, random_actions, rows_mask
from tests.conformance.test_accelerator import as_on_accelerator
from tests.wrappers.test_batches import PANEL, stacked

# Triton kernels of a bare market, in a plain step and in one that also restarts some rows.
MOST_KERNELS = (24, 64)


def kernels_in_two_steps(env, gpu):
    """(in the first step of episodes that began together, the most in any step with scattered ends)."""
    counts, actions = [], random_actions(env, HORIZON + 1)
    env.reset(seed=0)
    for action in actions:
        gpu.launched.clear()
        env.step(action if counts else 0 * action)
        counts.append(len(gpu.launched))
        if len(counts) == 1:
            env.reset(mask=rows_mask(env, 0, 3))
    return counts[0], max(counts[1:])


def kernels_without_a_restart(env, gpu):
    for action in random_actions(env, 2):  # the first captures the graph, which runs it several times
        env.reset(seed=0)
        gpu.launched.clear()
        env._runner.step((env._runner.actions.read(action),), restarts=False)
    return len(gpu.launched)


def assert_all_compile_for_sm_90(gpu):
    paths = []
    for source in dict.fromkeys(gpu.kernels):
        paths.append(gpu.folder / f"kernel_{len(paths)}.py")
        paths[-1].write_text(source)
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(gpu.folder / "cubins")}
    command = [sys.executable, "-m", "tests.cuda_kernels.cubins", *paths]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert paths and done.stdout.split()[-1:] == [str(len(paths))], done.stderr


def check(make, gpu, tolerance):
    env = as_on_accelerator(make(compile=True))
    assert_same(eventful_run(env), eventful_run(make()), tolerance)
    assert gpu.wrappers and not any("cpp_pybinding" in source for source in gpu.wrappers), "a kernel in C++"
    assert_all_compile_for_sm_90(gpu)
    return env


@cases_where(is_first)
def test_a_bare_market(case, gpu):
    env = check(case.tensor, gpu, 1e-4)
    if case.on_device:
        plain, restarting = kernels_in_two_steps(env, gpu)
        if case.id == "ExecutionReplay-v0":
            # Any step may end an episode, so each computes a restart too, and with it a second observation.
            plain, restarting = kernels_without_a_restart(env, gpu), max(plain, restarting)
        print("kernels:", plain, restarting)
        assert 0 < plain <= MOST_KERNELS[0] and restarting <= MOST_KERNELS[1]


@cases_where(lambda case: is_first(case) and case.on_device)
def test_a_market_under_wrappers(case, gpu):
    def make(**kwargs):
        env = tensor.TimeLimit(case.tensor(dtype=torch.float64, **kwargs), HORIZON - 1)
        return tensor.NormalizeReward(tensor.ActionMaskObservation(env))

    check(make, gpu, 1e-8)


def test_a_history_under_a_stack_of_wrappers(gpu):
    check(lambda **kwargs: stacked(PANEL.tensor(dtype=torch.float64, **kwargs)), gpu, 1e-8)
