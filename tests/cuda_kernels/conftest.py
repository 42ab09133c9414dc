"""`make test-cuda-kernels` runs this folder, with Triton on the path and its interpreter turned on."""

import os

import pytest
import torch

from sekai._engine.backends import compiled
from tests.engine.captures import capture_on_cpu

if os.environ.get("TRITON_INTERPRET") != "1":
    collect_ignore_glob = ["*.py"]


@pytest.fixture(scope="session")
def h100(tmp_path_factory):
    from tests.cuda_kernels import pretend_h100

    with pytest.MonkeyPatch.context() as patch:
        pretend_h100.install(patch, tmp_path_factory.mktemp("guard"))
        yield pretend_h100


@pytest.fixture
def gpu(h100, monkeypatch, tmp_path):
    """An `Interpreter`, in which a compiled CPU env runs the kernels that a GPU would."""
    from torch._inductor.graph import GraphLowering

    from tests.cuda_kernels.interpreter import Interpreter

    def compile_whole(function):
        return torch.compile(function, fullgraph=True, dynamic=False, backend=h100.lower_for_gpu)

    interpreter = Interpreter(tmp_path)
    capture_on_cpu(monkeypatch, watched=False)
    monkeypatch.setattr(compiled, "compile_whole", compile_whole)
    monkeypatch.setattr(
        GraphLowering, "_compile_to_module_lines", lambda *given: interpreter.load_wrapper(*given)
    )
    yield interpreter
    torch.compiler.reset()
