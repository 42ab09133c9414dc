"""torch.compile, set up so that each env gets whole graphs of its own."""

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from sekai.utils._trees import env_innermost, tree_map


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


def with_any_row_count(tensor: torch.Tensor) -> torch.Tensor:
    """A copy whose first axis a graph will not be specific to."""
    copy = env_innermost(tensor)
    torch._dynamo.mark_dynamic(copy, 0)
    return copy


def compiled(method: Any) -> Callable[..., Any]:
    """A bound method as one graph, built on its first call."""
    # torch caches graphs by code object and gives up after eight. With a copy of the code, envs never
    # compete for those places.
    function = method.__func__
    private = types.FunctionType(function.__code__.replace(), function.__globals__, function.__name__)
    return functools.partial(torch.compile(private, fullgraph=True, dynamic=False), method.__self__)


def compiled_piece(method: Any) -> Callable[..., Any]:
    """`compiled`, for any number of rows. Its arguments and results keep the env axis innermost."""
    graph, is_built = compiled(method), False

    def run(*trees: Any) -> Any:
        nonlocal is_built
        rows = trees
        while not isinstance(rows, torch.Tensor):
            rows = rows[0]
        if len(rows) == 1:  # torch would build another graph for one row
            return tree_map(
                lambda leaf: leaf[:1], run(*tree_map(lambda leaf: torch.cat([leaf, leaf]), trees))
            )
        if not is_built:
            trees, is_built = tree_map(with_any_row_count, trees), True
        return graph(*trees)

    return run
