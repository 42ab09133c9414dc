"""A loop that stays one loop in a compiled graph, so that its length costs no compile time."""

from collections.abc import Callable

import torch

from sekai._tensors.layout import env_innermost
from sekai._tensors.trees import Tree, named_leaves, tree_map, with_leaves


def scan(step: Callable[[Tree, Tree], tuple[Tree, Tree]], carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
    """Run `step(carry, input) -> (carry, output)` along axis 1 of `inputs` [N, T, ...], for T of 1 or more.

    Returns the last carry and the outputs [N, T, ...].
    """
    if torch.compiler.is_compiling():
        return _in_graph(step, carry, inputs)
    outputs = []
    for index in range(_leaves(inputs)[0].shape[1]):
        carry, output = step(carry, tree_map(lambda leaf, at=index: leaf[:, at], inputs))
        outputs.append(output)
    return carry, tree_map(lambda *rows: torch.stack(rows, 1), *outputs)


def _in_graph(
    step: Callable[[Tree, Tree], tuple[Tree, Tree]], carry: Tree, inputs: Tree
) -> tuple[Tree, Tree]:
    """torch's loop takes flat lists of tensors that keep their strides and share no memory."""
    from torch._higher_order_ops.scan import scan as graph_scan  # private, so eager runs do without it

    def body(carried: list[torch.Tensor], given: list[torch.Tensor]) -> tuple[Tree, Tree]:
        after, output = step(with_leaves(carry, carried), with_leaves(inputs, given))
        return _copies(after), _copies(output)

    example = step(carry, tree_map(lambda leaf: leaf[:, 0], inputs))[1]
    last, outputs = graph_scan(body, _copies(carry), [leaf.movedim(1, 0) for leaf in _leaves(inputs)])
    return with_leaves(carry, last), with_leaves(example, [leaf.movedim(0, 1) for leaf in outputs])


def _leaves(tree: Tree) -> list[torch.Tensor]:
    return [leaf for _, leaf in named_leaves(tree)]


def _copies(tree: Tree) -> list[torch.Tensor]:
    return [env_innermost(leaf) for leaf in _leaves(tree)]
