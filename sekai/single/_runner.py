"""One env's state as plain numbers and arrays, and its stack's functions replayed on them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._engine.backends.eager import fall_back, fallbacks, without_gradients
from sekai._engine.backends.replay import NUMBERS_RAISE, UNROLLED, TooLong, Trace
from sekai._engine.front import dtypes_of, to_numpy
from sekai._engine.stack import Stack
from sekai._engine.state import EnvState, Frame, map_rows, without_episodes
from sekai._engine.world import Runner, World
from sekai._tensors.internals import Unavailable
from sekai._tensors.portable import constant, is_pure
from sekai._tensors.trees import Tree, tree_map
from sekai.core import ResetResult, StepResult
from sekai.dynamics import Dynamics, Noise
from sekai.errors import ResetRequired
from sekai.spaces._parts import map_space

_LONGEST = {"start": 400, "step": 5000}  # in operators; a longer start takes more time to trace than it saves


class SingleWorld(World):
    """The world of one env. `like` and `opening` hold tensors with the shapes and dtypes of plain values."""

    def __init__(self, dynamics: Dynamics) -> None:
        super().__init__(dynamics, None, torch.device("cpu"), torch.float64)
        self.like = self.state
        self.opening: Tree = None


class SingleRunner(Runner):
    """Starts and steps one env, in Python numbers where it can, as those are far quicker than tensors.

    Its `EnvState` therefore holds *plain* values: in place of a tensor with an env axis, a list of its
    numbers, or an array if it is large. The wrappers' shared state is arrays. `waiting` is None during an
    episode; afterwards it is True if the market ended it, and False if a time limit did.
    """

    world: SingleWorld

    def require_running(self) -> EnvState:
        """The state, if a step may follow."""
        state = self.running_state()
        if state.waiting is not None and (state.waiting or any(layer.horizon for layer in self.layers)):
            raise ResetRequired
        return state

    def tensors(self) -> EnvState:
        """The state as the stack's functions take it."""
        state, like = self.state, self.world.like
        wrappers = {key: like.wrappers.get(key) for key in state.wrappers}
        market, wrappers = tree_map(_tensor, (like.market, wrappers), state[:2])
        return self._with_other_tensors(state._replace(market=market, wrappers=wrappers))

    def running_tensors(self) -> EnvState:
        if not self.started:
            raise ResetRequired("call reset() before using the env")
        return self.tensors()

    def adopt(self, dynamics: Dynamics, changed: str, rng: Any) -> None:
        """Go on with `dynamics`, which differs in the parameter `changed`."""
        row = constant([self.world.place])
        state = self.world.adopt(dynamics, changed, self.tensors(), lambda new: new.from_generator(rng, row))
        self.commit(self._kept(state))

    def start(self, opening: Tree, rng: Any) -> ResetResult:
        """Begin an episode. `opening` holds tensors [1, ...]."""
        world, state = self.world, without_episodes(self.state)
        world.opening, (uniforms, normals) = opening, world.dynamics.start_draws
        if world.variation:
            values = world.variation.from_generator(rng, constant([world.place]))
            world.like = world.like._replace(parameters=world.variation.parameters(world.dynamics, values))
            state = state._replace(parameters=plain(world.like.parameters))
        noise = (
            _drawn(rng.random, uniforms) if uniforms else (),
            _drawn(rng.standard_normal, normals) if normals else (),
        )
        state, result, _ = self._run("start", state, plain(opening), noise)
        for part in self.world.dynamics._host_parts:
            part.restart(None)
        self.commit(state)
        return result

    def step(self, action: Tree, rng: Any) -> tuple[StepResult, Any]:
        """Take the plain `action`. Returns the result and `Frame.episodes` as numbers."""
        # A step of a bare market takes a few microseconds, so it is spared every call that it can do without.
        world = self.world
        state, (uniforms, normals) = world.state, world.dynamics.step_draws
        is_bare = state.waiting is None and state.market is not None and not (self.layers or state.wrappers)
        state = state if is_bare else self.require_running()
        noise = (
            _drawn(rng.random, uniforms) if uniforms else (),
            _drawn(rng.standard_normal, normals) if normals else (),
        )
        stepped = None
        if self._version == world.version and "step" in self._built:
            try:  # noqa: SIM105
                stepped = self._built["step"](state, action, noise)
            except (ArithmeticError, ValueError):
                pass  # `_run` meets the error again, and counts it
        state, result, (episodes, is_over, faults) = stepped or self._run("step", state, action, noise)
        if faults:
            self.market._raise_for(faults)
        if result[2] or result[3]:
            state = state._replace(waiting=is_over)
        if is_bare:
            world.state = state
        else:
            self.commit(state)
        return result, episodes

    def _run(self, name: str, state: EnvState, given: Tree, noise: Any) -> Any:
        """`_start` or `_step` on plain values: replayed if it can be, and else in torch."""
        if self._version != self.world.version:
            self._built, self._version = {}, self.world.version
        if name not in self._built:
            self._built[name] = self._traced(name, state, given, noise) or _no_replay
        try:
            if (replayed := self._built[name](state, given, noise)) is not None:
                return replayed
        except (ArithmeticError, ValueError):
            fallbacks[NUMBERS_RAISE] += 1
        stack, arguments = self._stack(), self._as_tensors(name, state, given, noise)
        state, frame, ending = without_gradients(_start if name == "start" else _step, stack, *arguments)
        observation, _, info, *flags = stack.copied(frame)[:6]
        observation = tree_map(lambda batch: batch[0], to_numpy(observation))
        info = tree_map(_only_row, self.market._label(tree_map(Tensor.numpy, info)))
        flags, ending = tree_map(Tensor.item, (tuple(flags), ending))
        result = ResetResult(observation, info) if name == "start" else StepResult(observation, *flags, info)  # type: ignore[call-arg]
        return self._kept(state), result, ending

    def _stack(self) -> Stack:
        if "stack" not in self._built:
            world, dtypes = self.world, dtypes_of(self.observation_space)
            self._built["stack"] = Stack(
                self.market, world.variation, self.layers, world.device, world.dtype, shown_dtypes=dtypes
            )
        return self._built["stack"]

    def _as_tensors(self, name: str, state: EnvState, given: Tree, draws: Any) -> tuple[Any, ...]:
        """The arguments of `_start` or `_step`, from their plain forms."""
        noise = Noise(*(torch.from_numpy(np.array(numbers, np.float64).reshape(1, -1)) for numbers in draws))
        if name == "start":
            return self._with_other_tensors(state), tree_map(_tensor, self.world.opening, given), noise
        return (
            self.tensors(),
            tree_map(_tensor, self.market._example_action(self.world.opening), given),
            noise,
        )

    def _with_other_tensors(self, state: EnvState) -> EnvState:
        """`state` with its parameters and the wrappers' shared state as tensors."""
        return state._replace(
            parameters=tree_map(_tensor, self.world.like.parameters, state.parameters),
            shared=tree_map(lambda array: torch.from_numpy(np.array(array)), state.shared),
        )

    def _kept(self, state: EnvState) -> EnvState:
        """The plain form of `state`."""
        self.world.like = state._replace(wrappers=self.world.like.wrappers | state.wrappers)
        return map_rows(_plain, state)._replace(shared=tree_map(Tensor.numpy, state.shared))

    def _traced(self, name: str, *arguments: Any) -> Callable[..., Any] | None:
        """What `_run` does in torch, as one Python function; None if the stack cannot be traced."""
        if self.market.on_host or not is_pure(self._stack()):
            return None
        with torch.inference_mode(False):
            state, given, noise = self._as_tensors(name, *arguments)
            state = state._replace(waiting=None)
        try:
            trace = Trace(UNROLLED, _LONGEST[name])
            inputs = {"state": state._replace(shared=()), "given": given, "noise": noise}
            for argument, tree in inputs.items():
                for expression, leaf in trace.source.leaves(tree, argument):
                    trace.input(leaf, expression)
            shared = {}  # what is unchanged is passed on as it came
            for expression, leaf in trace.source.leaves(state.shared, "state.shared"):
                shared[id(leaf)] = expression
                trace.input(leaf, expression + ".ravel().tolist()" * trace.is_unrolled(leaf))
            after, frame, ending = trace.record(
                _start if name == "start" else _step, self._stack(), state, given, noise
            )
        except Unavailable as reason:
            if name == "step" or not isinstance(reason, TooLong):  # a long start is not meant to be traced
                fall_back(reason)
            return None
        self._kept(after)
        spelled = map_rows(trace.plain, after)._replace(
            shared=tree_map(lambda x: shared.get(id(x)) or trace.array(x), after.shared)
        )
        results = (spelled, self._result(trace, frame), tree_map(trace.number, ending))
        return trace.function("state, given, noise", trace.source.tree(results, str))

    def _result(self, trace: Trace, frame: Frame) -> tuple[Any, ...]:
        """A ResetResult or StepResult that holds an expression for each of its values."""

        def array(space: Any, leaf: Tensor) -> str:
            return trace.new_array(leaf, space.dtype, space.shape) + ("" if space.shape else "[()]")

        def row(leaf: Tensor) -> str:
            if leaf.ndim == 1:
                return trace.number(leaf)
            return trace.new_array(leaf, leaf.numpy().dtype, tuple(leaf.shape[1:]))

        observation, info = (
            map_space(array, self.observation_space, frame.observation),
            tree_map(row, frame.info),
        )
        for key, table in self.market.labels().items():
            lookup = "{}[{}]" if table.dtype.kind == "M" else "{}.item({})"
            info[key] = lookup.format(trace.source.constant(table), info[key])
        if frame.reward is None:
            return ResetResult(observation, info)
        return StepResult(observation, *tree_map(trace.number, frame[3:6]), info)  # type: ignore[call-arg]


