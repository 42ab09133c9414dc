"""Real worker processes: how they start, fail and end."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import torch

import sekai
from sekai import Discrete, ProcVecEnv, VecEnvClosed, VecEnvWorkerError

# The start methods that are quick. Each of the three also runs in KILLED_PARENT.
forking = pytest.mark.parametrize("context", ["fork", "forkserver"])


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


@forking
@pytest.mark.parametrize("stage", ["construction", "reset", "step", "call"])
@pytest.mark.parametrize(("fault", "words"), [(explode, "in explode.*a planted fault"), (die, "signal 9")])
def test_a_failure_names_its_sub_env(stage, fault, words, context):
    with pytest.raises(VecEnvWorkerError, match=f"(?s){words}") as caught:
        vec = ProcVecEnv([Fragile, Fragile, lambda: Fragile(stage, fault)], num_workers=2, context=context)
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


@forking
def test_a_worker_killed_between_steps(context):
    vec = ProcVecEnv([lambda: Fragile("call", os.getpid)] * 4, num_workers=2, context=context)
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


@forking
def test_workers_compute_after_the_parent_has_used_its_threads(context):
    def work():
        return torch.ones(10**6).exp().numel(), torch.get_num_threads(), torch.rand(2).tolist()

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        work()
        with ProcVecEnv([lambda: Fragile("call", work)] * 2, context=context) as vec:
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
vecs = [sekai.ProcVecEnv(env_fns, context=method, num_workers=1) for method in ("spawn", "forkserver")]
vecs.append(sekai.ProcVecEnv(env_fns, context="fork"))
print([vec.reset().observations.tolist() for vec in vecs], flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_workers_of_every_start_method_know_the_registry_and_end_with_their_parent():
    # The workers share the output pipes, so this returns only once they have all ended.
    run = subprocess.run([sys.executable, "-c", KILLED_PARENT], capture_output=True, text=True, timeout=300)
    assert run.stdout.strip() == "[[4, 5], [4, 5], [4, 5]]", run.stderr


INTERRUPTED = """
import os, signal, time, sekai

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")

class Slow(sekai.Env):
    observation_space = action_space = sekai.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return sekai.ResetResult(0, {"pid": os.getpid()})
    def step(self, action):
        say("stepping")
        time.sleep(600)
    def close(self):
        say("closed")

def pids(vec):
    return [info["pid"] for info in vec.reset().infos]

def idle(*words):
    say(*words)
    while True:
        time.sleep(0.05)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
vec = sekai.ProcVecEnv([Slow] * 2, context="fork")
try:
    say(*pids(vec))
    vec.step([0, 0])
except KeyboardInterrupt:
    say("interrupted")
vec = sekai.ProcVecEnv([Slow] * 2, context="fork")
try:
    idle(*pids(vec))
except KeyboardInterrupt:
    idle(*pids(vec))
"""


@pytest.mark.slow
def test_ctrl_c_leaves_no_worker():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    script = subprocess.Popen([sys.executable, "-c", INTERRUPTED], start_new_session=True, **pipes)

    def hear():
        return script.stdout.readline().split()

    def press_ctrl_c():
        os.killpg(script.pid, signal.SIGINT)  # as a terminal does: the workers get it too

    try:
        # During a step the workers end, although the script goes on.
        busy = hear()
        assert [os.getpgid(int(pid)) for pid in busy] == [script.pid] * 2
        assert hear() == hear() == ["stepping"]
        press_ctrl_c()
        assert hear() == ["interrupted"]
        for pid in busy:
            with pytest.raises(ProcessLookupError):
                os.kill(int(pid), 0)

        # Between steps, a script that catches it keeps its workers.
        idle = hear()
        press_ctrl_c()
        assert hear() == idle

        # One that does not catch it closes its envs and takes its workers with it.
        press_ctrl_c()
        assert script.wait(60) == -signal.SIGINT
        with pytest.raises(ProcessLookupError):
            os.killpg(script.pid, 0)
        assert script.stdout.read().split() == ["closed"] * 2
        assert "Process-" not in script.stderr.read()  # the heading of a worker's traceback
    finally:
        with script, suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGKILL)
