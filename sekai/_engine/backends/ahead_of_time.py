"""Functions that are exported and built once, for every batch size and every value of the varying numbers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sekai._engine.backends.eager import BuiltOnFirstCall, Program, arranged, without_gradients
from sekai._engine.backends.replay import Replay
from sekai._tensors import internals, windows
from sekai._tensors.builds import built
from sekai._tensors.export import Input
from sekai._tensors.graph_inputs import Constants
from sekai._tensors.layout import laid_out
from sekai._tensors.source import Source
from sekai._tensors.trees import Tree, leaves, tree_map, with_leaves

_MANY_NUMBERS = 2**19  # in a call's results; below that, a second thread costs more than it gains


class AheadOfTime(Replay):
    """For a function whose first result is a state. If it cannot be built, it is replayed."""

    checks_actions = True

    def prepare(self, function: Program, *parts: Any) -> Program:
        return BuiltOnFirstCall(partial(self._build, function, parts), super().prepare(function, *parts))

    def _build(self, function: Program, parts: Any, *example: Tree) -> Program:
        return _Flattened(function, Constants(parts), example, self.num_envs).caller()


class _Flattened:
    """A function of trees, as one from a flat list of tensors to another, which is what can be built.

    Its inputs are the constants, the leaves of the trees, and for each sliding window the two views that
    a `SlidingBuffer` adds. Its outputs are the leaves of the result that are no input.
    """

    def __init__(self, function: Program, constants: Constants, example: Tree, num_envs: int) -> None:
        self.function, self.constants, self.num_envs = function, constants, num_envs
        self.example = tree_map(torch.clone, arranged(example))  # no tensor is in it twice
        self.given = leaves(self.example)
        # One eager call shows the structure of the result, and raises a user's errors as they are.
        slides: dict[int, Tensor] = {}  # by the id of a window

        def noted(window: Tensor, row: Tensor) -> Tensor:
            slid = windows.slid_copy(window, row)
            slides.setdefault(id(window), slid)
            return slid

        with windows.sliding_with(noted), torch.autocast("cpu", enabled=False):
            self.result = without_gradients(function, *constants.unpacked(constants.packed), *self.example)
        in_state = {id(leaf) for leaf in leaves(self.result[0])}
        # By its place in `given`, each window that the state keeps sliding, and what it has slid to.
        self.windows = {
            place: slides[id(leaf)]
            for place, leaf in enumerate(self.given)
            if id(leaf) in slides and id(slides[id(leaf)]) in in_state
        }
        known = {id(leaf) for leaf in (*self.given, *self.windows.values())}
        self.computed = {i: leaf for i, leaf in enumerate(leaves(self.result)) if id(leaf) not in known}

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        rest = iter(inputs)
        packed, given = ([next(rest) for _ in group] for group in (self.constants.packed, self.given))
        views = {id(given[place]): (next(rest), next(rest)) for place in self.windows}

        def in_buffer(window: Tensor, row: Tensor) -> Tensor:
            if id(window) not in views:
                return windows.slid_copy(window, row)
            place_of_row, next_window = views.pop(id(window))
            place_of_row.copy_(row)
            return windows.with_last_row(next_window, row)

        with windows.sliding_with(in_buffer):
            results = leaves(
                self.function(*self.constants.unpacked(packed), *with_leaves(self.example, given))
            )
        return [results[place] for place in self.computed]

    def inputs(self) -> list[Input]:
        """What the built function must be given."""

        def with_rows(leaf: Tensor, env_innermost: bool = False) -> Input:
            rows = "envs" if len(leaf) == self.num_envs else "some"
            return Input(leaf.dtype, tuple(leaf.shape[1:]), rows, env_innermost and leaf.ndim > 1)

        def whole(leaf: Tensor) -> Input:
            return Input(leaf.dtype, tuple(leaf.shape), None)

        inner = partial(with_rows, env_innermost=True)
        described = arranged(
            self.example, *(lambda x, form=form: [form(x)] for form in (inner, with_rows, whole))
        )
        inputs = [*map(whole, self.constants.flat)]
        inputs += [Input(table.dtype, tuple(table.shape[1:]), "table") for table in self.constants.tables]
        inputs += [one for (one,) in leaves(described)]  # each is in a list, as a tuple would be a tree
        for window in self.windows.values():
            inputs += [inner(window[:, 0]), inner(window)]
        return inputs

    def caller(self) -> Program:
        """The built function as one of trees. It is generated, as walking them would take longer than it."""
        inputs, described = self.inputs(), self.constants.structure
        name = f"{self.function.__module__}.{self.function.__qualname__}"
        run = built(self, inputs, described and f"{name} {described} {[*self.computed]} {[*self.windows]}")
        if sum(leaf.numel() for leaf in self.computed.values()) < _MANY_NUMBERS:
            run = internals.on_one_thread(run)

        source = Source(run=run, laid_out=laid_out, checked=_checked)
        paths = [path for path, _ in source.leaves(self.example, "trees")]
        names = {id(leaf): path for leaf, path in zip(self.given, paths, strict=True)}
        if described is None:  # built code checks nothing, and a user's state might change its form
            paths = [
                f"checked({path}, {source.constant(one)})"
                for path, one in zip(paths, inputs[len(self.constants.packed) :], strict=False)
            ]
        forms = inputs[len(self.constants.packed) :]
        arguments = [
            f"laid_out({path})" if form.env_innermost else f"{path}.contiguous()"
            for path, form in zip(paths, forms, strict=False)
        ]
        for place, slid in self.windows.items():
            advance = source.constant(windows.SlidingBuffer(slid).advance)
            source.lines.append(f"window{place}, row{place}, next{place} = {advance}({paths[place]})")
            arguments[place], names[id(slid)] = f"window{place}", f"next{place}"
            arguments += [f"row{place}", f"next{place}"]
        source.lines.append(
            f"inputs = [{', '.join([*map(source.constant, self.constants.packed), *arguments])}]"
        )
        repeated = _repeated_outputs(run, source.function("*trees", "inputs")(*self.example))
        source.lines.append("out = run(inputs)")
        for place, leaf in enumerate(self.computed.values()):
            names[id(leaf)] = f"out[{place}]" + ".clone()" * (place in repeated)
        return source.function("*trees", source.tree(self.result, lambda leaf: names[id(leaf)]))


def _repeated_outputs(run: Program, inputs: list[Tensor]) -> set[int]:
    """The outputs whose memory is an input's or an earlier output's, as the compiler merges equal tensors."""
    seen, repeated = {tensor.untyped_storage().data_ptr() for tensor in inputs}, set()
    for place, output in enumerate(run(list(inputs))):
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
