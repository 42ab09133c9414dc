"""Windows that move on by one row a step, and a buffer in which that takes no copy of the other rows."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._tensors.layout import join


class Slide(NamedTuple):
    """One call of `slide`."""

    window: Tensor
    row: Tensor
    result: Tensor


_watchers: list[list[Slide]] = []


def slide(window: Tensor, row: Tensor) -> Tensor:
    """`window` [N, L, ...] without its oldest row, and with `row` [N, ...] as its newest."""
    result = join([window[:, 1:], row[:, None]])
    for seen in _watchers:
        seen.append(Slide(window, row, result))
    return result


@contextlib.contextmanager
def watching_slides() -> Iterator[list[Slide]]:
    """A list that gains each call of `slide` meanwhile."""
    seen: list[Slide] = []
    _watchers.append(seen)
    try:
        yield seen
    finally:
        _watchers[:] = [other for other in _watchers if other is not seen]


class SlidingBuffer:
    """Holds a window of L rows as a view of 2L + 1. It moves by gaining a row, and at the end is copied back.

    A step never writes to a row of the window that it was given, so a step that fails has changed nothing.
    """

    def __init__(self, like: Tensor) -> None:
        count, self._length, *rest = like.shape
        with torch.inference_mode(False):  # later calls write to it, in whichever mode
            rows = like.new_empty(2 * self._length + 1, *rest, count).movedim(-1, 0)
        self._views = functools.lru_cache(maxsize=1024)(functools.partial(_views, rows, self._length))
        self._position, self._given, self._next = 0, None, None

    def advance(self, window: Tensor) -> Any:
        """(`window` in the buffer, the place [N, ...] for the new row, the window once that is written)."""
        if window is self._next and self._position < self._length:
            position = self._position + 1
        elif window is self._given:  # the last step was not kept
            position = self._position
        else:
            position, front = 0, self._views(0)[0]
            overlaps = window is not self._next and window.untyped_storage() is front.untyped_storage()
            front.copy_(window.clone() if overlaps else window)
        views = self._views(position)
        self._position, self._given, self._next = position, window, views[2]
        return views


def _views(rows: Tensor, length: int, position: int) -> tuple[Tensor, Tensor, Tensor]:
    with torch.inference_mode(False):
        end = position + length
        return rows[:, position:end], rows[:, end], rows[:, position + 1 : end + 1]
