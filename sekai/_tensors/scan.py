"""A loop whose body is built once, however long the loop is."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from sekai._tensors.trees import Tree, leaves, tree_map, with_leaves

Step = Callable[[Tree, Tree], tuple[Tree, Tree]]
_this_thread = threading.local()


def scan(step: Step, carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
    """Run `step(carry, input) -> (carry, output)` along axis 1 of `inputs` [N, T, ...], for T of 1 or more.

    Returns the last carry and the outputs [N, T, ...].
    """
    if torch.compiler.is_dynamo_compiling():
        return _in_graph(step, carry, inputs)
    return getattr(_this_thread, "scan", _looped)(step, carry, inputs)


@contextlib.contextmanager
def recorded_by(recorder: Callable[[Step, Tree, Tree], tuple[Tree, Tree]]) -> Iterator[None]:
    """Meanwhile `scan` in this thread calls `recorder`."""
    _this_thread.scan = recorder
    try:
        yield
    finally:
        _this_thread.scan = _looped


def _looped(step: Step, carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
    outputs = []
    for index in range(leaves(inputs)[0].shape[1]):
        carry, output = step(carry, tree_map(lambda leaf, at=index: leaf[:, at], inputs))
        outputs.append(output)
    return carry, tree_map(lambda *rows: torch.stack(rows, 1), *outputs)


def _in_graph(step: Step, carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
    """T calls of the same kernels. torch's own loop counts on the host, which a CUDA graph cannot do."""
    example = step(carry, tree_map(lambda leaf: leaf[:, 0], inputs))[1]

    def body(carried: list[torch.Tensor], given: list[torch.Tensor]) -> tuple[Tree, Tree]:
        after, output = step(with_leaves(carry, carried), with_leaves(inputs, given))
        return _copies(after), _copies(output)

    def turn(carried: Tree, given: Tree) -> tuple[Tree, Tree]:
        after, output = _compiled_once(body, _copies(carried), _copies(given))
        return with_leaves(carry, after), with_leaves(example, [twice[0] for twice in output])

    return _looped(turn, carry, inputs)


@torch.compiler.nested_compile_region
def _compiled_once(body: Step, carried: Tree, given: Tree) -> tuple[Tree, Tree]:
    """Each output comes twice over. torch would merge one that equals a carry, and then overwrite it."""
    after, output = body(carried, given)
    return after, [torch.stack([leaf, leaf]) for leaf in output]


def _copies(tree: Tree) -> list[torch.Tensor]:
    """Such a region takes flat lists of tensors that keep their strides and share no memory."""
    return [leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves(tree)]
