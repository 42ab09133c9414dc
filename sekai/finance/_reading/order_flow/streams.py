"""Feeds that run on from file to file, as Databento's and Tardis's do: their order, nights and rows."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from sekai.finance._book.recorded import clock
from sekai.finance._reading.order_flow.cells import Columns
from sekai.finance._reading.order_flow.request import Progress

# Neither feed says when its market is closed, so a longer silence counts as a night. It is well under an
# hour, because the daily break of a futures market lasts one, and has orders coming in before its end.
NIGHT = 30 * 60 * clock.SECOND
_BATCH = 2**15  # rows that are Python objects at once


def in_order(tables: Iterable[Columns | None]) -> list[Columns]:
    """The tables that have rows, by time. Times that fall within one, or between two, are refused.

    Each gets the column "starts_anew", which marks its first row if no earlier table's book holds there.
    """
    ordered = [table for table in tables if table is not None]
    for table in ordered:
        table.origin.refuse_backward(table.arrays["time"])
        table.arrays["starts_anew"] = np.arange(len(table.origin.numbers)) == 0
    ordered.sort(key=lambda table: tuple(table.arrays["time"][[0, -1]]))
    for earlier, later in pairwise(ordered):
        end, start = earlier.arrays["time"][-1], later.arrays["time"][0]
        if start < end:
            raise overlap(later.origin.at(0), start, earlier.origin.title, end)
        later.arrays["starts_anew"][0] = start - end > NIGHT and start // clock.DAY > end // clock.DAY
    return ordered


def overlap(where: str, start: int, earlier: str, end: int) -> ValueError:
    """The error for two files that cover the same time."""
    return ValueError(
        f"{where}: it starts at {clock.shown(start)}, before {earlier} ends at {clock.shown(end)}; "
        "files must not overlap"
    )


def sessions(times: np.ndarray) -> np.ndarray:
    """`(K, 2)`: the first and the last of the sorted `times` between each night and the next."""
    last_before_night = np.flatnonzero(np.diff(times) > NIGHT)
    firsts, lasts = np.append(0, last_before_night + 1), np.append(last_before_night, len(times) - 1)
    return np.stack([times[firsts], times[lasts]], axis=1)


def rows(columns: Sequence[np.ndarray], progress: Progress) -> Iterator[tuple[Any, ...]]:
    """The rows of `(N,)` columns as Python numbers, on which a loop is many times quicker."""
    for first in range(0, len(columns[0]), _BATCH):
        batch = [column[first : first + _BATCH].tolist() for column in columns]
        yield from zip(*batch, strict=True)
        progress.advance(len(batch[0]))
