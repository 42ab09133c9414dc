"""Gaps inside an asset's prices, which are halts or delistings, and the warning about them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from sekai.finance._data._timestamps import shown
from sekai.utils._warnings import warn

_LONGEST_HOLIDAY = np.timedelta64(12, "D")  # from close to close; the lunar new year has taken 11 days
_FEW_ROWS = 4
_NAMED = 10
_ARE_REPORTED = ContextVar("gaps_are_reported", default=False)


@contextmanager
def already_reported() -> Iterator[None]:
    """Histories that are made inside give no warning.

    It is no argument of the constructor, as slices and copies go through the constructors of subclasses too.
    """
    token = _ARE_REPORTED.set(True)
    try:
        yield
    finally:
        _ARE_REPORTED.reset(token)


def warn_of_gaps(
    prices: np.ndarray, times: np.ndarray, assets: Sequence[str], *, of_any_length: bool = False
) -> None:
    """One warning for all the assets in `(T, N)` prices whose gaps look like days without trading."""
    if _ARE_REPORTED.get():
        return
    listed = ~np.isnan(prices)
    listings = listed[0] + (listed[1:] > listed[:-1]).sum(axis=0)
    found = []
    for column in np.flatnonzero(listings > 1).tolist():
        rows = np.flatnonzero(listed[:, column])
        is_gap = np.diff(rows) > 1
        before, after = rows[:-1][is_gap], rows[1:][is_gap]
        counted = np.ones(len(before), bool) if of_any_length else _look_like_days_off(times, before, after)
        if counted.any():
            missing, first = (after - before - 1)[counted].sum(), times[before[counted][0] + 1]
            found.append(f"{assets[column]!r} ({missing} missing, first at {shown(first)})")
    if found:
        warn(
            f"there is a gap in the prices of {some(found)}. In an env, an asset without a price counts as "
            'delisted, even for a weekend or a holiday. With gaps="halt", as in a backtest, it is held '
            "through the gap; sekai.finance.features.forward_fill also lets it be traded there",
        )


def halted_rows(listed: np.ndarray) -> np.ndarray:
    """Bool `(T, N)`: where an asset has no price, but has had one and will have one again."""
    has_begun = np.logical_or.accumulate(listed)
    goes_on = np.logical_or.accumulate(listed[::-1])[::-1]
    return has_begun & goes_on & ~listed


def some(items: Sequence[str]) -> str:
    """The first few `items` for a message, and the number of the others."""
    more = f" and {len(items) - _NAMED} more" if len(items) > _NAMED else ""
    return ", ".join(items[:_NAMED]) + more


def _look_like_days_off(times: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each of one asset's gaps, given by the rows of the prices around it."""
    is_brief = after - before - 1 <= _FEW_ROWS
    recurs = is_brief & (is_brief.sum() > 1)  # the only sign there is without dates
    if times.dtype.kind != "M":
        return recurs
    return recurs | (times[after].astype("M8[D]") - times[before].astype("M8[D]") <= _LONGEST_HOLIDAY)
