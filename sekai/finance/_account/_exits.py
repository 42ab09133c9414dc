"""What happens to a position within a bar: stops, take-profits and liquidation."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai.finance._data._market_data import MarketData
from sekai.finance._data._tables import refuse_cells

_OUTSIDE = 0.01  # by more than this, a close outside its bar's range is not just a bad tick
_MOST_OUTSIDE = 0.1  # of an asset's bars


class Bar(NamedTuple):
    """Simple returns from the price of the fill; each [N, A]."""

    open: Tensor
    high: Tensor
    low: Tensor
    close: Tensor


class Exits(NamedTuple):
    """What became of each position in one bar; each [N, A]."""

    stopped: Tensor  # bool: whether it was closed
    returns: Tensor  # of the asset, from the fill to the exit or else to the close
    worst: Tensor  # the same, up to the worst moment for the position


def exits(weights: Tensor, since_entry: Any, bar: Bar, stop_loss: Any, take_profit: Any) -> Exits:
    """Hold `weights` [N, A] through `bar`. `since_entry` is each asset's return from its entry to the fill.

    The two levels are fractions of the entry price, or None. Below, a gain is a return times the position's
    sign, so that one formula serves longs and shorts.
    """
    side, is_long = weights.sign(), weights > 0
    at_open, gain = side * bar.open, side * bar.close
    worst, best = torch.where(is_long, bar.low, -bar.high), torch.where(is_long, bar.high, -bar.low)
    stopped, opens_at_profit = torch.zeros_like(is_long), None
    # A bar that just touches a level reaches it, whichever way the two were rounded.
    rounding = 8 * torch.finfo(weights.dtype).eps
    if take_profit is not None:
        level = (take_profit - side * since_entry) / (1 + since_entry)
        stopped, opens_at_profit = best >= level - rounding, at_open >= level - rounding
        gain = torch.where(stopped, level, gain)
    if stop_loss is not None:
        level = (-stop_loss - side * since_entry) / (1 + since_entry)
        is_hit, at_stop = worst <= level + rounding, torch.minimum(at_open, level)
        gain, worst = torch.where(is_hit, at_stop, gain), torch.where(is_hit, at_stop, worst)
        stopped = stopped | is_hit
    if opens_at_profit is not None:  # which comes before anything else in the bar
        gain = torch.where(opens_at_profit, at_open, gain)
        worst = torch.where(opens_at_profit, at_open, worst)
    stopped = stopped & (weights != 0)
    return Exits(stopped, torch.where(stopped, side * gain, bar.close), side * worst)


def is_liquidated(weights: Tensor, returns: Tensor | float, maintenance_margin: Tensor | float) -> Tensor:
    """[N] bool: where `returns` on `weights` [N, A] leave equity at most that share of their gross."""
    equity, gross = 1 + (weights * returns).sum(-1), (weights.abs() * (1 + returns)).sum(-1)
    return equity <= maintenance_margin * gross


def bar_tables(data: MarketData, fills_at_the_open: bool) -> dict[str, np.ndarray]:
    """[T, A] "open", "high" and "low" of each row as returns from the fill before it; {} if it has none.

    A bar with a range but no open begins as near to the last close as the range allows.
    """
    if not data.fields.keys() & {"open", "high", "low"}:
        return {}
    closes, unknown = data.prices, np.full(data.prices.shape, np.nan)
    opens, highs, lows = (
        np.where(data.mask, data.fields.get(name, unknown), np.nan) for name in Bar._fields[:3]
    )
    _check_bars(data, opens, highs, lows)
    before, has_range = np.vstack([unknown[:1], closes[:-1]]), ~np.isnan(highs) | ~np.isnan(lows)
    if fills_at_the_open:  # without an open, the order is filled at the close, and nothing follows
        highs, lows = (np.where(np.isnan(opens), closes, table) for table in (highs, lows))
    highs, lows = np.fmax(highs, np.fmax(opens, closes)), np.fmin(lows, np.fmin(opens, closes))
    opens = np.where(np.isnan(opens), np.where(has_range, before.clip(lows, highs), closes), opens)
    fill = opens if fills_at_the_open else before
    prices = {"open": opens, "high": highs, "low": lows}
    return {name: np.ascontiguousarray(np.nan_to_num(table / fill - 1)) for name, table in prices.items()}


def _check_bars(data: MarketData, opens: np.ndarray, highs: np.ndarray, lows: np.ndarray) -> None:
    labels = data.assets, data.timestamps
    for name, table in (("open", opens), ("high", highs), ("low", lows)):
        refuse_cells(f'the field "{name}" must be positive, or NaN', table, table <= 0, *labels)
    refuse_cells('the field "high" must not be below "low"', highs, highs < lows, *labels)
    is_outside = (data.prices > highs * (1 + _OUTSIDE)) | (data.prices < lows * (1 - _OUTSIDE))
    is_unadjusted = is_outside.sum(0) > np.maximum(_MOST_OUTSIDE * data.mask.sum(0), 1)
    what = 'a close must lie between "low" and "high"; adjust those for splits and dividends as the close is'
    refuse_cells(what, data.prices, is_outside & is_unadjusted, *labels)
