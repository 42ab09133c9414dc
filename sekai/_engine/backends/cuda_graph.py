"""Replaying a compiled function as one CUDA graph, in place of launching its kernels one by one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sekai._tensors.trees import Tree, named_leaves, tree_map, with_leaves


def record(run: Callable[[], Tree], device: torch.device) -> tuple[Callable[[], Any], Tree]:
    """(a function that repeats the kernels of `run`, the tensors that they write)."""
    with torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        # torch's default stream for capturing belongs to whichever device captured first.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"):
            outputs = run()
    return graph.replay, outputs


class Captured:
    """`function`, from trees of tensors [N, ...] to one, which launches kernels and reads nothing back.

    The first calls compile and tune it. A graph reads and writes fixed memory, so arguments are copied in and
    results out, and no later call changes a result. Calls with another number of rows launch as usual.
    """

    _WARM_UP = 2

    def __init__(self, function: Callable[..., Tree]) -> None:
        self._function, self._calls, self._rows = function, 0, 0
        self._replay: Callable[[], Any] | None = None

    def __call__(self, *trees: Tree) -> Tree:
        given = _leaves(trees)
        self._rows = self._rows or len(given[0])
        if len(given[0]) != self._rows or torch.compiler.is_compiling():
            return self._function(*trees)
        if self._replay is None:
            self._calls += 1
            if self._calls <= self._WARM_UP:
                return self._function(*trees)
            with torch.inference_mode(False):  # later calls write to these, in whichever mode
                inputs = tree_map(torch.clone, trees)
            self._replay, self._result = record(lambda: self._function(*inputs), given[0].device)
            self._inputs, self._outputs = _leaves(inputs), _leaves(self._result)
        _copy(self._inputs, given)
        self._replay()
        fresh = [torch.empty_like(output) for output in self._outputs]
        _copy(fresh, self._outputs)
        return with_leaves(self._result, fresh)


def _leaves(tree: Tree) -> list[Tensor]:
    return [leaf for _, leaf in named_leaves(tree)]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One launch for each dtype."""
    for dtype in {target.dtype for target in targets}:
        alike = [index for index, target in enumerate(targets) if target.dtype == dtype]
        torch._foreach_copy_([targets[index] for index in alike], [sources[index] for index in alike])
