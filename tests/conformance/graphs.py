"""Watching what is compiled."""

import torch

from sekai._engine.backends import compiled


def record_graphs(monkeypatch, inductor=False):
    """A list that gains each graph from now on. Without `inductor`, graphs run as traced, which is quick."""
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
