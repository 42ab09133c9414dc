"""The rules of the operators that move cells, look them up or add them up."""

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sekai._engine.kernel import pointwise as by_cell
from sekai._engine.kernel.ir import Index, Register, collapsed
from sekai._engine.kernel.loops import Block
from sekai._engine.kernel.pointwise import cast
from sekai._engine.kernel.values import (
    WIDE,
    Cell,
    NoRule,
    Value,
    broadcast_from,
    copy_of,
    filled,
    flat,
    pointwise,
    replaced,
    view,
)

_INTERLEAVED = 8  # the most cells that the parts of a `cat` take turns in, and still share vectors
_LONG_SUM = 64  # terms; more of them are added in float64
# The cells of a matrix, beyond which torch multiplies by it sooner: if all envs share it, and otherwise.
_LARGEST_SHARED_MATRIX, _LARGEST_MATRIX = 2**20, 1024


def _reshape(result: Value, x: Value, size: Any = None) -> Value:
    if x.dtype != result.dtype or (x.env_axis is None) != (result.env_axis is None):
        raise NoRule
    if math.prod(x.shape[: x.env_axis]) != math.prod(result.shape[: result.env_axis]):
        raise NoRule
    long_axes = [axis for axis, size in enumerate(result.shape) if size != 1]
    if [result.shape[axis] for axis in long_axes] == [size for size in x.shape if size != 1]:

        def source(cell: Cell) -> Cell:
            indices = (cell[axis] for axis in long_axes)
            return tuple(Index() if size == 1 else next(indices) for size in x.shape)

        return view(x, result.shape, source)
    # In memory the cells keep their order, so that no index need be divided.
    kept = x if x.stored else copy_of(x, stored=True)
    return view(kept, result.shape, lambda cell: (*[Index()] * (len(x.shape) - 1), flat(result.shape, cell)))


def _permute(result: Value, x: Value, dims: Any) -> Value:
    order = [dim % len(dims) for dim in dims]
    return view(x, result.shape, lambda cell: tuple(cell[order.index(axis)] for axis in range(len(order))))


def _transpose(result: Value, x: Value, first: int = 0, second: int = -1) -> Value:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return _permute(result, x, order)


def _select(result: Value, x: Value, dim: int, index: int) -> Value:
    axis = x.axis(dim)
    return view(x, result.shape, lambda cell: (*cell[:axis], Index() + index % x.shape[axis], *cell[axis:]))


