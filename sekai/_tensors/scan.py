"""A loop whose body is compiled once, however long the loop is."""

from collections.abc import Callable

import torch

from sekai._tensors.internals import graph_scan
from sekai._tensors.layout import env_innermost
from sekai._tensors.tracing import is_traced
from sekai._tensors.trees import Tree, leaves, tree_map, with_leaves
from sekai._tensors.windows import slid_copy

Step = Callable[[Tree, Tree], tuple[Tree, Tree]]


def scan(step: Step, carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
    """Run `step(carry, input) -> (carry, output)` along axis 1 of `inputs` [N, T, ...], for T of 1 or more.

    Returns the last carry and the outputs [N, T, ...].
    """
    if is_traced():
        return _in_graph(step, carry, inputs)
    return _looped(step, carry, inputs)


def _looped(step: Step, carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
    outputs = []
    for index in range(leaves(inputs)[0].shape[1]):
        carry, output = step(carry, tree_map(lambda leaf, at=index: leaf[:, at], inputs))
        outputs.append(output)
    return carry, tree_map(lambda *rows: torch.stack(rows, 1), *outputs)


def _in_graph(step: Step, carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
    """torch's loops take flat lists of tensors that keep their strides and share no memory."""

    def body(carried: list[torch.Tensor], given: list[torch.Tensor]) -> tuple[Tree, Tree]:
        after, output = step(with_leaves(carry, carried), with_leaves(inputs, given))
        return _copies(after), _copies(output)

    example, flat = step(carry, tree_map(lambda leaf: leaf[:, 0], inputs))[1], leaves(inputs)
    if flat[0].is_cpu and graph_scan is not None:
        if any(leaf.shape[1:].numel() == 1 for leaf in leaves(example)):
            return _carrying_outputs(body, carry, flat, example)
        last, outputs = graph_scan(body, _copies(carry), [leaf.movedim(1, 0) for leaf in flat])
        return with_leaves(carry, last), with_leaves(example, [leaf.movedim(0, 1) for leaf in outputs])
    # `graph_scan` counts on the host, which a CUDA graph cannot do. These are T calls of the same kernels.
    last, rows = _copies(carry), []
    for index in range(flat[0].shape[1]):
        last, output = _compiled_once(body, last, _copies(tuple(leaf[:, index] for leaf in flat)))
        rows.append([twice[0] for twice in output])
    return with_leaves(carry, last), with_leaves(
        example, [torch.stack(row, 1) for row in zip(*rows, strict=True)]
    )


def _carrying_outputs(
    body: Step, carry: Tree, inputs: list[torch.Tensor], example: Tree
) -> tuple[Tree, Tree]:
    """The loop with its outputs as part of the carry, which copies them on every turn.

    Where an output has one number a row, torch 2.13 builds code that reads it before the loop has run.
    """
    length, count = inputs[0].shape[1], len(leaves(carry))
    windows = [
        env_innermost(torch.zeros_like(leaf)[:, None].expand(-1, length, *leaf.shape[1:]))
        for leaf in leaves(example)
    ]

    def sliding(carried: list[torch.Tensor], given: list[torch.Tensor]) -> tuple[Tree, Tree]:
        after, rows = body(carried[:count], given)
        return after + [slid_copy(*pair) for pair in zip(carried[count:], rows, strict=True)], []

    last, _ = graph_scan(sliding, _copies(carry) + windows, [leaf.movedim(1, 0) for leaf in inputs])
    return with_leaves(carry, last[:count]), with_leaves(example, last[count:])


@torch.compiler.nested_compile_region
def _compiled_once(body: Step, carried: Tree, given: Tree) -> tuple[Tree, Tree]:
    """Each output comes twice over. torch would merge one that equals a carry, and then overwrite it."""
    after, output = body(carried, given)
    return after, [torch.stack([leaf, leaf]) for leaf in output]


def _copies(tree: Tree) -> list[torch.Tensor]:
    return [env_innermost(leaf) for leaf in leaves(tree)]
