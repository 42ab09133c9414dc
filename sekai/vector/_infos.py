"""The infos of a batch: a list of dicts to the reader, arrays underneath."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sekai.vector._batches import entry_of

Info = dict[str, Any]


class Autoreset(NamedTuple):
    """The sub-envs that finished and restarted in one step."""

    done: np.ndarray  # bool (n,)
    indices: np.ndarray  # where `done` is set, ascending
    final_observations: Any  # of all n sub-envs, before the restart
    reset_infos: "LazyInfos"  # one entry for each of `indices`


class LazyInfos(Sequence[Info]):
    """A list of `n` dicts, each built from `columns` when it is first read and kept, so that edits last.

    `columns` maps a key to an array of `n` entries, or to a dict of such arrays. It may also be a function
    that returns them, which is called when they are first needed. Those set in `blank` are empty.
    """

    def __init__(
        self,
        n: int,
        columns: Info | Callable[[], Info],
        *,
        restart: Autoreset | None = None,
        blank: np.ndarray | None = None,
    ) -> None:
        self._n, self._source, self._restart, self._blank = n, columns, restart, blank
        self._read: dict[int, Info] = {}

    @property
    def _columns(self) -> Info:
        if callable(self._source):
            self._source = self._source()
        return self._source

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": self._columns}

    @classmethod
    def from_dicts(cls, infos: Sequence[Info]) -> "LazyInfos":
        """Infos whose dicts are already built."""
        lazy = cls(len(infos), {})
        lazy._read = dict(enumerate(infos))
        return lazy

    def __len__(self) -> int:
        return self._n

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self._info(i) for i in range(self._n)[index]]
        return self._info(self._position(index))

    def __setitem__(self, index: int, info: Info) -> None:
        self._read[self._position(index)] = info

    def __iter__(self) -> Iterator[Info]:
        return map(self._info, range(self._n))

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, list | LazyInfos) else NotImplemented

    def __add__(self, other: Iterable[Info]) -> list[Info]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Info]) -> list[Info]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(list(self)) if self._n <= 16 else f"[{self[0]!r}, ... {self._n - 1:,} more]"

    def copy(self) -> list[Info]:
        """A plain list of the same dicts."""
        return list(self)

    def stacked(self) -> Info:
        """The keys that every info has, as arrays. Only dicts that were read cost anything."""
        if len(self._read) == self._n:
            return _stack(list(self))
        unread = np.ones(self._n, dtype=bool)
        unread[list(self._read)] = False
        if self._blank is not None and (self._blank & unread).any():
            return {}
        columns = dict(self._columns)
        if self._restart is not None and len(self._restart.indices) == self._n:
            columns["final_observation"] = self._restart.final_observations
            columns["final_info"] = dict(self._columns)
            columns["reset_info"] = self._restart.reset_infos.stacked()
        return _with_edits(columns, self._read, self._n) if self._read else columns

    def _position(self, index: int) -> int:
        index = operator.index(index)
        if not -self._n <= index < self._n:
            raise IndexError(f"index {index} is out of range for {self._n} sub-envs")
        return index % self._n

    def _info(self, index: int) -> Info:
        info = self._read.get(index)
        if info is None:
            info = self._read[index] = self._build(index)
        return info

    def _build(self, index: int) -> Info:
        if self._blank is not None and self._blank[index]:
            return {}
        info = entry_of(self._columns, index)
        restart = self._restart
        if restart is not None and restart.done[index]:
            info["final_observation"] = entry_of(restart.final_observations, index)
            info["final_info"] = entry_of(self._columns, index)
            info["reset_info"] = restart.reset_infos[restart.indices.searchsorted(index)]
        return info


def stack_infos(infos: Iterable[Mapping[str, Any]]) -> Info:
    """The keys that every info has, each as an array with one entry per info.

    Nested dicts stay nested, and values of unequal shapes or types make an object array. A native env's
    infos are stacked already, so this costs nothing per sub-env.
    """
    if isinstance(infos, LazyInfos):
        return infos.stacked()
    dicts = list(infos)
    return _stack(dicts) if dicts else {}


def _stack(values: list[Any]) -> Any:
    if all(isinstance(value, Mapping) for value in values):
        shared = [key for key in values[0] if all(key in value for value in values)]
        return {key: _stack([value[key] for value in values]) for key in shared}
    if any(hasattr(value, "_fields") for value in values):  # a record is more than its numbers
        return np.fromiter(values, dtype=object, count=len(values))
    try:
        array = np.array(values)
    except ValueError:  # unequal shapes
        return np.fromiter(values, dtype=object, count=len(values))
    if array.dtype.kind == "U" and not all(isinstance(value, str) for value in values):
        return np.array(values, dtype=object)  # numbers must not turn into text
    return array


def _with_edits(column: Any, edited: dict[int, Any], n: int) -> Any:
    """`column` with some entries replaced by those that a reader holds, and may have edited."""
    values = list(edited.values())
    if isinstance(column, dict) and all(isinstance(value, Mapping) for value in values):
        shared = [key for key in column if all(key in value for value in values)]
        return {
            key: _with_edits(column[key], {i: one[key] for i, one in edited.items()}, n) for key in shared
        }
    edits = _stack(values)
    if isinstance(column, np.ndarray) and isinstance(edits, np.ndarray):
        same_kind = edits.dtype.kind == column.dtype.kind or column.dtype.kind == "O"
        if same_kind and edits.shape[1:] == column.shape[1:]:
            merged = column.astype(np.result_type(column, edits))
            merged[list(edited)] = edits
            return merged
    return _stack([edited[i] if i in edited else entry_of(column, i) for i in range(n)])