def _slice(result: Value, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Value:
    if not start and step == 1 and (end is None or end >= 2**62):
        return x
    axis = x.axis(dim)
    first = range(x.shape[axis])[start:end].start
    return view(x, result.shape, lambda cell: replaced(cell, axis, cell[axis] * step + first))


def _split(results: list[Value], x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    starts = itertools.accumulate((part.shape[x.axis(dim)] for part in results), initial=0)
    return [_slice(part, x, dim, start, x.shape[dim]) for part, start in zip(results, starts, strict=False)]


def _unfold(result: Value, x: Value, dim: int, size: int, step: int) -> Value:
    axis = x.axis(dim)
    return view(x, result.shape, lambda cell: replaced(cell[:-1], axis, cell[axis] * step + cell[-1]))


def _convert(result: Value, x: Value, **options: Any) -> Value:
    if x.parts and x.dtype != result.dtype:  # part by part, it needs no second pass
        return _joined(result, [cast(part, result.dtype) for _, _, part in x.parts], x.parts[0][0])
    return cast(x, result.dtype)


def _cat(result: Value, parts: list[Value], dim: int = 0) -> Value:
    return _joined(result, [cast(part, result.dtype) for part in parts if part.size], result.axis(dim))


def _stack(result: Value, parts: list[Value], dim: int = 0) -> Value:
    axis = result.axis(dim)
    shape = replaced(result.shape, axis, 1)
    return _cat(result, [view(part, shape, lambda cell: replaced(cell, axis)) for part in parts], axis)


def _joined(result: Value, parts: list[Value], axis: int) -> Value:
    starts = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    placed = [(axis, start, part) for start, part in zip(starts, parts, strict=False)]

    def write(block: Block, joined: Value) -> None:
        for _, start, part in joined.parts:
            block.copy(part, joined, partial(shifted, start))

    def shifted(start: int, cell: Cell) -> Cell:
        return replaced(cell, axis, cell[axis] + start)

    def interleaved(block: Block, cell: Cell) -> Register:
        """A vector spans the whole axis, so it is known which part each lane takes."""
        merged = block.constant(0, result.dtype)
        places = cell[axis].offsets * (block.lanes // len(cell[axis].offsets))
        for _, start, part in placed:
            nearest = [min(max(place - start, 0), part.shape[axis] - 1) for place in places]
            is_own = tuple(start + near == place for near, place in zip(nearest, places, strict=True))
            # A part with just half of the lanes is computed in a vector of half the width. For any other
            # share, it is quicker to compute all lanes and drop those of the other parts.
            lanes = [lane for lane, own in enumerate(is_own) if own or 2 * sum(is_own) != len(places)]
            found = block.read_lanes(part, replaced(cell, axis, Index(None, collapsed(nearest))), lanes)
            order = [lanes.index(lane) if lane in lanes else 0 for lane in range(len(places))]
            merged = block.constant(is_own, torch.bool).choose(found.shuffled(order), merged)
        return merged

    if result.size >= WIDE and math.prod(result.shape[axis:]) <= _INTERLEAVED:
        return Value(result.shape, result.dtype, parts, interleaved, reads=0, stored=True, parts=placed)
    return Value(result.shape, result.dtype, parts, write=write, reads=0, parts=placed)


def _reduce(
    combine: Any,
    neutral: Any,
    result: Value,
    x: Value,
    dims: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Value:
    """`neutral` is the value that `combine` ignores, with an infinity for either end of any dtype."""
    dims = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    axes = sorted(dim % len(x.shape) for dim in dims) if x.shape else []
    sizes, terms = [x.shape[axis] for axis in axes], cast(x, result.dtype)
    count, mixes_envs = math.prod(sizes), x.env_axis in axes
    if result.dtype == torch.float32 and combine is by_cell.add and (count > _LONG_SUM or mixes_envs):
        terms = cast(terms, torch.float64)
    if math.isinf(neutral) and not terms.dtype.is_floating_point:
        limits = torch.iinfo(torch.uint8 if terms.dtype == torch.bool else terms.dtype)
        neutral = limits.max if neutral > 0 else limits.min

    def compute(block: Block, cell: Cell) -> Register:
        def term(inner: Cell) -> Register:
            kept = iter(index for axis, index in enumerate(cell) if not (keepdim and axis in axes))
            whole = (inner[axes.index(axis)] if axis in axes else next(kept) for axis in range(len(x.shape)))
            return block.read(terms, tuple(whole))

        if count == 1:
            return term((Index(),) * len(axes))
        return block.fold(sizes, term, combine, block.constant(neutral, terms.dtype))

    total = Value(result.shape, terms.dtype, [terms], compute, cost=2 * count + 1, reads=count)
    return cast(_over_envs(total, combine, neutral) if mixes_envs else total, result.dtype)


def _over_envs(x: Value, combine: Any, neutral: Any) -> Value:
    """Each block writes its own total, and the next stage adds those in order, so threads change nothing."""

    def write(block: Block, totals: Value) -> None:
        block.write_totals(totals, x, combine, block.constant(neutral, x.dtype))

    def compute(block: Block, cell: Cell) -> Register:
        def term(inner: Cell) -> Register:
            return block.read_row(totals, inner[0], cell)

        return block.fold([block.count], term, combine, block.constant(neutral, x.dtype))

    totals = Value(x.shape, x.dtype, [x], write=write, reads=1, per_env=True, by_block=True)
    return Value(x.shape, x.dtype, [totals], compute, stored=True, per_env=False)


def _mean(result: Value, x: Value, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    count = math.prod(x.shape[x.axis(dim)] for dim in dims or range(len(x.shape)))
    total = _reduce(by_cell.add, 0, result, x, dims, keepdim)
    return pointwise(lambda register: register / count, result.dtype, total)


def _product(result: Value, left: Value, right: Value) -> Value:
    if left.env_axis == 1 or right.env_axis == 0:
        raise NoRule
    is_shared = right.env_axis is None and right.size <= _LARGEST_SHARED_MATRIX
    if is_shared and left.shape[0] == 1 and result.size >= WIDE and result.dtype.is_floating_point:
        matrix = copy_of(right, stored=True)  # so that its rows are in one piece, even if it is a transpose

        def write(block: Block, product: Value) -> None:
            block.write_product(product, left, matrix)

        return Value(result.shape, result.dtype, [left, matrix], write=write, cost=left.size, reads=left.size)
    if right.size > _LARGEST_MATRIX and not left.loop:
        raise NoRule
    columns = view(left, (*left.shape, 1), lambda cell: cell[:2])
    return _reduce(by_cell.add, 0, result, pointwise(operator.mul, result.dtype, columns, right), 1)


def _cumsum(result: Value, x: Value, dim: int, dtype: Any = None) -> Value:
    axis, terms = x.axis(dim), cast(x, result.dtype)
    wide = torch.float64 if result.dtype.is_floating_point else result.dtype  # as in torch

    def write(block: Block, sums: Value) -> None:
        def along_the_axis(cell: Cell) -> None:
            def add(index: Index, total: Register) -> list[Register]:
                total = by_cell.add(total, block.read(terms, replaced(cell, axis, index)).to(wide))
                block.write(sums, replaced(cell, axis, index), total.to(result.dtype))
                return [total]

            block.repeat(0, x.shape[axis], add, block.constant(0, wide).widened(block.lanes))

        block.nest(replaced(x.shape, axis, 1), along_the_axis)

    return Value(result.shape, result.dtype, [terms], write=write, reads=0)


def _checked(index: Value, x: Value, axis: int, wraps: bool) -> Value:
    """`index` along `axis` of `x`. A bad one fails the call, and is meanwhile replaced by 0."""
    if not x.size or index.dtype not in (torch.int64, torch.int32):
        raise NoRule

    def check(place: Register, size: Register) -> Register:
        place = (place < 0).choose(place + size, place) if wraps else place
        is_inside = place.binary("icmp ult", size)
        place.code.require(is_inside)
        return is_inside.choose(place, 0)

    size = filled(x.shape[axis], (), torch.int64)
    if axis == 0 and not x.per_env:  # an input, so that the code serves a table of any length
        size = Value((), torch.int64, [], known=torch.tensor(x.shape[0], device="cpu"))
    return pointwise(check, torch.int64, cast(index, torch.int64), size, cost=10)


def _index(result: Value, x: Value, indices: list[Any]) -> Value:
    axes = [x.axis(dim) for dim, index in enumerate(indices) if index is not None]
    if axes[-1] - axes[0] >= len(axes):
        raise NoRule
    places = [_checked(indices[axis], x, axis, wraps=True) for axis in axes]
    end = axes[-1] + 1 + len(result.shape) - len(x.shape)  # of the result's axes that the indices span

    def compute(block: Block, cell: Cell) -> Register:
        looked_up = [Index(block.read(place, broadcast_from(place, cell[:end]))) for place in places]
        return block.read(x, (*cell[: axes[0]], *looked_up, *cell[end:]))

    return Value(result.shape, x.dtype, [x, *places], compute, cost=2, reads=1)


def _gather(result: Value, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    axis = x.axis(dim)
    if x.env_axis != (None if index.env_axis == axis else index.env_axis) or not index.shape:
        raise NoRule
    place = _checked(index, x, axis, wraps=False)

    def compute(block: Block, cell: Cell) -> Register:
        return block.read(x, replaced(cell, axis, Index(block.read(place, cell))))

    return Value(result.shape, x.dtype, [x, place], compute, cost=2, reads=1)


def _scatter(
    adds: bool, result: Value, x: Value, dim: int, index: Value, source: Any, **options: Any
) -> Value:
    axis = x.axis(dim)
    source = source if isinstance(source, Value) else view(cast(source, x.dtype), index.shape, lambda _: ())
    if options or index.env_axis != x.env_axis or not index.shape or (source.operands and not source.shape):
        raise NoRule
    place = _checked(index, x, axis, wraps=False)

    def write(block: Block, target: Value) -> None:
        def put(cell: Cell) -> None:
            there, new = replaced(cell, axis, Index(block.read(place, cell))), block.read(source, cell)
            block.write(target, there, by_cell.add(block.read(target, there), new) if adds else new)

        block.copy(x, target, lambda cell: cell)
        block.nest(index.shape, put)  # each lane is another env, so no two write to one place

    return Value(result.shape, x.dtype, [x, place, source], write=write, reads=0)


def _full(number: Any, result: Value, *args: Any, **options: Any) -> Value:
    """Without a `number`, it is the last argument."""
    return view(cast(args[-1] if number is None else number, result.dtype), result.shape, lambda _: ())


RULES: dict[str, Callable[..., Any]] = {
    **by_cell.RULES,
    **dict.fromkeys(["clone", "detach", "alias", "_to_copy"], _convert),
    **dict.fromkeys(["view", "_unsafe_view", "squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(
        ["zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty"], partial(_full, 0)
    ),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], partial(_full, 1)),
    **dict.fromkeys(["full", "full_like", "new_full"], partial(_full, None)),
    **dict.fromkeys(["transpose", "t"], _transpose),
    **dict.fromkeys(["split", "split_with_sizes"], _split),
    "expand": lambda result, x, size, **_: view(x, result.shape, partial(broadcast_from, x)),
    "permute": _permute,
    "select": _select,
    "unbind": lambda results, x, dim=0: [_select(one, x, dim, place) for place, one in enumerate(results)],
    "slice": _slice,
    "unfold": _unfold,
    "cat": _cat,
    "stack": _stack,
    "sum": partial(_reduce, by_cell.add, 0),
    "prod": partial(_reduce, by_cell.multiply, 1),
    "amax": partial(_reduce, by_cell.maximum, -math.inf),
    "amin": partial(_reduce, by_cell.minimum, math.inf),
    "any": lambda result, x, *args: _reduce(operator.or_, 0, result, cast(x, torch.bool), *args),
    "all": lambda result, x, *args: _reduce(operator.and_, 1, result, cast(x, torch.bool), *args),
    "mean": _mean,
    "mm": _product,
    "cumsum": _cumsum,
    "index": _index,
    "gather": _gather,
    "scatter": partial(_scatter, False),
    "scatter_add": partial(_scatter, True),
}
