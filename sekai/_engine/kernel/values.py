"""What the rules make of a tensor: a function from a cell to a vector of lanes, and where it is kept."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from sekai._engine.kernel.ir import Index, Register

Cell = tuple[Index, ...]  # an index for each axis; that of the env axis is always 0
WIDE = 16  # from this many cells on, a vector's lanes are cells of one env, and not one cell of many envs
# Odd stages loop over envs, and even ones run once. Stage 0 reads only parameters, and is not repeated.
EACH_CALL = 2
_DEEPEST = 50  # values that are computed within one another; reading them recurses
_numbers = itertools.count()


class NoRule(Exception):
    """This use of an operator is left to torch."""


@dataclass(eq=False)
class Memory:
    """An array [envs, *shape], or just [*shape], in C order. Its address is entry `slot` of a table."""

    table: str
    slot: int
    pitch: int  # elements from one env to the next


@dataclass(eq=False)
class Loop:
    """A `scan`. While its body is written, `turn` is the index of the present row."""

    length: int
    turn: Index = Index()
    end: int = 0  # the number of its last value, where the whole body is written


@dataclass(eq=False)
class Value:
    """One env's part of a tensor, or all of a tensor that is the same for every env."""

    shape: tuple[int, ...]  # with 1 for the env axis
    dtype: torch.dtype
    operands: list["Value"]
    compute: Any = None  # (block, cell) -> Register
    write: Any = None  # (block, value) -> None; fills its memory, where that is not done cell by cell
    cost: int = 1  # of `compute`, roughly in instructions; 0 for a view or a constant
    reads: int | None = None  # the cells that `compute` reads of an operand; None if just the matching one
    env_axis: int | None = None
    per_env: Any = None  # whether it differs between envs; by default, if an operand does
    loop: Any = None  # the Loop whose body it is part of; by default, an operand's
    stored: bool = False  # whether it is written to memory, and not computed wherever it is read
    by_block: bool = False  # whether its memory has a row for each block of envs, and not for each env
    known: Any = None  # the tensor that it always is
    stage: int = 0
    memory: Any = None  # a Memory; None for a stored one that no other stage reads
    parts: list[tuple[int, int, "Value"]] = field(default_factory=list)  # of a `cat`: (axis, start, part)
    number: int = field(default_factory=_numbers.__next__)  # every operand has a lower one

    def __post_init__(self) -> None:
        self.size, self.stored = math.prod(self.shape), self.stored or self.compute is None
        self.whole_cost, self.depth, per_env = self.cost, 1, False  # with the operands that are not stored
        for x in self.operands:
            per_env, self.stage = per_env or x.per_env, max(self.stage, x.stage)
            self.loop = x.loop or None if self.loop is None else self.loop
            if not x.stored:
                self.whole_cost += x.whole_cost if x.size >= self.size else 0
                self.depth = max(self.depth, x.depth + 1)
        self.per_env = per_env if self.per_env is None else self.per_env
        if self.compute or self.write:
            self.stage = max(self.stage, EACH_CALL) | 1 if self.per_env else self.stage + self.stage % 2
        self.stored |= self.cost > 0 and self.depth > _DEEPEST

    def axis(self, dim: int) -> int:
        """`dim` counted from the front. An operator along the env axis mixes envs, and has no rule."""
        if not self.shape or dim % len(self.shape) == self.env_axis:
            raise NoRule
        return dim % len(self.shape)


class ReadsValues(Protocol):
    """What a formula needs of the `Block` whose code is being written."""

    def read(self, value: "Value", cell: Cell) -> Register: ...


def filled(number: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Value:
    """`number` in every cell."""
    return Value(shape, dtype, [], lambda block, cell: block.constant(number, dtype), cost=0)


def view(x: Value, shape: tuple[int, ...], source: Callable[[Cell], Cell], **details: Any) -> Value:
    """Shows in each cell the cell `source(cell)` of `x`."""
    return Value(shape, x.dtype, [x], lambda block, at: block.read(x, source(at)), cost=0, reads=1, **details)


def pointwise(
    formula: Callable[..., Register], dtype: torch.dtype, *operands: Value, **details: Any
) -> Value:
    """`formula` of the operands' registers, cell by cell. The operands broadcast."""

    def compute(block: ReadsValues, cell: Cell) -> Register:
        return formula(*[block.read(x, broadcast_from(x, cell)) for x in operands])

    by_axis = itertools.zip_longest(*[x.shape[::-1] for x in operands], fillvalue=1)
    shape = tuple(max(sizes) if all(sizes) else 0 for sizes in by_axis)[::-1]
    return Value(shape, dtype, list(operands), compute, **details)


def copy_of(x: Value, **details: Any) -> Value:
    """The same numbers, as a value that can have memory of its own."""
    return pointwise(lambda register: register, x.dtype, x, **details)


def broadcast_from(x: Value, cell: Cell) -> Cell:
    """The cell of `x` that broadcasting puts in `cell`."""
    own = cell[len(cell) - len(x.shape) :]
    return tuple(Index() if size == 1 else index for size, index in zip(x.shape, own, strict=True))


def replaced(cell: tuple[Any, ...], axis: int, *indices: Any) -> tuple[Any, ...]:
    """`cell`, or a shape, with `indices` in the place of its entry for `axis`."""
    return (*cell[:axis], *indices, *cell[axis + 1 :])


def flat(shape: tuple[int, ...], cell: Cell) -> Index:
    """The place of `cell` in C order."""
    return sum((index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(cell)), Index())


def needed_by(results: list[Value]) -> list[Value]:
    """`results` and all that they depend on, with each value after its operands."""
    needed, waiting = set(results), list(results)
    while waiting:
        new = set(waiting.pop().operands) - needed
        needed |= new
        waiting += new
    return sorted(needed, key=lambda value: value.number)
