"""The memory that a kernel writes: its results, which are the caller's, and the state between two steps."""

import collections
import ctypes
import math
import operator
from dataclasses import dataclass
from sys import getrefcount
from typing import Any

import numpy as np
import torch

from sekai._engine.kernel.stages import Leaf
from sekai._tensors.trees import Tree, leaves, with_leaves

Table = ctypes.Array[ctypes.c_int64]
_LARGE = 2**22  # bytes; from here on NumPy asks the system for huge pages, and torch does not
_SLIDES = 128  # steps after which windows have slid to the end of their memory. It must be even
_MOST_WAITING, _WAITING_BYTES = 256, 2**26  # of the results that are kept until their holder lets go


class Declined(Exception):
    """This call is left to torch: an argument is not as it was traced, or an index or a divisor is bad."""


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[np.ndarray, int]:
    """(a new array, its address). It begins on a cache line, and a view of it refers to the array itself."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        raw = torch.from_numpy(np.empty(size + 64, np.uint8))
        tensor = raw[-raw.data_ptr() % 64 :][:size].view(dtype).view(shape)
    return tensor.numpy(), tensor.data_ptr()


def table_of(addresses: list[int]) -> Table:
    """The addresses as machine code takes them."""
    return (ctypes.c_int64 * len(addresses))(*addresses)


class InCOrder:
    """Copies tensors of one shape into C order, each time into the same memory, as new memory is slow."""

    def __init__(self) -> None:
        self._array: np.ndarray | None = None

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._array is None:
            self._array = allocate(tensor.shape, tensor.dtype)[0]
        return torch.from_numpy(self._array).copy_(tensor.detach())


class Results:
    """An array for each result. The `lent` ones are handed out, as views or tensors that refer to them.

    New memory is slow to write for the first time, so an array is used again once nothing refers to it.
    """

    def __init__(self, memory: list[tuple[np.ndarray, int]], lent: list[int]) -> None:
        self.arrays, self.table = [array for array, _ in memory], table_of([address for _, address in memory])
        self._places = sorted(lent, key=lambda place: -self.arrays[place].nbytes)
        self.lent = [self.arrays[place] for place in self._places]
        self._references_when_free = _OWN_REFERENCES * len(lent)

    def is_free(self) -> bool:
        """Whether nothing refers to any of the lent arrays."""
        return sum(map(getrefcount, self.lent)) == self._references_when_free

    def is_mostly_free(self) -> bool:
        """Whether nothing refers to the largest of them."""
        return sum(map(getrefcount, self.lent[:1])) <= _OWN_REFERENCES + 1  # the slice has one more

    def renewed(self, wholly: bool = False) -> "Results":
        """These arrays, with a new one in the place of each that is still in use, or of every lent one."""
        if not wholly and self.is_free():
            return self
        counts = [*map(getrefcount, self.lent)]
        memory = list(zip(self.arrays, self.table, strict=True))
        for place, count in zip(self._places, counts, strict=True):
            if wholly or count != _OWN_REFERENCES:
                old = torch.from_numpy(self.arrays[place])
                memory[place] = allocate(old.shape, old.dtype)
        return Results(memory, self._places)


class Spares:
    """Other `Results` like `first`, for when those at hand are still in use.

    A loop holds one step's results while it takes the next, so two sets take turns. Some hold those of a
    whole rollout and then let go of them all, so sets that stay in use wait in a queue.
    """

    def __init__(self, first: Results) -> None:
        size = sum(array.nbytes for array in first.lent)
        self._other = first.renewed(wholly=True)
        self._waiting = collections.deque[Results](maxlen=min(_MOST_WAITING, _WAITING_BYTES // (size + 1)))

    def exchanged(self, used: Results) -> Results:
        """Free results in return for `used`."""
        other, self._other = self._other, used
        if other.is_free():
            return other
        if other.is_mostly_free():
            return other.renewed()
        oldest_is_free = self._waiting and self._waiting[0].is_mostly_free()
        free = self._waiting.popleft().renewed() if oldest_is_free else other.renewed(wholly=True)
        self._waiting.append(other)
        return free


_OWN_REFERENCES = sum(map(getrefcount, [object()])) + 1  # as counted from a list, and one from a second list


@dataclass(eq=False)
class Place:
    """One state in memory: as a tree of `tensors`, and as flat `arrays` of the same memory."""

    tensors: tuple[Tree, ...]
    arrays: list[np.ndarray]
    addresses: Table
    area: "_Area"
    turn: int
    following: Any = None  # the place of the next state, once it is known
    table: Any = None  # the table "state" for the step to there


class StateMemory:
    """Keeps a state from step to step, so that a call makes no tensors and looks up no addresses.

    A step never writes to the state that it reads, so one that fails has changed nothing. It overwrites the
    state before that.
    """

    def __init__(self, described: tuple[Tree, ...], envs: int) -> None:
        self._described, self._envs = described, envs
        self._areas: list[_Area] = []
        self.places: dict[int, Place] = {}  # by the id of the first of its `tensors`

    def __del__(self) -> None:
        # Places refer to each other and to their area, and such cycles would keep the memory for long.
        for area in self._areas:
            while area.places:
                area.places.popitem()[1].following = None

    def find(self, tensors: tuple[Tree, ...]) -> Place | None:
        """The place that holds just these tensors."""
        place = self.places.get(id(tensors and tensors[0]))
        if place is None or not tensors or all(map(operator.is_, tensors, place.tensors)):
            return place
        own, given = leaves(place.tensors), leaves(tensors)
        return place if len(own) == len(given) and all(map(operator.is_, own, given)) else None

    def before_a_step(self, tensors: tuple[Tree, ...]) -> Place:
        """A place that holds this state and has a `following` one. If need be, the state is copied there."""
        place = self.find(tensors)
        if place is None or place.turn == _SLIDES:
            place = self._copied([leaf.numpy(force=True) for leaf in leaves(tensors)])
        if place.following is None:
            following = self._place(place.area, place.turn + 1 if place.area.slides else 1 - place.turn)
            pairs = zip(place.addresses, following.addresses, strict=True)
            place.table = table_of([address for pair in pairs for address in pair])
            place.following = following
        return place

    def _copied(self, arrays: list[np.ndarray]) -> Place:
        free = [area for area in self._areas if not area.holds_any(arrays)]
        if not free:
            free = [_Area(leaves(self._described), self._envs)]
            self._areas += free
        place = self._place(free[0], 0)
        if [(x.shape, x.dtype) for x in arrays] != [(x.shape, x.dtype) for x in place.arrays]:
            raise Declined
        for target, source in zip(place.arrays, arrays, strict=True):
            target[...] = source
        return place

    def _place(self, area: "_Area", turn: int) -> Place:
        if turn not in area.places:
            arrays, addresses = area.at(turn)
            with torch.inference_mode(False):
                tensors = with_leaves(self._described, map(torch.from_numpy, arrays))
            area.places[turn] = Place(tensors, arrays, table_of(addresses), area, turn)
            self.places[id(tensors and tensors[0])] = area.places[turn]
        return area.places[turn]


class _Area:
    """Memory for a run of states: one array for a kept leaf, and two in turn for one that is replaced.

    The windows of all envs lie in one line, with a spare row after each. A step writes the new row there,
    and the line then begins one row later, so that the oldest rows become the spare ones.
    """

    def __init__(self, described: list[Leaf], envs: int) -> None:
        self._leaves = [(leaf.use, leaf.sized(envs)) for leaf in described]
        self.slides = any(leaf.use == "slid" for leaf in described)
        self.places: dict[int, Place] = {}
        self._memory = []
        for leaf, (use, shape) in zip(described, self._leaves, strict=True):
            shape = (envs * (shape[1] + 1) + _SLIDES, *shape[2:]) if use == "slid" else shape
            self._memory.append([allocate(shape, leaf.dtype) for _ in range(2 if use == "replaced" else 1)])

    def at(self, turn: int) -> tuple[list[np.ndarray], list[int]]:
        """The arrays of the state after `turn` steps, and their addresses."""
        arrays, addresses = [], []
        for (use, shape), copies in zip(self._leaves, self._memory, strict=True):
            array, address = copies[turn % len(copies)]
            if use == "slid":
                address += turn * array.itemsize * math.prod(shape[2:])
                line = array[turn : turn + shape[0] * (shape[1] + 1)]
                array = line.reshape(shape[0], shape[1] + 1, *shape[2:])[:, :-1]
            arrays.append(array)
            addresses.append(address)
        return arrays, addresses

    def holds_any(self, arrays: list[np.ndarray]) -> bool:
        """Whether one of these leaves of a state lies here."""
        pairs = zip(arrays, self._memory, strict=False)
        return any(np.may_share_memory(array, own) for array, copies in pairs for own, _ in copies)
