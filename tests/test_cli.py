import dataclasses
import itertools
import runpy
import sys

import pytest

import sekai
from sekai.cli import _bench, main

MODULE = """
import sekai

calls = []

class Toy(sekai.Env):
    observation_space, action_space = sekai.Discrete(1), sekai.Discrete(2)
    metadata = {"author": "me"}

    def __init__(self, reward=0.0, label=None):
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        return sekai.ResetResult(0, {})

    def action_mask(self):
        return [0, 1]

    def step(self, action):
        calls.append(action)
        reward = len(calls) if self.reward == "count" else float(self.reward)
        return sekai.StepResult(0, reward, False, False, {})

sekai.register("mine/Toy-v0", Toy, max_episode_steps=7)
"""


@pytest.fixture
def run(capsys):
    def run(line):
        return main(line.split()), *capsys.readouterr()

    return run


@pytest.fixture
def toy(run, tmp_path, monkeypatch):
    (tmp_path / "toy_envs.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda line: run(f"-m toy_envs {line}")
    sekai.deregister("mine/Toy-v0")
    del sys.modules["toy_envs"]


def test_version_through_python_dash_m(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sekai", "--version"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("sekai", run_name="__main__")
    assert capsys.readouterr().out == f"sekai {sekai.__version__}\n"


def test_list(toy):
    rows = {line.split()[0]: line for line in toy("list")[1].splitlines()}
    assert set(rows) == {spec.id for spec in sekai.all_specs()}
    assert rows["Trading-v0"].endswith("[native vec]")
    assert toy("list --namespace mine") == (0, "mine/Toy-v0  7 steps  toy_envs:Toy\n", "")


def test_list_describes_each_market(run, monkeypatch):
    monkeypatch.setattr(sekai.registry._entries, "REGISTERED", dict(sekai.registry._entries.REGISTERED))
    sekai.register("mine/Lines-v0", "sekai.envs.finance:TradingEnv", description="said in\n  two lines")
    rows = {line.split()[0]: line for line in run("list")[1].splitlines()}
    assert rows["mine/Lines-v0"].endswith("said in two lines")
    markets = [spec for spec in sekai.all_specs() if str(spec.tensor_entry_point).startswith("sekai.")]
    assert len({spec.description for spec in markets}) == len(markets) > 0
    assert all(len(spec.description.split()) > 2 and spec.description in rows[spec.id] for spec in markets)


def parameters_in(info):
    """The words after each parameter's name."""
    return {line.split()[0]: line.split()[1:] for line in info.splitlines() if line.startswith("  ")}


def test_info_shows_each_default_and_what_differs(run):
    shown = parameters_in(run("info Portfolio-v0 --set lookback=60 --set episode_length=252")[1])
    assert shown.keys() == {
        field.name for field in dataclasses.fields(sekai.envs.finance.PortfolioEnv._market)
    }
    assert (shown["lookback"], shown["episode_length"]) == (["30", "60"], ["252"])
    assert (shown["transaction_cost"], shown["sampler"]) == (["0.001"], ["'random'"])


def test_info_takes_a_registered_argument_for_the_default(run, monkeypatch):
    def entry_point(size, lookback=3, **others):
        return sekai.make("Trading-v0", lookback=lookback, **others)

    monkeypatch.setattr(sekai.registry._entries, "REGISTERED", dict(sekai.registry._entries.REGISTERED))
    sekai.register("mine/Own-v0", entry_point, kwargs={"lookback": 9})
    shown = parameters_in(run("info mine/Own-v0 --set size=2 --set mu=0.5")[1])
    assert shown == {"size": ["(required)", "2"], "lookback": ["9"], "mu": ["(unknown)", "0.5"]}


def test_info_reads_literals_and_text(toy):
    status, out, _ = toy("info mine/Toy --set reward=[1,None] --set label=a=1+b")
    shown = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert status == 0
    assert shown["kwargs"] == "{'reward': [1, None], 'label': 'a=1+b'}"
    assert (shown["action_space"], shown["metadata"]) == ("Discrete(2)", "{'author': 'me'}")


@pytest.mark.parametrize(
    ("options", "status", "text"),
    [
        ("--strict --determinism", 0, "passed"),
        ("--set reward=nan", 0, "WARNING: reward holds NaN, at step 1 (9 times)"),
        ("--set reward=nan --strict", 1, "failed"),
        ("--set reward=much", 1, "ERROR: step() raised ValueError"),
        ("--set reward=count", 0, "passed"),
        ("--set reward=count --determinism", 1, "not deterministic"),
    ],
)
def test_check(toy, options, status, text):
    result = toy(f"check mine/Toy-v0 --steps 9 {options}")
    assert result[0] == status and text in result[1]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("", "of 1 env in"),
        ("--num-envs 3", "TradingVecEnv"),
        ("--num-envs 3 --mode native", "TradingVecEnv"),
        ("--num-envs 2 --mode sync", "SyncVecEnv"),
        ("--num-envs 3 --device cpu", "TradingTensorEnv on cpu"),
    ],
)
def test_bench_modes(run, options, text):
    status, out, err = run(f"bench Trading-v0 --steps 20 --set episode_length=8 {options}")
    assert (status, err) == (0, "") and text in out


