"""Programs that follow the user docs keep working."""

import difflib

import pytest

import sekai
from tests.compatibility.public_api import STORED, describe, public_modules

ADVICE = """The public names differ from public_api.txt.
A line that is removed or changed (-) can break a user's program: see docs/compatibility.md.
To store additions (+), run: python -m tests.compatibility.public_api
"""


def test_the_public_names_and_signatures_are_the_stored_ones():
    stored, present = STORED.read_text().splitlines(), describe()
    if changes := [*difflib.unified_diff(stored, present, "stored", "present", n=0, lineterm="")]:
        pytest.fail(ADVICE + "\n".join(line for line in changes if line[0] != "@"), pytrace=False)


def test_every_public_module_lists_its_names():
    silent = {module.__name__ for module in public_modules(sekai) if not hasattr(module, "__all__")}
    assert silent <= {"sekai.utils"}  # which only holds modules
