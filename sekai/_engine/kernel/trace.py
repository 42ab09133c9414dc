"""A function as a list of torch's operators, in which each size is fixed or a multiple of the number of envs.

The function is run twice, on two numbers of envs. What differs between the runs depends on that number.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sekai._engine.kernel.ir import TYPES
from sekai._tensors import internals, scan
from sekai._tensors.internals import Unavailable
from sekai._tensors.trees import Tree, leaves, tree_map, with_leaves

LOOP_BEGINS, LOOP_ENDS = "loop_begins", "loop_ends"  # the body of a `scan` stands once, between these
_READS = (Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__)
# These are pure, but inside them torch checks a value or works in place. Each is recorded as one call.
_WHOLE = (
    *(torch.nn.functional.one_hot, torch.isclose, Tensor.isclose, torch.quantile, Tensor.quantile),
    *(torch.linalg.solve, torch.linalg.inv, torch.linalg.cholesky),
)
_BRANCHES = "a part that is declared pure depends on the number of envs"


@dataclass(frozen=True)
class Envs:
    """A size that is `times` the number of envs."""

    times: int = 1


@dataclass(eq=False, repr=False)
class Variable:
    """A tensor of the trace. `example` is its value in the first run, which a constant always has."""

    example: Tensor
    shape: tuple[int | Envs, ...]
    is_constant: bool = False
    source: "Call | None" = None

    def __post_init__(self) -> None:
        counted = [size for size in self.shape if isinstance(size, Envs)]
        # Whether a kernel can read and write it. Any other can only pass from one cut to the next.
        self.fits = self.example.dtype in TYPES and counted in ([], [Envs()])
        self.env_axis = self.shape.index(Envs()) if self.fits and counted else None


class Call(NamedTuple):
    """One use of an operator. The arguments hold a `Variable` in place of each tensor."""

    operator: Any
    args: Any
    kwargs: dict[str, Any]
    results: Any

    @property
    def name(self) -> str:
        """Such as "add". One that is not among torch's own keeps its prefix."""
        return _name_of(self.operator)


@functools.cache
def _name_of(operator: Any) -> str:
    return str(getattr(operator, "overloadpacket", operator)).removeprefix("aten.")


class Graph(NamedTuple):
    """`inputs` and `results` are trees of variables."""

    inputs: Tree
    calls: list[Call]
    results: Tree


def found(kind: type, arguments: Any) -> list[Any]:
    """The objects of `kind` in nested lists, tuples and dicts."""
    objects = []
    for item in arguments.values() if isinstance(arguments, dict) else arguments:
        if isinstance(item, kind):
            objects.append(item)
        elif isinstance(item, (list, tuple, dict)):
            objects += found(kind, item)
    return objects


def traced(function: Callable[..., Tree], inputs_for: Callable[[int], Tree], sizes: tuple[int, ...]) -> Graph:
    """The graph of `function(*inputs_for(size))`, for two `sizes`, or for just one env with (1,)."""
    internals.require_tracing()
    # In inference mode or under autocast torch would show other operators.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        runs = [_Recorder().run(function, inputs_for(size)) for size in sizes]
    if [call.operator for call in runs[0].calls] != [call.operator for call in runs[-1].calls]:
        raise Unavailable(_BRANCHES)
    return _Merger(sizes[0], sizes[-1]).graph(runs[0], runs[-1])


