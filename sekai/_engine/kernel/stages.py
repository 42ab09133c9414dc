"""Planning a kernel: which values are stored and where, and the functions that compute them, in order."""

import collections
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sekai._engine.kernel.loops import ARGUMENTS, Block
from sekai._engine.kernel.lowering import Cut, Lowering, blank
from sekai._engine.kernel.trace import Envs, Graph, Variable
from sekai._engine.kernel.values import EACH_CALL, WIDE, Memory, Value, copy_of, needed_by
from sekai._tensors.internals import Unavailable
from sekai._tensors.trees import Tree, leaves, named_leaves, tree_map

HEADER = 3  # the table "fixed" begins with the number of envs, that of blocks, and the scratch memory
_CHEAP = 8  # instructions; computing a wide value again takes less time than storing it


@dataclass(frozen=True)
class Leaf:
    """A tensor that a kernel takes or gives, by the `slot` of its address."""

    slot: int
    shape: tuple[int | Envs, ...]
    dtype: torch.dtype
    # Of a state: "kept" as it is, "replaced", or "slid" by one row along axis 1. Of an input: "unread".
    # Of a result: "kept" if it is the input with that slot.
    use: str = ""

    def sized(self, envs: int) -> tuple[int, ...]:
        """The shape in a batch of `envs`."""
        return tuple(envs if isinstance(size, Envs) else size for size in self.shape)

    def bytes_and_pitch(self) -> tuple[int, int]:
        """Of a state, in bytes: one env's part, and the distance to the next. A window has a spare row."""
        shape = self.sized(1)
        size = math.prod(shape) * self.dtype.itemsize
        return size, size + size // shape[1] if self.use == "slid" else size


class NativeRun(NamedTuple):
    """The `stages` between two cuts. Each is a function "stage<number>", and that called `name` runs all."""

    name: str
    stages: list[int]


class Plan:
    """All that is known of a kernel before it has parameters, memory or a number of envs.

    The graph takes (parameters, state, shared, given) and gives (state, *results). Leaf i of the state is
    read at slot 2 i of the table "state", and written at the next.

    Attributes:
        parameters, state, shared, given, results: those trees, with a `Leaf` for each tensor.
        workspace: the constants, and what one stage or cut leaves for another.
        steps: the segments and cuts. The first runs only once.
        work: roughly the instructions for one env.
    """

    def __init__(self, graph: Graph, block_size: int) -> None:
        self.is_trusted = False  # whether a kernel of it has given torch's results
        self.block_size, self._slots = block_size, itertools.count(HEADER)
        parameters, state, shared, given = graph.inputs
        inputs = {x: self._input(x, 0) for x in leaves(parameters)}
        inputs |= {x: self._input(x, EACH_CALL) for x in leaves((shared, given))}
        slots = {x: value.memory.slot for x, value in inputs.items()}
        uses = [*map(_use_of, *_matching_leaves(state, graph.results[0]))]
        for place, (x, use) in enumerate(zip(leaves(state), uses, strict=True)):
            inputs[x] = value = blank(x, stage=EACH_CALL)
            spare_row = value.size // value.shape[1] if use == "slid" else 0
            value.memory = Memory("state", 2 * place, value.size + spare_row)
        self._lowering = Lowering({x: _loaded(value) for x, value in inputs.items()}, graph.calls)

        self._outputs: list[Value] = []
        self.state = self._next_state(state, leaves(graph.results[0]), uses, inputs)
        unchanged = {x: slots[x] for x in leaves(shared)}
        self._result_slots = itertools.count()
        self.results = tree_map(lambda x: self._result(x, unchanged), tuple(graph.results[1:]))

        values = needed_by(self._outputs)
        self.workspace = self._placed(values)
        live = set(values)
        self.parameters, self.shared, self.given = tree_map(
            lambda x: _leaf(slots[x], x, "" if inputs[x] in live else "unread"), (parameters, shared, given)
        )
        self.slots = next(self._slots)
        self.work = sum(value.cost * value.size for value in values if value.per_env)
        self.text = self._written(values)
        del self._lowering, self._outputs

    def _input(self, variable: Variable, stage: int) -> Value:
        value = blank(variable, stage=stage)
        value.memory = Memory("fixed", next(self._slots), value.size)
        return value

    def _next_state(self, state: Tree, after: list[Variable], uses: list[str], inputs: Any) -> Tree:
        described = {}
        for place, (old, new, use) in enumerate(zip(leaves(state), after, uses, strict=True)):
            described[old] = _leaf(2 * place, old, use)
            memory = Memory("state", 2 * place + 1, inputs[old].memory.pitch)
            if use == "slid":  # the other rows are in place already
                window = self._lowering.value(new)
                window.parts, window.operands, window.memory = window.parts[-1:], window.operands[-1:], memory
                self._outputs.append(window)
            elif use == "replaced":
                self._output(new, memory)
        return tree_map(described.get, state)

    def _result(self, variable: Variable, unchanged: dict[Variable, int]) -> Leaf:
        if variable in unchanged:
            return _leaf(unchanged[variable], variable, "kept")
        slot = next(self._result_slots)
        self._output(variable, Memory("results", slot, blank(variable).size))
        return _leaf(slot, variable)

    def _output(self, variable: Variable, memory: Memory) -> None:
        value, per_env = self._lowering.value(variable), Envs() in variable.shape
        if not variable.fits or Envs() in variable.shape[1:]:
            raise Unavailable(f"a kernel cannot give a tensor of {variable.example.dtype} {variable.shape}")
        is_computed = value.write or (value.compute and value.cost and value.size >= WIDE)
        if not is_computed or value.memory or value.per_env != per_env or value.stage < EACH_CALL:
            value = copy_of(value, per_env=per_env, stage=EACH_CALL)
        value.stored, value.memory = True, memory
        self._outputs.append(value)

    def _placed(self, values: list[Value]) -> list[Value]:
        """Decide which values are stored. Returns those that need memory outside their stage."""
        readers = _choose_stored(values)
        cut_results = [result for cut in self._lowering.cuts.values() for result in cut.results]
        unplaced = [value for value in values if value.stored and not value.memory]
        outside = [
            value
            for value in unplaced
            if value not in self._lowering.cuts and value not in cut_results
            if value.known is not None or any(reader.stage != value.stage for reader, *_ in readers[value])
        ]
        for value in outside + cut_results:
            value.memory = Memory("fixed", next(self._slots), value.size)
        return outside

    def _written(self, values: list[Value]) -> str:
        """The IR of all functions. It also sets `steps` and `scratch_bytes`."""
        cuts, functions = self._lowering.cuts, []
        self.steps: list[NativeRun | Cut] = [NativeRun("setup", [])]
        self.scratch_bytes = 0
        in_order = sorted(values, key=lambda x: (x.stage, x.loop.end if x.loop else x.number, x.number))
        for stage, group in itertools.groupby(in_order, lambda value: value.stage):
            members = list(group)
            self.steps += [cuts[value] for value in members if value in cuts]
            if written := [x for x in members if x.stored and x.size and (x.compute or x.write)]:
                block = Block(self.block_size if stage % 2 else 0)
                functions.append(block.function(f"stage{stage}", written))
                self.scratch_bytes = max(self.scratch_bytes, block.scratch_bytes)
                if stage and (len(self.steps) == 1 or isinstance(self.steps[-1], Cut)):
                    self.steps.append(NativeRun(f"from{stage}", []))
                self.steps[-1].stages.append(stage)  # type: ignore[union-attr]
        return "\n".join(functions + [_caller(step) for step in self.steps if isinstance(step, NativeRun)])


