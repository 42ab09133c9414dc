"""A market under its wrappers, as pure functions from one `EnvState` to the next."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sekai._engine.actions import Actions
from sekai._engine.agents import ForEachAgent
from sekai._engine.layer import MARKET_INFO, Layer
from sekai._engine.state import EnvState, Flags, Frame, Status, map_envs, with_info_keys
from sekai._parameters.variation import Variation
from sekai._tensors.portable import Portable
from sekai._tensors.random import KeyedNoise, Noise
from sekai._tensors.trees import Tree, copied, per_env, tree_map, where_envs
from sekai.dynamics import Dynamics, Outcome


class Stack(Portable):
    """`layers` run from the innermost wrapper outwards. Only the envs in `counted` [N] enter statistics.

    Args:
        info: whether frames hold the market's info.
        shown_dtypes: for a NumPy env, the dtype in which each part of an observation is handed out.
    """

    # A backend sets these two. With `actions`, `step` counts invalid ones and takes harmless ones instead.
    actions: Actions | None = None
    reports_later = False  # whether such a step stands, and leaves the count in the state for the host

    def __init__(
        self,
        dynamics: Dynamics,
        variation: Variation,
        layers: Sequence[Layer],
        device: torch.device,
        dtype: torch.dtype,
        info: bool = True,
        shown_dtypes: Tree = None,
    ) -> None:
        self.variation, self.shows_parameters = variation, info or any(one.parameter_names for one in layers)
        self.reads_info = any(layer.reads_info for layer in layers)
        if dynamics._agents is not None:
            layers = [ForEachAgent(layer, dynamics._agents) for layer in layers]
        self.dynamics, self.layers, self.dtype, self.info = dynamics, tuple(layers), dtype, info
        self.shown_dtypes = shown_dtypes
        self.start_noise = KeyedNoise(dynamics.start_draws, dynamics._integer_uniforms).to(device, dtype)
        self.step_noise = KeyedNoise(dynamics.step_draws, dynamics._integer_uniforms).to(device, dtype)

    def begin(self, state: EnvState, opening: Tree, noise: Noise, counted: Tensor) -> tuple[EnvState, Frame]:
        """The first state and frame of new episodes, on the given noise and on `state.parameters`."""
        return self.begun_in(state, self.market_in(state).start(noise, opening), counted)

    def begun_in(self, state: EnvState, market: Dynamics, counted: Tensor) -> tuple[EnvState, Frame]:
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
        market, outcome = dynamics._step_live(state.market, self.market_action(state, action), noise, counted)
        return *self.advanced_to(state, market, outcome, counted), outcome

    def advanced_to(
        self, state: EnvState, market: Dynamics, outcome: Outcome, counted: Tensor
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

    def step(
        self, state: EnvState, counted: Tensor | None, action: Tree, noise: Noise | None = None
    ) -> tuple[EnvState, Frame, Status]:
        """One step, in which all envs count unless `counted` is given. Only a single env brings its noise."""
        elapsed, invalid, is_single = state.market.elapsed, None, noise is not None
        counted = torch.ones_like(elapsed, dtype=torch.bool) if counted is None else counted
        if self.actions is not None:
            valid = self.actions.valid_envs(action)
            action, invalid = torch.where(per_env(valid, action), action, self.actions.idle), _count(~valid)
            if self.reports_later:
                state, invalid = state._replace(invalid=state.invalid + invalid), None
        noise = noise or self.step_noise(state.streams.key, elapsed, self.dtype)
        state, frame, outcome = self.advance(state, action, noise, counted)
        done, faults = frame.terminated | frame.truncated, tuple(_count(f & counted) for f in outcome.faults)
        market_ended = outcome.terminated | outcome.truncated if is_single else None
        status = Status(_count(done), invalid, faults, market_ended)
        return state, self.copied(frame)._replace(done=done), status

    def view(self, state: EnvState) -> Frame:
        """What `state` shows. Its info is that of a moment without trading."""
        frame = self._frame(state, state.market, None)
        for layer, own, shared in zip(self.layers, state.wrappers.values(), state.shared, strict=True):
            frame = layer.view(own, shared, frame)
        return self.copied(frame)

    def market_action(self, state: EnvState, action: Tree) -> Tree:
        """What the wrappers make of the agent's action."""
        for layer, own in reversed([*zip(self.layers, state.wrappers.values(), strict=True)]):
            action = layer.action_with(own, action)
        return action

    def copied(self, frame: Frame) -> Frame:
        """A frame in C order that shares no memory with the state, as callers may write into it."""
        if self.shown_dtypes is not None:  # such an env asks the market for its mask
            shown = tree_map(lambda dtype, part: part.to(dtype), self.shown_dtypes, frame.observation)
            frame = frame._replace(observation=shown, mask=None)
        if self.reads_info and not self.info:
            frame = frame._replace(info={key: x for key, x in frame.info.items() if key != MARKET_INFO})
        return copied(frame)

    def _frame(self, state: EnvState, market: Dynamics, details: Any, *result: Any) -> Frame:
        """What `market` shows, which is the market's state after `state`."""
        dynamics = self.market_in(state)
        info = dynamics.info(market, details) if self.info else None
        varied = {}
        if state.parameters is not None and (self.shows_parameters or self.reads_info):
            varied = {"parameters": tree_map(self._shown_parameter, state.parameters.values)}
        if self.reads_info and not self.info:
            info = {MARKET_INFO: dynamics.info(market, details) | varied}
        if varied and self.shows_parameters:
            info = {**(info or {}), **varied}
        return Frame(dynamics.observe(market), dynamics.mask(market), info, *result)

    def _shown_parameter(self, values: Tensor) -> Tensor:
        values, agents = values.to(self.dtype), self.dynamics._agents
        return values if agents is None else values[:, None].expand(-1, agents, *values.shape[1:])


def step_others(
    step: Callable[..., Any],
    view: Callable[..., Frame],
    state: EnvState,
    action: Tree,
    held: Tensor,
    flags: Flags,
) -> tuple[EnvState, Frame, Status]:
    """Step the envs that are not `held` [N]. A held one shows its observation and `flags`, and earns 0."""
    after, frame, status = step(state, ~held, action)
    after = map_envs(lambda new, old: where_envs(held, old, new), after, state)
    resting = Frame(*view(after)[:3], torch.zeros_like(frame.reward), *flags, frame.episodes)
    frame = where_envs(held, with_info_keys(resting, frame), frame)
    return after, frame, status._replace(finished=_count(frame.done))


def _count(flags: Tensor) -> Tensor:
    return flags.sum(dtype=torch.int32)
