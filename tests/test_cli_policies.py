"""`sekai evaluate --policy`."""

import json
import sys

import pytest

import sekai
from sekai.cli import main

POLICIES = """
import torch

def long(observation):
    return torch.full(observation.shape[:1], 2)

def flat(env, observation):
    return torch.full((env.num_envs,), 1)

class Short(torch.nn.Module):
    def forward(self, observation):
        return torch.full(observation.shape[:1], 0)

class agent:
    actor = Short()

def build():
    return Short()

rate = 0.1
"""
SHORT_RUN = "evaluate Trading-v0 --episodes 4 --set episode_length=6"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    (tmp_path / "my_policies.py").write_text(POLICIES)
    (tmp_path / "broken.py").write_text("import no_such_library")
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda line: (main(line.split()), *capsys.readouterr())
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def results(run, line):
    status, out, err = run(f"{line} --json")
    assert (status, err) == (0, "")
    return json.loads(out)


def test_own_policies_are_compared_with_the_baselines(run):
    own = "--policy my_policies:long --policy my_policies:flat --policy my_policies.py:agent.actor"
    found = results(run, f"{SHORT_RUN} {own}")
    rows, baselines = found["policies"], sekai.baselines.for_env(sekai.make("Trading-v0"))
    assert list(rows) == ["long", "my_policies:flat", "agent.actor", *baselines]
    assert found["baseline"] == "buy_and_hold"
    assert rows["long"] == rows["buy_and_hold"] != rows["flat"]
    assert rows["my_policies:flat"] == rows["flat"] and rows["agent.actor"] == rows["always_short"]


def test_two_files_of_one_name_stay_apart(run, tmp_path):
    for folder, name in (("a", "flat"), ("b", "always_short")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"beside_{folder}.py").write_text(f"from sekai.baselines import {name} as act")
        (tmp_path / folder / "policy.py").write_text(f"from beside_{folder} import act")
    rows = results(run, f"{SHORT_RUN} --policy a/policy.py:act --policy b/policy.py:act")["policies"]
    assert rows["a/policy.py:act"] == rows["flat"] != rows["always_short"] == rows["b/policy.py:act"]


def test_a_policys_module_may_register_the_env_and_is_run_once(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sekai.registry._entries, "REGISTERED", dict(sekai.registry._entries.REGISTERED))
    registering = "import sekai\nsekai.register('Own-v0', 'sekai.dynamics._allocation.trading:Trading')"
    (tmp_path / "study.py").write_text(POLICIES + registering)
    line = SHORT_RUN.replace("Trading", "Own") + " --policy study:long --policy study.py:agent.actor"
    assert {"long", "agent.actor"} < set(results(run, line)["policies"])


def test_the_rate_and_the_baseline_reach_evaluate(run):
    env = sekai.make_tensor("Trading-v0", 4, episode_length=6)
    expected = sekai.evaluate(env, episodes=4, risk_free=0.5, baseline="flat", progress=False).to_dict()
    assert results(run, f"{SHORT_RUN} --risk-free 0.5 --baseline flat") == expected
    assert results(run, f"{SHORT_RUN} --baseline flat") != expected


@pytest.mark.slow
def test_own_policies_take_the_first_seats(run):
    line = "evaluate LimitOrderBook-v0 --episodes 2 --set n_agents=2 --set session_length=3"
    own = " --policy sekai.baselines:no_quotes"
    assert list(results(run, line)["policies"]) == ["trader_0", "trader_1"]
    assert list(results(run, line + own)["policies"]) == ["trader_0:no_quotes", "trader_1"]
    status, _, err = run(line + own * 3)
    assert status == 2 and "has 2 traders" in err


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        ("my_policies", "module:name"),
        ("my_policies:", "module:name"),
        ("no_such_module:long", "No module named 'no_such_module'"),
        ("no_such_file.py:long", "no file no_such_file.py"),
        ("broken:long", "no_such_library"),
        ("broken.py:long", "no_such_library"),
        ("script.py:long", "SystemExit"),
        ("my_policies:lung", "my_policies has no 'lung'"),
        ("my_policies:agent.critic", "has no 'agent.critic'"),
        ("my_policies:rate", "got 0.1"),
        ("my_policies:Short", "is a class"),
        ("my_policies:build", "must take (observation)"),
    ],
)
def test_what_is_no_policy_gets_one_line_and_status_2(run, reference, cause):
    status, out, err = run(f"{SHORT_RUN} --policy {reference}")
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err and "--policy" in err
