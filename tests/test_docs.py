"""The manual's code runs, its links lead somewhere, and its signatures are the code's."""

import inspect
import re
import shlex
import sys
import tomllib
import types

import numpy as np
import pandas as pd
import pytest
import torch

import sekai
from sekai.cli import main
from tests.conformance import how_to
from tests.conformance.graphs import record_graphs
from tests.pages import PAGES, ROOT, blocks
from tests.signatures import agrees, as_signature, mentions, signatures_named

COMMANDS = [
    line
    for page in PAGES
    for block in blocks(page, "sh", "bash", "console")
    for line in block.splitlines()
    if line.startswith("sekai ")
]

# What the pages write as a call, though it is no function of sekai's. Any other unknown name is a mistake.
FORMULAS = {"entropic", "exp", "floor", "len", "log", "max", "min", "sum"}
THE_READERS_OWN = {"policy", "train"}
OF_OTHER_LIBRARIES = {
    *("PPO.load", "action_masks", "backward", "cat", "contiguous", "eager", "figure.savefig", "math.sqrt"),
    *("render", "np.random.default_rng", "time.process_time", "torch.load", "torch.set_num_threads"),
    *("torch.get_num_threads", "torchrl.modules.MaskedCategorical", "torchrl_env.compile", "help"),
}


@pytest.fixture
def new_user(monkeypatch, tmp_path):
    """An empty folder, only the built-in ids, and graphs that run as traced."""
    monkeypatch.chdir(tmp_path)
    built_in = {spec.id: spec for spec in sekai.all_specs() if str(spec.entry_point).startswith("sekai.")}
    monkeypatch.setattr(sekai.registry._entries, "REGISTERED", built_in)
    record_graphs(monkeypatch)
    with torch.random.fork_rng():
        yield


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name)
def test_a_pages_blocks_run_in_order(page, new_user, monkeypatch):
    script = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", script)
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), vars(script))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_succeeds(command, new_user, tmp_path, monkeypatch):
    (tmp_path / "my_envs.py").write_text(how_to.SOURCE.replace(how_to.ID, "mine/Toy-v0"))
    prices = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, (120, 3)).cumsum(0))
    pd.DataFrame(prices, pd.bdate_range("2020-01-01", periods=120, name="date"), list("ABC")).to_csv(
        "prices.csv"
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "my_envs", raising=False)
    assert main(shlex.split(command, comments=True)[1:]) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
    for path in re.findall(r"`((?:examples|tests|benchmarks|sekai)/[\w/]+\.py)", text):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_how_to_market_is_short():
    assert len(how_to.SOURCE.strip().splitlines()) < 80


def test_the_architecture_table_is_the_import_contract():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (`.*?`) \|", page.split("\n## ")[1], re.MULTILINE)
    assert [re.findall(r"\w+", cell) for cell in first_cells] == [re.findall(r"\w+", one) for one in layers]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_signatures_match_the_code(page):
    wrong = [
        f"{name}({arguments})"
        for name, arguments in mentions(page)
        if name not in FORMULAS | THE_READERS_OWN | OF_OTHER_LIBRARIES
        and not any(agrees(arguments, real) for real in signatures_named(name))
    ]
    assert wrong == []


def test_many_signatures_are_compared():
    found = {mention for page in PAGES for mention in mentions(page)}
    compared = [name for name, arguments in found if signatures_named(name) and as_signature(arguments)]
    assert len(compared) > 100


@pytest.mark.parametrize(
    ("shown", "is_right"),
    [
        ("x, window=5, step=1, *, limit=None", True),
        ("x, window=5", True),
        ("x, *, limit=None", True),
        ("prices[0], limit=3", True),
        ("y, window=5", False),
        ("x, step=1, window=5", False),
        ("x, step=1", False),
        ("x, window=5, step=1, limit=None", False),
        ("x, *, window=5", False),
        ("x, window=6", False),
        ("x, window", False),
        ("*, limit=None", False),
        ("x, limit=", False),
        ("prices[0], cap=3", False),
    ],
)
def test_the_comparison_notices_names_order_keyword_marks_and_defaults(shown, is_right):
    real = inspect.signature(lambda x, window=5, step=1, *, limit=None: None)
    assert agrees(shown, real) == is_right
