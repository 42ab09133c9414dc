"""Stepping a batch: telling which rows have finished, and choosing how to restart them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sekai._engine import restart
from sekai._engine.actions import Actions
from sekai._engine.front import dtypes_of
from sekai._engine.programs import Programs, Settings
from sekai._engine.state import EnvState, Flags, Frame, Waiting, with_info_keys, without_episodes
from sekai._engine.streams import Seed, interrupted, reseeded, unseeded_streams
from sekai._engine.world import Runner, World
from sekai._tensors.portable import parts_in
from sekai._tensors.random import derive
from sekai._tensors.trees import Tree, put_rows, select_rows, tree_map
from sekai.dynamics import Dynamics
from sekai.utils._rewind import rewinder


class Batch(Runner):
    """Runs the envs of a world together. With `for_numpy`, observations come in the dtypes of their space."""

    def __init__(self, world: World, settings: Settings, *, for_numpy: bool = False) -> None:
        super().__init__(world)
        self.settings, self._for_numpy = settings, for_numpy
        self._refuse_without_gradients(world.dynamics)
        self.actions: Any = None  # set by an env that leaves the check of actions to the engine
        zero = torch.zeros(1, dtype=torch.int64, device=world.device)
        streams = unseeded_streams(world.num_envs, settings.env_offset, world.device)
        world.state = world.state._replace(streams=streams, samples=zero, invalid=zero.clone())

    @property
    def programs(self) -> Programs:
        """The functions that step and restart this batch, for the world's present parameters."""
        if self._version != self.world.version:
            dtypes = dtypes_of(self.observation_space) if self._for_numpy else None
            self._built = Programs(self.world, self.layers, self.settings, self.actions, dtypes)
            self._version = self.world.version
        return self._built

    def take_actions(self, actions: Actions) -> None:
        """Check every action against `actions` from now on."""
        self.actions, self._version = actions, -1

    def set_compile(self, compile: bool) -> None:
        """Go on from the same state, with or without compiling."""
        self.settings, self._version = self.settings._replace(compile=compile), -1

    def adopt(self, dynamics: Dynamics, changed: str) -> None:
        """Go on with `dynamics`, which differs in the parameter `changed`."""
        self._refuse_without_gradients(dynamics)
        state, envs = self.state, torch.arange(self.world.num_envs, device=self.world.device)
        state = self.world.adopt(dynamics, changed, state, lambda new: new.from_keys(state.streams.key, envs))
        self.commit(state, self.world.clock)

    def step(
        self, action: Tree, paused: Tensor | None = None, restarts: bool = False, with_info: bool = False
    ) -> tuple[Frame, Frame | None]:
        """Advance the rows that are neither waiting nor `paused` [N]; `restarts` renews those that end.

        Returns the step's frame and, unless it is certain that no row restarted, what all rows show after
        that. The second has its info only `with_info`.
        """
        world, programs, state = self.world, self.programs, self.running_state()
        if self.actions is not None:
            action = action.detach() if action.requires_grad and not self.settings.differentiable else action
            self._check_before(programs, state, action)
        clock = None if world.clock is None or paused is not None else world.clock + 1
        on_the_clock = clock is not None and not world.dynamics.ends_early
        ends_now = on_the_clock and programs.horizon is not None and clock >= programs.horizon  # type: ignore[operator]
        # On an accelerator, restarting every row is quicker than counting the finished ones, unless a
        # restart has a lookback to simulate.
        counts_finished = programs.watch is None or (
            restarts and not on_the_clock and any(world.dynamics.start_draws) and world.device.type != "meta"
        )
        first = None
        finished = None  # how many rows did; None while the host does not know
        if paused is not None or state.waiting is not None:
            flags = self.waiting_flags()
            held = flags.done if paused is None else flags.done | paused
            state, frame, status = programs.step_others(state._replace(waiting=None), action, held, flags)
            frame = self._with_waiting_rows(frame)
        elif (
            restarts and not counts_finished and (ends_now or not on_the_clock) and programs.step_and_restart
        ):
            state, frame, first = programs.step_and_restart(state, action)
            clock, finished = 0 if ends_now else None, 0
        else:
            state, frame, status = programs.step(state, action)

        if counts_finished:
            finished = self._read_status(status, action)
        elif on_the_clock and first is None:
            finished = world.num_envs if ends_now else 0
        if finished != 0:
            if not restarts:
                state = state._replace(waiting=self._waiting_on(frame))
            else:
                if world.dynamics._host_parts or programs.backend.steps_in_place:
                    flags = Flags(frame.terminated, frame.truncated, frame.done)
                    self.commit(state._replace(waiting=Waiting(flags)))  # the old state is gone already
                everyone = finished == world.num_envs
                if world.reads_are_free:
                    state, first = self._restarted(state, frame.done, everyone, frame, with_info)
                else:
                    state, first = programs.restart_finished(state, frame.done, Frame(*frame[:3]))
                clock = 0 if everyone else None
        self.commit(state, clock)
        if programs.watch is None:
            return frame, first
        programs.watch.copy(state.invalid)
        return programs.backend.hand_out(
            (frame, first if with_info or not first else Frame(first.observation, first.mask, None))
        )

    def reset(
        self,
        mask: Tensor | None = None,
        seed: Seed = None,
        options: restart.Options = None,
        *,
        skip: int = 0,
        around: Frame | None = None,
    ) -> Frame:
        """Begin new episodes in the rows of `mask` [N], or in all, and return what the whole batch shows.

        With one number as the seed, the rows get the streams of the envs from number `skip` on.
        The other rows go on showing `around`, or else what their state shows.
        """
        world, state = self.world, self.state
        if seed is not None:
            streams = reseeded(state.streams, seed, self.settings.env_offset + skip)
            streams = streams if mask is None else select_rows(mask, streams, state.streams)
            state = state._replace(streams=streams, samples=torch.zeros_like(state.samples))
        if mask is None or (world.reads_are_free and mask.all()):
            start = self.programs.start if mask is None else self.programs.restart_all
            state, frame = self._started(state, self._with(options, restart.start) or start)
            self.commit(state, 0)
            return frame
        around, waiting = around or self.view(), state.waiting
        if waiting is not None:
            waiting = waiting._replace(flags=Flags(*(flags & ~mask for flags in waiting.flags)))
        if world.reads_are_free and not mask.any():
            self.commit(state, world.clock)
            return around
        state, frame = self._restarted(state._replace(waiting=None), mask, False, around, True, options)
        nobody_waits = waiting is None or (world.reads_are_free and not waiting.flags.done.any())
        self.commit(state._replace(waiting=None if nobody_waits else waiting))
        return self.programs.backend.hand_out(frame)

    def view(self) -> Frame:
        """What the current state shows."""
        return self._with_waiting_rows(self.programs.view(self.running_state()._replace(waiting=None)))

    def mask(self) -> Tensor | None:
        """The current action mask as a new tensor, or None if nothing is ever masked."""
        if any(layer.changes_mask for layer in self.layers):
            return self.view().mask
        market, state = self.current()
        return tree_map(torch.clone, market.mask(state))

    def acting(self) -> Tensor:
        """For a market of several agents, [N, A] bool: those whose actions the next step takes."""
        return self.market._acting(self.running_state().market).clone()

    def waiting_flags(self) -> Flags:
        """The flags of the rows that wait for a restart, spelled out even when none does."""
        waiting = self.world.state.waiting
        return waiting.flags if waiting else Flags(*[torch.zeros_like(self.programs.everyone)] * 3)

    def example(self) -> tuple[EnvState, Frame]:
        """The first state and frame of one env that is no part of the batch, for their structure."""
        programs, world = self.programs, self.world
        opener, state = world.dynamics.opener(1, world.device), without_episodes(self.state)
        state = state._replace(
            streams=tree_map(lambda x: x[:1], state.streams), opener=opener._first_memory()
        )
        start = programs.eager(restart.start, programs.stack, opener._for_rehearsal())
        return start(state, programs.indices[:1], programs.everyone[:1])

    def sample_keys(self) -> Tensor:
        """[N] keys for one random action, which no episode shares."""
        state = self.state._replace(samples=self.world.state.samples + 1)
        self.commit(state, self.world.clock)
        return derive(state.streams.stream, -state.samples)

    def reseed(self, seed: Seed) -> None:
        """Seed the next episodes, and give the running ones new noise too."""
        state = self.state
        streams = interrupted(reseeded(state.streams, seed, self.settings.env_offset))
        self.commit(
            state._replace(streams=streams, samples=torch.zeros_like(state.samples)), self.world.clock
        )

    def market_info(self) -> dict[str, Any]:
        """The market's info for the current state, even with info=False: that of a moment without trading."""
        market, state = self.current()
        return tree_map(torch.clone, market.info(state, None))

    def weights_by_asset(self, action: Tree = None) -> Tensor | None:
        """[N, A] the weights that the agent's `action` would trade to, or without one those that are held."""
        if action is not None:
            action = self.programs.stack.market_action(action)
        market, state = self.current()
        return market.weights_by_asset(state, action)

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """Afterwards the state is as it is now, and so is what impure parts keep on themselves."""
        world = self.world
        whole, own, clock = tree_map(torch.clone, world.state), tree_map(torch.clone, self.state), world.clock
        parts = parts_in((world.dynamics, world.opener, self.layers))
        rewind = rewinder(
            roots=[part for part in parts if part.pure is not True],
            # A user's wrapper leads back here, to built programs and to the state, which is restored below.
            is_beyond=lambda value: isinstance(value, Runner) and value.world is world,
        )
        try:
            yield
        finally:
            try:
                rewind()  # it may call a user's `load_state_dict`
            finally:
                self.commit(own)
                world.state, world.clock = whole, clock

    def _waiting_on(self, frame: Frame) -> Waiting:
        """Copies of what the finished rows of `frame` must go on showing."""
        flags = Flags(*torch.stack([frame.terminated, frame.truncated, frame.done]))
        if not any(layer.store and layer.space is not None for layer in self.layers):
            return Waiting(flags)
        return Waiting(flags, {len(self.layers): tree_map(torch.clone, frame.observation)})

    def _with_waiting_rows(self, frame: Frame) -> Frame:
        waiting = self.world.state.waiting
        last = waiting and waiting.observations.get(len(self.layers))
        if last is None:
            return frame
        return frame._replace(observation=select_rows(waiting.flags.done, last, frame.observation))

    def _refuse_without_gradients(self, dynamics: Dynamics) -> None:
        if self.settings.differentiable and dynamics._host_parts:
            name = dynamics._host_parts[0].name
            raise ValueError(f"differentiable=True needs torch throughout, but {name} runs in NumPy")

    def _check_before(self, programs: Programs, state: EnvState, action: Any) -> None:
        """Raise for an invalid action that the step will not report: this one, or an earlier one."""
        if programs.watch is not None:
            if programs.watch.has_seen_one():
                self.commit(state._replace(invalid=torch.zeros_like(state.invalid)), self.world.clock)
                raise self.actions.replaced_earlier()
        elif programs.stack.actions is None:
            self.actions.refuse_invalid(action)

    def _read_status(self, status: Tensor, action: Any) -> int:
        """How many rows finished. Where the state can still be dropped, a bad step raises."""
        finished, invalid, *faults = status.tolist()
        if (invalid or faults) and self.world.reads_are_free:
            if invalid:
                self.actions.refuse_invalid(action)
            self.world.dynamics._raise_for(faults)
        return finished

    def _started(self, state: EnvState, start: Any) -> tuple[EnvState, Frame]:
        """New episodes in every row, which need no merging with the old ones."""
        programs = self.programs
        started = start(without_episodes(state), programs.indices, programs.everyone)
        for part in self.world.dynamics._host_parts:
            part.restart(None)
        return started

    def _restarted(
        self,
        state: EnvState,
        mask: Tensor,
        everyone: bool,
        around: Frame,
        with_info: bool,
        options: restart.Options = None,
    ) -> tuple[EnvState, Frame]:
        """New episodes in the rows of `mask` [N]. The others go on showing what they do in `around`."""
        programs = self.programs
        if not self.world.reads_are_free:
            restart_where = self._with(options, restart.restart_where) or programs.restart_where
            return restart_where(state, mask, Frame(*around[:3]))
        if everyone:
            return self._started(state, programs.restart_all)
        rows = mask.nonzero()[:, 0]
        options = options and [options[row] for row in rows.tolist()]
        state, first = (self._with(options, restart.restart_rows) or programs.restart_rows)(state, rows)
        for part in self.world.dynamics._host_parts:
            part.restart(mask)
        around = Frame(around.observation, around.mask, around.info if with_info else None)
        return state, put_rows(rows, first, with_info_keys(around, first))

    def _with(self, options: restart.Options, function: Any) -> Any:
        """`function` with `options`, if there are any. They are Python objects, so it runs eagerly."""
        run = self.programs.eager(function, self.programs.stack, self.world.opener)
        return options and (lambda *trees: run(*trees, options))
