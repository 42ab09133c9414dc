"""The columns that `fields=` asks for. An open, a high and a low are put on the scale of the price."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from sekai.finance._data.reading import _columns, _numbers
from sekai.finance._data.reading._layouts import Series
from sekai.finance._data.reading._sheet import ReadOptions, Sheet
from sekai.finance._data.reading._vocabulary import PRICES, is_adjusted, meaning, plain

BAR_PRICES = ("open", "high", "low")
_ADJUSTMENT = re.compile(r"(?:un|split)?adj(?:usted|ustment)?")
_ROUNDING = 1e-3  # how far a price may lie outside its bar for being written with fewer digits
_SHARE_OUTSIDE = 0.1  # vendors' highs and lows have a few errors


class Source(NamedTuple):
    """Where a field is, as places among some labels."""

    values: int
    close: int | None  # the close on the scale of the values, if that is not the scale of the price


def find(name: str, labels: Sequence[str], price: str) -> Source | None:
    """The field `name` among one asset's `labels`, whose price is the one labelled `price`."""
    if name not in BAR_PRICES:
        alike = [place for place, label in enumerate(labels) if plain(label) == plain(name)]
        return Source(labels.index(name) if name in labels else alike[0], None) if alike else None
    adjusted = is_adjusted(price)
    if found := _of_kind(labels, (name,), adjusted):
        return Source(found[0], None)
    if found := _of_kind(labels, (name,), not adjusted):
        return Source(found[0], next(iter(_of_kind(labels, PRICES, not adjusted)), None))
    return None


def on_the_scale_of(prices: np.ndarray, source: Source, values_at: Callable[[int], np.ndarray]) -> np.ndarray:
    """The values of `source`, where `values_at` reads a place in the shape of `prices`."""
    values = values_at(source.values)
    if source.close is not None:
        return values * (prices / values_at(source.close))
    return np.where(np.isnan(prices), np.nan, values)


def doubt(name: str, source: Source, labels: Sequence[str], price: str) -> str | None:
    """A note if the field is adjusted otherwise than the price, and nothing tells by how much."""
    label = labels[source.values]
    if name not in BAR_PRICES or source.close is not None or is_adjusted(label) == is_adjusted(price):
        return None
    return f"only one of {label!r} and {price!r} is called adjusted, and there is no second close to scale by"


def read(sheet: Sheet, series: Series, prices: np.ndarray, options: ReadOptions) -> dict[str, np.ndarray]:
    """`(rows,)` for each of `options.fields` that the asset with these `prices` has."""
    if not (options.fields and series.others):
        return {}
    columns = [column for column in (*series.others, series.price) if _columns.sample(sheet, column)]
    labels, price = [sheet.labels[column] for column in columns], sheet.labels[series.price]
    fields = {}
    for name in options.fields:
        if (source := find(name, labels, price)) is None:
            continue
        if name in BAR_PRICES:
            fields[name] = on_the_scale_of(prices, source, lambda at: _as_prices(sheet, columns[at], options))
        else:
            fields[name] = _numbers.read(sheet, columns[source.values])
            sheet.refuse([columns[source.values]], np.isinf(fields[name]), "which is not finite")
        if (note := doubt(name, source, labels, price)) and note not in sheet.notes:
            sheet.notes.append(note)
    if fields.keys() & BAR_PRICES and (share := _share_outside(sheet, columns, series, prices)):
        sheet.notes.append(
            f"{sheet.title(series.price)} is outside the low and the high in {share:.0%} of the rows. It "
            "seems to be adjusted while the open, high and low are not, and no raw close says by how much"
        )
    return fields


def rows_with_any(sheet: Sheet, options: ReadOptions) -> np.ndarray:
    """`(rows,)`: where a field that needs no price beside it, such as a payment, has a value."""
    names = {plain(name) for name in options.fields if name not in BAR_PRICES}
    columns = [column for column, label in enumerate(sheet.labels) if plain(label) in names]
    return sheet.cells[columns].notna().any(axis=1).to_numpy()


def _of_kind(labels: Sequence[str], roles: tuple[str, ...], adjusted: bool) -> list[int]:
    """The places of the labels that have one of `roles` and are `adjusted` or not, the preferred first."""
    ranks = {}
    for place, label in enumerate(labels):
        role, rank = meaning(label)
        if not role:  # such as adjOpen
            role, rank = meaning(_ADJUSTMENT.sub("", plain(label)))
        if role in roles and is_adjusted(label) == adjusted:
            ranks[place] = roles.index(role), rank
    return sorted(ranks, key=ranks.__getitem__)


def _as_prices(sheet: Sheet, column: int, options: ReadOptions) -> np.ndarray:
    return _numbers.as_prices(sheet, [column], _numbers.read(sheet, column), options.nonpositive)


def _share_outside(sheet: Sheet, columns: list[int], series: Series, prices: np.ndarray) -> float:
    """How often the price is outside a low and a high that are taken as written; 0 if that is seldom."""
    labels = [sheet.labels[column] for column in columns]
    low, high = (find(name, labels, sheet.labels[series.price]) for name in ("low", "high"))
    if low is None or high is None or low.close is not None or high.close is not None:
        return 0.0
    lows, highs = (_numbers.positive_or_nan(sheet, columns[source.values]) for source in (low, high))
    outside = (prices < lows * (1 - _ROUNDING)) | (prices > highs * (1 + _ROUNDING))
    return float(outside.mean()) if outside.mean() > _SHARE_OUTSIDE else 0.0
