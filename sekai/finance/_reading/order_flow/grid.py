"""Prices in ticks and sizes in lots, and the inference of both steps."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from sekai.finance._book.recorded.recording import MAX_PRICE
from sekai.finance._reading.order_flow.cells import Origin

_MAX_LOTS = 10**15
_MAX_DECIMALS = 12
# A grid that holds this share of the distinct prices is the tick. The rest are then reported as faults,
# where the greatest common divisor would let one bad price make every tick finer.
_NEARLY_ALL = 0.95
_MOST = 0.75  # the same, for the tick that the source's market normally has
_FEW = 10  # distinct values, which may share a factor such as 3 by chance
_STUB_FACTOR = 20
_MEDIAN_SAMPLE = 10_000


class Grid(NamedTuple):
    """Converts `(N, ...)` arrays, whose rows are those of an `Origin`."""

    tick_size: float
    lot_size: float

    def ticks(self, prices: np.ndarray, origin: Origin, has_traded: np.ndarray | bool = False) -> np.ndarray:
        """The prices of displayed orders as int64. It is 0 for NaN, and for a stub that has no place.

        A stub is an order far from the market, such as a bid of 0.0001 for a stock that trades in cents at
        200. One that is off the grid or out of range is left out with a warning, since it would never
        trade. So an order that `has_traded` is no stub.
        """
        origin.refuse(prices <= 0, prices, "the price {} is not positive")
        exact = np.nan_to_num(prices / self.tick_size)
        ticks = np.rint(exact)
        is_off = ~_is_whole(exact) | ((ticks == 0) & (exact > 0))
        is_beyond = ticks > MAX_PRICE
        if is_off.any() or is_beyond.any():
            is_stub = _is_stub(prices) & np.logical_not(has_traded)
            tick = f"{self.tick_size:.12g}"
            cause = f"the price {{}} is off the tick grid of {tick}; if the tick is another, pass tick_size="
            origin.refuse(is_off & ~is_stub, prices, cause)
            cause = f"the price {{}} is beyond the limit of {MAX_PRICE:,} ticks of {tick}; check tick_size="
            origin.refuse(is_beyond & ~is_stub, prices, cause)
            cause = f"the price {{}} is far from the market and has no place on the tick grid of {tick}"
            origin.warn(is_off | is_beyond, prices, f"{cause}, so it is left out")
            ticks[is_off | is_beyond] = 0
        return ticks.astype(np.int64)

    def trade_ticks(self, prices: np.ndarray, origin: Origin) -> np.ndarray:
        """The prices of trades as float64, which may lie between ticks."""
        exact = prices / self.tick_size
        origin.refuse(~(exact > 0), prices, "the price {} of a trade is not positive")
        origin.refuse(exact > MAX_PRICE, prices, f"the price {{}} is beyond the limit of {MAX_PRICE:,} ticks")
        # Rounding removes the noise of the division, so that a trade at a tick or at a mid is exactly there.
        return np.where(_is_whole(exact), np.rint(exact), exact.round(6))

    def lots(self, sizes: np.ndarray, origin: Origin) -> np.ndarray:
        """Sizes as int64."""
        origin.refuse(sizes < 0, sizes, "the size {} is negative")
        exact = sizes / self.lot_size
        lot = f"{self.lot_size:.12g}"
        cause = f"the size {{}} is beyond the limit of {_MAX_LOTS:,} lots of {lot}; check lot_size="
        origin.refuse(exact > _MAX_LOTS, sizes, cause)
        cause = f"the size {{}} is not a whole number of lots of {lot}; if the lot is another, pass lot_size="
        origin.refuse(~_is_whole(exact), sizes, cause)
        return np.rint(exact).astype(np.int64)


def infer_tick(tables: Iterable[np.ndarray], title: str, usual: float | None = None) -> float:
    """The tick, from each table's prices of displayed orders. `usual` is taken if the prices allow it."""
    prices = _distinct(table[~_is_stub(table)] for table in tables)
    if usual and len(prices) and _is_whole(prices / usual).mean() >= _MOST:
        return usual
    step = _common_step(prices, _NEARLY_ALL) if len(prices) > 1 else None
    if step is None:
        cause = "its prices lie on no decimal grid" if len(prices) > 1 else "it has too few prices"
        raise ValueError(f"the tick of {title} cannot be inferred, as {cause}; pass tick_size=")
    return step


def infer_lot(tables: Iterable[np.ndarray], title: str) -> float:
    """The largest lot of which each size in each table is a whole number."""
    sizes = _distinct(tables)
    step = _common_step(sizes, 1.0) if len(sizes) else None
    if step is None:
        raise ValueError(f"the lot of {title} cannot be inferred from its sizes; pass lot_size=")
    return step


def _distinct(tables: Iterable[np.ndarray]) -> np.ndarray:
    """The positive values, sorted."""
    values = np.unique(np.concatenate([pd.unique(table.ravel()) for table in tables]))
    return values[values > 0]


def _common_step(values: np.ndarray, share: float) -> float | None:
    """The largest step of which at least `share` of the sorted `values` are multiples."""
    for decimals in range(_MAX_DECIMALS + 1):
        scaled = values * 10**decimals
        is_whole = _is_whole(scaled) & (scaled > 0.5) & (scaled <= _MAX_LOTS)
        if is_whole.mean() < share:
            continue
        whole = np.unique(np.rint(scaled[is_whole]).astype(np.int64))
        step = int(np.gcd.reduce(whole))
        if len(whole) < _FEW:
            step = math.gcd(step, 10**18)
        else:
            gaps, counts = np.unique(np.diff(whole), return_counts=True)
            commonest = int(gaps[counts.argmax()])
            if (whole % commonest == 0).mean() >= share:
                step = commonest
        return float(step / 10**decimals)
    return None


def _is_whole(values: np.ndarray) -> np.ndarray:
    """Up to the rounding of float64."""
    return abs(values - np.rint(values)) <= 1e-6 + 1e-15 * values


def _is_stub(prices: np.ndarray) -> np.ndarray:
    known = prices[prices > 0]
    if not len(known):
        return np.zeros(prices.shape, bool)
    # An odd stride, so that the sample of a book takes both sides.
    typical = np.median(known[:: len(known) // _MEDIAN_SAMPLE | 1])
    return (prices < typical / _STUB_FACTOR) | (prices > typical * _STUB_FACTOR)
