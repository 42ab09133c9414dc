"""Telling one asset's open, high, low and close from four assets, by the numbers alone."""

import dataclasses
from itertools import permutations

import numpy as np

from sekai.finance._reading.prices import _numbers
from sekai.finance._reading.prices._sheet import Sheet

MAX_COLUMNS = 16
_ROWS = 500
_SHARE_INSIDE = 0.97  # vendors' highs and lows have a few errors


def behave_like_bars(sheet: Sheet, columns: list[int]) -> bool:
    """Whether two of the `columns` are a narrow envelope that others move within."""
    if not 2 < len(columns) <= MAX_COLUMNS:
        return False
    cells = sheet.cells[columns].head(_ROWS)
    if not all(sheet.is_numeric[column] for column in columns):
        cells = cells.where(cells.map(_numbers.is_number))  # without the words of a footer
    first_rows = dataclasses.replace(sheet, cells=cells)
    logs = np.log(np.column_stack([_numbers.positive_or_nan(first_rows, column) for column in columns]))
    return any(_is_envelope(logs, high, low) for high, low in permutations(range(len(columns)), 2))


def _is_envelope(logs: np.ndarray, high: int, low: int) -> bool:
    logs = logs[~np.isnan(logs[:, [high, low]]).any(axis=1)]
    if len(logs) < 2:
        return False
    top, bottom = logs[:, [high]], logs[:, [low]]
    span = np.median(top - bottom)
    inside = ((logs <= top) & (logs >= bottom)).mean(axis=0) >= _SHARE_INSIDE
    inside[[high, low]] = False
    if not inside.any() or not 0 <= span < 0.25 or (top == bottom).all():
        return False
    inner = logs[:, inside]
    # Separate assets seldom meet, while an open and a close often swap places or touch the high or low.
    swaps = (np.diff(inner[:, :1] > inner[:, 1:], axis=0)).sum(axis=0).max(initial=0)
    touches = min((inner == edge).any(axis=1).sum() for edge in (top, bottom))
    if max(swaps, touches) >= max(4, 0.15 * len(logs)):
        return True
    for opens, closes in permutations(inner.T[:4], 2):  # a bar opens near the last close
        overnight, by_day = np.abs(opens[1:] - closes[:-1]), np.abs(np.diff(closes))
        if len(logs) > 4 and np.median(overnight) < 0.25 * np.median(by_day):
            return True
    if inner.shape[1] < 2 or abs(high - low) > 1:
        return False
    moves = np.diff(np.column_stack([top, bottom, inner[:, -1]]), axis=0)
    in_step = (np.sign(moves[:, 0]) == np.sign(moves[:, 1])).mean() >= 0.7
    return bool(in_step and span < max(0.05, 4 * np.nanmedian(np.abs(moves[:, 2]))))
