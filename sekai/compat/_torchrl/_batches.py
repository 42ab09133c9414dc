"""Writing steps [N] into batches [N, time], which are in C order so that flattening one costs nothing."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from sekai._engine.kernel.copying import Copier, Job
from sekai._engine.kernel.ir import CACHE_LINE
from sekai._engine.kernel.memory import Results, Spares, allocate, table_of
from sekai._tensors.internals import Unavailable, fall_back, new_tensordict

Step: TypeAlias = TensorDictBase | dict[str, Any]  # nested; a tensor may lack a last axis of length 1
_Outline = dict[str, Any]  # the nested keys, with None for each leaf
# From these sizes on, in bytes for one env's step and for a batch, stores go past the caches.
_STREAMED_PIECE, _STREAMED_BATCH = 256, 2**23


class BatchWriter:
    """Takes the steps of one batch after another, which has the entries of the step `like`.

    `like` must hold zeros, which stand for an entry that a step lacks. One that `like` lacks is left out.
    """

    def __init__(self, like: TensorDictBase, steps: int, device: torch.device | None) -> None:
        self._like, self._outline, self._steps, self._device = like, outline_of(like), steps, device
        leaves = gathered(self._outline, like, [])
        self._leaves: _Copied | _Stacked = _Stacked(leaves)
        if all(type(x) is Tensor and x.is_cpu and x.numel() and not x.is_complex() for x in leaves):
            try:
                self._leaves = _Copied(leaves, steps)
            except Unavailable as reason:
                fall_back(reason)

    def fits(self, step: TensorDictBase) -> bool:
        """Whether `step` has the keys of a batch, and no others."""
        return outline_of(step) == self._outline

    def write(self, time: int, step: Step) -> None:
        """Times come in order, from 0."""
        self._leaves.write(time, gathered(self._outline, step, []))

    def finish(self) -> TensorDict:
        """The batch, which nothing here changes while something refers to it."""
        return self._nested(self._like, iter(self._leaves.finish()))

    def _nested(self, like: TensorDictBase, leaves: Iterator[Any]) -> TensorDict:
        entries = {
            k: self._nested(x, leaves) if type(x) is TensorDict else next(leaves) for k, x in like.items()
        }
        envs, *others = like.batch_size
        return new_tensordict(entries, torch.Size([envs, self._steps, *others]), self._device)


class _Copied:
    """Tensors on the CPU are copied at once, while they are in the cache, to memory that is used again.

    Writing less than a cache line for each env would fetch every line many times. So such a tensor's steps
    are kept one after another, and are transposed at the end.
    """

    def __init__(self, like: list[Tensor], steps: int) -> None:
        envs, sizes = len(like[0]), [x[0].nbytes for x in like]
        self._envs, self._steps, self._forms = envs, steps, [(x.dtype, x.nbytes, x.shape) for x in like]
        arrays = [allocate((envs, steps, size), torch.uint8) for size in sizes]  # NumPy lacks some dtypes
        self._memory = Results(arrays, lent=list(range(len(like))))
        self._spares = Spares(self._memory)
        self._narrow: dict[int, np.ndarray] = {}
        jobs = []
        for slot, size in enumerate(sizes):
            if size < CACHE_LINE:
                # The spare envs keep the steps from being a power of two apart, in one set of the cache.
                self._narrow[slot] = np.zeros((steps, envs + CACHE_LINE), f"V{size}")
                jobs.append(Job(size, size, self._narrow[slot].strides[0]))
            else:
                streams = size >= _STREAMED_PIECE and envs * steps * size >= _STREAMED_BATCH
                jobs.append(Job(size, steps * size, size, streams))
        self._copy, self._sources = Copier(jobs, np.arange(envs)), table_of([0] * len(like))

    def write(self, time: int, values: list[Any]) -> None:
        if time == 0:
            self._memory = self._memory if self._memory.is_free() else self._spares.exchanged(self._memory)
            self._targets = table_of(self._memory.table[:])
            for slot, steps in self._narrow.items():
                self._targets[slot] = steps.ctypes.data
        for slot, (dtype, size, shape) in enumerate(self._forms):
            x = values[slot]
            if not (
                type(x) is Tensor and x.dtype is dtype and x.nbytes == size and x.is_cpu and x.is_contiguous()
            ):
                conformed = torch.zeros(shape, dtype=dtype, device="cpu")
                values[slot] = conformed if x is None else conformed.copy_(x.reshape(shape))
        self._sources[:] = [*map(Tensor.data_ptr, values)]
        self._copy(self._sources, self._targets, self._envs, time)

    def finish(self) -> list[Tensor]:
        arrays = self._memory.arrays
        for slot, steps in self._narrow.items():
            if steps.itemsize == 1 and not np.count_nonzero(steps.view(np.uint8)):  # as most flags are
                arrays[slot].fill(0)
            else:
                arrays[slot].view(steps.dtype)[..., 0] = steps[:, : self._envs].T
        return [
            torch.from_numpy(array).view(dtype).view(shape[0], self._steps, *shape[1:])
            for array, (dtype, _, shape) in zip(arrays, self._forms, strict=True)
        ]


class _Stacked:
    """Anything else is stacked at the end, which on a GPU is one launch for each entry of a whole batch."""

    def __init__(self, like: list[Any]) -> None:
        self._like = like
        self._steps: list[list[Any]] = []

    def write(self, time: int, values: list[Any]) -> None:
        self._steps[time:] = [values]

    def finish(self) -> list[Any]:
        columns, self._steps = zip(*self._steps, strict=True), []
        return [_stacked(like, column) for like, column in zip(self._like, columns, strict=True)]


def _stacked(like: Any, values: tuple[Any, ...]) -> Any:
    if not isinstance(like, Tensor):
        return torch.stack([like if x is None else x for x in values], 1)
    return torch.stack([like if x is None else x.reshape(like.shape) for x in values], 1).to(like.dtype)


def outline_of(step: TensorDictBase) -> _Outline:
    """The keys of `step`, in the form that `gathered` takes."""
    return {key: outline_of(entry) if type(entry) is TensorDict else None for key, entry in step.items()}


def gathered(outline: _Outline, step: Step, leaves: list[Any]) -> list[Any]:
    """`leaves`, with those of `step` added in the order of `outline`."""
    entries = step if type(step) is dict else dict(step.items())
    for key, inner in outline.items():
        if inner is None:
            leaves.append(entries.get(key))
        else:
            gathered(inner, entries.get(key, {}), leaves)
    return leaves
