"""Nested tuples and dicts of tensors whose first axis runs over envs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

Tree = Any


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` leaf by leaf to trees of one structure. None is an empty tree."""
    if not isinstance(tree, (dict, tuple)):
        return None if tree is None else function(tree, *others)
    if isinstance(tree, dict) and not others:  # the usual case, in half the time
        return {key: function(x) if type(x) is Tensor else tree_map(function, x) for key, x in tree.items()}
    if isinstance(tree, dict):
        return {key: tree_map(function, tree[key], *[other[key] for other in others]) for key in tree}
    branches = zip(tree, *others, strict=True)
    items: list[Tree] = [None if alike[0] is None else tree_map(function, *alike) for alike in branches]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)


def copied(tree: Tree) -> Tree:
    """With a copy in C order of each tensor. Any other leaf stays as it is."""
    memory_format = torch.contiguous_format
    return tree_map(lambda x: x.clone(memory_format=memory_format) if isinstance(x, Tensor) else x, tree)


def named_leaves(tree: Tree, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yield ("outer/inner", leaf) in the order that `tree_map` visits."""
    if isinstance(tree, dict | tuple):
        keys = tree if isinstance(tree, dict) else getattr(tree, "_fields", range(len(tree)))
        for key, branch in zip(keys, tree.values() if isinstance(tree, dict) else tree, strict=True):
            yield from named_leaves(branch, f"{path}/{key}" if path else str(key))
    elif tree is not None:
        yield path, tree


def leaves(tree: Tree) -> list[Any]:
    """The leaves, in the order that `tree_map` visits."""
    if not isinstance(tree, (dict, tuple)):
        return [] if tree is None else [tree]
    return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in leaves(branch)]


def first_leaf(tree: Tree) -> Any:
    """The first of `leaves`, found without visiting the others; None for an empty tree."""
    if not isinstance(tree, dict | tuple):
        return tree
    for branch in tree.values() if isinstance(tree, dict) else tree:
        if (leaf := first_leaf(branch)) is not None:
            return leaf
    return None


def with_leaves(template: Tree, values: Iterable[Any]) -> Tree:
    """A tree of the structure of `template` that holds `values`, in the order of `leaves`."""
    in_order = iter(values)
    return tree_map(lambda _: next(in_order), template)


def per_env(mask: Tensor, like: Tensor) -> Tensor:
    """View `mask`, which covers the leading axes of `like`, so that it broadcasts over the rest."""
    return mask.reshape(*mask.shape, *[1] * (like.ndim - mask.ndim))


def slide(window: Tensor, row: Tensor) -> Tensor:
    """`window` [N, L, ...] without its oldest row, and with `row` [N, ...] as its newest."""
    return torch.cat([window[:, 1:], row[:, None]], 1)


def where_envs(mask: Tensor, chosen: Tree, rest: Tree) -> Tree:
    """New tensors in C order that take the envs in `mask` [N] from `chosen`."""

    def select(old: Tensor, new: Tensor) -> Tensor:
        if new is old:
            return old
        return torch.where(per_env(mask, old), new, old).to(old.dtype).contiguous()

    return tree_map(select, rest, chosen)


def put_envs(envs: Tensor, fresh: Tree, rest: Tree) -> Tree:
    """Copies of `rest`, with `fresh` [M, ...] written at the indices `envs` [M]."""
    return tree_map(lambda old, new: old.clone().index_copy_(0, envs, new), rest, fresh)
