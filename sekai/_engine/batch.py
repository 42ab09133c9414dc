"""Stepping a batch, telling when rows finish, and restarting those rows."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._engine.backends.compiler import doubled
from sekai._engine.backends.replay import as_tensors
from sekai._engine.programs import build_programs
from sekai._engine.stack import Frame, Layer, Rows, Stack
from sekai._engine.streams import Seed, Streams, next_episode, reseeded
from sekai._engine.world import Waiting, World
from sekai._tensors.layout import env_innermost
from sekai._tensors.trees import Tree, put_rows, select_rows, tree_map
from sekai.dynamics._restart import Restart
from sekai.errors import ResetRequired


@dataclass
class Slot:
    """A wrapper's layer and its state."""

    layer: Layer
    pooled: Tree = None
    own: Tree = None
    started: bool = False


class Batch:
    """Runs a world under some wrappers. State changes only once a step or a restart has succeeded."""

    def __init__(
        self,
        world: World,
        slots: Sequence[Slot] = (),
        *,
        info: bool = True,
        compile: bool = False,
        differentiable: bool = False,
        numpy: bool = False,
    ) -> None:
        self.world, self.slots = world, tuple(slots)
        self.info, self.compile, self.differentiable, self.numpy = info, compile, differentiable, numpy
        self._indices = torch.arange(world.num_envs, device=world.device)
        self._everyone = torch.ones(world.num_envs, dtype=torch.bool, device=world.device)
        self._build()

    def _build(self) -> None:
        layers, settings = [slot.layer for slot in self.slots], ("info", "compile", "differentiable", "numpy")
        self._programs = build_programs(
            self.world, layers, **{name: getattr(self, name) for name in settings}
        )
        horizons = [self.world.dynamics.horizon, *(layer.horizon for layer in layers)]
        self._horizon = min((horizon for horizon in horizons if horizon is not None), default=None)
        self._blank: Rows | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_programs"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._build()

    @property
    def stack(self) -> Stack:
        """The pure functions, for the world's current parameters."""
        self._refresh()
        return self._programs.stack

    def _refresh(self) -> None:
        if self._programs.stack.dynamics is not self.world.dynamics:
            self._build()

    @property
    def layers_mask(self) -> bool:
        """Whether a wrapper changes the market's action mask."""
        return any(slot.layer.changes_mask for slot in self.slots)

    def require_started(self) -> None:
        """Raise unless every layer has been reset."""
        if self.world.state is None or not all(slot.started for slot in self.slots):
            raise ResetRequired("No episode is running: call reset() first, without a mask")

    def rows(self) -> Rows:
        """The per-env state of the market and of each wrapper."""
        self.require_started()
        return Rows(self.world.state, tuple(slot.own for slot in self.slots))

    def pooled(self) -> tuple[Tree, ...]:
        """The shared state of each wrapper."""
        return tuple(slot.pooled for slot in self.slots)

    def store(self, rows: Rows, pooled: Sequence[Tree]) -> None:
        """Make this the current state."""
        self.world.state = rows.market
        for slot, own, shared in zip(self.slots, rows.layers, pooled, strict=True):
            slot.own, slot.pooled, slot.started = own, shared, True

    def view(self) -> Frame:
        """What the current state shows."""
        with self._gradients():
            return self.stack.view(self.rows(), self.pooled())

    def mask(self) -> Tensor | None:
        """The current action mask as a new tensor, or None if nothing is ever masked."""
        if self.layers_mask:
            return self.view().mask
        mask = self.world.dynamics.mask(self.rows().market)
        return None if mask is None else mask.clone()

    def template(self) -> tuple[Rows, Frame]:
        """The state and frame of one env that is no part of the batch, for their structure."""
        world = self.world
        row, wanted, key = self._indices[:1], self._everyone[:1], world.streams.stream[:1]
        opening = world.dynamics.opener(1, world.device)._rehearse(Restart(row, wanted, lambda: key))
        rows, _, frame = self.stack.start(key, tree_map(world.placed, opening), self.pooled(), wanted)
        return rows, frame

    def step(self, action: Tensor, paused: Tensor | None = None) -> tuple[Frame, Tensor]:
        """Advance the rows that are neither waiting nor `paused` [N]. Returns (frame, done).

        With `numpy`, they may hold arrays in place of tensors.
        """
        world, stack, before = self.world, self.stack, self.rows()
        held = None if world.waiting is None else world.waiting.done
        if paused is not None:
            held = paused if held is None else held | paused
        live = self._everyone if held is None else ~held
        with self._gradients():
            rows, pooled, frame, flags = self._programs.step(
                world.streams.key, before, self.pooled(), action, live
            )
            if type(flags) is np.ndarray and (held is not None or np.count_nonzero(flags)):
                frame, flags = as_tensors((frame, flags))
            terminated, truncated, done, *faults = _unstacked(flags)
            if faults and world.reads_are_free:
                world.dynamics._raise_for([bool((fault & live).any()) for fault in faults])
            frame = Frame(frame.observation, frame.mask, frame.info, frame.reward, terminated, truncated)
            if held is not None:
                rows, waiting = select_rows(live, rows, before), world.waiting_flags()
                resting = (torch.zeros_like(frame.reward), waiting.terminated, waiting.truncated)
                frame = select_rows(live, frame, Frame(*stack.view(rows, pooled)[:3], *resting))
                done = frame.terminated | frame.truncated
        self.store(rows, pooled)
        world.clock = None if world.clock is None or paused is not None else world.clock + 1
        if isinstance(done, Tensor) and self._may_have_finished(done):
            kept = flags.clone() if held is None else torch.stack([frame.terminated, frame.truncated, done])
            world.waiting = Waiting(*_unstacked(kept)[:3])
        return frame, done

    def _may_have_finished(self, done: Tensor) -> bool:
        if self._runs_on_the_clock():
            return self._horizon is not None and (self.world.clock or 0) >= self._horizon
        return _any(done) if self.world.reads_are_free else True

    def _runs_on_the_clock(self) -> bool:
        return self.world.clock is not None and not self.world.dynamics.ends_early

    def restart_finished(self, frame: Frame, *, info: bool = False) -> Frame | None:
        """Restart the rows that wait. Returns `frame` with their first observations, or None for no row."""
        world = self.world
        if world.waiting is None:
            return None
        if self._runs_on_the_clock():
            return self.restart()
        if not world.reads_are_free and any(world.dynamics.start_draws) and world.device.type != "meta":
            # Simulating a lookback for every row costs more than waiting for one number.
            finished = int(world.waiting.done.sum())
            if finished == world.num_envs:
                return self.restart()
            if not finished:
                world.waiting = None
                return None
        return self.restart(world.waiting.done, around=frame if info else frame._replace(info=None))

    def restart(
        self,
        mask: Tensor | None = None,
        *,
        seed: Seed = None,
        options: list[Any] | None = None,
        around: Frame | None = None,
    ) -> Frame:
        """Begin new episodes in the rows of `mask` [N], or in all, and return the whole batch's frame.

        The other rows keep what they show in `around`, or else their current observation.
        """
        world = self.world
        self._refresh()
        streams, indices = reseeded(world.streams, seed, world.env_offset), self._indices
        if mask is not None and world.reads_are_free:
            indices = _nonzero(mask)
            mask = None if len(indices) == world.num_envs else mask
        with self._gradients():
            if mask is None:
                rows, pooled, streams, frame = self._begin(indices, streams, options, None)
                self._commit(rows, pooled, streams, None)
                return frame

            before, around = self.rows(), Frame(*(self.view() if around is None else around)[:3])
            if not len(indices):
                return around
            if world.reads_are_free:
                streams = streams if seed is None else select_rows(mask, streams, world.streams)
                rows, pooled, streams, frame = self._begin(indices, streams, options, before)
                self._commit(rows, pooled, streams, mask)
                return put_rows(indices, frame, around)
            streams = next_episode(streams)
            opening = self._open(indices, mask, lambda: streams.key, options)
            rows, pooled, frame = self._programs.start(streams.key, opening, self.pooled(), mask)
            self._commit(
                select_rows(mask, rows, before), pooled, select_rows(mask, streams, world.streams), mask
            )
            return select_rows(mask, frame, around)

    def _begin(
        self, indices: Tensor, streams: Streams, options: list[Any] | None, before: Rows | None
    ) -> tuple[Rows, Tree, Streams, Frame]:
        """`Stack.restart_rows`, where `before` is None if every row restarts."""
        programs, wanted = self._programs, self._everyone[: len(indices)]
        if options and before is not None:
            options = [options[index] for index in indices.tolist()]
        opening = self._open(indices, wanted, lambda: next_episode(_picked(streams, indices)).key, options)
        if programs.restart_rows is None and before is None:
            streams = next_episode(streams)
            rows, pooled, frame = programs.start(streams.key, opening, self.pooled(), wanted)
            # A graph is specific to the strides of its inputs, and to which of them are one tensor.
            return tree_map(env_innermost, rows), pooled, streams, frame
        if programs.restart_rows is None:
            picked = next_episode(_picked(streams, indices))
            rows, pooled, frame = programs.start(picked.key, opening, self.pooled(), wanted)
            return put_rows(indices, rows, before), pooled, put_rows(indices, picked, streams), frame

        before, opening = before or self._empty_rows(), tree_map(env_innermost, opening)
        if indices.shape[0] > 1:
            return programs.restart_rows(indices, wanted, opening, streams, before, self.pooled())
        indices, opening = doubled((indices, opening))
        *state, frame = programs.restart_rows(
            indices, self._indices[:2] == 0, opening, streams, before, self.pooled()
        )
        return *state, tree_map(lambda leaf: leaf[:1], frame)

    def _open(self, indices: Tensor, wanted: Tensor, keys: Callable[[], Tensor], options: Any) -> Tree:
        return tree_map(self.world.placed, self.world.opener.open(Restart(indices, wanted, keys, options)))

    def _empty_rows(self) -> Rows:
        self._blank = self._blank or self.template()[0]
        count = self.world.num_envs
        return tree_map(lambda leaf: leaf.new_zeros(*leaf.shape[1:], count).movedim(-1, 0), self._blank)

    def _commit(self, rows: Rows, pooled: Tree, streams: Streams, mask: Tensor | None) -> None:
        world = self.world
        for part in world.dynamics._host_parts:
            part.restart(mask)
        self.store(rows, pooled)
        world.streams, world.clock = streams, 0 if mask is None else None
        if mask is None or (world.waiting is not None and mask is world.waiting.done):
            world.waiting = None
        elif world.waiting is not None:
            waiting = Waiting(*(flags & ~mask for flags in world.waiting))
            world.waiting = None if world.reads_are_free and not waiting.done.any() else waiting

    def _gradients(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.differentiable else torch.no_grad()


def _picked(streams: Streams, indices: Tensor) -> Streams:
    return Streams(*(part[indices] for part in streams))


def _unstacked(flags: Any) -> Sequence[Any]:
    """The bool rows of a step's flags."""
    if type(flags) is np.ndarray:
        return [*flags]
    return (flags if flags.dtype == torch.bool else flags.view(torch.bool)).unbind()


def _any(flags: Tensor) -> bool:
    """NumPy looks through bools many times faster than torch does."""
    return bool(np.count_nonzero(flags.numpy()) if _is_plain(flags) else flags.any())


def _nonzero(flags: Tensor) -> Tensor:
    return (
        torch.from_numpy(flags.numpy().nonzero()[0])
        if _is_plain(flags)
        else flags.nonzero()[:, 0].contiguous()
    )


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()
