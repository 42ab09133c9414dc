"""The CPU's backend: each pure function is one kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._engine import restart
from sekai._engine.backends.eager import Backend, Program, Restarted, as_arrays, as_tensors
from sekai._engine.kernel.call import Kernel
from sekai._engine.kernel.lowering import NotInALoop
from sekai._engine.kernel.memory import Declined
from sekai._engine.stack import Stack, step_others
from sekai._engine.state import PER_ENV, EnvState, Frame, Status, with_info_keys, without_episodes
from sekai._tensors import internals
from sekai._tensors.internals import Unavailable
from sekai._tensors.portable import is_pure
from sekai._tensors.trees import Tree, leaves, tree_map

_NO_STATE = (None,)  # for a kernel that keeps none


class _Lazy:
    """A kernel that is built at its first call. A call that it cannot take raises `Declined`."""

    def __init__(self, function: Program, parts: Any, envs: int, converters: Callable[[Tree], Tree]) -> None:
        self._build: Any = partial(Kernel, function, parts, envs=envs, converters=converters)
        self.kernel: Kernel | None = None

    def __call__(self, state: Tree, shared: Tree, given: tuple[Tree, ...]) -> Kernel:
        # Whoever traces or watches the caller's own code must see the market's operators too.
        if torch.compiler.is_dynamo_compiling() or internals.active_dispatch_modes():
            raise Declined
        if self.kernel is None and self._build is not None:
            try:
                self.kernel = self._build(example=(state, shared, given))
            except Unavailable as reason:
                # Only the start of a simulation has a loop, and a start is too rare to be worth a warning.
                internals.fall_back(reason, warns=not isinstance(reason, NotInALoop))
                self._build = None
        if self.kernel is None:
            raise Declined
        return self.kernel


class Kernels(Backend):
    """What a kernel declines is done in torch, which also raises the error if there is one."""

    def __init__(self, runner: Any, stack: Stack) -> None:
        stack.actions = runner.actions  # a step checks its own, which takes next to no time
        super().__init__(runner, stack)
        lazy, results = partial(_Lazy, envs=runner.num_envs), self.settings.results

        def of_a_step(outputs: Tree) -> Tree:
            shared, frame, status = outputs
            return as_tensors(shared), results(frame), tree_map(lambda _: np.ndarray.item, status)

        def of_a_start(form: Callable[[Frame], Frame], outputs: Tree) -> Tree:
            return as_arrays(outputs[0]), as_tensors(outputs[1]), form(outputs[2])

        self._steps = [lazy(one, (stack,), converters=of_a_step) for one in (_step_all, _step_others)]
        self._start = lazy(_start, (stack, self.opener), converters=partial(of_a_start, as_arrays))
        self._begin = lazy(_begin, (stack,), converters=partial(of_a_start, results))
        self._view = lazy(_view, (stack,), converters=lambda outputs: (results(outputs[0]),))
        self._opens_in_a_kernel = is_pure(self.opener) and not self.opener.on_host
        self._picked: Any = None

    def check(self, state: EnvState, given: tuple[Tree, ...]) -> None:
        """The status reports an invalid action."""

    def step(
        self, state: EnvState, given: tuple[Tree, ...], restarts: bool
    ) -> tuple[EnvState, Frame, Status]:
        try:
            return _stepped(self._steps[0], state, given)
        except Declined:
            return super().step(state, given, restarts)

    def step_others(self, state: EnvState, given: tuple[Tree, ...]) -> tuple[EnvState, Frame, Status]:
        try:
            return _stepped(self._steps[1], state, given)
        except Declined:
            return super().step_others(state, given)

    def restart(
        self, state: EnvState, mask: Tensor | None, around: Any, options: restart.Options
    ) -> Restarted:
        if options is not None or not self._opens_in_a_kernel:
            return super().restart(state, mask, around, options)
        rows = None if mask is None else mask.numpy().nonzero()[0]
        try:
            kernel, given = self._kernel_for(state, rows)
            arrays = kernel.run(state.shared, given)
        except Declined:
            return super().restart(state, mask, around, options)
        state, first, write = self._with_new_episodes(state, kernel, arrays, rows)
        if rows is not None:
            first = tree_map(partial(_merged, rows), with_info_keys(Frame(*around[:3]), first), first)
        return (
            state,
            tree_map(torch.from_numpy, first) if self.settings.results is as_tensors else first,
            write,
        )

    def begin(self, state: EnvState, given: tuple[Tree, ...]) -> Restarted:
        own = (without_episodes(state).wrappers, *given)
        try:
            kernel = self._begin(_NO_STATE, state.shared, own)
            return self._with_new_episodes(state, kernel, kernel.run(state.shared, own), None)
        except Declined:
            return super().begin(state, given)

    def view(self, state: EnvState) -> Frame:
        return _read(self._view, super().view, state)

    def stepping(self, function: Program) -> Program:
        lazy, in_torch = (
            _Lazy(_STEPS[function], (self.stack,), len(self.indices), as_tensors),
            super().stepping(function),
        )

        def run(state: EnvState, given: tuple[Tree, ...]) -> Any:
            try:
                return _stepped(lazy, state, given)
            except Declined:
                return in_torch(state, given)

        return run

    def reading(self, function: Program) -> Program:
        lazy = _Lazy(partial(_reading, function), (), len(self.indices), as_tensors)
        return partial(_read, lazy, super().reading(function))

    def _prepared(self, function: Program, *parts: Any) -> Program:
        return partial(self.in_torch, function, *parts)

    def _kernel_for(self, state: EnvState, rows: np.ndarray | None) -> tuple[Kernel, Tree]:
        """The start and its arguments, with the envs of `rows`, or all, gathered into the first blocks."""
        before = (*without_episodes(state)[:PER_ENV],), self.indices, self.everyone
        if self._picked is None:
            self._picked = tree_map(lambda leaf: torch.from_numpy(leaf.numpy().copy()), before)
            self._picked_arrays = [leaf.numpy() for leaf in leaves(self._picked)]
        kernel = self._start(_NO_STATE, state.shared, self._picked)
        wanted = len(self.indices) if rows is None else len(rows)
        count = kernel.use_first(wanted)
        # A block is filled up with copies, which statistics must not count.
        filled = slice(None) if rows is None else rows if count == wanted else np.resize(rows, count)
        for picked, leaf in zip(self._picked_arrays, leaves(before), strict=True):
            picked[:count] = leaf.numpy()[filled]
        self._picked_arrays[-1][wanted:count] = False
        return kernel, self._picked

    def _with_new_episodes(self, state: EnvState, kernel: Kernel, arrays: Any, rows: Any) -> Restarted:
        """`state` with the episodes that a start has put into `arrays`, in the envs `rows` or in all."""
        fresh, shared, first = kernel.results(arrays, state.shared)
        for lazy in self._steps:
            if place := lazy.kernel and lazy.kernel.states.find(state[:PER_ENV]):
                return (
                    EnvState(*place.tensors, shared, *state[PER_ENV + 1 : -1]),
                    first,
                    partial(_put, place.arrays, arrays, rows),
                )
        fresh = fresh if rows is None else tree_map(partial(_merged, rows), state[:PER_ENV], fresh)
        return EnvState(*tree_map(torch.from_numpy, fresh), shared, *state[PER_ENV + 1 : -1]), first, None


def _stepped(lazy: _Lazy, state: EnvState, given: tuple[Tree, ...]) -> Any:
    episodes, shared = state[:PER_ENV], state.shared
    episodes, shared, *results = lazy(episodes, shared, given)(episodes, shared, given)
    return tuple.__new__(EnvState, (*episodes, shared, *state[PER_ENV + 1 :])), *results


def _read(lazy: _Lazy, in_torch: Program, state: EnvState) -> Any:
    example = _NO_STATE, state.shared, (state[:PER_ENV],)
    try:
        return lazy(*example)(*example)[1]
    except Declined:
        return in_torch(state)


def _put(targets: list[np.ndarray], fresh: list[np.ndarray], rows: np.ndarray | None) -> None:
    where, count = (..., None) if rows is None else (rows, len(rows))
    for target, new in zip(targets, fresh, strict=False):
        target[where] = new[:count]


def _merged(rows: np.ndarray, old: Any, new: np.ndarray) -> np.ndarray:
    merged = (old.numpy() if isinstance(old, Tensor) else old).copy()
    merged[rows] = new[: len(rows)]
    return merged


# A kernel takes a state in two pieces: what each env has of its own, and what all share.


def _stepping(function: Program, stack: Stack, episodes: Tree, shared: Tree, *given: Tree) -> Tree:
    state, *results = function(stack, EnvState(*episodes, shared), *given)
    return state[:PER_ENV], state.shared, *results


class _Steps(dict[Program, Program]):
    """The same object for each function, as kernels are remembered by it."""

    def __missing__(self, function: Program) -> Program:
        return self.setdefault(function, partial(_stepping, function))


_STEPS = _Steps()
_step_all = partial(_stepping, lambda stack, state, *given: stack.step(state, None, *given))
_step_others = partial(_stepping, lambda stack, *rest: step_others(stack.step, stack.view, *rest))


def _start(stack: Stack, opener: Any, nothing: Tree, shared: Tree, before: Tree, *envs: Tensor) -> Tree:
    state, first = restart.start(stack, opener, EnvState(*before, shared), *envs)
    return nothing, state[:PER_ENV], state.shared, first


def _begin(stack: Stack, nothing: Tree, shared: Tree, wrappers: Tree, *given: Tree) -> Tree:
    state, first = restart.begin(stack, EnvState(wrappers=wrappers, shared=shared), *given)
    return nothing, state[:PER_ENV], state.shared, first


def _reading(function: Program, nothing: Tree, shared: Tree, episodes: Tree) -> Tree:
    return nothing, function(EnvState(*episodes, shared))


def _view(stack: Stack, *pieces: Tree) -> Tree:
    return _reading(stack.view, *pieces)
