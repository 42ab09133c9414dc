"""`import sekai` loads each name on first use. Only a fresh process can show what that loads."""

import importlib
import os
import pickle
import pkgutil
import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

import sekai
from sekai.cli._main import _parser
from sekai.utils._exports import _homes_in
from tests.pages import ROOT

HEAVY = {"torch", "tensordict", "torchrl", "pandas", "scipy", "numba", "matplotlib"}
HOMES = _homes_in(ROOT / "sekai" / "__init__.pyi")
SUBMODULES = {found.name for found in pkgutil.iter_modules(sekai.__path__) if not found.name.startswith("_")}


def python(*arguments):
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=variables)
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def imported_by(*arguments):
    """(what Python printed, the packages that it imported)."""
    done = python("-X", "importtime", *arguments)
    return done.stdout, {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}


@pytest.mark.parametrize(("line", "text"), [("--help", "usage: sekai"), ("list", "Trading-v0")])
def test_python_dash_m_answers_without_torch(line, text):
    printed, packages = imported_by("-m", "sekai", line)
    assert text in printed and "gymnasium" in packages and not packages & HEAVY


def test_the_script_answers_without_torch():
    script = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["sekai"]
    commands = _parser()._subparsers._group_actions[0].choices
    lines = ["--help", "--version", "list", *(f"{command} --help" for command in commands)]
    code = f"import pkgutil\nfor line in {lines}: assert pkgutil.resolve_name({script!r})(line.split()) == 0"
    printed, packages = imported_by("-c", code)
    assert all(f"usage: sekai {command}" in printed for command in commands) and "Trading-v0" in printed
    assert "gymnasium" in packages and not packages & HEAVY


def test_registering_imports_no_torch():
    code = """
import gymnasium, sekai
sekai.register("mine/Toy-v0", "toy:Toy", description="a toy")
print(sekai.spec("mine/Toy").description, gymnasium.spec("sekai/Trading-v0").id)
print(set(sekai.__all__) <= set(dir(sekai)), set(sekai.registry.__all__) <= set(dir(sekai.registry)))
"""
    printed, packages = imported_by("-c", code)
    assert printed == "a toy sekai/Trading-v0\nTrue True\n" and not packages & HEAVY


@pytest.mark.parametrize(
    "stub", sorted(ROOT.glob("sekai/**/__init__.pyi")), ids=lambda stub: stub.parent.name
)
def test_every_name_that_editors_are_shown_exists(stub):
    package = importlib.import_module(".".join(stub.parent.relative_to(ROOT).parts))
    assert package.__all__ and all(getattr(package, name) for name in package.__all__)


def test_every_public_submodule_is_listed():
    assert {name for name, home in HOMES.items() if home[0] == "sekai"} == SUBMODULES


@pytest.mark.parametrize("module", [sekai, sekai.registry, sekai.utils])
def test_an_unknown_name_is_an_attribute_error(module):
    with pytest.raises(AttributeError, match=f"'{module.__name__}' has no attribute 'mkae'"):
        _ = module.mkae


FIRST_USES = """
import os, sys, traceback
import pandas, scipy.stats, tensordict.nn, torch  # once, as they take far longer than sekai's own modules

for statement in sys.argv[1:]:
    if os.fork() == 0:
        try:
            exec("import sekai\\n" + statement, {})
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.wait()[1] == 0, statement
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="each statement runs in a fork")
def test_anything_can_be_the_first_use():
    nested = ["utils.masking.get_action_mask", "spaces.space_utils", "finance.metrics", "registry.make_vec"]
    one_from_each_home = {module: name for name, (module, _) in HOMES.items()}.values()
    firsts = [*SUBMODULES, *one_from_each_home, *nested, "tensor.TimeLimit", "tensor.from_numpy"]
    python(
        "-c",
        FIRST_USES,
        *(f"sekai.{name}" for name in firsts),
        "from sekai import *; make, Box, VecClipAction, space_utils, backtest",
        "import gymnasium; gymnasium.make('sekai/Trading-v0').reset(seed=0)",
        f"import pickle; pickle.loads({pickle.dumps(sekai.make('Trading-v0'))!r}).reset(seed=0)",
    )


@pytest.mark.slow
def test_a_fresh_worker_knows_an_id_although_its_parent_made_no_env():
    code = """
import sekai
sekai.register("mine/Short-v0", "sekai.envs.finance:TradingEnv", kwargs={"lookback": 7})
with sekai.ProcVecEnv([lambda: sekai.make("mine/Short-v0")], context="spawn") as env:
    print(env.get_attr("lookback"))
"""
    assert python("-c", code).stdout == "[7]\n"


def test_no_class_name_has_two_meanings():
    sources = Path(sekai.__file__).parent.rglob("*.py")
    names = [
        name
        for path in sources
        for name in re.findall(r"^class (\w+)", path.read_text("utf-8"), re.MULTILINE)
    ]
    assert [name for name, count in Counter(names).items() if count > 1] == []
