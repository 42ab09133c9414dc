"""The CPU's backend: each pure function is one kernel. What a kernel declines is done in torch."""

import functools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sekai._engine import restart
from sekai._engine.backends.eager import Backend, Program, Restarted, as_arrays, as_tensors
from sekai._engine.kernel.call import Kernel, as_number
from sekai._engine.kernel.copying import Copier, Job
from sekai._engine.kernel.lowering import NotInALoop
from sekai._engine.kernel.memory import Declined, Place
from sekai._engine.stack import Stack, step_others
from sekai._engine.state import PER_ENV, QUIET, EnvState, Frame, Status, with_info_keys
from sekai._tensors.internals import Unavailable, active_dispatch_modes, fall_back
from sekai._tensors.portable import is_pure
from sekai._tensors.trees import Tree, leaves, tree_map


class KernelFunction:
    """A function whose kernel is built at its first call."""

    def __init__(self, build: Callable[..., Kernel], in_torch: Any = None) -> None:
        self._build: Any = build
        self._in_torch, self.built = in_torch, None
        self._latest: tuple[Any, Any] = (None, None)  # the last step's state, and its place in memory
        self._states: dict[Place, Any] = {}  # of this run of steps, which comes back to the same places

    def kernel(self, episodes: Tree, shared: Tree, given: tuple[Tree, ...]) -> Kernel:
        """The kernel for such arguments, or `Declined`."""
        if is_dynamo_compiling() or active_dispatch_modes():  # whoever traces the caller must see operators
            raise Declined
        if self.built is None and self._build is not None:
            try:
                self.built = self._build(example=(episodes, shared, given))
            except NotInALoop:  # only the start of a simulation has a loop, and it is too rare for a warning
                self._build = None
            except Unavailable as reason:
                fall_back(reason)
                self._build = None
        if self.built is None:
            raise Declined
        return self.built

    def step(
        self, state: EnvState, given: tuple[Tree, ...], restarts: bool = False
    ) -> tuple[EnvState, Frame, Status]:
        """For a function that `_stepping` has made."""
        kernel: Any = self.built
        (latest, place), shared = self._latest, state.shared
        try:
            if is_dynamo_compiling() or active_dispatch_modes() or state is not latest or not place.following:
                kernel = self.kernel(state[:PER_ENV], shared, given)
                place, self._states = kernel.states.before_a_step(state[:PER_ENV]), {}
            arrays = kernel.run(shared, given, place.table).arrays
        except Declined:
            return self._in_torch(state, given)
        (next_shared, frame, status, events), place = kernel.results, place.following
        after: Any
        if kernel.takes_shared:
            rest = (next_shared(arrays, shared), *state[PER_ENV + 1 :])
            after = tuple.__new__(EnvState, place.tensors + rest)
        elif (after := self._states.get(place)) is None:
            after = self._states[place] = tuple.__new__(EnvState, place.tensors + state[PER_ENV:])
        self._latest = after, place
        return after, frame(arrays, shared), status(arrays, shared) if events(arrays, shared) else QUIET

    def place_of(self, state: EnvState) -> Place | None:
        """Where `state` lies, if that is in this kernel's memory."""
        latest, place = self._latest
        return place if state is latest else self.built and self.built.states.find(state[:PER_ENV])

    def read(self, state: EnvState, *more: Tree) -> Tree:
        """For a function that only looks at a state."""
        given = (state[:PER_ENV], *more)
        try:
            return self.kernel(None, state.shared, given)(state.shared, given)[0]
        except Declined:
            return self._in_torch(state, *more)


