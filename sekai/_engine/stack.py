"""A market under its wrappers, as two pure functions: `start` and `step`. These are what gets compiled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._engine.streams import Streams, next_episode
from sekai._tensors.kernels import as_output, stack_flags
from sekai._tensors.layout import env_innermost
from sekai._tensors.portable import Portable
from sekai._tensors.random import KeyedNoise
from sekai._tensors.trees import Tree, tree_map
from sekai.dynamics import Dynamics


class Frame(NamedTuple):
    """What N envs show after a step, or after a start, which has no reward or flags."""

    observation: Tree
    mask: Tensor | None  # [N, k] bool
    info: dict[str, Any] | None  # None when the env was made with info=False
    reward: Any = None
    terminated: Any = None
    truncated: Any = None


class Layer:
    """The pure part of a wrapper.

    `own` is a tree of tensors [N, ...] that a restart replaces row by row. `pooled` is a tree that all
    envs share and that outlives episodes. Only the rows in `counted` [N] may enter `pooled`.
    """

    horizon: int | None = None  # the step on which this layer ends every episode
    space: Any = None  # of the observation that it shows, if it changes that
    changes_mask = False
    reads_mask = False

    def _identity(self) -> dict[str, Any]:
        """The settings by which a snapshot recognises this layer."""
        return {
            k: v for k, v in vars(self).items() if k[0] != "_" and isinstance(v, int | float | str | None)
        }

    def action(self, action: Tensor) -> Tensor:
        """The action for the layer below."""
        return action

    def start(self, pooled: Tree, frame: Frame, counted: Tensor) -> tuple[Tree, Tree, Frame]:
        """(own, pooled, frame) for new episodes. What it shows is left to `view`."""
        return None, pooled, frame

    def step(self, own: Tree, pooled: Tree, frame: Frame, counted: Tensor) -> tuple[Tree, Tree, Frame]:
        """(own, pooled, frame) after the layer below has stepped."""
        return own, pooled, frame

    def view(self, own: Tree, pooled: Tree, frame: Frame) -> Frame:
        """The frame with this layer's observation, mask and info."""
        return frame


class Rows(NamedTuple):
    """All the state that belongs to single envs."""

    market: Any
    layers: tuple[Tree, ...]


