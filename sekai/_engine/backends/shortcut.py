"""Calling compiled kernels without torch's wrappers, once one call has shown that they only route tensors."""

import threading
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple
from unittest import mock

from torch import Tensor

from sekai._tensors.source import Source
from sekai._tensors.trees import Tree, named_leaves

_PATCHING = threading.Lock()


class Run(NamedTuple):
    """One call, at one depth of the wrappers."""

    function: Callable[[list[Any]], Sequence[Any]]
    inputs: Sequence[Any]
    outputs: Sequence[Any]


def watched(kernels: Callable[..., Any], runs: list[Run]) -> Callable[..., Any]:
    """`kernels`, which adds each call to `runs`: first as inductor's own code saw it, then as given."""
    from torch._inductor.output_code import CompiledFxGraph

    with _PATCHING:
        call = CompiledFxGraph.__call__

    def run(*inputs: Any) -> Any:
        inner = []

        def noted(graph: Any, arguments: list[Any]) -> Any:
            given, results = tuple(arguments), call(graph, arguments)  # the call empties its list
            inner.append(Run(graph.current_callable, given, tuple(results)))
            return results

        # A graph that comes from the cache passes through no hook that would hand it over.
        with _PATCHING, mock.patch.object(CompiledFxGraph, "__call__", noted):
            outputs = kernels(*inputs)
        # A result that is not handed on may be one that a wrapper copies into an input.
        if len(inner) == 1 and _among(inner[0].outputs, outputs) and _among(inner[0].inputs, inputs):
            runs.append(inner[0])
        runs.append(Run(lambda arguments: kernels(*arguments), inputs, outputs))
        return outputs

    return run


def _among(values: Sequence[Any], others: Sequence[Any]) -> bool:
    return {id(value) for value in values if isinstance(value, Tensor)} <= {*map(id, others)}


def direct_call(run: Run, trees: Tree, result: Tree, any_rows: Container[int]) -> Callable[..., Any] | None:
    """The way from `trees` through `run` to `result`, as a function of such trees; None if there is more."""
    source, known, rows = Source(kernels=run.function), {}, {}
    for position, tree in enumerate(trees):
        for expression, leaf in source.leaves(tree, f"trees[{position}]"):
            known[id(leaf)] = expression
            if position in any_rows:
                rows[len(leaf)] = f"{expression}.shape[0]"
    if not all(isinstance(value, Tensor) or value in rows for value in run.inputs):
        return None
    arguments = [
        known.get(id(value)) or source.constant(value) if isinstance(value, Tensor) else rows[value]
        for value in run.inputs
    ]
    known |= {id(output): f"outputs[{index}]" for index, output in enumerate(run.outputs)}
    if not all(id(leaf) in known for _, leaf in named_leaves(result)):
        return None
    source.lines.append(f"outputs = kernels([{', '.join(arguments)}])")
    return source.function("trees", source.tree(result, lambda leaf: known[id(leaf)]))
