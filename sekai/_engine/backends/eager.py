"""The interface of a backend. The base class is the one that always works: torch, operator by operator."""

import collections
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sekai._engine.state import EnvState, map_rows
from sekai._engine.world import World
from sekai._tensors.internals import Unavailable, warn_once
from sekai._tensors.layout import laid_out
from sekai._tensors.trees import Tree, tree_map

Program = Callable[..., Tree]

# By reason, how often a faster way was given up for a slower one in this process. Tests read it.
fallbacks: collections.Counter[str] = collections.Counter()

# torch can export only one function at a time. A forked child gets a new lock, as it lacks the holder.
_building = [threading.RLock()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _building.insert(0, threading.RLock()))


class Backend:
    """Runs the pure functions of one world."""

    checks_actions = False  # whether the step should check its own actions, as that is quicker
    steps_in_place = False  # whether a joined function overwrites the state that it is given

    def __init__(self, world: World, differentiable: bool) -> None:
        self.num_envs, self.device, self.differentiable = world.num_envs, world.device, differentiable

    def prepare(self, function: Program, *parts: Any) -> Program:
        """`function(*parts, *trees)` as a function of the trees, whose structure must stay the same."""
        return partial(self._call, partial(function, *parts))

    def join(self, program: Program) -> Program:
        """`program`, which calls prepared functions and torch, as one launch where that is possible.

        Its first argument is a state, and so is its first result. Pass other results through `hand_out`.
        """
        return program

    def hand_out(self, tree: Tree) -> Tree:
        """Results of joined programs, as tensors that no later call changes."""
        return tree

    def is_autocast(self) -> bool:
        """Whether the caller has autocast on, which is meant for a policy and would round prices."""
        return self.device.type != "meta" and torch.is_autocast_enabled(self.device.type)

    def _call(self, function: Program, *trees: Tree) -> Tree:
        if self.is_autocast():
            with torch.autocast(self.device.type, enabled=False):
                return self._call(function, *trees)
        trees = arranged(trees)
        return function(*trees) if self.differentiable else without_gradients(function, *trees)


class BuiltOnFirstCall:
    """Calls `build(*trees)` once, and then what that returned. If it is `Unavailable`, `slower` is used."""

    def __init__(self, build: Callable[..., Program], slower: Program) -> None:
        self._build, self._slower = build, slower
        self._program: Program | None = None

    def __call__(self, *trees: Tree) -> Tree:
        if torch.compiler.is_dynamo_compiling():  # the caller's own graph takes the function in
            return self._slower(*trees)
        if self._program is None:
            try:
                with _building[0]:
                    self._program = self._build(*trees)
            except Unavailable as reason:
                fall_back(reason)
                self._program = self._slower
        return self._program(*trees)


def fall_back(reason: Unavailable) -> None:
    """Count a fallback, and tell the user of it once."""
    fallbacks[str(reason)] += 1
    warn_once(f"{reason}, so sekai takes a slower way to the same results")


def arranged(
    trees: tuple[Tree, ...], inner: Any = laid_out, plain: Any = Tensor.contiguous, shared: Any = None
) -> Any:
    """The arguments of a program in the layout that every backend computes on.

    The rounding of a sum depends on the layout, and so does a compiled graph. Tensors in a tree get `inner`,
    which puts the env axis innermost. A lone tensor and a state's shared tensors get `plain`.
    """

    def arrange(tree: Tree) -> Tree:
        if isinstance(tree, EnvState):
            whole = tree_map(shared or plain, (tree.shared, tree.samples, tree.invalid))
            return map_rows(inner, tree)._replace(shared=whole[0], samples=whole[1], invalid=whole[2])
        if isinstance(tree, Tensor):
            return plain(tree)
        return tree if isinstance(tree, list) else tree_map(inner, tree)  # a list holds reset options

    return tuple(map(arrange, trees))


def without_gradients(function: Program, *trees: Tree) -> Tree:
    """Unlike `with torch.no_grad()`, this restores the mode wherever a Ctrl-C strikes."""
    enabled = torch.is_grad_enabled()
    try:
        torch.set_grad_enabled(False)
        result = function(*trees)
        torch.set_grad_enabled(enabled)
        return result
    except BaseException:
        torch.set_grad_enabled(enabled)
        raise