class Stack:
    """Nothing that `start`, `step` or `view` returns in a frame shares memory with the state."""

    def __init__(
        self,
        dynamics: Dynamics,
        layers: Sequence[Layer],
        device: torch.device,
        dtype: torch.dtype,
        info: bool,
        for_numpy: bool = False,
    ) -> None:
        self.for_numpy, self.writes_in_place = for_numpy, False
        self.dynamics, self.layers, self.dtype, self.info = dynamics, tuple(layers), dtype, info
        self.start_noise = KeyedNoise(dynamics.start_draws).to(device, dtype)
        self.step_noise = KeyedNoise(dynamics.step_draws).to(device, dtype)

    def start(self, key: Tensor, opening: Tree, pooled: Tree, counted: Tensor) -> tuple[Rows, Tree, Frame]:
        """Begin the episodes whose keys are `key` [M]."""
        market = self.dynamics.start(self.start_noise(key, None, self.dtype), opening)
        frame = self._frame(market, None)
        owned, shared = [], []
        for layer, before in zip(self.layers, pooled, strict=True):
            own, after, frame = layer.start(before, frame, counted)
            frame = layer.view(own, after, frame)
            owned.append(own)
            shared.append(after)
        return Rows(market, tuple(owned)), tuple(shared), _copied(frame)

    def restart_rows(
        self, indices: Tensor, counted: Tensor, opening: Tree, streams: Streams, rows: Rows, pooled: Tree
    ) -> tuple[Rows, Tree, Streams, Frame]:
        """Begin the next episodes of the rows `indices` [M] of a batch. The frame has only those rows."""
        picked = next_episode(tree_map(lambda part: part[indices], streams))
        fresh, pooled, frame = self.start(picked.key, opening, pooled, counted)

        def put(old: Tensor, new: Tensor) -> Tensor:
            # Windows are large, and nothing else holds them.
            if self.writes_in_place and old.ndim > 2:
                return old.index_put_((indices,), new)
            return _laid_out(old.index_put((indices,), new))

        episode, key = put(streams.episode, picked.episode), put(streams.key, picked.key)
        return tree_map(put, rows, fresh), pooled, Streams(streams.stream, episode, key), frame

    def step(
        self, key: Tensor, rows: Rows, pooled: Tree, action: Tensor, counted: Tensor
    ) -> tuple[Rows, Tree, Frame, Tensor]:
        """Advance every env. The flags leave the frame, as [k, N]: terminated, truncated, done, faults."""
        for layer in self.layers[::-1]:
            action = layer.action(action)
        noise = self.step_noise(key, rows.market.elapsed, self.dtype)
        market, outcome = self.dynamics._step_rows(rows.market, action, noise, counted)
        # A compiled graph is specific to the strides of its inputs, and so is the rounding of a sum.
        market = market if self.for_numpy else tree_map(_laid_out, market)
        frame = self._frame(market, outcome.details, outcome.reward, outcome.terminated, outcome.truncated)
        owned, shared = [], []
        for layer, own, before in zip(self.layers, rows.layers, pooled, strict=True):
            own, after, frame = layer.step(own, before, frame, counted)
            frame = layer.view(own, after, frame)
            owned.append(own)
            shared.append(after)
        moved = Rows(market, tree_map(_laid_out, tuple(owned)))
        flags = stack_flags(
            frame.terminated, frame.truncated, frame.terminated | frame.truncated, *outcome.faults
        )
        if self.for_numpy:  # where observations are copied anyway
            return moved, tuple(shared), Frame(*frame[:2], *_copied(frame[2:4])), flags
        return moved, tuple(shared), _copied(Frame(*frame[:4])), flags

    def view(self, rows: Rows, pooled: Tree) -> Frame:
        """What the current state shows; its info is that of a moment without trading."""
        frame = self._frame(rows.market, None)
        for layer, own, shared in zip(self.layers, rows.layers, pooled, strict=True):
            frame = layer.view(own, shared, frame)
        return _copied(frame)

    def _frame(self, market: Any, details: Any, *result: Tensor) -> Frame:
        info = self.dynamics.info(market, details) if self.info else None
        return Frame(self.dynamics.observe(market), self.dynamics.mask(market), info, *result)


def _laid_out(tensor: Tensor) -> Tensor:
    """`tensor` with the env axis innermost.

    It is copied only where needed: the compiler merges two copies of one result, and a frame would
    then share memory with the state.
    """
    strides, span = [0] * tensor.ndim, 1
    for axis in (0, *range(tensor.ndim - 1, 0, -1)):
        strides[axis], span = span, span * max(tensor.shape[axis], 1)
    if any(size > 1 and tensor.stride(axis) != strides[axis] for axis, size in enumerate(tensor.shape)):
        tensor = env_innermost(tensor)
    # The stride of an axis of length 1 is arbitrary unless it is spelled out.
    return tensor.as_strided(tensor.shape, strides) if 1 in tensor.shape else tensor


def _copied(frame: Tree) -> Tree:
    """Callers may write into what they get. Compiled, a copy of an intermediate result costs nothing."""
    return tree_map(as_output, frame)


def is_sekais_own(parts: Any) -> bool:
    """Whether `parts` run none of a user's code, which may read state that changes between steps."""
    if isinstance(parts, tuple):
        return all(map(is_sekais_own, parts))
    if not isinstance(parts, Portable | Layer):
        return True
    if not type(parts).__module__.startswith("sekai.") or getattr(parts, "calls_a_user", False):
        return False
    return is_sekais_own(tuple(vars(parts).values()))
