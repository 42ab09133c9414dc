"""A pure function as a kernel, with its parameters and memory, for a fixed number of envs."""

import ctypes
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._engine.kernel import memory, native
from sekai._engine.kernel.lowering import Cut, mapped
from sekai._engine.kernel.memory import Declined, Results, Spares, StateMemory, table_of
from sekai._engine.kernel.plans import plan_for
from sekai._engine.kernel.stages import Leaf, NativeRun
from sekai._engine.kernel.trace import Envs, found
from sekai._engine.kernel.values import Value
from sekai._tensors.internals import Unavailable
from sekai._tensors.source import PythonSource
from sekai._tensors.trees import Tree, leaves, tree_map

_WORK_FOR_A_THREAD = 6_000_000  # by `Plan.work`, and some 0.2 ms; waking a thread takes half of that
_LARGEST_COPY = 2**16  # bytes


def as_number(array: np.ndarray) -> Any:
    """Its one entry, as a Python number."""
    return array.item()


def as_row(array: np.ndarray) -> Any:
    """A copy of its one row."""
    return array[0].copy()


class Kernel:
    """Runs `function(*parts, state, shared, *given) -> (state, *results)`, for arguments like `example`.

    Every tensor of `state` and `given` has the env axis first, and none of `shared` has one. The state stays
    in `states`, and the results are the caller's. For each of them, `forms` has a function that gives a tree
    like it, of the functions that make its leaves from arrays. Where it has None, only the arrays are wanted.
    """

    _results: Results
    _spares: Spares

    def __init__(self, function: Any, parts: Any, example: Any, envs: int, forms: Any) -> None:
        self.plan, parameters = plan_for(function, parts, example, envs)
        # So few envs begin an episode in next to no time, even in code that takes a third as long to build.
        self.envs, is_rare = envs, self.plan.block_size == 1 and forms[0] is None
        self._code = native.machine_code(self.plan.text, 0 if is_rare else 2)
        self.states = StateMemory(self.plan.state, envs)
        self._fixed, self._tensors = table_of([0] * self.plan.slots), dict[int, Tensor]()
        self._scratch: list[Any] = []  # for each thread
        self._allocate(parameters)
        self._generate(tuple(form and form(one) for form, one in zip(forms, self.plan.results, strict=True)))
        setup, *steps = map(self._prepared, self.plan.steps)
        self._run = steps[0] if len(steps) == 1 else partial(_run_steps, steps)
        self._given: Any = None
        self.takes_shared = bool(leaves(self.plan.shared))
        if setup(self._fixed, None, None):
            raise Unavailable("a pure part has a bad index or divisor among its parameters")
        if not self.plan.is_trusted:
            self._require_like_torch(partial(function, *parts), *example)
            self.plan.is_trusted = True

    def __call__(self, shared: Tree, given: tuple[Tree, ...]) -> list[Tree]:
        """The results of a function that has no state."""
        arrays = self.run(shared, given).arrays
        return [result(arrays, shared) for result in self.results]

    def run(self, shared: Tree, given: tuple[Tree, ...], state: Any = None) -> Results:
        """The results' memory. `results[i](arrays, shared)` makes the tree of result i from its arrays.

        `state` is the table of a place in `states`. The same tuple `given` must hold the same tensors.
        """
        for slot in self._tables:
            self._fixed[slot] = self._tensors[slot].data_ptr()
        if self.takes_shared:
            self._held_shared = self._take_shared(shared)
        if given is not self._given:
            self._given = None
            self._held, self._given = self._take_given(given), given
        results = self._results
        if results.lent and not results.is_free():
            results = self._results = self._spares.exchanged(results)
        if self._run(self._fixed, state, results.table):
            raise Declined
        return results

    def use_first(self, envs: int) -> int:
        """Have calls compute only so many envs, or a whole block if that is more. Returns their number."""
        self._fixed[0] = envs = max(envs, self.plan.block_size)
        self._fixed[1] = -(-envs // self.plan.block_size)
        return envs

    def _allocate(self, parameters: list[Tensor]) -> None:
        self.use_first(self.envs)
        self._fixed[2] = self._scratch_for(0)
        given = zip(self.plan.parameters, parameters, strict=True)
        constants = [(leaf.slot, tensor) for leaf, tensor in given if leaf.use != "unread"]
        for value in self.plan.workspace:
            if value.known is not None:
                constants.append((value.memory.slot, value.known))
                continue
            shape = value.shape
            if value.per_env:
                rows = self._fixed[1] if value.by_block else self.envs
                shape = (rows, *[size for axis, size in enumerate(shape) if axis != value.env_axis])
            self._bind(value.memory.slot, torch.from_numpy(memory.allocate(shape, value.dtype)[0]))
        # torch moves a tensor's memory when it is sent to another process. So a small one is copied, and the
        # address of a table is looked up for every call.
        self._tables = [slot for slot, tensor in constants if tensor.nbytes > _LARGEST_COPY]
        for slot, tensor in constants:
            self._bind(slot, tensor.detach() if slot in self._tables else tensor.detach().clone())

    def _bind(self, slot: int, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            raise Unavailable(f"a pure part holds a tensor on the device {tensor.device}")
        self._tensors[slot] = tensor = tensor.contiguous()
        self._fixed[slot] = tensor.data_ptr()

    def _scratch_for(self, thread: int) -> int:
        while len(self._scratch) <= thread:
            self._scratch.append(memory.allocate((self.plan.scratch_bytes + 1,), torch.uint8))
        return self._scratch[thread][1]

    def _generate(self, converters: Tree) -> None:
        """Write the functions that take trees apart and build them, as a walk takes longer than a step."""
        plan = self.plan
        self._take_shared, self._take_given = self._taker(plan.shared), self._taker(plan.given)
        written = [leaf for leaf in leaves(plan.results) if leaf.use != "kept"]
        arrays = [memory.allocate(leaf.sized(self.envs), leaf.dtype) for leaf in written]
        source, lent = PythonSource(), []
        inputs = {leaf.slot: path for path, leaf in source.leaves(plan.shared, "shared")}

        def spelled(convert: Any, leaf: Leaf) -> str:
            if leaf.use == "kept":
                return inputs[leaf.slot]
            array = arrays[leaf.slot][0]  # which these two never hand out, so that it stays the same one
            if convert is as_number:
                return f"{source.constant(array.reshape(1).data)}[0]"
            if convert is as_row:
                return f"{source.constant(array[0, ...])}.copy(){'[()]' if array.ndim == 1 else ''}"
            lent.append(leaf.slot)
            return f"{source.constant(convert)}(arrays[{leaf.slot}])"

        trees = tree_map(spelled, converters, plan.results)
        self.results = [source.function("arrays, shared", source.tree(tree, str)) for tree in trees]
        self._results = Results(arrays, lent)
        self._spares = Spares(self._results)

    def _taker(self, described: Tree) -> Callable[[Tree], Any]:
        """A function that notes the addresses of a tree's tensors, and returns what must stay alive."""
        source, held = PythonSource(fixed=self._fixed, Tensor=Tensor, Declined=Declined), []
        for path, leaf in source.leaves(described, "tree"):
            if leaf.use != "unread":
                dtype, shape = source.constant(leaf.dtype), source.constant(torch.Size(leaf.sized(self.envs)))
                held.append(x := f"x{leaf.slot}")
                fits = f"type({x}) is Tensor and {x}.is_cpu and {x}.dtype is {dtype} and {x}.shape == {shape}"
                source.lines += [f"{x} = {path}", f"if not ({fits}): raise Declined"]
                in_order = f"{x} if {x}.is_contiguous() else {source.constant(memory.InCOrder())}({x})"
                source.lines += [f"{x} = {in_order}", f"fixed[{leaf.slot}] = {x}.data_ptr()"]
        return source.function("tree", f"[{', '.join(held)}]")

    def _prepared(self, segment: NativeRun | Cut) -> Any:
        """A function of the three tables that runs it, and returns whether it failed."""
        itself: Any = weakref.proxy(self)  # a cycle would keep the memory after the env is gone
        if isinstance(segment, Cut):
            return partial(Kernel._run_cut, itself, segment)
        whole = self._code[segment.name]
        if self.plan.work * self.envs < 2 * _WORK_FOR_A_THREAD:
            return whole
        stages = [(stage, self._code[f"stage{stage}"]) for stage in segment.stages]
        return partial(Kernel._run_on_threads, itself, whole, stages)

    def _run_on_threads(self, whole: Any, stages: list[tuple[int, Any]], *tables: Any) -> int:
        envs, blocks = self._fixed[:2]
        # The last block overlaps the one before it, so each thread gets at least two.
        threads = min(torch.get_num_threads(), self.plan.work * envs // _WORK_FOR_A_THREAD, blocks // 2)
        if threads < 2:
            return whole(*tables)
        failed = 0
        for stage, function in stages:
            count = threads if stage % 2 else 1
            jobs: list[Callable[[], int]] = []
            for thread in range(count):
                first, stop = blocks * thread // count, blocks * (thread + 1) // count
                numbers = map(ctypes.c_int64, (self._scratch_for(thread), envs, blocks, first, stop))
                jobs.append(partial(function, *tables, *numbers))
            failed |= native.side_by_side(jobs)
        return failed

    def _run_cut(self, cut: Cut, *tables: Any) -> None:
        envs = self._fixed[0]

        def argument(x: Any) -> Any:
            if isinstance(x, Envs):
                return x.times * envs
            tensor = self._tensors[x.memory.slot]
            tensor = tensor[:envs] if x.per_env and envs < self.envs else tensor
            return tensor.movedim(0, x.env_axis).contiguous() if x.env_axis else tensor

        args, kwargs = mapped(argument, (Value, Envs), [cut.call.args, cut.call.kwargs])
        try:
            with torch.autocast("cpu", enabled=False), torch.no_grad():
                results = found(Tensor, [cut.call.operator(*args, **kwargs)])
        except Exception as error:  # torch then raises it from the function, unless an earlier stage failed
            raise Declined from error
        for value, tensor in zip(cut.results, results, strict=True):
            if value.env_axis:
                tensor = tensor.movedim(value.env_axis, 0)
            size = envs * value.size if value.per_env else value.size
            is_too_large = value.per_env and tensor.numel() > size
            if tensor.dtype != value.dtype or tensor.numel() < size or is_too_large:
                raise Declined
            self._bind(value.memory.slot, tensor)

    def _require_like_torch(self, function: Any, state: Tree, shared: Tree, given: Tree) -> None:
        """Compilers have faults, and a user's code can depend on the batch's size in ways no trace shows."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            after, *results = function(state, shared, *given)
        place = self.states.before_a_step(state)
        arrays = self.run(shared, given, place.table).arrays
        pairs = [*zip(place.following.arrays, leaves(after), strict=True)]
        described = zip(leaves(self.plan.results), leaves(tuple(results)), strict=True)
        pairs += [(arrays[leaf.slot], expected) for leaf, expected in described if leaf.use != "kept"]
        if not all(_is_close(own, expected.numpy(force=True)) for own, expected in pairs):
            raise Unavailable("the kernel of this market gives other numbers than torch does")


def _run_steps(steps: list[Any], *tables: Any) -> bool:
    return any(step(*tables) for step in steps)


def _is_close(own: np.ndarray, expected: np.ndarray) -> bool:
    """A few entries may differ, since rounding can tip a comparison in one env of a large batch."""
    if own.shape != expected.shape or not own.size:
        return own.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0.1)
    with np.errstate(all="ignore"):
        return np.isclose(own, expected, rtol=0, atol=1e-2 * scale, equal_nan=True).mean() >= 0.95
