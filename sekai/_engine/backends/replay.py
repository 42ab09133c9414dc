"""A pure torch function, traced once and replayed on Python numbers and NumPy arrays.

Eager torch costs a few microseconds an operator whatever the size, which is most of a small step. The
trace becomes straight-line Python: a tensor of up to `unrolled` elements is that many local variables, and
a larger one is an array. An operator with no rule here is still called in torch.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._engine.backends import replay_rules as rules
from sekai._engine.backends.eager import (
    Backend,
    BuiltOnFirstCall,
    Program,
    arranged,
    fallbacks,
    without_gradients,
)
from sekai._tensors import internals
from sekai._tensors.internals import Unavailable
from sekai._tensors.layout import laid_out
from sekai._tensors.source import Source
from sekai._tensors.tracing import is_traced
from sekai._tensors.trees import Tree, first_leaf, leaves, tree_map

_VARIABLE = re.compile(r"\bv\d+")
# A trace holds every intermediate result, and on larger inputs torch is as quick.
_MOST_ELEMENTS = 2**20
UNROLLED = 40  # a tensor of more elements is quicker as an array
NUMBERS_RAISE = "Python's numbers raise where torch gives an infinity or NaN"


class TooLong(Unavailable):
    """The function has more operators than are worth tracing."""


class Trace(internals.DispatchMode):
    """Records the operators that run under it. A tensor that depends on no `input` is a constant."""

    def __init__(self, unrolled: int = 0, most_operators: int = 5000) -> None:
        internals.require_tracing()
        super().__init__()
        self.unrolled, self._budget = unrolled, most_operators
        self.source = Source(**rules.NAMES, laid_out=laid_out)
        self._scalars: dict[int, np.ndarray] = {}  # by tensor, an object array of expressions
        self._arrays: dict[int, str] = {}
        self._constants: dict[Any, str] = {}
        self._alive: list[Tensor] = []  # so that no id is used twice
        self._lines: dict[str, list[str]] = {}  # from an expression to the variables that it is assigned to
        self._count, self._can_warn = 0, False

    def record(self, function: Program, *arguments: Any) -> Tree:
        """Call `function`, and record what it does. In inference mode torch would show other operators."""

        def recorded() -> Tree:
            with torch.inference_mode(False), torch.no_grad(), self:
                return function(*arguments)

        return without_gradients(recorded)

    def input(self, tensor: Tensor, expression: str) -> None:
        """At a replay, `expression` gives `tensor` in its plain form."""
        if self.is_unrolled(tensor):
            self._note(tensor, self._unpacked(expression, tensor))
        else:
            self._note(tensor, self._assigned(expression))

    def is_unrolled(self, tensor: Tensor) -> bool:
        """Whether its plain form is a flat sequence of numbers, and not an array."""
        return 0 < tensor.numel() <= self.unrolled

    def plain(self, tensor: Tensor) -> str:
        """An expression for the plain form of `tensor`."""
        return self._tuple(tensor) if self.is_unrolled(tensor) else self.array(tensor)

    def number(self, tensor: Tensor) -> str:
        """An expression for the one number in `tensor`."""
        return self._numbers(tensor).item()

    def new_array(self, tensor: Tensor, dtype: Any, shape: tuple[int, ...]) -> str:
        """An expression for a C-ordered copy."""
        kind = self.source.constant(np.dtype(dtype))
        if not tensor.ndim and id(tensor) in self._scalars:
            return f"array({self.number(tensor)}, {kind})"
        if not self.is_unrolled(tensor):
            return f"{self.array(tensor)}.reshape({shape}).astype({kind}, 'C')"
        return f"array({self._tuple(tensor)}, {kind})" + ("" if len(shape) == 1 else f".reshape({shape})")

    def array(self, tensor: Tensor) -> str:
        """A variable that holds `tensor` as an array, which nobody may write to."""
        if id(tensor) in self._arrays:
            return self._arrays[id(tensor)]
        if id(tensor) not in self._scalars:
            return self._constant(tensor.numpy())
        return self._assigned(self.new_array(tensor, tensor.numpy().dtype, tuple(tensor.shape)))

    def tensor(self, tensor: Tensor) -> str:
        """An expression for a tensor that shares no memory with a constant."""
        return f"as_tensor({self.array(tensor)}{'' if self._varies(tensor) else '.copy()'})"

    def function(self, parameters: str, result: str) -> Callable[..., Any]:
        """The lines that `result` needs, as a function."""
        needed, lines = set(_VARIABLE.findall(result)), []
        for expression, targets in reversed(self._lines.items()):
            if not needed.isdisjoint(targets):
                last_uses = sorted(set(_VARIABLE.findall(expression)) - needed)
                needed.update(last_uses)
                if last_uses and not self.unrolled:  # the next array then lands in memory that is in cache
                    lines.append(f"del {', '.join(last_uses)}")
                lines.append(f"{', '.join(targets)} = {expression}".replace(", _ =", ", ="))
        self.source.lines = lines[::-1]
        function = self.source.function(parameters, result)
        return np.errstate(all="ignore")(function) if self._can_warn else function

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, self._budget = kwargs or {}, func.overloadpacket.__name__, self._budget - 1
        result = func(*args, **kwargs)
        given = rules.tensors_in(args, kwargs)
        if any(tensor.dtype == torch.bfloat16 for tensor in given):
            raise Unavailable(f"a part computes in bfloat16, which NumPy lacks ({name})")
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unavailable(f"a part that is declared pure draws its own random numbers ({name})")
        if name in rules.SHAPE_ONLY or not any(map(self._varies, given)):
            return result
        results = list(result) if isinstance(result, list | tuple) else [result]
        if internals.schema(func).is_mutable or not isinstance(results[0], Tensor):
            raise Unavailable(f"a part that is declared pure writes to a tensor or reads its value ({name})")
        if self._budget < 0:
            raise TooLong("this market has too many operators to be traced")
        if not any(tensor.numel() for tensor in results):
            return result
        name, args = rules.canonical(func, args, kwargs)
        values = None
        if all(tensor.numel() <= self.unrolled for tensor in (*given, *results)):
            values = self._on_numbers(func, name, args, results)
        for tensor, value in zip(results, values or self._on_arrays(func, name, args, results), strict=True):
            self._note(tensor, value)
        return result

    def _on_numbers(self, func: Any, name: str, args: rules.Call, results: list[Tensor]) -> list[Any] | None:
        if name in rules.MOVES:
            return self._moved(func, args)
        result = results[0]
        if name == "index" and _picks_one_row(args.operands[1]) and not self._varies(args.operands[0]):
            table, (row,) = args.operands
            listed = self.source.constant(table.numpy().reshape(len(table), -1).tolist())
            return [self._unpacked(f"{listed}[{self.number(row)}]", result)]
        if (template := rules.number_template(name, args, result)) is not None:
            operands = [
                self._numbers(x) if isinstance(x, Tensor) else rules.literal(x) for x in args.operands
            ]
            cells = np.broadcast(*(np.asarray(x, dtype=object) for x in (*operands, np.empty(result.shape))))
            names = [self._assigned(template.format(*cell)) for cell in cells]
        elif name in rules.REDUCTIONS and args.operands[0].dtype == result.dtype:
            axes = rules.reduced_axes(args)
            groups = np.moveaxis(self._numbers(args.operands[0]), axes, range(-len(axes), 0))
            names = [
                self._assigned(rules.reduced(name, group)) for group in groups.reshape(result.numel(), -1)
            ]
        else:
            return None
        return [np.array(names, dtype=object).reshape(result.shape)]

    def _moved(self, func: Any, args: rules.Call) -> list[Any]:
        """An operator that only moves elements is run on their numbers in a list, to see where they go."""
        names: list[str] = []

        def numbered(tensor: Tensor) -> Tensor:
            names.extend(self._numbers(tensor).ravel())
            return torch.arange(len(names) - tensor.numel(), len(names), device="cpu").reshape(tensor.shape)

        first, *rest = args.positional
        moved = func(
            numbered(first) if isinstance(first, Tensor) else list(map(numbered, first)),
            *rest,
            **args.keywords,
        )
        table = np.array(names, dtype=object)
        return [
            np.asarray(table[x.numpy()], dtype=object)
            for x in (moved if isinstance(moved, list | tuple) else [moved])
        ]

    def _on_arrays(self, func: Any, name: str, args: rules.Call, results: list[Tensor]) -> list[Any]:
        if name == "index" and all(
            i is not None and i.numel() == 1 <= self.unrolled for i in args.positional[1]
        ):
            row = ", ".join(map(self.number, args.positional[1]))
            return [
                self._assigned(
                    f"{self.array(args.positional[0])}[{row}, ...].reshape({tuple(results[0].shape)})"
                )
            ]
        expressions = rules.array_expressions(name, args, results, self._operand, self._constant)
        if expressions is None:
            tensors = ", ".join(map(self.array, rules.tensors_in(args.positional, args.keywords)))
            outputs = self._assigned(f"{self.source.constant(rules.in_torch(func, args))}({tensors})")
            expressions = [f"{outputs}[{index}]" for index in range(len(results))]
        self._can_warn |= name not in rules.MOVES and name not in ("index", "where", "gather")
        if name == "clone":  # two copies of one array must stay two
            expressions = [f"{expressions[0]}  # {self._count}"]
        return [self._assigned(expression) for expression in expressions]

    def _operand(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            return rules.literal(value)
        return (
            rules.literal(value.item()) if not value.ndim and not self._varies(value) else self.array(value)
        )

    def _constant(self, array: Any) -> str:
        """Equal small constants get one name, so that equal expressions are computed once."""
        if not isinstance(array, np.ndarray) or array.size > 1024:
            return self.source.constant(array)
        content = (array.dtype, array.shape, array.strides, array.tobytes())
        if content not in self._constants:
            self._constants[content] = self.source.constant(array)
        return self._constants[content]

    def _varies(self, tensor: Tensor) -> bool:
        return id(tensor) in self._scalars or id(tensor) in self._arrays

    def _note(self, tensor: Tensor, value: Any) -> None:
        self._alive.append(tensor)
        if isinstance(value, str):
            self._arrays[id(tensor)] = value
        else:
            self._scalars[id(tensor)] = value

    def _numbers(self, tensor: Tensor) -> np.ndarray:
        if id(tensor) in self._scalars:
            return self._scalars[id(tensor)]
        if id(tensor) in self._arrays:
            return self._unpacked(f"{self._arrays[id(tensor)]}.ravel().tolist()", tensor)
        return np.array([*map(rules.literal, tensor.numpy().ravel().tolist())], dtype=object).reshape(
            tensor.shape
        )

    def _tuple(self, tensor: Tensor) -> str:
        return f"({', '.join(self._numbers(tensor).ravel())},)"

    def _unpacked(self, expression: str, tensor: Tensor) -> np.ndarray:
        if expression not in self._lines:
            self._lines[expression] = [*(self._variable() for _ in range(math.prod(tensor.shape))), "_"]
        return np.array(self._lines[expression][:-1], dtype=object).reshape(tensor.shape)

    def _assigned(self, expression: str) -> str:
        if _VARIABLE.fullmatch(expression):
            return expression
        if expression not in self._lines:
            self._lines[expression] = [self._variable()]
        return self._lines[expression][0]

    def _variable(self) -> str:
        self._count += 1
        return f"v{self._count}"


def _picks_one_row(indices: list[Any]) -> bool:
    return len(indices) == 1 and indices[0].numel() == 1 and indices[0].dtype == torch.int64


class Replay(Backend):
    """Replays functions of the whole batch on NumPy arrays, where the batch is small enough to gain."""

    unrolled = 0  # as in `Trace`

    def __init__(self, world: Any, differentiable: bool) -> None:
        super().__init__(world, differentiable)
        self._draws = world.num_envs * sum(world.dynamics.start_draws)

    def prepare(self, function: Program, *parts: Any) -> Program:
        eager = super().prepare(function, *parts)
        replay = BuiltOnFirstCall(
            partial(_traced, partial(function, *parts), eager, self._draws, self.unrolled), eager
        )
        count = self.num_envs

        def run(*trees: Tree) -> Tree:
            if self.is_autocast():
                with torch.autocast("cpu", enabled=False):
                    return run(*trees)
            is_watched = is_traced() or internals.active_dispatch_modes()
            some_rows = any(type(tree) is Tensor and len(tree) != count for tree in trees)
            return (eager if is_watched or some_rows or first_leaf(trees).shape[0] != count else replay)(
                *trees
            )

        return run


class ReplayOnNumbers(Replay):
    """For one env in float64 that draws no noise, as Python's integers do not wrap as its hash needs."""

    unrolled = UNROLLED


