"""Watching what is compiled."""

import torch

from sekai._engine.backends import compiled
from sekai._engine.kernel import copying, native


def record_builds(monkeypatch):
    """A list that gains the IR of each distinct kernel that is used from now on."""
    builds, real = [], native.machine_code

    def machine_code(text, effort):
        if text not in builds and text != copying._text():  # that one is no market's
            builds.append(text)
        return real(text, effort)

    monkeypatch.setattr(native, "machine_code", machine_code)
    return builds


def record_graphs(monkeypatch, inductor=False):
    """A list that gains each graph of `torch.compile`. Without `inductor`, graphs run as traced."""
    graphs = []

    def build(graph, inputs):
        # A backend may abort and have torch trace the same call again, which builds nothing.
        built = torch._dynamo.lookup_backend("inductor")(graph, inputs) if inductor else graph.forward
        graphs.append(graph)
        return built

    def compile_whole(function):
        return torch.compile(function, fullgraph=True, dynamic=False, backend=build)

    monkeypatch.setattr(compiled, "compile_whole", compile_whole)
    return graphs