class _Recorder(internals.DispatchMode):
    """Lists the operators of one run, with tensors in the place of variables."""

    def run(self, function: Callable[..., Tree], inputs: Tree) -> Graph:
        self.calls: list[Call] = []
        self.varying = {id(leaf) for leaf in leaves(inputs)}  # the tensors that depend on an input
        self.is_paused = False
        with _WatchesFunctions(self), scan.recorded_by(self.scan), self:
            return Graph(inputs, self.calls, function(*inputs))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kwargs = func(*args, **kwargs or {}), kwargs or {}
        if self.is_paused:
            return result
        call, given = Call(func, args, kwargs, found(Tensor, [result])), found(Tensor, (args, kwargs))
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unavailable(f"a part that is declared pure draws its own random numbers ({call.name})")
        if internals.writes_to_arguments(func):
            raise Unavailable(f"a part that is declared pure writes to a tensor ({call.name})")
        varies = any(id(tensor) in self.varying for tensor in given)
        masks = [x for x in given[1:] if x.dtype == torch.bool] if call.name == "index" else given
        is_sized_by_values = torch.Tag.dynamic_output_shape in func.tags and any(
            id(x) in self.varying for x in masks
        )
        if varies and (is_sized_by_values or not call.results):
            raise Unavailable(f"a part that is declared pure reads a tensor's value ({call.name})")
        if call.results:
            self._note(call, varies)
        return result

    def scan(self, step: scan.Step, carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
        """Records one turn. Its results are only of the right shapes, which is all that a trace needs."""
        length = leaves(inputs)[0].shape[1]
        inside = self._mark(LOOP_BEGINS, carry, inputs, lambda rows: rows[:, 0])
        return self._mark(LOOP_ENDS, *step(*inside), lambda row: torch.stack([row] * length, 1))

    def whole(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Records a function of torch as one call, without the operators that it is made of."""
        self.is_paused = True
        result = function(*args, **kwargs)
        self.is_paused = False
        varies = any(id(tensor) in self.varying for tensor in found(Tensor, (args, kwargs)))
        self._note(Call(function, args, kwargs, [result]), varies)
        return result

    def _mark(self, name: str, carry: Tree, rows: Tree, reshape: Callable[[Tensor], Tensor]) -> Any:
        self.is_paused = True
        results = tree_map(torch.clone, carry), tree_map(reshape, rows)
        self.is_paused = False
        self._note(Call(name, (leaves(carry), leaves(rows)), {}, leaves(results)), True)
        return results

    def _note(self, call: Call, varies: bool) -> None:
        self.calls.append(call)  # which keeps its tensors alive, so that no id is used twice
        self.varying.update(map(id, call.results if varies else ()))


class _WatchesFunctions(TorchFunctionMode):
    """Sees `_WHOLE`, and `_READS`, which pass no operator: a trace would take their results for constants."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WHOLE:
            return self.recorder.whole(func, args, kwargs or {})
        if func in _READS and id(args[0]) in self.recorder.varying:
            raise Unavailable(f"a part that is declared pure reads a tensor's value ({func.__name__})")
        return func(*args, **kwargs or {})


class _Merger:
    """Makes one graph of two runs, without calls that repeat an earlier one or have constant results."""

    def __init__(self, *sizes: int) -> None:
        self.sizes = sizes
        self.variables: dict[int, Variable] = {}  # by the id of a tensor of the first run

    def graph(self, first: Graph, second: Graph) -> Graph:
        inputs = with_leaves(first.inputs, map(self._new, leaves(first.inputs), leaves(second.inputs)))
        calls: dict[Any, Call] = {}
        for place, (one, other) in enumerate(zip(first.calls, second.calls, strict=True)):
            args, kwargs = self._merged(one[1:3], other[1:3])
            key = (place if isinstance(one.operator, str) else one.operator, repr((args, kwargs)))
            if key not in calls:
                results = [*map(self._new, one.results, other.results)]
                calls[key] = call = Call(one.operator, args, kwargs, results)
                given = found(Variable, (args, kwargs))
                is_constant = all(x.is_constant for x in given) and not isinstance(call.operator, str)
                for result in results:
                    result.source = call
                    result.is_constant = is_constant and not found(Envs, (args, kwargs, result.shape))
            self.variables.update(zip(map(id, one.results), calls[key].results, strict=True))
        needed = [call for call in calls.values() if not all(x.is_constant for x in call.results)]
        return Graph(inputs, needed, tree_map(self._merged, first.results, second.results))

    def _new(self, first: Tensor, second: Tensor) -> Variable:
        self.variables[id(first)] = Variable(first, tuple(self._merged([*first.shape], [*second.shape])))
        return self.variables[id(first)]

    def _merged(self, first: Any, second: Any) -> Any:
        if isinstance(first, Tensor):
            if id(first) not in self.variables:  # the function holds it, or made it from numbers
                if not (first is second or (first.shape == second.shape and _bytes(first) == _bytes(second))):
                    raise Unavailable(_BRANCHES)
                self._new(first, first).is_constant = True
            return self.variables[id(first)]
        if isinstance(first, dict):
            return {name: self._merged(first[name], second[name]) for name in first}
        if isinstance(first, (list, tuple)) and len(first) == len(second):
            return [*map(self._merged, first, second)]
        if first is second or repr(first) == repr(second):
            return first
        if type(first) is int and divmod(first, self.sizes[0]) == (second / self.sizes[1], 0):
            return Envs(first // self.sizes[0])
        raise Unavailable(_BRANCHES)


def _bytes(tensor: Tensor) -> list[int]:
    return tensor.detach().flatten().contiguous().view(torch.uint8).tolist()
