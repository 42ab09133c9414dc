"""torch.compile, set up so that each env gets whole graphs of its own."""

import functools
import types
import warnings
from collections.abc import Callable, Container
from typing import Any

import torch

from sekai._engine.backends.shortcut import Run, direct_call, watched
from sekai._tensors.layout import env_innermost
from sekai._tensors.trees import Tree, first_leaf, tree_map


def can_compile(device: torch.device) -> bool:
    """Whether graphs can be built for `device`. If a C++ compiler is what is missing, warn once."""
    if device.type != "cpu":
        return device.type != "meta"
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        _warn_of_no_compiler()
        return False
    return True


@functools.cache
def _warn_of_no_compiler() -> None:
    message = (
        "compile=True needs a C++ compiler and none was found, so sekai runs eager (same results, slower)"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class Graph:
    """A bound method from trees of tensors to a tree of tensors, compiled whole on its first call.

    The caller keeps the structure, dtypes and strides of the arguments the same. With `any_rows`, the
    arguments at those positions are trees of [M, ...], env axis innermost, and M may change.

    torch checks on every call that nothing the trace saw has changed, which takes longer than a small step.
    A `sealed` method depends on nothing that can, so from the second call on its kernels are called directly.
    """

    def __init__(self, method: Any, *, sealed: bool, any_rows: Container[int] = ()) -> None:
        self._method, self._sealed, self._any_rows = method, sealed, any_rows
        self._direct: Callable[..., Any] | None = None
        self._runs: list[Run] = []
        # torch caches graphs by code object and gives up after eight. With a copy of the code, envs never
        # compete for those places.
        function = method.__func__
        private = types.FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
        self._guarded = torch.compile(private, fullgraph=True, dynamic=False, backend=self._build)

    def __call__(self, *trees: Tree) -> Tree:
        if torch.compiler.is_compiling():  # a caller's own graph takes the method in
            return self._method(*trees)
        if self._direct is not None:
            return self._direct(trees)
        if self._sealed or self._any_rows:
            # A graph is specific to which of its inputs are one tensor, so none may be.
            copiers = (_with_any_rows if i in self._any_rows else torch.clone for i in range(len(trees)))
            trees = tuple(tree_map(copier, tree) for copier, tree in zip(copiers, trees, strict=True))
        result = self._guarded(self._method.__self__, *trees)
        shortcuts = (direct_call(run, trees, result, self._any_rows) for run in self._runs)
        self._direct = next(filter(None, shortcuts), None)
        self._runs.clear()
        return result

    def _build(self, graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        kernels = build_kernels(graph, examples)
        return watched(kernels, self._runs) if self._sealed else kernels


def build_kernels(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """Inductor's code for a traced graph."""
    from torch._inductor import config

    with config.patch({"cpp.dynamic_threads": True}):  # a sealed graph outlives `torch.set_num_threads`
        return torch._dynamo.lookup_backend("inductor")(graph, examples)


def piece(method: Any) -> Callable[..., Any]:
    """A sealed `Graph` all of whose arguments and results have any number of rows."""
    graph = Graph(method, sealed=True, any_rows=range(2**31))

    def run(*trees: Tree) -> Tree:
        if first_leaf(trees).shape[0] > 1:
            return graph(*trees)
        return tree_map(lambda leaf: leaf[:1], graph(*doubled(trees)))

    return run


def doubled(tree: Tree) -> Tree:
    """A lone row twice. One graph serves every row count except 1, which torch specialises on."""
    return tree_map(lambda leaf: env_innermost(torch.cat([leaf, leaf])), tree)


def _with_any_rows(tensor: torch.Tensor) -> torch.Tensor:
    copy = env_innermost(tensor)
    torch._dynamo.mark_dynamic(copy, 0)
    return copy
