"""Running a market: its parameters and state, and the steps and restarts that change them."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from sekai._engine import backends, restart
from sekai._engine.actions import Actions
from sekai._engine.backends import Backend, Settings
from sekai._engine.common import Common
from sekai._engine.layer import Layer, Store
from sekai._engine.stack import Stack
from sekai._engine.state import QUIET, EnvState, Flags, Frame, Status, Waiting, without_episodes
from sekai._engine.streams import Seed, reseeded
from sekai._parameters.settings import PlainMarkets
from sekai._tensors.trees import Tree, copied, tree_map, where_envs
from sekai.dynamics import Dynamics
from sekai.errors import ResetRequired
from sekai.spaces._parts import map_space


class Runner:
    """Steps `num_envs` envs, or a single env if that is None, under some of the wrappers around them.

    Each wrapper has a runner of its own, which `under` makes.
    """

    def __init__(self, dynamics: Dynamics, num_envs: int | None, settings: Settings) -> None:
        self.is_single, self.num_envs, self.settings = num_envs is None, num_envs or 1, settings
        self.device, self.dtype, self.on_cpu = settings.device, settings.dtype, settings.device.type == "cpu"
        self.common = Common(dynamics, num_envs, settings)
        self.layers: tuple[Layer, ...] = ()
        self.actions: Any = None  # set by an env that leaves the check of actions to the engine
        self._keys: dict[int, None] = {}  # of the layers in `EnvState.wrappers`, as an ordered set
        self._stores: tuple[tuple[int, Store], ...] = ()  # each with the place of its layer
        self._version = -1
        self._backend: Any = None
        self._ready: EnvState | None = None  # the last state committed here, if a step can take it as it is

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_version": -1, "_backend": None, "_ready": None}

    def step(
        self, given: tuple[Tree, ...], paused: Tensor | None = None, restarts: bool = False
    ) -> tuple[Frame, Frame | None]:
        """Advance the envs that are neither waiting nor `paused` [N]; `restarts` renews those that end.

        `given` holds the action, and for a single env its noise too. Returns the step's frame and, unless it
        is certain that no env restarted, what all show after that.
        """
        common = self.common
        is_ready = common.state is self._ready and common.version == self._version
        if is_ready and self._stores:  # a user may have changed what they hold
            is_ready = all(store.value is common.state.shared[place] for place, store in self._stores)
        backend, state = (self._backend, common.state) if is_ready else (self.backend, self.running_state())
        if paused is None and state.waiting is None:
            state, frame, status = backend.step(state, given, restarts)
            if is_ready and status is QUIET:  # most steps, so they are spared the calls below
                if self._stores:
                    self._write(state, None)
                common.state = self._ready = state
                return frame, None
        else:
            state, frame, status = self._step_others(state, given, paused)
        if status.invalid:
            self.actions.refuse_invalid(given[0])
        for count, message in zip(status.faults, self.market.faults, strict=False):  # none on an accelerator
            if count:
                raise ValueError(message)

        first, write = status.restarted, None
        if status.finished and not restarts:
            state = state.with_waiting(self._waiting_on(frame, status))
        elif status.finished:
            if self.market._host_parts or backend.steps_in_place:  # the old state is gone already
                self.commit(state.with_waiting(Waiting(_flags_of(frame))))
            mask = None if status.finished == self.num_envs else _as_tensor(frame.done)
            state, first, write = self._restarted(state, mask, frame)
        self.commit(state, write)
        return backend.hand_out(frame, first)

    def reset(
        self,
        mask: Tensor | None = None,
        seed: Seed = None,
        options: restart.Options = None,
        *,
        skip: int = 0,
        around: Frame | None = None,
    ) -> Frame:
        """Begin new episodes in the envs of `mask` [N], or in all, and return what the whole batch shows.

        With one number as the seed, the envs get the streams of those from number `skip` on.
        The others go on showing `around`, or else what their state shows.
        """
        state, waiting = self.state, None
        if seed is not None:
            streams = reseeded(state.streams, seed, self.settings.env_offset + skip)
            streams = streams if mask is None else where_envs(mask, streams, state.streams)
            state = state._replace(streams=streams, samples=torch.zeros_like(state.samples))
        if mask is None or (self.can_read_device and mask.all()):
            state, frame, write = self._restarted(state, None, None, options)
            self.commit(state.with_waiting(None), write)
            return frame
        around = around or self.view()
        if self.can_read_device and not mask.any():
            self.commit(state)
            return around
        if state.waiting is not None:
            flags = Flags(*(flags & ~mask for flags in state.waiting.flags))
            if not self.can_read_device or flags.done.any():
                waiting = state.waiting._replace(flags=flags)
        state, frame, write = self._restarted(state.with_waiting(None), mask, around, options)
        self.commit(state.with_waiting(waiting), write)
        return self.backend.hand_out(frame, None)[0]

    def begin(self, given: tuple[Tree, ...]) -> Frame:
        """Begin a single env's episode, from its opening, noise and parameters."""
        state, frame, write = self.backend.begin(self.state, given)
        for part in self.market._host_parts:
            part.restart(None)
        self.commit(state.with_waiting(None), write)
        return frame

    def commit(self, state: EnvState, write: Callable[[], None] | None = None) -> None:
        """Make `state` the current one, after `write` has put new episodes into its memory.

        A step does so last of all, so one that fails changes nothing.
        """
        others = self.common.state.wrappers
        if state.market is None:  # no wrapper has a state yet
            state = state._replace(wrappers={})
        elif others and not others.keys() <= state.wrappers.keys():
            state = state._replace(wrappers=others | state.wrappers)
        elif len(state.shared) == len(self.layers):
            self._ready = state
        self._write(state, write)

    @property
    def backend(self) -> Backend:
        """What runs the market's functions, for its present parameters."""
        if self._version != self.common.version:
            common, settings, dtypes = self.common, self.settings, None
            if settings.results is not backends.as_tensors:
                changed = [layer.space for layer in self.layers if layer.space is not None]
                dtypes = map_space(_dtype_of, changed[-1] if changed else common.dynamics.observation_space)
            stack = Stack(
                common.dynamics, common.variation, self.layers, self.device, self.dtype, settings.info, dtypes
            )
            self._backend, self._version = backends.choose(self, stack), common.version
        return self._backend

    @property
    def can_read_device(self) -> bool:
        """Whether the host may look at values: there is no device to stall, or the market does so anyway."""
        return (
            self.on_cpu or self.market.on_host or self.market._waits_for_device or self.common.opener.on_host
        )

    @property
    def market(self) -> Dynamics:
        """The market's parameters and pure functions, on the device."""
        return self.common.dynamics

    @property
    def started(self) -> bool:
        """Whether the market and each of the wrappers have been reset."""
        state = self.common.state
        return state is self._ready or (
            state.market is not None and state.wrappers.keys() >= self._keys.keys()
        )

    @property
    def state(self) -> EnvState:
        """The state of the market and of these wrappers."""
        state = self.common.state
        if self.common.running_hook is not None:
            raise RuntimeError(
                f"{self.common.running_hook} reads its env's state, which is that from before the step; "
                "a sekai.tensor.StepWrapper is given the step and its info, and can keep memory"
            )
        if state is self._ready and not self._stores:
            return state
        if state.wrappers.keys() != self._keys.keys():  # it also holds others', or lacks some of these
            state = state._replace(wrappers={key: state.wrappers.get(key) for key in self._keys})
        shared = [layer.store and layer.store.value for layer in self.layers]
        is_current = len(shared) == len(state.shared) and all(map(operator.is_, shared, state.shared))
        return state if is_current else state._replace(shared=tuple(shared))

    def running_state(self) -> EnvState:
        """`state`, or ResetRequired if there is no episode yet."""
        state = self.state
        if not self.started:
            detail = "" if self.is_single else ", without a mask"
            raise ResetRequired(f"No episode is running: call reset() first{detail}")
        return state

    @property
    def own_state(self) -> Any:
        """The state of the outermost wrapper; None before its first reset."""
        return self.common.state.wrappers.get(max(self._keys))

    @own_state.setter
    def own_state(self, own: Any) -> None:
        if self.started:
            self.commit(self.state._replace(wrappers=self.state.wrappers | {max(self._keys): own}))

    def under(self, layer: Layer) -> Self:
        """A runner of the same envs under one more wrapper."""
        outer, common = copy.copy(self), self.common
        outer.layers, outer._keys = (*self.layers, layer), self._keys | {common.wrappers_made: None}
        if layer.store is not None:
            outer._stores = (*self._stores, (len(self.layers), layer.store))
        common.wrappers_made += 1
        common.observed_parameters.update(layer.parameter_names)
        return outer

    def take_actions(self, actions: Actions) -> None:
        """Check every action against `actions` from now on."""
        self.actions, self._version = actions, -1

    def set_compile(self, compile: bool | None) -> None:
        """Go on from the same state, with that setting."""
        self.settings, self._version = self.settings._replace(compile=compile), -1

    def set_limit(self, layer: Any, limit: int) -> None:
        """Have `layer` end episodes on another step, under whichever wrappers it runs."""
        layer.max_episode_steps = limit
        self.common.version += 1

    def current(self) -> tuple[Dynamics, Any]:
        """The market with each env's own parameters, and its state [N, ...], which later steps overwrite."""
        state = self.running_state()
        market = self.common.variation.applied(self.market, state.parameters)
        if state.parameters is not None:
            market.assign(_find_settings=self.plain_markets)
        return market, state.market

    def plain_markets(self) -> PlainMarkets | None:
        """A market with plain parameters for each env. None if no parameter differs between them."""
        return self.common.plain_markets(self.running_state)

    def read_options(self, options: Sequence[Any]) -> list[Any] | None:
        """Validate a dict of reset options or None for each env. None if there is nothing to read."""
        read = {id(one): one for one in options if one is not None}
        read = {identity: self.common.opener.read_options(one) for identity, one in read.items()}
        return [read.get(id(one)) for one in options] if read else None

    def view(self) -> Frame:
        """What the current state shows."""
        return self._with_waiting_envs(self.backend.view(self.running_state().with_waiting(None)))

    def mask(self) -> Tensor | None:
        """The current action mask as a new tensor, or None if nothing is ever masked."""
        if any(layer.changes_mask for layer in self.layers):
            return self.view().mask
        market, state = self.current()
        return copied(market.mask(state))

    def acting(self) -> Tensor:
        """For a market of several agents, [N, A] bool: those whose actions the next step takes."""
        return copied(self.market._acting(self.running_state().market))

    def market_info(self) -> dict[str, Any]:
        """The market's info for the current state, even with info=False: that of a moment without trading."""
        market, state = self.current()
        return copied(market.info(state, None))

    def waiting_flags(self) -> Flags:
        """The flags of the envs that wait for a restart, spelled out even when none does."""
        waiting = self.common.state.waiting
        return waiting.flags if waiting else Flags(*[torch.zeros_like(self.backend.everyone)] * 3)

    def example(self) -> tuple[EnvState, Frame]:
        """The first state and frame of one env that is no part of the batch, for their structure."""
        backend, state = self.backend, without_episodes(self.state)
        opener = self.market.opener(1, self.device)
        streams = tree_map(lambda leaf: leaf[:1], state.streams)
        state = state._replace(streams=streams, opener=opener._first_memory())
        envs = backend.indices[:1], backend.everyone[:1]
        return backend.in_torch(restart.start, backend.stack, opener._for_rehearsal(), state, *envs)

    def _write(self, state: EnvState, write: Callable[[], None] | None) -> None:
        try:
            if write is not None:
                write()
            for place, store in self._stores:
                store.value = state.shared[place]
            self.common.state = state
        except KeyboardInterrupt:  # part of it may be written already
            self._write(state, write)
            raise

    def _step_others(
        self, state: EnvState, given: Tree, paused: Tensor | None
    ) -> tuple[EnvState, Frame, Status]:
        flags = self.waiting_flags()
        held = flags.done if paused is None else flags.done | paused
        state, frame, status = self.backend.step_others(state.with_waiting(None), (*given, held, flags))
        return state, self._with_waiting_envs(frame), status

    def _restarted(
        self, state: EnvState, mask: Tensor | None, around: Any, options: restart.Options = None
    ) -> Any:
        restarted = self.backend.restart(state, mask, around, options)
        for part in self.market._host_parts:
            part.restart(mask)
        return restarted

    def _waiting_on(self, frame: Frame, status: Status) -> Waiting | bool:
        """Copies of what the finished envs of `frame` must go on showing."""
        if self.is_single:
            return bool(status.market_ended)
        flags = Flags(*torch.stack(_flags_of(frame)))
        if not any(layer.store and layer.space is not None for layer in self.layers):
            return Waiting(flags)
        return Waiting(flags, {len(self.layers): copied(tree_map(_as_tensor, frame.observation))})

    def _with_waiting_envs(self, frame: Frame) -> Frame:
        waiting = self.common.state.waiting
        last = waiting and waiting.observations.get(len(self.layers))
        if last is None:
            return frame
        observation = where_envs(waiting.flags.done, last, tree_map(_as_tensor, frame.observation))
        return frame._replace(observation=self.backend.shown(Frame(observation, None, None)).observation)


def _as_tensor(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else torch.from_numpy(result)


def _flags_of(frame: Frame) -> Flags:
    return Flags(*map(_as_tensor, (frame.terminated, frame.truncated, frame.done)))


def _dtype_of(space: Any) -> torch.dtype:
    return getattr(torch, space.dtype.name)
