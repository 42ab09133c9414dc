"""The loops of one stage: over blocks of envs, and within a block over the cells of each stored value."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from sekai._engine.kernel.ir import CACHE_LINE, Code, Index, Register, collapsed
from sekai._engine.kernel.values import WIDE, Cell, Value, flat, needed_by

TABLES = ("fixed", "state", "results")  # the arrays of addresses that every function takes
ARGUMENTS = ", ".join(f"ptr %{table}" for table in TABLES)
_MOST_LANES = 40  # in one turn of a loop over cells
_ON_THE_STACK = 256  # bytes; a larger value goes into the thread's scratch memory
# Bytes. A call that reads and writes `_BEYOND_THE_CACHE` fetches each block's memory ahead of time, unless
# an env has so little or so much that the processor foresees the accesses as well.
_BEYOND_THE_CACHE, _WORTH_FETCHING = 2**23, range(256, 8192)


class Block(Code):
    """The code for a block of `size` envs, or with a size of 0 for what is computed once for all.

    Its function takes the `TABLES`, scratch memory, the numbers of envs and of blocks, and the blocks to run.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.lanes, self.scratch_bytes = size or 1, size or 1, 0
        self.count = Register(self, "%blocks", torch.int64, 1)
        self._loops_over_blocks = size > 0
        self._envs = Index(None, tuple(range(self.size)))  # each lane's place in the block
        self._number = self._first = Index()  # of the block, and of its first env in the batch
        self._batch_size = Register(self, "%envs", torch.int64, 1)
        self._pointers: dict[Any, str] = {}
        self._fetches: list[Callable[[], None]] = []  # one goes before each value that is written

    def function(self, name: str, values: list[Value]) -> str:
        """The IR of a function that writes `values`. It returns whether it met a bad index or divisor."""
        first, stop = (Register(self, x, torch.int64, 1) for x in ("%first", "%stop"))
        envs = self._batch_size

        def run_block(number: Index) -> None:
            # The last block begins early enough to be full, and so computes some envs a second time.
            self._number = number
            self._first = Index(self.number(number * self.size).call("smin", envs - self.size))
            self._plan_fetches(values)
            self._write_all(values)

        if self._loops_over_blocks:
            self.repeat(first, stop, run_block)
        else:
            self._write_all(values)
        return self.definition(
            name, f"{ARGUMENTS}, ptr noalias %scratch, {envs}, {self.count}, {first}, {stop}"
        )

    def read(self, value: Value, cell: Cell) -> Register:
        """`value` at `cell`, for the envs in the lanes."""
        if value.write is not None:  # its memory may change between two reads
            return self._load(value, cell)
        key = (value, cell, value.per_env and self._envs)
        if key not in self.known:
            register = self._load(value, cell) if value.stored else value.compute(self, cell)
            self.known[key] = register
        return self.known[key]

    def read_lanes(self, value: Value, cell: Cell, lanes: list[int]) -> Register:
        """`read` for only some `lanes` of a vector of cells."""
        picked = [collapsed([x.offsets[lane % len(x.offsets)] for lane in lanes]) for x in cell]
        outside, self.lanes = self.lanes, len(lanes)
        register = self.read(value, tuple(Index(x.base, own) for x, own in zip(cell, picked, strict=True)))
        self.lanes = outside
        return register.widened(len(lanes))

    def write(self, value: Value, cell: Cell, register: Register) -> None:
        """Put `register` into the memory of `value`."""
        self.store(self._pointer(value), self._place(value, cell), register)
        self.known[value, cell, value.per_env and self._envs] = register

    def copy(self, x: Value, target: Value, place: Callable[[Cell], Cell]) -> None:
        """Write each cell of `x` into the cell `place(cell)` of `target`."""
        self.each(x.shape, lambda cell: self.write(target, place(cell), self.read(x, cell)))

    def read_row(self, totals: Value, row: Index, cell: Cell) -> Register:
        """What the block numbered `row` wrote by `write_totals`."""
        return self.load(self._pointer(totals), totals.dtype, row * totals.size + flat(totals.shape, cell))

    def write_totals(self, totals: Value, x: Value, combine: Any, neutral: Register) -> None:
        """Combine `x` over this block's envs, but for those that the block before has counted."""
        repeated = self.number(self._number * self.size) - self.number(self._first)

        def add_env(cell: Cell, env: Index, total: Register) -> list[Register]:
            with self._only(env):
                return [combine(total, self.read(x, cell))]

        def put(cell: Cell) -> None:
            if x.size >= WIDE:
                [total] = self.repeat(
                    repeated, self.size, partial(add_env, cell), neutral.widened(self.lanes)
                )
            else:
                is_new = self.constant(self._envs.offsets, torch.int32) >= repeated.to(torch.int32)
                total = is_new.choose(self.read(x, cell), neutral)
                while half := total.lanes // 2:
                    total = combine(total.shuffled(range(half)), total.shuffled(range(half, 2 * half)))
            self.store(self._pointer(totals), self._number * x.size + flat(x.shape, cell), total)

        over_cells = self._in_vectors if x.size >= WIDE else self.nest
        over_cells(x.shape, put)

    def write_product(self, product: Value, left: Value, right: Value) -> None:
        """`product` [1, M] is `left` [1, K] times `right` [K, M]. Several envs share each load of `right`."""
        together = min(self.size, 16 // product.dtype.itemsize)  # their sums fill half of AVX2's registers

        def add_terms(envs: list[Index], columns: Index, inner: Index, *totals: Register) -> list[Register]:
            factors, sums = self.read(right, (inner, columns)), []
            for env, total in zip(envs, totals, strict=True):
                with self._only(env):
                    sums.append(factors.call("fmuladd", self.read(left, (Index(), inner)), total))
            return sums

        def put(cell: Cell, group: Index) -> None:
            envs = [group * together + place for place in range(together)]
            zeros = [self.constant(0, product.dtype).widened(self.lanes)] * together
            totals = self.repeat(0, left.size, partial(add_terms, envs, cell[1]), *zeros)
            for env, total in zip(envs, totals, strict=True):
                with self._only(env):
                    self.write(product, cell, total)

        self._in_vectors(
            product.shape, lambda cell: self.repeat(0, self.size // together, partial(put, cell))
        )

    def each(self, shape: tuple[int, ...], body: Callable[[Cell], None]) -> None:
        """Run `body(cell)` for all cells of all envs of the block, in whichever way fills the lanes."""

        def for_env(env: Index) -> None:
            with self._only(env):
                self._in_vectors(shape, body)

        if math.prod(shape) >= WIDE:
            self.repeat(0, self.size, for_env)
        else:
            self.nest(shape, body)

    def nest(self, shape: Sequence[int], body: Callable[[Cell], None], outer: Cell = ()) -> None:
        """Run `body(cell)` for one cell after another, with an env in each lane."""
        if len(outer) == len(shape):
            body(outer)
        else:
            self.repeat(0, shape[len(outer)], lambda index: self.nest(shape, body, (*outer, index)))

    def fold(self, sizes: list[Any], term: Any, combine: Any, total: Register, outer: Cell = ()) -> Register:
        """`total` combined with `term(cell)` for each cell of `sizes`, in C order."""
        if len(outer) == len(sizes):
            return combine(total, term(outer))

        def take(index: Index, so_far: Register) -> list[Register]:
            return [self.fold(sizes, term, combine, so_far, (*outer, index))]

        return self.repeat(0, sizes[len(outer)], take, total.widened(self.lanes))[0]

    def _write_all(self, values: list[Value]) -> None:
        def take_turn(members: list[Value], turn: Index) -> None:
            members[0].loop.turn, outside = turn, dict(self.known)
            self._write_each(members)
            self.known = outside  # the next turn has other numbers in the same cells

        for loop, group in itertools.groupby(values, lambda value: value.loop):
            if loop:
                self.repeat(0, loop.length, partial(take_turn, list(group)))
            else:
                self._write_each(list(group))

    def _write_each(self, values: list[Value]) -> None:
        def write_cell(value: Value, cell: Cell) -> None:
            self.write(value, cell, value.compute(self, cell))

        for value in values:
            if self._fetches and not value.loop:
                self._fetches.pop(0)()
            if value.write is not None:
                value.write(self, value)
            else:
                self.each(value.shape, partial(write_cell, value))

    def _plan_fetches(self, values: list[Value]) -> None:
        """Spread the requests for the next block's memory over this block, whose work then hides the wait."""
        arrays = {x.memory: x for x in needed_by(values) if x.memory and x.per_env and not x.by_block}
        each_env = sum(memory.pitch * x.dtype.itemsize for memory, x in arrays.items())
        if self.size == 1 or each_env not in _WORTH_FETCHING:
            return
        lines = {
            x: math.ceil(self.size * x.memory.pitch * x.dtype.itemsize / CACHE_LINE) for x in arrays.values()
        }
        most = math.ceil(sum(lines.values()) / len(values))
        runs = [
            (x, start, min(start + most, stop)) for x, stop in lines.items() for start in range(0, stop, most)
        ]

        def fetch_line(x: Value, line: Index) -> None:
            next_block = (self._first + self.size) * (x.memory.pitch * x.dtype.itemsize)
            self.prefetch(self._pointer(x), next_block + line * CACHE_LINE)

        def fetch(share: list[tuple[Value, int, int]]) -> None:
            with self.only_if(self._batch_size >= _BEYOND_THE_CACHE // each_env):
                for x, start, stop in share:
                    self.repeat(start, stop, partial(fetch_line, x))

        self._fetches = [
            partial(fetch, runs[turn :: len(values)]) for turn in range(min(len(runs), len(values)))
        ]

    def _in_vectors(self, shape: tuple[int, ...], body: Callable[[Cell], object]) -> None:
        """A turn takes the last axes whole and some rows of the axis before them, in a few vectors."""
        axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= _MOST_LANES // 2)
        inner, outside = math.prod(shape[axis + 1 :]), self.lanes
        fitting = range(1, _MOST_LANES // inner + 1)
        rows = next((k for k in fitting if k * inner % 8 == 0 and k * inner >= WIDE), fitting[-1])

        def run(outer: Cell, first: Index, count: int) -> None:
            lanes = list(itertools.product(range(count), *map(range, shape[axis + 1 :])))
            # LLVM keeps only a power of two in vector registers. The last one may repeat some cells.
            self.lanes = min(WIDE, 2 ** (len(lanes).bit_length() - 1))
            for start in range(0, len(lanes), self.lanes):
                self.lanes = min(self.lanes, 2 ** (len(lanes) - start - 1).bit_length())
                some = lanes[min(start, len(lanes) - self.lanes) :][: self.lanes]
                along, *others = (Index(None, collapsed([*offsets])) for offsets in zip(*some, strict=True))
                body((*outer, first + along, *others))

        def run_axis(outer: Cell) -> None:
            whole, left = divmod(shape[axis], rows)
            self.repeat(0, whole, lambda index: run(outer, index * rows, rows))
            if left:
                run(outer, Index() + whole * rows, left)

        self.nest(shape[:axis], run_axis)
        self.lanes = outside

    @contextlib.contextmanager
    def _only(self, env: Index) -> Iterator[None]:
        outside, self._envs = self._envs, env
        yield
        self._envs = outside

    def _load(self, value: Value, cell: Cell) -> Register:
        return self.load(self._pointer(value), value.dtype, self._place(value, cell))

    def _place(self, value: Value, cell: Cell) -> Index:
        place = flat(value.shape, cell)
        if not value.per_env:
            return place
        if value.memory is not None:
            return (self._first + self._envs) * value.memory.pitch + place
        return self._envs * value.size + place if value.size >= WIDE else place * self.size + self._envs

    def _pointer(self, value: Value) -> str:
        memory, count = value.memory, value.size * (self.size if value.per_env else 1)
        if (name := self._pointers.get(memory or value)) is None:
            name = self._pointers[memory or value] = f"%p{len(self._pointers)}"
            if memory is not None:
                entry = f"getelementptr ptr, ptr %{memory.table}, i64 {memory.slot}"
                self.prologue += [f"{name}.entry = {entry}", f"{name} = load ptr, ptr {name}.entry"]
            elif (size := count * value.dtype.itemsize) <= _ON_THE_STACK:
                self.prologue.append(f"{name} = alloca [{size} x i8], align 32")
            else:
                self.prologue.append(f"{name} = getelementptr i8, ptr %scratch, i64 {self.scratch_bytes}")
                self.scratch_bytes += math.ceil(size / CACHE_LINE) * CACHE_LINE
        return name
