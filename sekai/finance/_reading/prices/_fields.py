"""The columns that `fields=` asks for. An open, a high and a low are put on the scale of the price."""

import re
from collections.abc import Sequence

import numpy as np

from sekai.finance._reading.prices import _columns, _numbers
from sekai.finance._reading.prices._layouts import Series
from sekai.finance._reading.prices._sheet import ReadOptions, Sheet
from sekai.finance._reading.prices._vocabulary import PRICES, best, is_adjusted, plain, role

BAR_PRICES = ("open", "high", "low")
_ADJUSTMENT = re.compile(r"(?:un|split)?adj(?:usted|ustment)?")
_ROUNDING = 1e-3  # how far a price may lie outside its bar for being written with fewer digits
_SHARE_OUTSIDE = 0.1  # vendors' highs and lows have a few errors


def read(sheet: Sheet, series: Series, prices: np.ndarray, options: ReadOptions) -> dict[str, np.ndarray]:
    """`(rows,)` for each of `options.fields` that the asset with these `prices` has."""
    if not (options.fields and series.others):
        return {}
    columns = [column for column in (*series.others, series.price) if _columns.sample(sheet, column)]
    price, fields = sheet.labels[series.price], {}
    for name in options.fields:
        if name not in BAR_PRICES:
            for column in _columns.matching(sheet, name, columns)[:1]:
                fields[name] = _numbers.read(sheet, column)
                sheet.refuse([column], np.isinf(fields[name]), "which is not finite")
        elif found := _find(name, sheet.labels, columns, price):
            table = _numbers.as_prices(sheet, found, _numbers.table(sheet, found), options.nonpositive)
            fields[name] = table[:, 0] * (prices / (table[:, 1] if found[1:] else prices))
            if not found[1:] and is_adjusted(label := sheet.labels[found[0]]) != is_adjusted(price):
                cause = "is called adjusted, and there is no second close to scale by"
                sheet.notes.append(f"only one of {label!r} and {price!r} {cause}")
    if fields.keys() & BAR_PRICES:
        _note_prices_outside(sheet, columns, series, prices)
    return fields


def labels_needed(labels: list[str], price: str, options: ReadOptions) -> list[str]:
    """`price`, and those of `labels` from which the open, high and low that are asked for are read."""
    found = (_find(name, labels, range(len(labels)), price) for name in options.fields if name in BAR_PRICES)
    return list(dict.fromkeys([price, *(labels[place] for places in found for place in places)]))


def rows_with_any(sheet: Sheet, options: ReadOptions) -> np.ndarray | np.bool_:
    """`(rows,)`: where a field that needs no price beside it, such as a payment, has a value."""
    names = {plain(name) for name in options.fields if name not in BAR_PRICES}
    columns = [column for column, label in enumerate(sheet.labels) if plain(label) in names]
    return np.any([sheet.cells[column].notna() for column in columns], axis=0)


def _find(name: str, labels: list[str], columns: Sequence[int], price: str) -> list[int]:
    """The column of a bar's price, if any. On another scale than `price`, that scale's close follows it."""
    adjusted = is_adjusted(price)
    if found := _of_kind(labels, columns, [name], adjusted):
        return found[:1]
    found = _of_kind(labels, columns, [name], not adjusted)
    return found and found[:1] + _of_kind(labels, columns, PRICES, not adjusted)[:1]


def _of_kind(labels: list[str], columns: Sequence[int], roles: Sequence[str], adjusted: bool) -> list[int]:
    """The columns that have one of `roles` and are `adjusted` or not, the preferred first."""
    bare = {c: labels[c] if role(labels[c]) else _ADJUSTMENT.sub("", plain(labels[c])) for c in columns}
    return best(bare, (column for column in columns if is_adjusted(labels[column]) == adjusted), *roles)


def _note_prices_outside(sheet: Sheet, columns: list[int], series: Series, prices: np.ndarray) -> None:
    """Compares the prices with a low and a high that are taken as written."""
    low, high = (_find(name, sheet.labels, columns, sheet.labels[series.price]) for name in ("low", "high"))
    if len(low) != 1 or len(high) != 1:
        return
    lows, highs = _numbers.positive_or_nan(sheet, low[0]), _numbers.positive_or_nan(sheet, high[0])
    share = np.mean((prices < lows * (1 - _ROUNDING)) | (prices > highs * (1 + _ROUNDING)))
    if share > _SHARE_OUTSIDE:
        sheet.notes.append(
            f"{sheet.title(series.price)} is outside the low and the high in {share:.0%} of the rows. It "
            "seems to be adjusted while the open, high and low are not, and no raw close says by how much"
        )
