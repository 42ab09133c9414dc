"""The cache of built steps, and what happens when nothing can be built."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import sekai
from sekai._engine.backends.eager import fallbacks
from sekai._tensors import builds, internals
from tests.conformance.graphs import record_graphs
from tests.conformance.helpers import assert_same, eventful_run, rollout


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SEKAI_CACHE_DIR", str(tmp_path / "builds"))
    return tmp_path / "builds"


def fetch(key, content):
    """What the cache has for `key`, where a build would write `content`."""
    with builds.cached(key, lambda path: path.write_bytes(content)) as path:
        return path.read_bytes()


def test_an_entry_is_built_once_in_a_folder_that_only_its_owner_can_write_to(folder):
    assert [fetch("a", b"first"), fetch("a", b"second"), fetch("b", b"third")] == [
        b"first",
        b"first",
        b"third",
    ]
    assert len(list(folder.iterdir())) == 2
    assert os.name != "posix" or folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damaged", [b"", b"fir", b"fjrst"])
def test_a_damaged_entry_is_rebuilt(folder, damaged):
    fetch("a", b"first")
    next(folder.iterdir()).write_bytes(damaged)
    assert fetch("a", b"again") == fetch("a", b"later") == b"again"
    assert len(list(folder.iterdir())) == 1


def test_an_entry_under_another_keys_name_is_rebuilt(folder):
    fetch("a", b"first")
    (entry,) = folder.iterdir()
    entry.rename(folder / f"b{entry.name[1:]}")
    assert fetch("b", b"own") == b"own"


def test_a_build_that_fails_leaves_nothing(folder):
    def build(path):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), builds.cached("a", build):
        pass
    assert fetch("a", b"whole") == b"whole"


def test_several_may_build_one_entry_at_once(folder):
    all_building = threading.Barrier(4, timeout=30)

    def one(number):
        def build(path):
            all_building.wait()
            path.write_bytes(bytes([number % 2]) * 100_000)

        with builds.cached("a", build) as path:
            return path.read_bytes()

    wanted = [bytes([number % 2]) * 100_000 for number in range(4)]
    assert list(ThreadPoolExecutor(4).map(one, range(4))) == wanted
    assert fetch("a", b"again") in wanted


def test_a_folder_that_cannot_be_written_costs_only_a_warning(folder):
    folder.write_text("a file in its place")
    with pytest.warns(RuntimeWarning, match="SEKAI_CACHE_DIR"):
        assert fetch("a", b"first") == b"first"


def dealer(num_envs=4, **kwargs):
    return sekai.make_tensor("MarketMaking-v0", num_envs, n_steps=4, **kwargs)


def test_a_warm_start_neither_traces_nor_builds(monkeypatch):
    graphs = record_graphs(monkeypatch)
    rollout(dealer(compile=True))
    builds._loaded.clear()
    monkeypatch.setattr(torch.export, "export", lambda *_, **__: pytest.fail("it traced"))
    assert_same(rollout(dealer(9, compile=True, sigma=0.5)), rollout(dealer(9, sigma=0.5)), 1e-5)
    assert len(graphs) == 1


@pytest.mark.parametrize("change", ["torch", "processor", "threads", "choice", "dtype"])
@pytest.mark.slow
def test_a_build_is_not_used_for_what_it_was_not_made_for(monkeypatch, change):
    graphs = record_graphs(monkeypatch)
    monkeypatch.setattr(builds, "_toolchain", builds._toolchain.__wrapped__)
    rollout(dealer(compile=True))
    if change == "torch":
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.99.0"))
    elif change == "processor":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    elif change == "threads":
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
        monkeypatch.setattr(internals, "on_one_thread", lambda run: run)
    kwargs = {"choice": {"fill_rule": "linear"}, "dtype": {"dtype": torch.float64}}.get(change, {})
    assert_same(rollout(dealer(compile=True, **kwargs)), rollout(dealer(**kwargs)), 1e-5)
    assert len(graphs) == 2


SCALE = {"number": 2.0, "tensor": torch.tensor(1.0)}


class Scaled(sekai.tensor.RewardWrapper):
    pure = True

    def reward(self, reward):
        return reward * SCALE["number"] * SCALE["tensor"]


@pytest.mark.slow
def test_a_users_part_is_known_by_its_graph_and_not_by_its_source(monkeypatch):
    graphs = record_graphs(monkeypatch)
    for change, built in [({}, 1), ({}, 1), ({"number": 3.0}, 2), ({"tensor": torch.tensor(5.0)}, 3)]:
        for name, value in change.items():
            monkeypatch.setitem(SCALE, name, value)
        assert_same(rollout(Scaled(dealer(compile=True))), rollout(Scaled(dealer())), 1e-5)
        assert len(graphs) == built


def test_a_build_is_announced_once(monkeypatch, capsys):
    record_graphs(monkeypatch)
    internals.say_once.cache_clear()
    eventful_run(dealer(6, compile=True))
    printed = capsys.readouterr()
    assert not printed.out and printed.err.count("compiling") == 1 and str(builds.folder()) in printed.err


@pytest.mark.parametrize("missing", ["aoti_compile_and_package", "list_options"])
@pytest.mark.slow
def test_a_torch_that_cannot_build_warns_and_gives_the_same_results(folder, monkeypatch, missing):
    monkeypatch.setattr(builds, "_loaded", {})
    monkeypatch.delattr(f"torch._inductor.{missing}")
    with pytest.warns(RuntimeWarning, match=missing) as caught:
        results = eventful_run(dealer(6, compile=True))
    assert_same(results, eventful_run(dealer(6)))
    assert len(caught) == 1 and fallbacks.total() == 2  # the step, and the restart of some rows
    fallbacks.clear()


def in_a_new_process(code, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


AGAINST_EAGER = """
import sys, warnings, torch, sekai

