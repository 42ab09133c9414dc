"""What a policy's fills in a recorded book cost, path by path."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from sekai.finance._book.recorded import bars
from sekai.finance._book.recorded.clock import SECOND
from sekai.finance._book.recorded.data import BookData

_BASIS_POINTS = 1e4


def costs_by_path(
    fills: pd.DataFrame,
    paths: pd.DataFrame,
    books: Sequence[BookData],
    markouts: Sequence[float],
    is_execution: bool,
) -> pd.DataFrame:
    """A row for each path with the columns of `Evaluation.costs`, which are NaN where a path has no value.

    Args:
        fills: as `Evaluation.fills`, with each fill's `recording` and its size `beyond_depth`.
        paths: each path's `recording`, and the times of its `start`, its last step's `end`, and the `close`
            of its whole session length.
    """

    def total(values: pd.Series) -> pd.Series:
        return values.groupby(fills["path"]).sum().reindex(paths.index, fill_value=0)

    def ratio(part: pd.Series, whole: pd.Series) -> pd.Series:
        return part / whole.where(whole > 0)

    size, bought = total(fills["size"]), total(fills["side"] * fills["size"])
    paid = total(fills["side"] * fills["size"] * fills["price"] + fills["fee"])
    volume, value = _recorded(books, paths)
    costs = {}
    if is_execution:
        arrival = _mids(books, paths["recording"], paths["start"])
        for name, price in (("arrival", arrival), ("vwap", ratio(value, volume))):
            costs[f"{name}_slippage"] = _BASIS_POINTS * ratio(paid - bought * price, size * price)
    costs["participation"] = ratio(size, volume)
    costs["beyond_depth"] = ratio(total(fills["beyond_depth"]), size)
    for seconds in markouts:
        later = _mids(books, fills["recording"], fills["time"], round(seconds * SECOND))
        gain = fills["side"] * (later / fills["price"] - 1) * fills["size"]
        known = total(fills["size"] * later.notna())
        costs[f"markout_{seconds:g}"] = _BASIS_POINTS * ratio(total(gain), known)
    if not is_execution:
        costs["profit"] = bought * _mids(books, paths["recording"], paths["end"]) - paid
    return pd.DataFrame(costs)


def _mids(books: Sequence[BookData], recording: pd.Series, times: pd.Series, wait: int = 0) -> pd.Series:
    """In currency, `wait` nanoseconds after `times`. NaN past that session, or if the book has none."""
    mids = np.full(len(times), np.nan)
    for place, book in enumerate(books):
        own, closes = (recording == place).to_numpy(), book._recording.sessions[:, 1]
        time = times.to_numpy()[own].view(np.int64)
        bid, _, ask, _ = bars.touch_at(book._recording.depth, time + wait)
        is_known = (time + wait <= closes[closes.searchsorted(time)]) & (bid < ask)
        mids[own] = np.where(is_known, (bid + ask) / 2 * book.tick_size, np.nan)
    return pd.Series(mids, times.index)


def _recorded(books: Sequence[BookData], paths: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """The units that history traded in each path's session length, and what they were worth."""
    volume, value = np.zeros((2, len(paths)))
    for place, book in enumerate(books):
        own, trades = (paths["recording"] == place).to_numpy(), bars.without_auctions(book._recording)
        span = [paths[name].to_numpy()[own].view(np.int64) for name in ("start", "close")]
        volume[own] = bars.totals_between(trades.time, trades.size, *span) * book.lot_size
        worth = bars.totals_between(trades.time, trades.size * trades.price, *span)
        value[own] = worth * book.tick_size * book.lot_size
    return pd.Series(volume, paths.index), pd.Series(value, paths.index)
