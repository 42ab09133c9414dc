"""Rows that have times of their own, put on the bars of a history with none lost and none seen early."""

import re

import numpy as np
import pandas as pd

from sekai.finance._data._timestamps import shown
from sekai.utils._warnings import warn

_TOLERANCE = pd.Timedelta(seconds=1)  # exchanges stamp a payment a few milliseconds off its hour
_SHORTEST_BAR = np.timedelta64(4, "s")  # at less, a second off cannot be told from another bar
_PAYMENTS = re.compile(r"(?i)((last_)?funding[ _]?(rate|fee)?|div(idend)?|coupon|payment|distribution)s?")


def is_payment(field: str) -> bool:
    """Whether the name says that the field's rows add up."""
    return _PAYMENTS.fullmatch(field) is not None


def name_of_sum(field: str) -> str:
    """The field that holds, for each bar, the sum of the rows that `field` shows only the last of."""
    return f"sum of {field}"


def on_bars(
    what: str, table: np.ndarray, stamps: np.ndarray, bars: np.ndarray, adds_up: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """Give each row to the bar within a second of it, or else to the next bar.

    Args:
        what: names the table in messages.
        table: `(R, K)`, at the `(R,)` increasing `stamps`. Rows outside the span of the bars are left out.
        bars: `(T,)` increasing.
        adds_up: whether several values for one bar are summed. Otherwise the last counts, with a warning.

    Returns:
        `(T, K)`, NaN where a bar has no value; and the sums if that leaves values out, or else None.
    """
    owners, is_on_bar = _owners(pd.Index(stamps), pd.Index(bars))
    # With no stamp on a bar, the two clocks probably differ, and the next bar may be too early to know a row.
    if not (owners >= 0 if adds_up else is_on_bar).any():
        raise ValueError(
            f"{what} shares no timestamp with the prices; if both keep the same clock, "
            "sekai.finance.features.asof_join gives each bar the latest row"
        )
    groups = pd.DataFrame(table[owners >= 0]).groupby(owners[owners >= 0])
    sums = groups.sum(min_count=1).reindex(range(len(bars))).to_numpy()
    hidden = (groups.count() - 1).clip(lower=0).sum(axis=1)
    if adds_up or not hidden.any():
        return sums, None
    warn(
        f"{what} has several values for some bars, first at {shown(bars[hidden.gt(0).idxmax()])}. "
        f"Each bar shows the last of them, which leaves out {hidden.sum():,}; resample it to choose otherwise"
    )
    return groups.last().reindex(range(len(bars))).to_numpy(), sums


def bar_stamps(times: np.ndarray, prices: np.ndarray) -> np.ndarray | None:
    """`(T,)` the `times`, with one stamp for a bar that the assets of `(T, N)` prices stamp a moment apart.

    None if there is no such bar, as in ticks, where an asset has several prices within a second.
    """
    priced = np.flatnonzero(~np.isnan(prices).all(axis=1))
    if times.dtype.kind != "M" or np.datetime_data(times.dtype)[0] in ("Y", "M"):
        return None
    steps = np.diff(times[priced])
    is_late = steps <= _TOLERANCE.to_numpy()
    if not is_late.any() or is_late.all() or steps[~is_late].min() < _SHORTEST_BAR:
        return None
    stamps, begins = times.copy(), np.append(True, ~is_late)
    stamps[priced] = times[priced[begins]][begins.cumsum() - 1]
    has_several = (pd.DataFrame(prices).groupby(stamps).count() > 1).any(axis=None)
    return None if has_several or (times - stamps).max() > _TOLERANCE.to_numpy() else stamps


def by_stamp(tables: dict[str, np.ndarray], stamps: np.ndarray) -> dict[str, np.ndarray]:
    """The `(T, N)` tables with one row for each of the distinct `stamps`, in order."""
    groups = ((name, pd.DataFrame(table).groupby(stamps)) for name, table in tables.items())
    return {name: np.array(one.sum(min_count=1) if is_payment(name) else one.last()) for name, one in groups}


def are_bars(times: np.ndarray, prices: np.ndarray, fields: dict[str, np.ndarray]) -> np.ndarray:
    """`(T,)`: false for the rows of `(T, N)` tables that are only there for a payment or a late stamp."""
    is_priced = ~np.isnan(prices).all(axis=1)
    if is_priced.all() or not is_priced.any():
        return np.ones(len(times), bool)
    is_late = _owners(pd.Index(times), pd.Index(times[is_priced]))[1]
    is_for_field = np.zeros(len(times), bool)
    for name, table in fields.items():
        is_for_field |= (np.abs(table) > 0).any(axis=1) & (is_late | is_payment(name))
    return is_priced | ~is_for_field


def _owners(stamps: pd.Index, bars: pd.Index) -> tuple[np.ndarray, np.ndarray]:
    """For each stamp, its bar or -1, and whether it is on that bar."""
    are_dates = bars.dtype.kind == "M"
    if are_dates != (stamps.dtype.kind == "M"):
        return np.full(len(stamps), -1), np.zeros(len(stamps), bool)
    near = bars.get_indexer(stamps, "nearest", tolerance=_TOLERANCE if are_dates else 0)
    following = np.where(stamps < bars[0], -1, bars.get_indexer(stamps, "backfill"))
    return np.where(near >= 0, near, following), near >= 0
