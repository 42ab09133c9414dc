"""Watching what is compiled."""

import os
import tempfile

import torch

from sekai._engine.backends import compiled
from sekai._tensors import builds, internals


def record_graphs(monkeypatch, inductor=False):
    """A list that gains each graph, from an empty cache. Without `inductor`, graphs run as traced."""
    graphs = []
    _record_torch_compile(monkeypatch, graphs, inductor)
    _record_exports(monkeypatch, graphs, inductor)
    return graphs


def _record_torch_compile(monkeypatch, graphs, inductor):
    def build(graph, inputs):
        # A backend may abort and have torch trace the same call again, which builds nothing.
        built = torch._dynamo.lookup_backend("inductor")(graph, inputs) if inductor else graph.forward
        graphs.append(graph)
        return built

    def compile_whole(function):
        return torch.compile(function, fullgraph=True, dynamic=False, backend=build)

    monkeypatch.setattr(compiled, "compile_whole", compile_whole)


def _record_exports(monkeypatch, graphs, inductor):
    real_build = internals.build_package

    def build(program, path, style):
        if inductor:
            real_build(program, path, style)
        else:
            path.write_text(str(len(graphs)))
        graphs.append(program)

    def load(path):
        # The checks of the traced module refuse one row, which built code takes.
        return torch.no_grad()(graphs[int(path.read_text())].module(check_guards=False).forward)

    monkeypatch.setenv(builds.FOLDER_VARIABLE, tempfile.mkdtemp(dir=os.environ[builds.FOLDER_VARIABLE]))
    monkeypatch.setattr(builds, "_loaded", {})
    monkeypatch.setattr(internals, "build_package", build)
    if not inductor:
        monkeypatch.setattr(internals, "load_package", load)