def rewards(num_envs, **kwargs):
    env = sekai.make_tensor("OptimalExecution-v0", num_envs, **kwargs)
    env.reset(seed=0)
    return torch.stack([env.step(torch.full((num_envs, 1), 0.1))["reward"] for _ in range(3)])

torch.set_num_threads(2)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", RuntimeWarning)
    print(all(torch.allclose(rewards(n, compile=True), rewards(n), atol=1e-3) for n in (8, 100_000)))
print(sum("C++ compiler" in str(warning.message) for warning in caught), torch.get_num_threads())
print("torch._inductor.compile_fx" in sys.modules)
"""


@pytest.mark.slow
def test_without_a_compiler_it_warns_once_and_runs_all_the_same(folder, tmp_path):
    out, errors = in_a_new_process(AGAINST_EAGER, CXX=str(tmp_path / "no"), PATH=str(tmp_path)).communicate()
    assert out.split()[:2] == ["True", "1"], errors


@pytest.mark.slow
def test_processes_build_at_once_and_a_later_one_needs_no_compiler(folder, tmp_path):
    for process in [in_a_new_process(AGAINST_EAGER) for _ in range(2)]:
        out, errors = process.communicate()
        assert out.split() == ["True", "0", "2", "True"] and "compiling" in errors, errors
    out, errors = in_a_new_process(AGAINST_EAGER, CXX=str(tmp_path / "no"), PATH=str(tmp_path)).communicate()
    assert out.split() == ["True", "0", "2", "False"] and "compiling" not in errors, errors


RECORDING_COMPILER = """#!/bin/sh
echo " $* " >> "$0.log"
for argument; do
    shift
    case $argument in
        -mmove-max=256 | -mstore-max=256) {on_the_option} ;;
        *) set -- "$@" "$argument" ;;
    esac
