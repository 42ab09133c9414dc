"""One env's state as plain numbers and arrays, and its market's functions replayed on them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.backends.replay import Trace, Untraceable
from sekai._engine.backends.replay_rules import as_tensor
from sekai._engine.front import to_numpy
from sekai._engine.stack import is_sekais_own
from sekai._tensors.random import Draws
from sekai._tensors.trees import Tree, named_leaves, tree_map, with_leaves
from sekai.core import ResetResult, StepResult
from sekai.dynamics import Dynamics, Noise, Outcome

UNROLLED = 40  # a tensor of more elements is quicker as an array
_LONGEST_START = 400  # in operators; a longer one takes more time to trace than it saves


class Runner:
    """`state` holds each leaf of the market's state: a flat sequence of numbers, or an array if it is large.

    Python's numbers raise where torch gives an infinity or NaN, so such a call is repeated in torch.
    """

    def __init__(self, dynamics: Dynamics) -> None:
        self.dynamics, self.running = dynamics, False
        self.state: Any = None
        self._template: Any = None
        self._replays: dict[str, Callable[..., Any] | None] = {}
        self._is_pure = is_sekais_own(dynamics) and not dynamics._host_parts
        self._uniforms, self._normals = dynamics.step_draws

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_replays": {}}

    @property
    def elapsed(self) -> int:
        return 0 if self.state is None else self.state[self._elapsed_at][0]

    def tensors(self) -> Any:
        """The state as the market's functions take it."""
        likes = (leaf for _, leaf in named_leaves(self._template))
        return with_leaves(self._template, map(_tensor, self.state, likes))

    def keep(self, state: Any) -> None:
        """Make these tensors the state."""
        leaves = dict(named_leaves(state))
        self._template, self._elapsed_at = state, list(leaves).index("elapsed")
        self.state = tuple(map(_plain, leaves.values()))

    def start(self, opening: Tree, rng: np.random.Generator) -> ResetResult:
        draws = self.dynamics.start_draws
        noise = (_drawn(rng.random, draws.uniforms), _drawn(rng.standard_normal, draws.normals))
        given = () if opening is None else tuple(_plain(leaf) for _, leaf in named_leaves(opening))
        if "start" not in self._replays:
            self._replays["start"] = self._trace_start(opening, noise)
        try:
            self.state, result = self._replays["start"](given, *noise)  # type: ignore[misc]
        except (ArithmeticError, ValueError, TypeError):
            state = self.dynamics.start(_noise(draws, *noise), opening)
            result = ResetResult(*self._shown(state, None))
            self.keep(state)
        for part in self.dynamics._host_parts:
            part.restart(None)
        self.running = True
        return result

    def step(self, action: Sequence[Any], rng: np.random.Generator) -> StepResult:
        uniforms = _drawn(rng.random, self._uniforms) if self._uniforms else ()
        normals = _drawn(rng.standard_normal, self._normals) if self._normals else ()
        try:
            replay = self._replays["step"]
        except KeyError:
            replay = self._replays["step"] = self._trace_step(action, uniforms, normals)
        result = None
        if replay is not None:
            try:
                self.state, result = replay(self.state, action, uniforms, normals)
            except (ArithmeticError, ValueError):
                result = None
        if result is None:
            result = self._step_in_torch(action, uniforms, normals)
        if result[2] or result[3]:
            self.running = False
        return result

    def _step_in_torch(self, action: Sequence[Any], *noise: Any) -> StepResult:
        dynamics = self.dynamics
        state, outcome = dynamics.step(
            self.tensors(), self._action(action), _noise(dynamics.step_draws, *noise)
        )
        dynamics._raise_for(outcome.faults)
        self.keep(state)
        observation, info = self._shown(state, outcome.details)
        return StepResult(
            observation, float(outcome.reward), bool(outcome.terminated), bool(outcome.truncated), info
        )

    def _action(self, numbers: Sequence[Any]) -> Tensor:
        space = self.dynamics.action_space
        dtype = torch.float64 if isinstance(space, gym.Box) else torch.int64
        return torch.tensor(numbers, dtype=dtype, device="cpu").reshape(1, *space.shape or ())

    def _shown(self, state: Any, details: Any) -> tuple[Any, dict[str, Any]]:
        dynamics = self.dynamics
        observation = to_numpy(dynamics.observation_space, dynamics.observe(state))
        info = dynamics._label(tree_map(Tensor.numpy, dynamics.info(state, details)))
        return tree_map(lambda batch: batch[0], observation), tree_map(_only_row, info)

    def _trace_start(self, opening: Tree, noise: Any) -> Callable[..., Any] | None:
        trace, tensors = Trace(UNROLLED, _LONGEST_START), _noise(self.dynamics.start_draws, *noise)
        for index, (_, leaf) in enumerate(named_leaves(opening)):
            trace.input(leaf, f"given[{index}]")
        return self._traced(trace, "given", tensors, lambda: (self.dynamics.start(tensors, opening), None))

    def _trace_step(self, numbers: Sequence[Any], *noise: Any) -> Callable[..., Any] | None:
        trace, tensors = Trace(UNROLLED), _noise(self.dynamics.step_draws, *noise)
        state, action = self.tensors(), self._action(numbers)
        for index, (_, leaf) in enumerate(named_leaves(state)):
            trace.input(leaf, f"state[{index}]")
        trace.input(
            action, "action" if trace.is_unrolled(action) else f"array(action).reshape({tuple(action.shape)})"
        )
        return self._traced(
            trace, "state, action", tensors, lambda: self.dynamics.step(state, action, tensors)
        )

    def _traced(
        self, trace: Trace, parameters: str, noise: Noise, run: Callable[[], tuple[Any, Outcome | None]]
    ) -> Callable[..., Any] | None:
        """A function that returns the next plain state and the finished result."""
        if not self._is_pure:
            return None
        dynamics, source = self.dynamics, trace.source
        trace.input(noise.uniforms, "uniforms")
        trace.input(noise.normals, "normals")
        try:
            with trace.recording():
                state, outcome = run()
                observation, info = dynamics.observe(state), dynamics.info(state, outcome and outcome.details)
        except Untraceable:
            return None
        if self._template is None:
            self._template, self._elapsed_at = (
                state,
                [name for name, _ in named_leaves(state)].index("elapsed"),
            )

        def row(leaf: Tensor) -> str:
            return (
                trace.number(leaf)
                if leaf.ndim == 1
                else trace.new_array(leaf, leaf.numpy().dtype, tuple(leaf.shape[1:]))
            )

        entries = {key: source.tree(value, row) for key, value in info.items()}
        for key, table in dynamics.labels().items():
            entries[key] = source.constant(table) + (
                f"[{entries[key]}]" if table.dtype.kind == "M" else f".item({entries[key]})"
            )
        fields = [
            _observation(trace, dynamics.observation_space, observation),
            *map(trace.number, outcome[:3] if outcome else ()),
        ]
        kind = source.constant(StepResult if outcome else ResetResult)
        result = (
            f"{source.constant(tuple.__new__)}({kind}, ({', '.join(fields)}, {source.tree(entries, str)}))"
        )
        plain = "".join(f"{trace.plain(leaf)}, " for _, leaf in named_leaves(state))
        return trace.function(f"{parameters}, uniforms, normals", f"({plain}), {result}")


