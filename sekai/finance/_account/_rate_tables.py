"""Interest rates and funding that are read from a history, with the gaps filled only from the past."""

import numpy as np
import pandas as pd
import torch

from sekai.finance._account._costs import filled_with_median
from sekai.finance._data._alignment import name_of_sum
from sekai.finance._data._market_data import MarketData
from sekai.finance._data._tables import refuse_cells
from sekai.finance._data._timestamps import shown
from sekai.utils._warnings import warn

_AS_FRACTIONS = "rates are annual fractions, such as 0.05 for 5%, so divide one that is in percent by 100"


def rate_table(parameter: str, name: str, data: MarketData | None, decisions: slice) -> np.ndarray:
    """The annual rate known on each row: [T] for a series, or [T, A] for a field, which `borrow_rate` takes.

    A missing rate is the last one before it. An asset that has had none yet gets the median of its row.
    """
    what = f"{parameter}={name!r}"
    if data is None:
        raise ValueError(f"{what} names a series of the data, and a simulated market has none")
    is_borrow = parameter == "borrow_rate"
    is_field = is_borrow and name in data.fields
    if is_field and name in data.exogenous:
        raise ValueError(f"{what} is both a field and an exogenous series of the data; rename one of them")
    values = data.field(name) if is_field else _series(what, name, data, is_borrow)
    if is_borrow:
        columns = data.assets if is_field else [name]
        refuse_cells(f"{what} must not be negative", values, values < 0, columns, data.timestamps)
    _check_unit(what, values[~np.isnan(values)], is_field)

    table = pd.DataFrame(values).ffill().to_numpy()
    is_needed = np.zeros(len(data), bool)
    is_needed[decisions] = True
    if is_field:
        table = filled_with_median(torch.from_numpy(np.where(data.mask, table, np.nan))).numpy()
        is_needed &= data.mask.any(1)
    if (unknown := is_needed & np.isnan(table).any(1)).any():
        row = int(unknown.argmax())
        raise ValueError(
            f"{what} has no value on or before row {row} ({shown(data.timestamps[row])}), where a decision "
            "is made; fill in its first rows, or start the data later"
        )
    return np.ascontiguousarray(np.nan_to_num(table if is_field else table[:, 0]))


def funding_table(name: str, data: MarketData | None) -> np.ndarray:
    """[T, A] the fraction of a position that a long pays on arriving at each row; 0 where none is given."""
    what = f"funding={name!r}"
    if data is None:
        raise ValueError(f"{what} names a field of the data, and a simulated market has none")
    if name not in data.fields:
        raise ValueError(
            f"{what} is not among the data's fields, {list(data.fields)!r:.200}; add it with "
            "data.with_fields(...), or read it with read_prices(..., fields=[...])"
        )
    values = _held_over_gaps(data.fields.get(name_of_sum(name), data.field(name)), data.mask)
    if np.isnan(values).all():
        raise ValueError(f"{what} is NaN wherever there is a price")
    rule = f"{what} is the fraction of a position that is paid on one row, and must be between -1 and 1"
    refuse_cells(rule, values, np.abs(values) >= 1, data.assets, data.timestamps)
    return np.ascontiguousarray(np.nan_to_num(values))


def _held_over_gaps(payments: np.ndarray, is_priced: np.ndarray) -> np.ndarray:
    """[T, A], NaN without a price. What falls due in a gap is paid on the row at which the price returns."""
    paid = np.where(is_priced, payments, np.nan)
    in_gap = ~is_priced & np.logical_or.accumulate(is_priced) & ~np.isnan(payments)
    for asset in np.flatnonzero(in_gap.any(axis=0)):
        priced, due = np.flatnonzero(is_priced[:, asset]), np.flatnonzero(in_gap[:, asset])
        due = due[due < priced[-1]]
        returns = priced[np.searchsorted(priced, due)]
        paid[returns, asset] = np.nan_to_num(paid[returns, asset])
        np.add.at(paid[:, asset], returns, payments[due, asset])
    return paid


def _series(what: str, name: str, data: MarketData, takes_fields: bool) -> np.ndarray:
    """[T, 1]."""
    if name not in data.exogenous:
        fields = f" or its fields, {list(data.fields)!r:.200}" if takes_fields else ""
        raise ValueError(
            f"{what} is not among the data's exogenous series, {list(data.exogenous)!r:.200}{fields}; give "
            "a number, or add the series with data.with_exogenous(...)"
        )
    if (width := data.exogenous_width(name)) != 1:
        raise ValueError(f"{what} must name a series with one column, but it has {width}")
    return data.exogenous_series(name).reshape(-1, 1)


def _check_unit(what: str, known: np.ndarray, is_field: bool) -> None:
    """Refuse rates that are evidently in percent, and point out those that may be."""
    sizes = np.abs(known)
    if not sizes.size or sizes.max() <= 1:
        return
    if (usual := np.median(sizes)) > 1:
        raise ValueError(f"{what} is typically {usual:g}, or {usual:.0%} a year; {_AS_FRACTIONS}")
    if not is_field:  # the fee for a single share that is hard to borrow does pass 100%
        warn(f"{what} reaches {sizes.max():g}, or {sizes.max():.0%} a year; {_AS_FRACTIONS}")


def benchmark_table(name: str, data: MarketData, decisions: slice) -> np.ndarray:
    """[T] the simple return into each row, from the exogenous series `name`."""
    what = f"the benchmark {name!r}"
    values = _series(what, name, data, takes_fields=False)
    is_needed = (np.arange(len(data)) > decisions.start)[:, None]
    rule = f"{what} must hold a simple return of at least -1 on each row after the first decision"
    refuse_cells(rule, values, is_needed & ~(values >= -1), [name], data.timestamps)
    if np.nanmedian(np.abs(values)) > 1:
        raise ValueError(f"{what} must hold simple returns such as 0.01, but looks like a price or an index")
    return np.ascontiguousarray(np.nan_to_num(values[:, 0]))
