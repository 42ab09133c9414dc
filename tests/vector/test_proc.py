"""Real worker processes: how they start, fail and end."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

import sekai
from sekai import Discrete, ProcVecEnv, VecEnvClosed, VecEnvWorkerError


class Fragile(sekai.Env):
    """Runs `fault` when it gets to `stage`."""

    observation_space = action_space = Discrete(2)

    def __init__(self, stage=None, fault=None):
        self.stage, self.fault = stage, fault
        self.reach("construction")

    def reach(self, stage="call"):
        return self.fault() if stage == self.stage else None

    def reset(self, *, seed=None, options=None):
        self.reach("reset")
        return sekai.ResetResult(0, {})

    def step(self, action):
        self.reach("step")
        return sekai.StepResult(0, 0.0, False, False, {})

    def close(self):
        self.reach("close")


def explode():
    raise ValueError("a planted fault")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(600)


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("stage", ["construction", "reset", "step", "call"])
@pytest.mark.parametrize(("fault", "words"), [(explode, "in explode.*a planted fault"), (die, "signal 9")])
def test_a_failure_names_its_sub_env(stage, fault, words):
    with pytest.raises(VecEnvWorkerError, match=f"(?s){words}") as caught:
        vec = ProcVecEnv([Fragile, Fragile, lambda: Fragile(stage, fault)], num_workers=2)
        vec.reset()
        vec.step([0, 0, 0])
        vec.call("reach")
    assert "sub-env 2" in str(caught.value) and stage in str(caught.value)


def test_a_stuck_worker_hides_no_failure():
    vec = ProcVecEnv([lambda: Fragile("reset", hang), lambda: Fragile("reset", die)], close_timeout=0.1)
    with pytest.raises(VecEnvWorkerError, match="sub-env 1"):
        vec.reset()
    with pytest.raises(VecEnvClosed):
        vec.reset()


def test_a_worker_killed_between_steps():
    vec = ProcVecEnv([lambda: Fragile("call", os.getpid)] * 4, num_workers=2)
    os.kill(vec.call("reach")[2], signal.SIGKILL)
    with pytest.raises(VecEnvWorkerError, match="sub-envs 2, 3"):
        vec.reset()


def test_an_interrupt_stops_the_workers():
    def interrupt():
        os.kill(parent, signal.SIGINT)
        hang()

    parent = os.getpid()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        vec = ProcVecEnv([lambda: Fragile("reset", interrupt)])
        with pytest.raises(KeyboardInterrupt):
            vec.reset()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert vec.closed


def test_garbage_collection_closes_the_envs(tmp_path):
    vec = ProcVecEnv([lambda: Fragile("close", (tmp_path / "closed").touch)])
    del vec
    gc.collect()
    assert (tmp_path / "closed").exists()


def test_workers_compute_after_the_parent_has_used_its_threads():
    def work():
        return torch.ones(10**6).exp().numel(), torch.get_num_threads(), torch.rand(2).tolist()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        work()
        with ProcVecEnv([lambda: Fragile("call", work)] * 2) as vec:
            first, second = vec.call("reach")
    finally:
        torch.set_num_threads(threads)
    assert first[:2] == (10**6, 1)
    assert first[2] != second[2]


@pytest.mark.parametrize("bad", [{"num_workers": 0}, {"context": "thread"}, {"close_timeout": -1}])
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ProcVecEnv([Fragile], **bad)


KILLED_PARENT = """
import os, sekai

class Local(sekai.Env):
    observation_space = action_space = sekai.Discrete(9)
    def __init__(self, start):
        self.start = start
    def reset(self, *, seed=None, options=None):
        return sekai.ResetResult(self.start, {})
    step = None

sekai.register("Local-v0", Local)
env_fns = [lambda i=i: sekai.make("Local-v0", start=i) for i in (4, 5)]
vecs = [sekai.ProcVecEnv(env_fns, context="spawn", num_workers=1), sekai.ProcVecEnv(env_fns, context="fork")]
print([vec.reset().observations.tolist() for vec in vecs], flush=True)
os.kill(os.getpid(), 9)
"""


def test_spawned_workers_know_the_registry_and_all_end_with_their_parent():
    # The workers share the output pipes, so this returns only once they have all ended.
    run = subprocess.run([sys.executable, "-c", KILLED_PARENT], capture_output=True, text=True, timeout=300)
    assert run.stdout.strip() == "[[4, 5], [4, 5]]", run.stderr
