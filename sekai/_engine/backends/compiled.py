"""Plain `torch.compile`. Its guards cost time on every call, but notice when outside state has changed."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sekai._tensors.graph_inputs import structure, tensors_in, with_tensors
from sekai._tensors.internals import Unavailable, fall_back, require_compiler
from sekai._tensors.source import PythonSource
from sekai._tensors.trees import Tree, tree_map

Program = Callable[..., Tree]
_graphs: weakref.WeakKeyDictionary[Any, dict[Any, Program]] = weakref.WeakKeyDictionary()
_locks: dict[int, Any] = {}  # by process, as a forked one lacks the thread that holds its parent's


def built_on_first_call(build: Callable[..., Program], slower: Program) -> Program:
    """Calls `build(*trees)` once, and then what that returned. If it is `Unavailable`, `slower` is used."""
    built: list[Program] = []

    def run(*trees: Tree) -> Tree:
        if torch.compiler.is_dynamo_compiling():  # the caller's own graph takes the function in
            return slower(*trees)
        if not built:
            try:
                with _locks.setdefault(os.getpid(), threading.RLock()):  # only one capture can run at a time
                    built.append(build(*trees))
            except Unavailable as reason:
                fall_back(reason)
                built.append(slower)
        return built[0](*trees)

    return run


def compiled(function: Program, parts: Any, device: torch.device, owner: Any) -> Program:
    """`function(*parts, *trees)` as one graph. The graphs of an `owner` outlive a change of parameters."""

    def build(*example: Tree) -> Program:
        require_compiler(device)
        known, shape = _graphs.setdefault(owner, {}), structure(parts)
        graph = known.get((function, shape)) or compile_whole(_own_entry(function))
        if shape is not None:
            known[function, shape] = graph
        graph = partial(graph, *with_tensors(parts, tensors_in(parts, device)))
        return lambda *trees: _tidy(graph(*_tidy(trees)))

    return built_on_first_call(build, partial(function, *parts))


def compile_whole(function: Program) -> Program:
    """`function` as one graph."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def _own_entry(function: Program) -> Program:
    """A new function that calls `function`. torch keeps at most eight graphs for each piece of code."""
    source = PythonSource(function=function, rebuilt=_rebuilt, __name__=__name__)
    # torch wants code that names a real file.
    entry = source.function("*arguments", "rebuilt(function(*arguments))", __file__)
    entry.__code__ = entry.__code__.replace()
    return entry


def _rebuilt(tree: Tree) -> Tree:
    """A graph of torch 2.11 cannot return a NamedTuple that `_replace` made."""
    return tree_map(lambda leaf: leaf, tree)


def _tidy(tree: Tree) -> Tree:
    """`tree` in C order, and with no memory in it twice.

    A graph is specific to its inputs' strides and to which of them are one tensor. The compiler also merges
    equal results, so that a frame could share memory with the state.
    """
    seen = set()

    def once(tensor: Tensor) -> Tensor:
        tensor = tensor.clone() if tensor.data_ptr() in seen else tensor
        seen.add(tensor.data_ptr())
        # An axis of length 1 is in C order with any stride.
        is_odd = 1 in tensor.shape and tensor.stride() != torch.empty(tensor.shape, device="meta").stride()
        return tensor.reshape(-1).view(tensor.shape) if is_odd else tensor.contiguous()

    return tree_map(once, tree)
