"""Watching what torch.compile builds."""

from sekai._engine.backends import compiler


def record_graphs(monkeypatch, inductor=False):
    """A list that gains each graph from now on. Without `inductor`, graphs run as traced, which is quick."""
    graphs, real_build = [], compiler.build_kernels

    def build(graph, inputs):
        # A backend may abort and have torch trace the same call again, which builds nothing.
        built = real_build(graph, inputs) if inductor else graph.forward
        graphs.append(graph)
        return built

    monkeypatch.setattr(compiler, "build_kernels", build)
    return graphs
