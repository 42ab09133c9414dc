"""A pure torch function, traced once and replayed on Python numbers and NumPy arrays.

Eager torch costs a few microseconds an operator whatever the size, which is most of a small step. The
trace becomes straight-line Python: a tensor of up to `unrolled` elements is that many local variables, and
a larger one is an array. An operator with no rule here is still called in torch.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from sekai._engine.backends import replay_rules as rules
from sekai._tensors.source import Source
from sekai._tensors.trees import Tree, first_leaf, named_leaves, tree_map

_VARIABLE = re.compile(r"\bv\d+")
# A trace holds every intermediate result, and on larger inputs torch is as quick.
_MOST_ELEMENTS = 2**20


class Untraceable(Exception):
    """The function changes a tensor in place, reads one, or is longer than is worth tracing."""


class Trace(TorchDispatchMode):
    """Records the operators that run under it. A tensor that depends on no `input` is a constant."""

    def __init__(self, unrolled: int = 0, most_operators: int = 5000) -> None:
        super().__init__()
        self.unrolled, self._budget = unrolled, most_operators
        self.source = Source(**rules.NAMES)
        self._scalars: dict[int, np.ndarray] = {}  # by tensor, an object array of expressions
        self._arrays: dict[int, str] = {}
        self._constants: dict[Any, str] = {}
        self._alive: list[Tensor] = []  # so that no id is used twice
        self._lines: dict[str, list[str]] = {}  # from an expression to the variables that it is assigned to
        self._count, self._can_warn = 0, False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record. In inference mode torch would show other operators than those that the rules cover."""
        with torch.inference_mode(False), torch.no_grad(), self:
            yield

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

    def own_array(self, tensor: Tensor) -> str:
        """An expression for an array that shares no memory with a constant."""
        return self.array(tensor) if self._varies(tensor) else f"{self.array(tensor)}.copy()"

    def tensor(self, tensor: Tensor) -> str:
        """`own_array`, as a tensor."""
        return f"as_tensor({self.own_array(tensor)})"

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
        given = [
            leaf
            for arg in (*args, *kwargs.values())
            for leaf in (arg if isinstance(arg, list | tuple) else [arg])
            if isinstance(leaf, Tensor)
        ]
        if name in rules.SHAPE_ONLY or not any(map(self._varies, given)):
            return result
        results = list(result) if isinstance(result, list | tuple) else [result]
        if func._schema.is_mutable or self._budget < 0 or not isinstance(results[0], Tensor):
            raise Untraceable(name)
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
            flat, structure = _pytree.tree_flatten((args.positional, args.keywords))
            tensors = ", ".join(self.array(x) for x in flat if isinstance(x, Tensor))
            outputs = self._assigned(f"{self.source.constant(_in_torch(func, flat, structure))}({tensors})")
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


def _in_torch(func: Any, flat: list[Any], structure: Any) -> Callable[..., list[np.ndarray]]:
    kept = [Tensor if isinstance(x, Tensor) else x for x in flat]

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        tensors = map(rules.as_tensor, arrays)
        args, kwargs = _pytree.tree_unflatten([next(tensors) if x is Tensor else x for x in kept], structure)
        return [tensor.numpy() for tensor in _pytree.tree_leaves(func(*args, **kwargs))]

    return call


def as_tensors(tree: Tree) -> Tree:
    """`tree` with each array as a tensor."""
    return tree_map(lambda leaf: leaf if isinstance(leaf, Tensor) else rules.as_tensor(leaf), tree)


class Replayed:
    """A pure function from trees of CPU tensors [N, ...] to a tree of them, run in NumPy.

    It is traced on its first call with `rows` rows. Other calls, and large ones, run in torch.
    Where the result is a tuple, a replay leaves its items at the positions `as_arrays` in NumPy.
    """

    def __init__(self, function: Callable[..., Tree], rows: int, as_arrays: Container[int] = ()) -> None:
        self._function, self._rows, self._as_arrays = function, rows, as_arrays
        self._replay: Callable[..., Tree] | None = None

    def __call__(self, *trees: Tree) -> Tree:
        # An outer trace must see the operators.
        if _get_current_dispatch_mode() is not None or first_leaf(trees).shape[0] != self._rows:
            return self._function(*trees)
        if self._replay is None:
            is_small = sum(leaf.numel() for _, leaf in named_leaves(trees)) <= _MOST_ELEMENTS
            self._replay = self._traced(trees) if is_small else self._function
        return self._replay(*trees)

    def _traced(self, trees: Tree) -> Callable[..., Tree]:
        with torch.inference_mode(False):
            trace, distinct = Trace(), tree_map(torch.clone, trees)
        for expression, leaf in trace.source.leaves(distinct, "trees"):
            trace.input(leaf, f"{expression}.numpy()")
        try:
            with trace.recording():
                result = self._function(*distinct)
        except Untraceable:
            return self._function
        if not self._as_arrays:
            return trace.function("*trees", trace.source.tree(result, trace.tensor))
        leaves = (
            trace.own_array if index in self._as_arrays else trace.tensor for index in itertools.count()
        )
        return trace.function("*trees", ", ".join(map(trace.source.tree, result, leaves)))
