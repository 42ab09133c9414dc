"""Watching what torch.compile builds."""

import torch


def record_graphs(monkeypatch, inductor=False):
    """A list that gains each graph from now on. Without `inductor`, graphs run as traced, which is quick."""
    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor" if inductor else "eager")(graph, inputs)

    def compile(function, **settings):
        return real_compile(function, **settings | {"backend": backend})

    monkeypatch.setattr(torch, "compile", compile)
    return graphs
