"""Compiled kernels inside CUDA graphs, so that a step is one launch and torch's guards cost nothing."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sekai._engine.backends.compiled import Program, built_on_first_call
from sekai._tensors.internals import Unavailable, copy_all, first_line
from sekai._tensors.trees import Tree, leaves, with_leaves


def record(run: Callable[[], Tree], device: torch.device) -> tuple[Callable[[], Any], Tree]:
    """(a function that repeats the kernels of `run`, the tensors that they write)."""
    with torch.cuda.device(device), _no_collection():
        before = torch.cuda.current_stream()
        try:
            graph = torch.cuda.CUDAGraph()
            # torch's default stream for capturing belongs to whichever device captured first.
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"):
                outputs = run()
        finally:
            torch.cuda.set_stream(before)  # when a capture is spoilt, torch raises before it does this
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


class CudaGraphs:
    """A CUDA graph reads and writes fixed buffers. The state stays in them, and is stepped in place.

    The graphs of one such object share buffers, so that what one returns passes to the next without a copy.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # by id

    def join(self, program: Program) -> Program:
        """`program`, whose first argument and first result are a state, as one launch."""
        return built_on_first_call(partial(self._capture, program), program)

    def copied(self, tree: Tree) -> Tree:
        """Results of joined programs, as tensors that no later call changes."""
        results = leaves(tree)
        copies = [torch.empty_like(result, memory_format=torch.contiguous_format) for result in results]
        copy_all(copies, results)
        return with_leaves(tree, copies)

    def _capture(self, program: Program, *example: Tree) -> Program:
        def buffer(given: Tensor) -> Tensor:
            return given if id(given) in self._buffers else given.clone(memory_format=torch.contiguous_format)

        with torch.inference_mode(False):  # later calls write to the buffers, in whichever mode
            inputs = [*map(buffer, leaves(example))]
            state, *arguments = with_leaves(example, inputs)
            program(state, *arguments)  # compiles and tunes the kernels, which a capture could not do
            try:
                replay, results = record(
                    partial(_step_in_place, program, state, *arguments), inputs[0].device
                )
            except Exception as error:
                raise Unavailable(
                    f"this step cannot be captured as a CUDA graph ({first_line(error)})"
                ) from error
        self._buffers.update({id(tensor): tensor for tensor in (*inputs, *leaves(results))})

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