def _observation(trace: Trace, space: Any, observation: Tree) -> str:
    if isinstance(space, gym.Dict):
        return trace.source.tree(
            {key: _observation(trace, part, observation[key]) for key, part in space.items()}, str
        )
    return trace.new_array(observation, space.dtype, space.shape) + ("" if space.shape else "[()]")


def _drawn(draw: Callable[..., Any], count: int) -> Any:
    """The plain form of `count` draws."""
    if count < 2:
        return (draw(),) if count else ()
    return draw(count).tolist() if count <= UNROLLED else draw((1, count))


def _noise(draws: Draws, uniforms: Any, normals: Any) -> Noise:
    return Noise(
        *(
            torch.from_numpy(np.array(x, np.float64).reshape(1, n))
            for x, n in zip((uniforms, normals), draws, strict=True)
        )
    )


def _plain(leaf: Tensor) -> Any:
    return leaf.reshape(-1).tolist() if 0 < math.prod(leaf.shape) <= UNROLLED else leaf.numpy()


def _tensor(plain: Any, like: Tensor) -> Tensor:
    if isinstance(plain, np.ndarray):
        return as_tensor(plain)
    return torch.from_numpy(np.array(plain, like.numpy().dtype).reshape(like.shape))


def _only_row(batch: np.ndarray) -> Any:
    """A Python number, a date, or an array of its own."""
    return batch[0].copy() if batch.ndim > 1 or batch.dtype.kind == "M" else batch.item()