def _start(stack: Stack, state: EnvState, opening: Tree, noise: Noise) -> tuple[Any, ...]:
    return *stack.begin(state, opening, noise, torch.ones(1, dtype=torch.bool, device="cpu")), None


def _step(stack: Stack, state: EnvState, action: Tree, noise: Noise) -> tuple[Any, ...]:
    counted = torch.ones(1, dtype=torch.bool, device="cpu")
    state, frame, outcome = stack.advance(state._replace(waiting=None), action, noise, counted)
    return state, frame, (frame.episodes, stack.dynamics._is_over(outcome), tuple(outcome.faults))


def _no_replay(*_: Any) -> None:
    """Stands for the replay of a function that has none."""


def plain(tree: Tree) -> Tree:
    """The plain form of tensors [1, ...]."""
    return tree_map(_plain, tree)


def _drawn(draw: Callable[..., Any], count: int) -> Any:
    """The plain form of `count` draws."""
    if count == 1:
        return (draw(),)
    return draw(count).tolist() if count <= UNROLLED else draw((1, count))


def _plain(leaf: Tensor) -> Any:
    array = leaf.numpy()
    return array.ravel().tolist() if 0 < array.size <= UNROLLED else array


def _tensor(like: Tensor, values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, like.numpy().dtype).reshape(like.shape))


def _only_row(batch: np.ndarray) -> Any:
    """A Python number, a date, or an array of its own."""
    return batch[0].copy() if batch.ndim > 1 or batch.dtype.kind == "M" else batch.item()
