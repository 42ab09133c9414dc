"""The fields beside an asset's price: its volume, and those that `fields=` asks for.

An open, a high and a low are put on the scale of the price, and the volume in units that go with it.
"""

import re
from collections.abc import Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from sekai.finance._reading.prices import _columns, _numbers
from sekai.finance._reading.prices._layouts import Series
from sekai.finance._reading.prices._sheet import ReadOptions, Sheet
from sekai.finance._reading.prices._vocabulary import PRICES, VOLUME, best, is_adjusted, plain, role

BAR_PRICES = ("open", "high", "low")
_ADJUSTMENT = re.compile(r"(?:un|split)?adj(?:usted|ustment)?")
_ROUNDING = 1e-3  # how far a price may lie outside its bar for being written with fewer digits
_SHARE_OUTSIDE = 0.1  # vendors' highs and lows have a few errors
_NO_VOLUME = (-1, -9, -99, -999, -9999, -99999)
_SPLIT = np.log(1.2)  # five for four is the smallest usual split, and few dividends are as large
_BEFORE = r"(?i)(?:^|[^a-z]|vol(?:ume)?)"
_CODE = re.compile(rf"{_BEFORE}({_numbers.CODES}|busd|usdc)(?![a-z])")
_MONEY = "dollars?|euros?|currency|ccy|quote|value|notional|amount|amt|cash|fiat|money|turnover|to$"
_IN_CURRENCY = re.compile(rf"{_BEFORE}(?:{_numbers.CURRENCY}|busd|usdc|{_MONEY})(?![a-z])")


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


def volume(
    sheet: Sheet, series: Series, prices: np.ndarray, keys: np.ndarray, tickers: list[str]
) -> np.ndarray:
    """`(rows,)` for these `prices`, NaN if unknown. `keys` `(2, rows)` number each row's time and ticker."""
    labels, is_price_adjusted = sheet.labels, is_adjusted(sheet.labels[series.price])
    closes = [c for c in best(labels, series.others, "close", "price") if not is_adjusted(labels[c])]
    closes = [close for close in closes if is_price_adjusted and _columns.sample(sheet, close)]
    # Vendors adjust a volume for splits alone, so beside a raw close the raw volume tells more.
    if not (found := _volume_columns(sheet, series, wants_adjusted=is_price_adjusted and not closes)):
        return np.broadcast_to(np.nan, len(prices))
    raw = [column for column in found if not is_adjusted(labels[column])]
    # A pair's two volumes may be named after either side, but one is the other times the price.
    units = [one for one, other in permutations(raw, 2) if _is_worth(sheet, one, prices, other)]
    column = units[0] if units and found[0] in raw else found[0]
    volumes = np.where(np.isin(written := _numbers.read(sheet, column), _NO_VOLUME), np.nan, written)
    sheet.refuse([column], (volumes < 0) | (volumes == np.inf), "which cannot be a volume")
    if column not in raw and not is_price_adjusted:
        sheet.notes.append(f"{sheet.title(column)} is adjusted, but {sheet.title(series.price)} may not be")
    if not units and _names_currency(sheet, column):
        return np.where(_is_base(sheet, column, tickers)[keys[1]], volumes, volumes / prices)
    for cap in _columns.matching(sheet, "market cap", series.others):
        caps = _numbers.positive_or_nan(sheet, cap)  # small ones may be in millions
        if np.mean((np.maximum(volumes, 1e7) < caps) & (caps < volumes * prices)) > 0.5:
            sheet.notes.append("took the volume for currency, since as units it would exceed the market cap")
            return volumes / prices
    if not closes or column not in raw:
        return volumes
    factors, has_split = _adjustments(_numbers.positive_or_nan(sheet, closes[0]) / prices, keys)
    if has_split and found == raw:  # a lone volume may have been adjusted without saying so
        sheet.notes.append(f"scaled {sheet.title(column)} for a split in {sheet.title(closes[0])}")
    return volumes * factors


def _volume_columns(sheet: Sheet, series: Series, wants_adjusted: bool) -> list[int]:
    """The best first. One is all zero where a currency has only a count of ticks."""
    labels = sheet.labels
    found = best(labels, series.others, "volume")
    found += [c for c in series.others if not role(labels[c]) and VOLUME.match(plain(labels[c]))]
    found = [column for column in found if column != series.price and _columns.sample(sheet, column)]
    if not is_adjusted(labels[series.price]) and best(labels, series.others, "adjusted"):
        found = [column for column in found if not is_adjusted(labels[column])]

    def faults(column: int) -> tuple[bool, ...]:
        is_zero = not (_numbers.positive_or_nan(sheet, column) > 0).any()
        return is_zero, _names_currency(sheet, column), is_adjusted(labels[column]) != wants_adjusted

    return sorted(found, key=faults) if len(found) > 1 else found


def _is_worth(sheet: Sheet, units: int, prices: np.ndarray, value: int) -> bool:
    shares = pd.Series(
        _numbers.positive_or_nan(sheet, units) / _numbers.positive_or_nan(sheet, value)
    ).dropna()
    misses = (shares * prices[shares.index] - 1).abs()
    return bool(misses.median() < min(0.05, (shares - 1).abs().median() / 2))


def _names_currency(sheet: Sheet, column: int) -> bool:
    cells = "".join(map(str, _columns.sample(sheet, column)))
    return bool(_IN_CURRENCY.search(sheet.labels[column]) or re.search(_numbers.CURRENCY, cells))


def _is_base(sheet: Sheet, column: int, tickers: list[str]) -> np.ndarray:
    """For each ticker, whether the column's currency is what it trades, as EUR is for EURJPY."""
    if not (found := _CODE.search(sheet.labels[column])):
        return np.zeros(len(tickers), bool)
    code, pairs = found[1].lower(), [plain(ticker.split(":")[-1]) for ticker in tickers]
    is_quote = np.array([pair.endswith(code) and pair != code for pair in pairs])
    is_base = ~is_quote & [bool(re.match(rf"{code}(?:$|[a-z]{{3}})", pair)) for pair in pairs]
    if not (is_base | is_quote).all():
        advice = f"if it counts units of {found[1]}, call it 'volume' with names="
        sheet.notes.append(f"divided {sheet.title(column)} by the price, going only by its name; {advice}")
    return is_base


def _adjustments(factors: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, bool]:
    """`factors` with each gap filled from its asset's other rows, and whether an asset's factor jumps."""
    order = np.lexsort(keys)
    assets, ordered = keys[1, order], pd.Series(factors[order])
    if ordered.hasnans:
        ordered = ordered.groupby(assets).ffill().groupby(assets).bfill().fillna(1)
    factors[order] = ordered
    return factors, bool(((np.abs(np.diff(np.log(ordered))) > _SPLIT) & (np.diff(assets) == 0)).any())
