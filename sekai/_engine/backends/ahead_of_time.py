"""Functions that are exported and built once, for every batch size and every value of the varying numbers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sekai._engine.backends.eager import BuiltOnFirstCall, Program, fall_back
from sekai._engine.backends.flattened import Flattened
from sekai._engine.backends.replay import Replay
from sekai._tensors import internals
from sekai._tensors.builds import built
from sekai._tensors.export import Flat, Input
from sekai._tensors.graph_inputs import Constants
from sekai._tensors.internals import Unavailable
from sekai._tensors.layout import laid_out
from sekai._tensors.source import Source
from sekai._tensors.trees import Tree, leaves
from sekai._tensors.windows import SlidingBuffer

_MANY_NUMBERS = 2**19  # in a call's results; below that, a second thread costs more than it gains


class AheadOfTime(Replay):
    """For a function whose first result is a state. If it cannot be built, it is replayed."""

    checks_actions = True

    def __init__(self, world: Any, differentiable: bool) -> None:
        super().__init__(world, differentiable)
        self._vectorised = not world.dynamics._mostly_looks_up

    def prepare(self, function: Program, *parts: Any) -> Program:
        return BuiltOnFirstCall(partial(self._build, function, parts), super().prepare(function, *parts))

    def _build(self, function: Program, parts: Any, *example: Tree) -> Program:
        flat = Flattened(function, Constants(parts), example, self.num_envs)
        if flat.description() is None:
            if self.num_envs == 1:  # a graph cannot tell whether a user's code treats one row differently
                return super().prepare(function, *parts)
            _require_unchanged(example, flat.example)
        # Code that can use threads pays for that on every call, so a process that has one gets code without.
        threaded = torch.get_num_threads() > 1
        run = built(flat, flat.inputs(), flat.description(), internals.Style(threaded, self._vectorised))
        if threaded and sum(leaf.numel() for leaf in flat.computed.values()) < _MANY_NUMBERS:
            run = internals.on_one_thread(run)
        return _on_trees(flat, run, partial(_after_an_error, super().prepare(function, *parts)))


def _after_an_error(slower: Program, error: RuntimeError, trees: Tree) -> Tree:
    """Built code keeps nothing of an operator's error, so the call is repeated in a way that raises it."""
    result = slower(*trees)
    fall_back(Unavailable(f"a built market has failed ({internals.first_line(error)})"))
    return result


def _require_unchanged(given: Tree, after_a_call: Tree) -> None:
    for before, after in zip(leaves(given), leaves(after_a_call), strict=True):
        if not torch.allclose(before, after, rtol=0, atol=0, equal_nan=True):
            raise Unavailable("a part that says pure = True writes into its arguments")


def _on_trees(flat: Flattened, run: Flat, repeat: Program) -> Program:
    """`run` as a function of trees. It is generated, as walking them would take longer than a small step."""
    source = Source(run=run, repeat=repeat, laid_out=laid_out, checked=_checked)
    paths = [path for path, _ in source.leaves(flat.example, "trees")]
    names = {id(leaf): path for leaf, path in zip(flat.given, paths, strict=True)}
    if flat.description() is None:  # built code checks nothing, and a user's state might change its form
        paths = [f"checked({x}, {source.constant(form)})" for x, form in zip(paths, flat.forms, strict=True)]

    views = []
    for place, slid in flat.windows.items():
        advance = source.constant(SlidingBuffer(slid).advance)
        source.lines.append(f"window{place}, row{place}, next{place} = {advance}({paths[place]})")
        names[id(slid)] = f"next{place}"
        views += [f"row{place}", f"next{place}"]

    def argument(place: int) -> str:
        form = flat.forms[place]
        if place in flat.windows:
            return f"window{place}"
        if form.env_innermost and max(form.shape) > 1:
            return f"laid_out({paths[place]})"
        return f"{paths[place]}.contiguous()"

    arguments = [*map(source.constant, flat.constants.packed), *map(argument, flat.read), *views]
    source.lines.append(f"inputs = [{', '.join(arguments)}]")
    inputs = source.function("*trees", "inputs")(*flat.example)
    outputs = run(list(inputs))
    _require_eager_state(flat, outputs)
    repeated = _repeated_outputs(inputs, outputs)
    source.lines += ["try: out = run(inputs)", "except RuntimeError as error: return repeat(error, trees)"]
    for place, leaf in enumerate(flat.computed.values()):
        names[id(leaf)] = f"out[{place}].clone()" if place in repeated else f"out[{place}]"
    return source.function("*trees", source.tree(flat.result, lambda leaf: names[id(leaf)]))


def _require_eager_state(flat: Flattened, outputs: list[Tensor]) -> None:
    """Compilers have faults, so a build must first reach the market's state that eager torch did.

    A few entries may differ, since rounding can tip a comparison in one env of a large batch.
    """
    in_market = {id(leaf) for leaf in leaves(flat.result[0].market)}
    for expected, found in zip(flat.computed.values(), outputs, strict=True):
        if id(expected) in in_market and expected.numel():
            agrees = torch.isclose(found.double(), expected.double(), rtol=1e-2, atol=1e-4, equal_nan=True)
            if agrees.double().mean() < 0.99:
                raise Unavailable("torch built code for this market that gives other numbers than it should")


def _repeated_outputs(inputs: list[Tensor], outputs: list[Tensor]) -> set[int]:
    """The outputs whose memory is an input's or an earlier output's, as the compiler merges equal tensors."""
    seen, repeated = {tensor.untyped_storage().data_ptr() for tensor in inputs}, set()
    for place, output in enumerate(outputs):
        if output.untyped_storage().data_ptr() in seen:
            repeated.add(place)
        seen.add(output.untyped_storage().data_ptr())
    return repeated


def _checked(tensor: Tensor, form: Input) -> Tensor:
    if tensor.dtype != form.dtype or tensor.shape[form.rows is not None :] != form.shape:
        raise ValueError(
            f"a pure part must keep the dtype and shape of its state, but {form.dtype} {form.shape} for each "
            f"env has become {tensor.dtype} {tuple(tensor.shape[1:])}"
        )
    return tensor
