"""From a traced graph to values: each operator by its rule, and one that has none as a call of torch."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._engine.kernel.ir import Index
from sekai._engine.kernel.loops import Block
from sekai._engine.kernel.operators import RULES
from sekai._engine.kernel.trace import LOOP_BEGINS, LOOP_ENDS, Call, Envs, Variable, found
from sekai._engine.kernel.values import (
    EACH_CALL,
    Cell,
    Loop,
    NoRule,
    Value,
    copy_of,
    filled,
    flat,
    needed_by,
    replaced,
    view,
)
from sekai._tensors.internals import Unavailable

_SMALL_CONSTANT = 64  # cells; such a constant is written into the code


class NotInALoop(Unavailable):
    """The body of a `scan` has an operator that needs a stage of its own."""


class Cut(NamedTuple):
    """An operator that torch runs between two stages. Its arguments hold values in place of tensors."""

    call: Call
    results: list[Value]


def blank(variable: Variable, **details: Any) -> Value:
    """A value of the shape and dtype of `variable`, which something else puts into memory."""
    shape = tuple(1 if isinstance(size, Envs) else size for size in variable.shape)
    details = {"operands": [], "per_env": variable.env_axis is not None, **details}
    return Value(shape, variable.example.dtype, env_axis=variable.env_axis, **details)


def mapped(function: Any, kind: Any, arguments: Any) -> Any:
    """Nested lists and dicts with `function` applied to each object of `kind`."""
    if isinstance(arguments, dict):
        return {name: mapped(function, kind, item) for name, item in arguments.items()}
    if isinstance(arguments, list):
        return [mapped(function, kind, item) for item in arguments]
    return function(arguments) if isinstance(arguments, kind) else arguments


class Lowering:
    """Gives each variable its value. `cuts` has each call of torch, by the value that stands for it."""

    def __init__(self, inputs: dict[Variable, Value], calls: list[Call]) -> None:
        self._values = dict(inputs)
        self.cuts: dict[Value, Cut] = {}
        self._open_loops: list[tuple[Loop, list[Value]]] = []  # each with what it carries
        for call in calls:
            for variable, value in zip(call.results, self._lowered(call), strict=True):
                self._values[variable], value.env_axis = value, variable.env_axis

    def value(self, variable: Variable) -> Value:
        """Of an input, a constant or the result of a call."""
        if variable not in self._values:
            self._values[variable] = _constant(variable)
        return self._values[variable]

    def _lowered(self, call: Call) -> list[Value]:
        args, kwargs = mapped(self.value, Variable, [call.args, call.kwargs])
        variables, results = found(Variable, call[1:]), [*map(blank, call.results)]
        if call.name in (LOOP_BEGINS, LOOP_ENDS):
            if not all(x.fits for x in variables):
                raise NotInALoop("a loop carries a tensor that no kernel can hold")
            return (self._begin_loop if call.name == LOOP_BEGINS else self._end_loop)(results, *args)
        counts_envs = any(isinstance(argument, Envs) for argument in (*args, *kwargs.values()))
        if call.name in RULES and all(x.fits for x in variables) and not counts_envs:
            with contextlib.suppress(NoRule):
                gives_a_list = call.name in ("unbind", "split", "split_with_sizes")
                lowered = RULES[call.name](results if gives_a_list else results[0], *args, **kwargs)
                return found(Value, [lowered])
        return self._cut(call)

    def _cut(self, call: Call) -> list[Value]:
        def in_memory(variable: Variable) -> Value:
            x = self.value(variable)
            if variable.is_constant:
                return blank(variable, known=variable.example)
            is_a_tensor = not (x.compute or x.write) and (x.operands or x.stage < EACH_CALL)
            per_env = x.env_axis is not None
            return x if is_a_tensor else copy_of(x, stored=True, env_axis=x.env_axis, per_env=per_env)

        args, kwargs = mapped(in_memory, Variable, [call.args, call.kwargs])
        operands = found(Value, (args, kwargs))
        stage = max([0, *[operand.stage for operand in operands]]) // 2 * 2 + 2
        cut = Value((), torch.bool, operands, stage=stage, per_env=False)
        if cut.loop:
            raise NotInALoop(f"a loop has the operator {call.name}, for which there is no rule")
        results = [blank(variable, operands=[cut]) for variable in call.results]
        self.cuts[cut] = Cut(Call(call.operator, args, kwargs, None), results)
        return results

    def _begin_loop(self, inside: list[Value], first: list[Value], inputs: list[Value]) -> list[Value]:
        loop, per_env = Loop(inputs[0].shape[1]), any(x.env_axis is not None for x in inputs)
        carried = [_writing(x, x.shape, lambda cell: cell, per_env=per_env) for x in first]
        self._open_loops.append((loop, carried))

        def row(x: Value) -> Value:
            return view(x, replaced(x.shape, 1), lambda cell: (cell[0], loop.turn, *cell[1:]), loop=loop)

        return [*(view(x, x.shape, lambda cell: cell, loop=loop) for x in carried), *map(row, inputs)]

    def _end_loop(self, results: list[Value], after: list[Value], outputs: list[Value]) -> list[Value]:
        loop, carried = self._open_loops.pop()
        body: dict[str, Any] = {"loop": loop, "per_env": results[0].env_axis is not None}
        stacked = [
            _writing(x, whole.shape, lambda cell: (cell[0], loop.turn, *cell[1:]), **body)
            for x, whole in zip(outputs, results[len(after) :], strict=True)
        ]
        # All of the next carry is computed before any of this one is overwritten.
        following = [copy_of(x, stored=True, **body) for x in after]

        def pass_on(block: Block, _: Value) -> None:
            for target, x in zip(carried, following, strict=True):
                block.copy(x, target, lambda cell: cell)

        end = Value((), torch.bool, [*carried, *following, *stacked], write=pass_on, reads=0, **body)
        members = [x for x in needed_by([end]) if x.loop is loop]
        if self._open_loops or any(x.by_block for x in members):
            raise NotInALoop("a loop has another loop in it, or a sum over envs")
        for value in (*carried, *members):
            value.stage = end.stage
        loop.end = end.number
        return [Value(x.shape, x.dtype, [x, end], _reader(x), cost=0, loop=False) for x in carried + stacked]


def _writing(x: Value, shape: tuple[int, ...], place: Any, **details: Any) -> Value:
    """A value into whose cell `place(cell)` each cell of `x` is copied."""
    return Value(shape, x.dtype, [x], write=lambda block, own: block.copy(x, own, place), reads=0, **details)


def _reader(x: Value) -> Any:
    return lambda block, cell: block.read(x, cell)


def _constant(variable: Variable) -> Value:
    tensor: Tensor = variable.example.detach()
    table = blank(variable, known=tensor)
    if not variable.fits or not 0 < tensor.numel() <= _SMALL_CONSTANT:
        return table
    numbers = tensor.flatten().tolist()
    if len(set(map(repr, numbers))) == 1:
        return filled(numbers[0], table.shape, table.dtype)

    def compute(block: Block, cell: Cell) -> Any:
        place: Index = flat(table.shape, cell)
        if place.base is not None:
            return block.read(table, cell)
        return block.constant(tuple(numbers[offset] for offset in place.offsets), table.dtype)

    return Value(table.shape, table.dtype, [table], compute, cost=0)
