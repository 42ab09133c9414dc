"""Machine code that nothing uses any more is freed safely."""

import os
import subprocess
import sys

import pytest

OVERWRITE_FREED_MEMORY = {"MALLOC_PERTURB_": "165"}
# A long-lived process drops old builds. Freed in the wrong order, LLVM's objects crash it.
DROPS_BUILDS = """
import gc
from sekai._engine.kernel.native import MachineCode

for number in range(60):
    code = MachineCode(f"define i32 @f() #0 {{ ret i32 {number} }}", 0)
    assert code["f"]() == number
    if number % 2:
        code.cycle = code
    del code
    gc.collect()
"""


@pytest.mark.slow
def test_dropping_builds_does_not_crash_the_process():
    subprocess.run([sys.executable, "-c", DROPS_BUILDS], check=True, env=os.environ | OVERWRITE_FREED_MEMORY)