def test_bench_times_only_the_steps_after_the_warm_up(toy, monkeypatch):
    toy("list")
    calls, sampled, sample = sys.modules["toy_envs"].calls, [], sekai.MultiDiscrete.sample
    monkeypatch.setattr(sekai.MultiDiscrete, "sample", lambda s, mask: sampled.append(1) or sample(s, mask))
    # On this clock a sub-env's step takes a quarter of a second, and sampling a minute.
    monkeypatch.setattr(_bench, "perf_counter", lambda: len(calls) / 4 + 60 * len(sampled))
    _, out, _ = toy("bench mine/Toy-v0 --steps 30 --num-envs 2")
    assert "in 15.000 s" in out and "\n4 env steps/s" in out
    assert len(calls) > 60 and set(calls) == {1}


def test_a_failing_env_gets_one_line(toy):
    status, _, err = toy("bench mine/Toy-v0 --set reward=much")
    assert status == 1 and err.count("\n") == 1 and "ValueError" in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *itertools.product(["info Tradin-v0", "check Tradin-v0", "bench Tradin-v0"], ["'Trading-v0'"]),
        ("", "command"),
        ("-m no_such_module list", "no_such_module"),
        ("info Trading-v0 --set lookback", "NAME=VALUE"),
        ("info Trading-v0 --set lookback=-1", "lookback"),
        ("check Trading-v0 --set colour=red", "colour"),
        ("check Trading-v0 --steps 99999999999", "--steps"),
        ("bench Trading-v0 --steps 0", "--steps"),
        ("bench Trading-v0 --num-envs 1.5", "--num-envs"),
        ("bench Trading-v0 --num-envs 99999999999", "num_envs"),
        ("bench Trading-v0 --mode sync --compile", "tensor mode"),
        ("bench Trading-v0 --mode native --workers 2", "proc mode"),
        ("bench Trading-v0 --device abacus", "abacus"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(run, line, cause):
    status, out, err = run(line)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--device abacus", "abacus"),
        ("--episodes 99999999999", "--episodes"),
        ("--set lookback=-1", "lookback"),
        ("--set device=cpu", "sets device itself"),
        ("--plot out.abacus", ".png"),
        ("--plot no/such/out.png", "no folder"),
        ("--risk-free 3%", "0.03 for 3%"),
        ("--risk-free nan", "--risk-free"),
        ("--baseline nobody", "buy_and_hold"),
    ],
)
def test_evaluate_refuses_a_mistake_before_any_work(run, options, cause):
    status, out, err = run(f"evaluate Trading-v0 {options}")
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_list_marks_what_make_vec_would_run_natively(run, monkeypatch):
    monkeypatch.setattr(sekai.registry._entries, "REGISTERED", {})
    dynamics = "sekai.dynamics._market_making.market:MarketMaking"
    sekai.register("Named", dynamics)
    sekai.register("Wrapped", dynamics, additional_wrappers=[sekai.ClipAction])
    sekai.register("Broken", "no_such_module:Env")
    native = {line.split()[0]: "[native vec]" in line for line in run("list")[1].splitlines()}
    assert native == {"Named": True, "Wrapped": False, "Broken": False}


def test_prices_for_market_v0_are_held_through_their_gaps(run, tmp_path):
    (tmp_path / "p.csv").write_text("a,b\n" + "1.5,2.5\n" * 300)
    status, shown, _ = run(f"info Market-v0 --prices {tmp_path / 'p.csv'}")
    assert status == 0 and parameters_in(shown)["gaps"] == ["'delist'", "'halt'"]