class Kernels(Backend):
    """For a market and wrappers that are all pure."""

    def __init__(self, runner: Any, stack: Stack) -> None:
        stack.actions = runner.actions  # a step checks its own, which takes next to no time
        super().__init__(runner, stack)
        shown, function = self.settings.results, self._function
        numbers = partial(tree_map, lambda _: as_number)
        of_a_step = as_tensors, shown, numbers, numbers
        itself = weakref.proxy(self)
        self._steps = (
            function(_stepping(_step_all), (stack,), of_a_step, partial(Backend.step, itself)),
            function(_stepping(_step_others), (stack,), of_a_step, partial(Backend.step_others, itself)),
        )
        self.step, self.step_others = (one.step for one in self._steps)  # type: ignore[method-assign]
        view = function(_view, (stack,), (shown,), partial(Backend.view, itself))
        self.view = view.read  # type: ignore[method-assign]
        self._start = function(_start, (stack, self.opener), (None, as_tensors, as_arrays))
        self._begin = function(_begin, (stack,), (None, as_tensors, shown))
        self._opens_in_a_kernel = is_pure(self.opener) and not self.opener.on_host
        self._all_envs, self._envs = self.indices.numpy(), self.indices.numpy().copy()
        self._copier = functools.cache(partial(_copier, self._envs))
        self._listed = dict.fromkeys(runner.state.wrappers), torch.from_numpy(self._envs)  # the envs to start

    def restart(
        self, state: EnvState, mask: Tensor | None, around: Any, options: restart.Options
    ) -> Restarted:
        if options is not None or not self._opens_in_a_kernel:
            return super().restart(state, mask, around, options)
        envs = None if mask is None else mask.numpy().nonzero()[0]
        tables = state.shared, state.opener, state.streams
        try:
            start = self._start.kernel(None, tables, self._listed)
            count = start.envs if envs is None else len(envs)
            self._envs[:count] = self._all_envs if envs is None else envs
            self._envs[count : start.use_first(count)] = -1  # these only fill up a block
            state, first, write = self._renewed(state, start, tables, self._listed, envs)
        except Declined:
            return super().restart(state, mask, around, options)
        old = first if envs is None else with_info_keys(around, first)
        merge = partial(_merged, envs, self.settings.results is as_tensors)
        return state, Frame(*map(partial(tree_map, merge), old[:3], first)), write

    def begin(self, state: EnvState, given: tuple[Tree, ...]) -> Restarted:
        own = (dict.fromkeys(state.wrappers), *given)
        try:
            return self._renewed(state, self._begin.kernel(None, state.shared, own), state.shared, own, None)
        except Declined:
            return super().begin(state, given)

    def reading(self, function: Program) -> Program:
        return self._function(partial(_read, function), (), [as_tensors], super().reading(function)).read

    def _prepared(self, function: Program, *parts: Any) -> Program:
        return partial(self.in_torch, function, *parts)

    def _function(self, function: Program, parts: Any, forms: Any, in_torch: Any = None) -> KernelFunction:
        return KernelFunction(partial(Kernel, function, parts, envs=len(self.indices), forms=forms), in_torch)

    def _renewed(
        self, state: EnvState, start: Kernel, shared: Tree, given: Tree, envs: np.ndarray | None
    ) -> Restarted:
        """`state` with the episodes that `start` begins, in `envs` or in all."""
        results, (_, next_shared, frame) = start.run(shared, given), start.results
        arrays, count = results.arrays, start.envs if envs is None else len(envs)
        if any(state.shared):
            state = state._replace(shared=next_shared(arrays, shared))
        for step in self._steps:
            if (place := step.place_of(state)) and (copier := self._copier(start, step.built)):
                # The state's leaves come first among the results.
                return state, frame(arrays, shared), partial(copier, results.table, place.addresses, count)
        fresh = tree_map(lambda leaf: arrays[leaf.slot].copy(), start.plan.results[0])
        episodes = tree_map(partial(_merged, envs, True), fresh if envs is None else state[:PER_ENV], fresh)
        return EnvState(*episodes, *state[PER_ENV:]), frame(arrays, shared), None


def _copier(envs: np.ndarray, start: Kernel, step: Kernel) -> Copier | None:
    """What writes the episodes that `start` gives into the memory of `step`. None if they do not fit."""
    given, held = leaves(start.plan.results[0]), leaves(step.plan.state)
    if [(leaf.shape, leaf.dtype) for leaf in given] != [(leaf.shape, leaf.dtype) for leaf in held]:
        return None
    return Copier([Job(*leaf.bytes_and_pitch()) for leaf in held], envs)


def _merged(envs: np.ndarray | None, as_tensor: bool, old: Any, new: np.ndarray) -> Any:
    """A copy of the tensor or array `old` with the first entries of `new` in `envs`. For None, just `new`."""
    if envs is not None:
        new, entries = (old.numpy() if type(old) is Tensor else old).copy(), new[: len(envs)]
        new[envs] = entries
    return torch.from_numpy(new) if as_tensor else new


# The functions as a `Kernel` takes them: with a state in two pieces, of which it may keep the first.


@functools.cache  # as plans are remembered by their function
def _stepping(function: Program) -> Program:
    def step(stack: Stack, episodes: Tree, shared: Tree, *given: Tree) -> Tree:
        state, frame, status = function(stack, EnvState(*episodes)._replace(shared=shared), *given)
        events = sum(leaves((status.finished, status.invalid, status.faults)))
        return state[:PER_ENV], state.shared, frame, status, events

    return step


def _step_all(stack: Stack, state: EnvState, *given: Tree) -> Tree:
    return stack.step(state, None, *given)


def _step_others(stack: Stack, *arguments: Tree) -> Tree:
    return step_others(stack.step, stack.view, *arguments)


def _start(stack: Stack, opener: Any, _: None, tables: Tree, wrappers: Tree, envs: Tensor) -> Tree:
    memory, streams = tree_map(lambda leaf: leaf[envs], tables[1:])
    before = EnvState(None, wrappers, memory, streams, None, tables[0])
    state, first = restart.start(stack, opener, before, envs, envs >= 0)
    return None, state[:PER_ENV], state.shared, first


def _begin(stack: Stack, _: None, shared: Tree, wrappers: Tree, *given: Tree) -> Tree:
    state, first = restart.begin(stack, EnvState(wrappers=wrappers, shared=shared), *given)
    return None, state[:PER_ENV], state.shared, first


def _read(function: Program, _: None, shared: Tree, episodes: Tree, *more: Tree) -> Tree:
    return None, function(EnvState(*episodes)._replace(shared=shared), *more)


def _view(stack: Stack, *pieces: Any) -> Tree:
    return _read(stack.view, *pieces)