def _traced(function: Program, eager: Program, draws: int, unrolled: int, *example: Tree) -> Program:
    if max(sum(leaf.numel() for leaf in leaves(example)), draws) > _MOST_ELEMENTS:
        return eager
    with torch.inference_mode(False):
        trace, trees = Trace(unrolled), tree_map(torch.clone, arranged(example))
    forms = leaves(arranged(trees, lambda _: "laid_out({})", lambda _: "{}.contiguous()"))
    inputs = {}  # a result that is one of these is passed on as it came
    for (expression, leaf), form in zip(trace.source.leaves(trees, "trees"), forms, strict=True):
        inputs[id(leaf)] = expression
        array = (form if leaf.ndim > 1 else "{}").format(expression) + ".numpy()"
        trace.input(leaf, f"{expression}.numpy().ravel().tolist()" if trace.is_unrolled(leaf) else array)
    result = trace.record(function, *trees)
    replay = trace.function(
        "*trees", trace.source.tree(result, lambda x: inputs.get(id(x)) or trace.tensor(x))
    )
    return partial(_or_in_torch, replay, eager) if unrolled else replay


def _or_in_torch(replay: Program, eager: Program, *trees: Tree) -> Tree:
    try:
        return replay(*trees)
    except (ArithmeticError, ValueError):
        fallbacks[NUMBERS_RAISE] += 1
        return eager(*trees)