def _choose_stored(values: list[Value]) -> dict[Value, set[tuple[Value, ...]]]:
    """Store each value that would otherwise be computed more than once.

    Returns for each value the ways in which it is read: by a stored value, through those that move cells.
    """
    ways: dict[Value, set[tuple[Value, ...]]] = collections.defaultdict(set)
    repeated: set[Value] = set()  # those of which one such way reads a cell several times

    def cells(value: Value) -> int:
        return value.size * (value.loop.length if value.loop else 1)

    for value in reversed(values):
        is_cheap = value.size >= WIDE and value.whole_cost <= _CHEAP
        value.stored |= value.cost > 0 and (value in repeated or (len(ways[value]) > 1 and not is_cheap))
        onward = {(value,)} if value.stored else ways[value]
        onward = onward if value.reads is None else {(*way, value) for way in onward}
        for operand in value.operands:
            ways[operand] |= onward
            if (
                cells(operand) < cells(value) * (1 if value.reads is None else value.reads)
                or (value in repeated and not value.stored)
                or (value.stage > operand.stage and not operand.per_env)
            ):
                repeated.add(operand)
    return ways


def _matching_leaves(before: Tree, after: Tree) -> tuple[list[Variable], list[Variable]]:
    forms = [[(name, x.example.dtype, x.shape) for name, x in named_leaves(tree)] for tree in (before, after)]
    for old, new in itertools.zip_longest(*forms):
        if old != new:
            raise Unavailable(f"a pure part changes the dtype or shape of its state, at {(old or new)[0]}")
    return leaves(before), leaves(after)


def _use_of(old: Variable, new: Variable) -> str:
    """What a step does with a leaf of the state. A window slides as `cat([window[:, 1:], row], 1)`."""
    if new is old:
        return "kept"
    call = new.source
    if call and call.name == "cat" and call.args[1:] == [1] and len(call.args[0]) == 2:
        rest, row = call.args[0]
        is_the_rest = rest.source and rest.source.name == "slice" and rest.source.args[:3] == [old, 1, 1]
        if is_the_rest and row.shape[1:2] == (1,) and old.fits and row.fits and blank(old).size >= WIDE:
            return "slid"
    return "replaced"


def _loaded(value: Value) -> Value:
    """In C order a narrow tensor's lanes lie apart. Loading them takes long enough to do it only once."""
    is_scattered = value.per_env and 1 < value.size < WIDE
    return copy_of(value, cost=8, env_axis=value.env_axis) if is_scattered else value


def _leaf(slot: int, variable: Variable, use: str = "") -> Leaf:
    return Leaf(slot, variable.shape, variable.example.dtype, use)


def _caller(segment: NativeRun) -> str:
    lines = [f"define i32 @{segment.name}({ARGUMENTS}) #0 {{", "%status0 = add i32 0, 0"]
    for slot, (name, type) in enumerate([("envs", "i64"), ("blocks", "i64"), ("scratch", "ptr")]):
        lines += [f"%{name}.entry = getelementptr i64, ptr %fixed, i64 {slot}"]
        lines += [f"%{name} = load {type}, ptr %{name}.entry"]
    arguments = f"{ARGUMENTS}, ptr %scratch, i64 %envs, i64 %blocks, i64 0, i64 %blocks"
    for done, stage in enumerate(segment.stages):
        lines += [f"%failed{done} = call i32 @stage{stage}({arguments})"]
        lines += [f"%status{done + 1} = or i32 %status{done}, %failed{done}"]
    return "\n".join([*lines, f"ret i32 %status{len(segment.stages)}", "}"])
