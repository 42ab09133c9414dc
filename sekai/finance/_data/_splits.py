"""The rows that each part of a history gets when it is split for training and testing."""

import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sekai.finance._data import _timestamps
from sekai.utils import _checks


class Segment(NamedTuple):
    """Rows `first` to `stop`, of which those before `start` are warm-up."""

    first: int
    start: int
    stop: int


def split(
    timestamps: np.ndarray, warmup: int, boundaries: Sequence[Any], embargo: int, history: int
) -> list[Segment]:
    embargo = _checks.count("embargo", embargo, at_least=0)
    history = _checks.count("history", history, at_least=0)
    if not boundaries:
        raise ValueError("split needs at least one boundary: a row, a date or a fraction")
    rows = [_boundary_row(timestamps, warmup, boundary) for boundary in boundaries]
    if rows != sorted(set(rows)):
        raise ValueError(f"boundaries must be strictly increasing, but they fall on rows {rows}")
    stops = [*rows[1:], len(timestamps)]
    parts = [Segment(0, warmup, rows[0])]
    parts += [with_history(row + embargo, stop, history) for row, stop in zip(rows, stops, strict=True)]
    for number, part in enumerate(parts):
        if part.stop <= part.start or part.stop - part.first < 2:
            raise ValueError(
                f"boundaries at rows {rows} of {len(timestamps)}, with embargo {embargo}, leave part "
                f"{number} too short: it needs 2 rows, and one of them after its warm-up"
            )
    return parts


def walk_forward(
    n_rows: int,
    warmup: int,
    train_size: int,
    test_size: int,
    step: int | None,
    embargo: int,
    history: int,
    expanding: bool,
) -> Iterator[tuple[Segment, Segment]]:
    """The folds, whose training parts each keep `warmup` rows of warm-up. Bad arguments raise at once."""
    embargo = _checks.count("embargo", embargo, at_least=0)
    history = _checks.count("history", history, at_least=0)
    train_size = _checks.count("train_size", train_size, at_least=1 if warmup else 2)
    test_size = _checks.count("test_size", test_size, at_least=1 if history else 2)
    step = test_size if step is None else _checks.count("step", step)
    expanding = _checks.flag("expanding", expanding)
    needed = train_size + embargo + test_size
    if needed > n_rows - warmup:
        raise ValueError(
            f"one fold takes {needed} rows (train_size + embargo + test_size), but the data has "
            f"{n_rows - warmup} after its warm-up"
        )
    return (
        (
            with_history(warmup if expanding else start, start + train_size, warmup),
            with_history(start + train_size + embargo, start + needed, history),
        )
        for start in range(warmup, n_rows - needed + 1, step)
    )


def with_history(start: int, stop: int, history: int) -> Segment:
    return Segment(max(start - history, 0), start, stop)


def _boundary_row(timestamps: np.ndarray, warmup: int, boundary: Any) -> int:
    if _timestamps.is_date(boundary):
        return _timestamps.search(timestamps, "boundary", boundary)
    if isinstance(boundary, numbers.Integral):
        return _checks.count("boundary", boundary, at_most=len(timestamps) - 1)
    if not isinstance(boundary, numbers.Real) or not 0 < float(boundary) < 1:
        raise ValueError(
            f"a boundary must be a row (an int), a date or a fraction between 0 and 1, got {boundary!r:.80}"
        )
    return warmup + round(float(boundary) * (len(timestamps) - warmup))
