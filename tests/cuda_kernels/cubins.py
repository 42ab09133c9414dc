"""Compiles the kernels in the files that are named on the command line for sm_90, and prints how many.

It needs a process of its own, since Triton either interprets or compiles from the moment it is imported.
"""

import sys
from pathlib import Path

import triton
from torch._inductor.runtime import triton_helpers
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.cuda_kernels.interpreter import imported

SM_90 = GPUTarget("cuda", 90, 32)


def cubin(path):
    """The machine code of the kernel in `path`, with the first of the settings that inductor would try."""
    module = imported(path.read_text(), path.parent)
    (tuner,) = (value for value in vars(module).values() if hasattr(value, "triton_meta"))
    settings = tuner.configs[0]
    meta = tuner._create_compile_meta(settings)
    source = ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
    return triton.compile(source, SM_90, tuner._create_compile_options(settings, meta)).asm["cubin"]


if __name__ == "__main__":
    triton_helpers.set_driver_to_gpu = lambda: None
    print(sum(cubin(Path(name)).startswith(b"\x7fELF") for name in sys.argv[1:]))