done
exec g++ "$@"
"""


@pytest.mark.skipif(
    not shutil.which("g++") or not torch.backends.cpu.get_cpu_capability().startswith("AVX"),
    reason="needs g++ and a processor with AVX2",
)
@pytest.mark.parametrize("has_the_option", [True, False])
@pytest.mark.slow
def test_avx2_vectors_are_copied_whole_if_the_compiler_can(folder, tmp_path, has_the_option):
    compiler = tmp_path / "g++"
    compiler.write_text(RECORDING_COMPILER.format(on_the_option="true" if has_the_option else "exit 1"))
    compiler.chmod(0o700)
    variables = {"ATEN_CPU_CAPABILITY": "avx2", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "torch")}
    out, errors = in_a_new_process(AGAINST_EAGER, CXX=str(compiler), **variables).communicate()
    assert out.split()[:2] == ["True", "0"] and list(folder.glob("*.pt2")), errors
    commands = [line for line in (tmp_path / "g++.log").read_text().splitlines() if ".kernel.cpp " in line]
    assert {" -mmove-max=256 " in command for command in commands} == {has_the_option}


@pytest.mark.slow
def test_an_entry_that_is_whole_but_does_not_load_is_built_again(monkeypatch):
    graphs = record_graphs(monkeypatch)
    rollout(dealer(compile=True))
    builds._loaded.clear()
    load = internals.load_package

    def refuse_the_first(path):
        if path.read_text() == "0":
            raise internals.Unavailable("built against another library")
        return load(path)

    monkeypatch.setattr(internals, "load_package", refuse_the_first)
    assert_same(rollout(dealer(compile=True)), rollout(dealer()), 1e-5)
    assert len(graphs) == 2 and [path.read_text() for path in builds.folder().glob("*.pt2")] == ["1"]


def pure_reward(function):
    return type("Own", (sekai.tensor.RewardWrapper,), {"pure": True, "reward": lambda _, r: function(r)})


def test_a_branch_on_the_number_of_rows_is_not_built_into_one_graph(monkeypatch):
    graphs, wrap = record_graphs(monkeypatch), pure_reward(lambda r: r + 1 if r.shape[0] >= 32 else r)
    with pytest.warns(RuntimeWarning, match="number of rows"):
        assert_same(rollout(wrap(dealer(compile=True))), rollout(wrap(dealer())))
    fallbacks.clear()
    wrap = pure_reward(lambda r: r + 1 if r.shape[0] > 1 else r)
    assert_same(rollout(wrap(dealer(1, compile=True))), rollout(wrap(dealer(1))))
    assert not graphs


def test_a_part_that_draws_its_own_noise_is_not_built(monkeypatch):
    graphs = record_graphs(monkeypatch)
    with pytest.warns(RuntimeWarning, match="pure"):
        rollout(pure_reward(torch.randn_like)(dealer(compile=True)))
    assert not graphs
    fallbacks.clear()


def test_a_constant_of_a_dtype_that_numpy_lacks_is_built(monkeypatch):
    graphs, half = record_graphs(monkeypatch), torch.tensor([0.5], dtype=torch.bfloat16)
    wrap = pure_reward(lambda r: r * half)
    results = rollout(wrap(dealer(compile=True)))
    assert len(graphs) == 1 and not fallbacks
    with pytest.warns(RuntimeWarning, match="bfloat16"):  # uncompiled, it cannot be replayed
        assert_same(results, rollout(wrap(dealer())), 1e-5)
    fallbacks.clear()


@pytest.mark.slow
def test_threads_may_take_their_first_steps_together(monkeypatch):
    graphs = record_graphs(monkeypatch)

    def run(compile):
        return rollout(sekai.make_tensor("Market-v0", 3, lookback=2, compile=compile))

    with ThreadPoolExecutor(3) as pool:
        *compiled, eager = pool.map(run, [True, True, False])
    for results in compiled:
        assert_same(results, eager, 1e-4)
    assert len(graphs) == 1 and not torch.compiler.is_compiling()


def test_the_rate_of_jumps_builds_nothing(monkeypatch):
    graphs = record_graphs(monkeypatch)
    for rate in (1, 5, 50):
        kwargs = {"model": sekai.finance.MertonJumpDiffusion(jump_intensity=rate), "lookback": 2}
        env, eager = (sekai.make_tensor("Trading-v0", 4, compile=c, **kwargs) for c in (True, False))
        assert_same(rollout(env), rollout(eager), 1e-5)
    assert len(graphs) == 1


def test_a_build_that_gives_wrong_numbers_is_not_used(monkeypatch):
    def zeroed(run, inputs):
        return [torch.zeros_like(output) for output in run(inputs)]

    record_graphs(monkeypatch)
    load = internals.load_package
    monkeypatch.setattr(internals, "load_package", lambda path: partial(zeroed, load(path)))
    with pytest.warns(RuntimeWarning, match="other numbers"):
        assert_same(rollout(dealer(compile=True)), rollout(dealer()))
    fallbacks.clear()
