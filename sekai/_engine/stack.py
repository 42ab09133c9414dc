"""A market under its wrappers, as pure functions from one `EnvState` to the next."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sekai._engine.actions import Actions
from sekai._engine.agents import ForEachAgent
from sekai._engine.layer import Layer
from sekai._engine.state import EnvState, Frame, packed, stored
from sekai._parameters.variation import Variation
from sekai._tensors.layout import env_innermost
from sekai._tensors.portable import Portable
from sekai._tensors.random import KeyedNoise, Noise
from sekai._tensors.trees import Tree, per_env, tree_map
from sekai.dynamics import Dynamics, Outcome


class Stack(Portable):
    """`layers` run from the innermost wrapper outwards. Only the rows in `counted` [N] enter statistics.

    Args:
        info: whether frames hold the market's info.
        actions: if given, `step` replaces an invalid action with a harmless one, and counts it.
        shown_dtypes: if given, the dtype in which each part of an observation is handed out.
        reports_later: whether such a step stands, and the count is kept in the state for the host to find.
        packs_info: whether a frame's info is `packed`, since each result of built code costs time.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        variation: Variation,
        layers: Sequence[Layer],
        device: torch.device,
        dtype: torch.dtype,
        info: bool = True,
        actions: Actions | None = None,
        shown_dtypes: Tree = None,
        reports_later: bool = False,
        packs_info: bool = False,
    ) -> None:
        self.variation, self.shows_parameters = variation, info or any(one.parameter_names for one in layers)
        if dynamics._agents is not None:
            layers = [ForEachAgent(layer, dynamics._agents) for layer in layers]
        self.dynamics, self.layers, self.dtype, self.info = dynamics, tuple(layers), dtype, info
        self.actions, self.shown_dtypes, self.reports_later = actions, shown_dtypes, reports_later
        self.packs_info = packs_info
        self.start_noise = KeyedNoise(dynamics.start_draws, dynamics._integer_uniforms).to(device, dtype)
        self.step_noise = KeyedNoise(dynamics.step_draws, dynamics._integer_uniforms).to(device, dtype)

    def begin(self, state: EnvState, opening: Tree, noise: Noise, counted: Tensor) -> tuple[EnvState, Frame]:
        """The first state and frame of new episodes, on the given noise and on `state.parameters`."""
        return self.begun_in(state, self.market_in(state).start(noise, opening), counted)

    def begun_in(self, state: EnvState, market: Any, counted: Tensor) -> tuple[EnvState, Frame]:
        """The wrappers' part of `begin`, for the market's first state `market`."""
        frame, wrappers, shared = self._frame(state, market, None), {}, []
        for layer, key, before in zip(self.layers, state.wrappers, state.shared, strict=True):
            wrappers[key], after, frame = layer.start(before, frame, counted)
            frame = layer.view(wrappers[key], after, frame)
            shared.append(after)
        return state._replace(market=market, wrappers=wrappers, shared=tuple(shared)), frame

    def advance(
        self, state: EnvState, action: Tree, noise: Noise, counted: Tensor
    ) -> tuple[EnvState, Frame, Outcome]:
        """One step on the given noise. The outcome is the market's, before any wrapper."""
        dynamics = self.market_in(state)
        market, outcome = dynamics._step_rows(state.market, self.market_action(action), noise, counted)
        return *self.advanced_to(state, market, outcome, counted), outcome

    def advanced_to(
        self, state: EnvState, market: Any, outcome: Outcome, counted: Tensor
    ) -> tuple[EnvState, Frame]:
        """The wrappers' part of `advance`, for the market's next state `market`."""
        frame, wrappers, shared = self._frame(state, market, outcome.details, *outcome[:3]), {}, []
        for layer, key, before in zip(self.layers, state.wrappers, state.shared, strict=True):
            wrappers[key], after, frame = layer.step(state.wrappers[key], before, frame, counted)
            frame = layer.view(wrappers[key], after, frame)
            shared.append(after)
        return state._replace(market=market, wrappers=wrappers, shared=tuple(shared)), frame

    def market_in(self, state: EnvState) -> Dynamics:
        """The market with each env's own parameters."""
        return self.variation.applied(self.dynamics, state.parameters)

    def step(self, counted: Tensor, state: EnvState, action: Tree) -> tuple[EnvState, Frame, Tensor]:
        """One step of a batch, on noise from its streams.

        The last result is int64 [2 + faults], so that one read tells how many rows finished, how many
        actions were invalid, and in how many rows each of the market's faults arose.
        """
        invalid = state.invalid
        if self.actions is not None:
            # Where the host drops such a step, any stand-in will do, and entry by entry is the quickest.
            valid = (
                per_env(self.actions.valid_rows(action), action)
                if self.reports_later
                else self.actions.valid(action)
            )
            action, invalid = torch.where(valid, action, self.actions.idle), _count(~valid.flatten())
            if self.reports_later:
                state = state._replace(invalid=state.invalid + invalid)
        if isinstance(action, Tensor) and action.shape[1:].numel() > 1:
            action = env_innermost(action)
        noise = self.step_noise(state.streams.key, state.market.elapsed, self.dtype)
        after, frame, outcome = self.advance(state, action, noise, counted)
        done, faults = frame.terminated | frame.truncated, [_count(f & counted) for f in outcome.faults]
        status = torch.cat([_count(done), invalid, *faults])
        return stored(after, state), self.copied(frame)._replace(done=done), status

    def view(self, state: EnvState) -> Frame:
        """What `state` shows. Its info is that of a moment without trading."""
        frame = self._frame(state, state.market, None)
        for layer, own, shared in zip(self.layers, state.wrappers.values(), state.shared, strict=True):
            frame = layer.view(own, shared, frame)
        return self.copied(frame)

    def market_action(self, action: Tree) -> Tree:
        """What the wrappers make of the agent's action."""
        for layer in self.layers[::-1]:
            action = layer.action(action)
        return action

    def copied(self, frame: Frame) -> Frame:
        """A frame that shares no memory with the state, as callers may write into what they get."""
        if self.shown_dtypes is None:
            return tree_map(torch.clone, frame)
        shown = tree_map(_copy_for_numpy, self.shown_dtypes, frame.observation)
        rest = tree_map(torch.clone, frame._replace(observation=None, info=None))
        info = packed(frame.info) if self.packs_info else tree_map(torch.clone, frame.info)
        return rest._replace(observation=shown, info=info)

    def _frame(self, state: EnvState, market: Any, details: Any, *result: Any) -> Frame:
        """What `market` shows, which is the market's state after `state`."""
        dynamics = self.market_in(state)
        info = dynamics.info(market, details) if self.info else None
        if state.parameters is not None and self.shows_parameters:
            info = {**(info or {}), "parameters": tree_map(self._shown_parameter, state.parameters.values)}
        return Frame(dynamics.observe(market), dynamics.mask(market), info, *result)

    def _shown_parameter(self, values: Tensor) -> Tensor:
        values, agents = values.to(self.dtype), self.dynamics._agents
        return values if agents is None else values[:, None].expand(-1, agents, *values.shape[1:])


def _copy_for_numpy(dtype: torch.dtype, part: Tensor) -> Tensor:
    """Short rows are written in C order at once, as NumPy is slow to transpose them."""
    is_short = part.ndim == 2 and part.shape[1] <= 4
    return part.to(
        dtype, copy=True, memory_format=torch.contiguous_format if is_short else torch.preserve_format
    )


def _count(flags: Tensor) -> Tensor:
    """[1] int64."""
    return flags.sum(0, keepdim=True)
