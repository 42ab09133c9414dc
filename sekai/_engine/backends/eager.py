"""The interface of a backend, and the one that always works: torch, with a host that may read values."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai._engine import restart
from sekai._engine.backends.compiled import compiled
from sekai._engine.kernel.call import as_number, as_row
from sekai._engine.stack import Stack, step_others
from sekai._engine.state import EnvState, Frame, Status, with_info_keys, without_episodes
from sekai._tensors.trees import Tree, put_envs, tree_map

Program = Callable[..., Any]
Restarted = tuple[EnvState, Frame, Callable[[], None] | None]  # the last is for `Runner.commit`


def as_tensors(results: Tree) -> Tree:
    """For each of `results`, the function that makes it of an array: for a tensor env."""
    return tree_map(lambda _: torch.from_numpy, results)


def as_arrays(results: Tree) -> Tree:
    """The same for a vector env."""
    return tree_map(lambda _: np.ndarray.view, results)


def as_numbers(frame: Frame) -> Frame:
    """The same for a single env, which shows no env axis, and beside the observation Python's own numbers."""
    others = tree_map(lambda leaf: as_number if len(leaf.shape) == 1 else as_row, frame)
    return others._replace(observation=tree_map(lambda _: as_row, frame.observation))


class Settings(NamedTuple):
    """How envs are run. `make_tensor` describes all but `results`."""

    results: Callable[[Frame], Frame] = as_tensors
    compile: bool | None = None
    device: torch.device = torch.device("cpu")
    dtype: torch.dtype = torch.float64
    info: bool = True
    differentiable: bool = False
    env_offset: int = 0


class Backend:
    """Runs the pure functions of `stack`. Nothing is traced or compiled until it is first called.

    What a backend holds must not refer back to it, or its memory would outlive the env until Python next
    looks for cycles.
    """

    steps_in_place = False  # whether a step overwrites the state that it is given

    def __init__(self, runner: Any, stack: Stack) -> None:
        self.stack, self.opener, self.actions = stack, runner.common.opener, runner.actions
        self.settings: Settings = runner.settings
        self.everyone = torch.ones(runner.num_envs, dtype=torch.bool, device=runner.device)
        self.indices = torch.arange(runner.num_envs, device=runner.device)
        self._owner = runner.common
        self.in_torch: Program = partial(_in_torch, self.settings)
        self._step = self._prepared(Stack.step, stack)

    def step(
        self, state: EnvState, given: tuple[Tree, ...], restarts: bool = False
    ) -> tuple[EnvState, Frame, Status]:
        """`Stack.step` of all envs. Its status holds numbers."""
        self._check(state, given[0])
        return self._read(*self._step(state, self.everyone, *self._own(given)))

    def step_others(self, state: EnvState, given: tuple[Tree, ...]) -> tuple[EnvState, Frame, Status]:
        """The same, while some envs are held."""
        self._check(state, given[0])
        view = partial(self.in_torch, self.stack.view)
        return self._read(*step_others(self._step, view, state, *self._own(given)))

    def restart(
        self, state: EnvState, mask: Tensor | None, around: Any, options: restart.Options
    ) -> Restarted:
        """New episodes in the envs of `mask` [N], or in all. The others go on showing the frame `around`."""
        parts = self.stack, self.opener
        if mask is None:
            state, first = self.in_torch(
                restart.start, *parts, without_episodes(state), self.indices, self.everyone, options
            )
            return state, self.shown(first), None
        envs = mask.nonzero()[:, 0]
        options = options and [options[env] for env in envs.tolist()]
        state, first = self.in_torch(restart.restart_envs, *parts, state, envs, options)
        around = tree_map(partial(torch.as_tensor, device=mask.device), Frame(*around[:3]))
        return state, self.shown(put_envs(envs, first, with_info_keys(around, first))), None

    def begin(self, state: EnvState, given: tuple[Tree, ...]) -> Restarted:
        """A single env's new episode."""
        state, first = self.in_torch(restart.begin, self.stack, without_episodes(state), *self._own(given))
        return state, self.shown(first), None

    def view(self, state: EnvState) -> Frame:
        """What `state` shows."""
        return self.shown(self.in_torch(self.stack.view, state))

    def hand_out(self, frame: Frame, first: Frame | None) -> tuple[Frame, Frame | None]:
        """A step's frames, as results that no later call changes."""
        return frame, first

    def reading(self, function: Program) -> Program:
        """`function(state, *given)`, which is pure and returns tensors."""
        return partial(self.in_torch, function)

    def shown(self, frame: Frame) -> Frame:
        """A frame of tensors, in the form that `Settings.results` asks for."""
        if self.settings.results is as_tensors:
            return frame
        return tree_map(lambda leaf, convert: convert(leaf.numpy()), frame, self.settings.results(frame))

    def _check(self, state: EnvState, action: Tensor) -> None:
        """Raise for an invalid action before the step, in which a NumPy part might change itself."""
        if self.actions is not None:
            self.actions.refuse_invalid(action)

    def _prepared(self, function: Program, *parts: Any) -> Program:
        """`function(*parts, *trees)` as a function of the trees, under `torch.compile` if asked for."""
        if self.settings.compile and not self.stack.dynamics.on_host:
            return partial(self.in_torch, compiled(function, parts, self.settings.device, self._owner))
        return partial(self.in_torch, function, *parts)

    def _own(self, given: tuple[Tree, ...]) -> tuple[Tree, ...]:
        """`given`, such that a state may keep it. A single env fills the same tensors for every call."""
        if self.settings.results is as_numbers:
            return tree_map(torch.clone, given)
        return given if self.settings.differentiable else tree_map(_without_graph, given)

    def _read(self, state: EnvState, frame: Frame, status: Status) -> tuple[EnvState, Frame, Status]:
        return state, self.shown(frame), tree_map(Tensor.item, status)


def _in_torch(settings: Settings, function: Program, *arguments: Any) -> Any:
    """Call `function` without autocast, which is meant for a policy, and with gradients only if asked."""
    kind, enabled = settings.device.type, torch.is_grad_enabled()
    if kind != "meta" and torch.is_autocast_enabled(kind):
        with torch.autocast(kind, enabled=False):
            return _in_torch(settings, function, *arguments)
    # Unlike `with torch.no_grad()`, this restores the mode wherever a Ctrl-C strikes.
    try:
        torch.set_grad_enabled(enabled and settings.differentiable)
        result = function(*arguments)
        torch.set_grad_enabled(enabled)
        return result
    except BaseException:
        torch.set_grad_enabled(enabled)
        raise


def _without_graph(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor
