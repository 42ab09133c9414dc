"""Plain `torch.compile`. Its guards cost time on every call, but notice when outside state has changed."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sekai._engine.backends.eager import Backend, BuiltOnFirstCall, Program, arranged
from sekai._tensors.graph_inputs import outline, structure, with_inputs
from sekai._tensors.internals import require_compiler
from sekai._tensors.layout import with_exact_strides
from sekai._tensors.source import Source
from sekai._tensors.trees import Tree, first_leaf, tree_map

_graphs: weakref.WeakKeyDictionary[Any, dict[Any, Program]] = weakref.WeakKeyDictionary()


class Compiled(Backend):
    """One graph for each function, for the whole batch. A call with fewer rows runs eagerly."""

    def __init__(self, world: Any, differentiable: bool) -> None:
        super().__init__(world, differentiable)
        self._graphs = _graphs.setdefault(world, {})  # they outlive a change of parameters

    def prepare(self, function: Program, *parts: Any) -> Program:
        eager = super().prepare(function, *parts)
        return BuiltOnFirstCall(partial(self._build, function, parts, eager), eager)

    def _build(self, function: Program, parts: Any, eager: Program, *example: Tree) -> Program:
        require_compiler(self.device)
        shape = structure(parts)
        graph = self._graphs.get((function, shape)) or compile_whole(_own_entry(function))
        if shape is not None:
            # torch would compile again for a new value of any number that the parts still show it.
            self._graphs[function, shape], parts = graph, outline(parts)
        graph = partial(graph, *with_inputs(parts, self.device))

        def run(*trees: Tree) -> Tree:
            if first_leaf(trees).shape[0] != self.num_envs:
                return eager(*trees)
            return self._call(
                lambda *given: _distinct(
                    graph(*_distinct(arranged(given, with_exact_strides, _exactly_contiguous)))
                ),
                *trees,
            )

        return run


def compile_whole(function: Program) -> Program:
    """`function` as one graph."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def _own_entry(function: Program) -> Program:
    """A new function that calls `function`. torch keeps at most eight graphs for each piece of code."""
    source = Source(function=function, rebuilt=_rebuilt, __name__=__name__)
    return source.function("*arguments", "rebuilt(function(*arguments))", __file__)  # torch wants a real file


def _rebuilt(tree: Tree) -> Tree:
    """A graph of torch 2.11 cannot return a NamedTuple that `_replace` made."""
    return tree_map(lambda leaf: leaf, tree)


def _exactly_contiguous(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(tensor.shape) if 1 in tensor.shape[1:] else tensor.contiguous()


def _distinct(tree: Tree) -> Tree:
    """`tree` with no memory in it twice.

    A graph is specific to which of its inputs are one tensor, and the compiler merges equal results, so
    that a frame could share memory with the state.
    """
    seen = set()

    def once(tensor: Tensor) -> Tensor:
        address = tensor.data_ptr()
        is_repeated = address in seen
        seen.add(address)
        return tensor.clone() if is_repeated else tensor

    return tree_map(once, tree)
