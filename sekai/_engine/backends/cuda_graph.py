"""Compiled kernels inside CUDA graphs, so that a step is one launch and torch's guards cost nothing."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sekai._engine.backends.compiled import Compiled
from sekai._engine.backends.eager import BuiltOnFirstCall, Program, arranged
from sekai._tensors.internals import copy_all
from sekai._tensors.layout import with_exact_strides
from sekai._tensors.trees import Tree, first_leaf, leaves, with_leaves


def record(run: Callable[[], Tree], device: torch.device) -> tuple[Callable[[], Any], Tree]:
    """(a function that repeats the kernels of `run`, the tensors that they write)."""
    with torch.cuda.device(device), _no_collection():
        graph = torch.cuda.CUDAGraph()
        # torch's default stream for capturing belongs to whichever device captured first.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"):
            outputs = run()
    return graph.replay, outputs


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage may hold another env's graph, and freeing that during a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraphs(Compiled):
    """A CUDA graph reads and writes fixed buffers. The state stays in them, and is stepped in place.

    The graphs of one backend share buffers, so that what one returns passes to the next without a copy.
    """

    steps_in_place = True

    def __init__(self, world: Any, differentiable: bool) -> None:
        super().__init__(world, differentiable)
        self._buffers: dict[int, Tensor] = {}  # by id

    def join(self, program: Program) -> Program:
        captured = BuiltOnFirstCall(partial(_capture, program, self._buffers), program)
        count = self.num_envs
        return lambda *trees: (captured if first_leaf(trees).shape[0] == count else program)(*trees)

    def hand_out(self, tree: Tree) -> Tree:
        results = leaves(tree)
        copies = [torch.empty_like(result) for result in results]
        copy_all(copies, results)
        return with_leaves(tree, copies)


def _capture(program: Program, buffers: dict[int, Tensor], *example: Tree) -> Program:
    with torch.inference_mode(False):  # later calls write to the buffers, in whichever mode
        pairs = zip(leaves(example), leaves(arranged(example, with_exact_strides)), strict=True)
        inputs = [given if id(given) in buffers else tidy.clone() for given, tidy in pairs]
        state, *arguments = with_leaves(example, inputs)
        program(state, *arguments)  # compiles and tunes the kernels, which a capture could not do
        replay, results = record(partial(_step_in_place, program, state, *arguments), inputs[0].device)
    buffers.update({id(tensor): tensor for tensor in (*inputs, *leaves(results))})

    def run(*trees: Tree) -> Tree:
        stale = [pair for pair in zip(inputs, leaves(trees), strict=True) if pair[0] is not pair[1]]
        copy_all([buffer for buffer, _ in stale], [given for _, given in stale])
        replay()
        return state, *results

    return run


def _step_in_place(program: Program, state: Tree, *arguments: Tree) -> tuple[Tree, ...]:
    after, *results = program(state, *arguments)
    changed = [pair for pair in zip(leaves(state), leaves(after), strict=True) if pair[0] is not pair[1]]
    # A new value that is an old one under another name would be overwritten before it is read.
    old = {buffer.untyped_storage().data_ptr() for buffer in leaves(state)}
    values = [new.clone() if new.untyped_storage().data_ptr() in old else new for _, new in changed]
    copy_all([buffer for buffer, _ in changed], values)
    return tuple(results)
