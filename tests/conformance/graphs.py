"""Watching what torch.compile builds."""

import torch


def record_graphs(monkeypatch, inductor=False):
    """A list that gains each graph from now on. Without `inductor`, graphs run as traced, which is quick."""
    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):
        # A backend may abort and have torch trace the same call again, which builds nothing.
        built = torch._dynamo.lookup_backend("inductor" if inductor else "eager")(graph, inputs)
        graphs.append(graph)
        return built

    def compile(function, **settings):
        return real_compile(function, **settings | {"backend": backend})

    monkeypatch.setattr(torch, "compile", compile)
    return graphs
