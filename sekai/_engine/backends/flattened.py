"""A function of trees as one from a flat list of tensors to another, which is what torch can export."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sekai._engine.backends.eager import Program, arranged, without_gradients
from sekai._tensors import windows
from sekai._tensors.export import Input
from sekai._tensors.graph_inputs import Constants
from sekai._tensors.trees import Tree, leaves, tree_map, with_leaves


class Flattened:
    """Each input and output of built code costs time on every call, so it has as few as will do.

    Its inputs are the constants, the leaves that the function reads, and for each sliding window the two
    views that a `SlidingBuffer` adds. Its outputs are the leaves of the result that are no input.

    Attributes:
        example, result: the trees of one eager call.
        given, forms: the leaves of `example`, and what each must be like.
        read: the places in `given` of the leaves that the function reads.
        windows: by its place in `given`, each window that the state keeps sliding, and what it slid to.
        computed: by its place among the leaves of `result`, each output.
    """

    def __init__(self, function: Program, constants: Constants, example: Tree, num_envs: int) -> None:
        self.function, self.constants, self.num_envs = function, constants, num_envs
        self.example = tree_map(torch.clone, arranged(example))  # no tensor is in it twice
        self.given, self.forms = leaves(self.example), self._forms()
        # The eager call also raises a user's errors as they are.
        with _Reads() as reads, windows.sliding_with(reads.slide), torch.autocast("cpu", enabled=False):
            self.result = without_gradients(function, *constants.unpacked(constants.packed), *self.example)

        slid = {place: reads.slid[id(x)] for place, x in enumerate(self.given) if id(x) in reads.slid}
        in_state = {id(leaf) for leaf in leaves(self.result[0])}
        self.windows = {place: window for place, window in slid.items() if id(window) in in_state}
        self.read = [
            place
            for place, leaf in enumerate(self.given)
            if id(leaf) in reads.ids or (place in slid and place not in self.windows)
        ]
        known = {id(leaf) for leaf in (*self.given, *self.windows.values())}
        self.computed = {i: leaf for i, leaf in enumerate(leaves(self.result)) if id(leaf) not in known}

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        rest = iter(inputs)
        packed = [next(rest) for _ in self.constants.packed]
        # A leaf that is no input has no values, so that reading it after all cannot go unnoticed.
        given = [
            next(rest)
            if place in self.read
            else torch.empty(1, *leaf.shape[1:], dtype=leaf.dtype, device="meta")
            for place, leaf in enumerate(self.given)
        ]
        views = {id(given[place]): (next(rest), next(rest)) for place in self.windows}

        def in_buffer(window: Tensor, row: Tensor) -> Tensor:
            if id(window) not in views:
                return windows.slid_copy(window, row)
            place_of_row, next_window = views.pop(id(window))
            place_of_row.copy_(row)
            return windows.with_last_row(next_window, row)

        with windows.sliding_with(in_buffer):
            results = self.function(*self.constants.unpacked(packed), *with_leaves(self.example, given))
        return [leaf for place, leaf in enumerate(leaves(results)) if place in self.computed]

    def inputs(self) -> list[Input]:
        """What the built function must be given."""
        inputs = [*map(_whole, self.constants.flat)]
        inputs += [Input(table.dtype, tuple(table.shape[1:]), "table") for table in self.constants.tables]
        inputs += [self.forms[place] for place in self.read]
        for window in self.windows.values():
            inputs += [self._with_rows(view, env_innermost=True) for view in (window[:, 0], window)]
        return inputs

    def description(self) -> str | None:
        """Text that is equal for equal graphs. None if a part is a user's, which only a trace can tell."""
        if self.constants.structure is None:
            return None
        name = f"{self.function.__module__}.{self.function.__qualname__}"
        return f"{name} {self.constants.structure} {self.read} {[*self.windows]} {[*self.computed]}"

    def _forms(self) -> list[Input]:
        describers = partial(self._with_rows, env_innermost=True), self._with_rows, _whole
        # Each form goes into a list, as a tuple would be taken for a tree.
        listed = arranged(self.example, *(lambda leaf, how=how: [how(leaf)] for how in describers))
        return [form for (form,) in leaves(listed)]

    def _with_rows(self, leaf: Tensor, env_innermost: bool = False) -> Input:
        rows = "envs" if len(leaf) == self.num_envs else "some"
        return Input(leaf.dtype, tuple(leaf.shape[1:]), rows, env_innermost and leaf.ndim > 1)


def _whole(leaf: Tensor) -> Input:
    return Input(leaf.dtype, tuple(leaf.shape), None)


class _Reads(TorchFunctionMode):
    """Notes the `ids` of the tensors that torch is asked anything about, but for windows that it slides."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()
        self.slid: dict[int, Tensor] = {}  # by the id of the window before

    def slide(self, window: Tensor, row: Tensor) -> Tensor:
        was_read = id(window) in self.ids or id(window) in self.slid
        slid = windows.slid_copy(window, row)
        if not was_read:
            self.ids.discard(id(window))
        self.slid.setdefault(id(window), slid)
        return slid

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note((args, kwargs))
        return func(*args, **kwargs or {})

    def _note(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.ids.add(id(value))
        elif isinstance(value, list | tuple | Mapping):
            for item in value.values() if isinstance(value, Mapping) else value:
                self._note(item)
