"""Windows that move on by one row a step, and a buffer in which that takes no copy of the other rows."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sekai._tensors.kernels import along_envs
from sekai._tensors.layout import join

Slide = Callable[[Tensor, Tensor], Tensor]
_this_thread = threading.local()


def slide(window: Tensor, row: Tensor) -> Tensor:
    """`window` [N, L, ...] without its oldest row, and with `row` [N, ...] as its newest."""
    if torch.compiler.is_dynamo_compiling():
        return slid_copy(window, row)
    return getattr(_this_thread, "slide", slid_copy)(window, row)


def slid_copy(window: Tensor, row: Tensor) -> Tensor:
    """What `slide` returns, as a new tensor."""
    return join([window[:, 1:], row[:, None]])


@contextlib.contextmanager
def sliding_with(stand_in: Slide) -> Iterator[None]:
    """Meanwhile `slide` calls `stand_in`, through which a backend learns which tensors are windows."""
    before, _this_thread.slide = getattr(_this_thread, "slide", slid_copy), stand_in
    try:
        yield
    finally:
        _this_thread.slide = before


def with_last_row(window: Tensor, row: Tensor) -> Tensor:
    """`window` [N, L, ...] with `row` as its newest. Unlike a `cat`, this fuses into whatever reads it."""
    length = window.shape[1]
    is_last = torch.arange(length, dtype=torch.int32, device=window.device) == length - 1
    return torch.where(is_last.reshape(length, *[1] * (window.ndim - 2)), along_envs(row)[:, None], window)


class SlidingBuffer:
    """Holds a window of L rows as a view of 2L + 1. It moves by gaining a row, and at the end is copied back.

    A step never writes to a row of the window that it was given, so a step that fails has changed nothing.
    """

    def __init__(self, like: Tensor) -> None:
        self._shape, self._dtype, self._length = like.shape, like.dtype, like.shape[1]
        self._position, self._given, self._next = 0, None, None
        self._allocate()

    def advance(self, window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(`window` in the buffer, the place [N, ...] for the new row, the window once that is written)."""
        if window is self._next and self._position < self._length:
            position = self._position + 1
        elif window is self._given:  # the last step was not kept
            position = self._position
        else:
            if window is not self._next and window.untyped_storage() is self._storage:
                self._allocate()  # it is some other view of these rows, which must stay as they are
            position = 0
            self._views(0)[0].copy_(window)
        views = self._views(position)
        self._position, self._given, self._next = position, window, views[2]  # type: ignore[assignment]
        return views

    def _allocate(self) -> None:
        count, length, *rest = self._shape
        with torch.inference_mode(False):  # later calls write to it, in whichever mode
            rows = torch.empty(2 * length + 1, *rest, count, dtype=self._dtype, device="cpu").movedim(-1, 0)
        self._storage = rows.untyped_storage()
        self._views = functools.lru_cache(maxsize=1024)(functools.partial(_views, rows, length))


def _views(rows: Tensor, length: int, position: int) -> tuple[Tensor, Tensor, Tensor]:
    with torch.inference_mode(False):
        end = position + length
        return rows[:, position:end], rows[:, end], rows[:, position + 1 : end + 1]
