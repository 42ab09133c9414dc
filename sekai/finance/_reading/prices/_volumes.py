"""Volume in units that go with the price, so that their product is the value traded."""

import re
from itertools import permutations

import numpy as np
import pandas as pd

from sekai.finance._reading.prices import _columns, _numbers
from sekai.finance._reading.prices._layouts import Series
from sekai.finance._reading.prices._sheet import Sheet
from sekai.finance._reading.prices._vocabulary import VOLUME, best, is_adjusted, plain, role

_NO_VOLUME = (-1, -9, -99, -999, -9999, -99999)
_SPLIT = np.log(1.2)  # five for four is the smallest usual split, and few dividends are as large
_BEFORE = r"(?i)(?:^|[^a-z]|vol(?:ume)?)"
_CODE = re.compile(rf"{_BEFORE}({_numbers.CODES}|busd|usdc)(?![a-z])")
_MONEY = "dollars?|euros?|currency|ccy|quote|value|notional|amount|amt|cash|fiat|money|turnover|to$"
_IN_CURRENCY = re.compile(rf"{_BEFORE}(?:{_numbers.CURRENCY}|busd|usdc|{_MONEY})(?![a-z])")


def read(
    sheet: Sheet, series: Series, prices: np.ndarray, keys: np.ndarray, tickers: list[str]
) -> np.ndarray:
    """`(rows,)` for these `prices`, NaN if unknown. `keys` `(2, rows)` number each row's time and ticker."""
    if not (found := _candidates(sheet, series)):
        return np.broadcast_to(np.nan, len(prices))
    # A pair's two volumes may be named after either side, but one is the other times the price.
    units = [one for one, other in permutations(found, 2) if _is_worth(sheet, one, prices, other)]
    column = units[0] if units and not is_adjusted(sheet.labels[found[0]]) else found[0]
    volumes = np.where(np.isin(written := _numbers.read(sheet, column), _NO_VOLUME), np.nan, written)
    sheet.refuse([column], (volumes < 0) | (volumes == np.inf), "which cannot be a volume")
    if is_adjusted(sheet.labels[column]) and not is_adjusted(sheet.labels[series.price]):
        sheet.notes.append(f"{sheet.title(column)} is adjusted, but {sheet.title(series.price)} may not be")
    if not units and _names_currency(sheet, column):
        return np.where(_is_base(sheet, column, tickers)[keys[1]], volumes, volumes / prices)
    for cap in _columns.matching(sheet, "market cap", series.others):
        caps = _numbers.positive_or_nan(sheet, cap)  # small ones may be in millions
        if np.mean((np.maximum(volumes, 1e7) < caps) & (caps < volumes * prices)) > 0.5:
            sheet.notes.append("took the volume for currency, since as units it would exceed the market cap")
            return volumes / prices
    is_raw = is_adjusted(sheet.labels[series.price]) and not is_adjusted(sheet.labels[column])
    if is_raw and (closes := best(sheet.labels, series.others, "close", "price")):
        factors = _numbers.positive_or_nan(sheet, closes[0]) / prices
        if (has_split := _has_split(factors, keys)).any():
            sheet.notes.append(f"scaled {sheet.title(column)} for a split in {sheet.title(closes[0])}")
            return np.where(has_split, volumes * factors, volumes)
    return volumes


def _candidates(sheet: Sheet, series: Series) -> list[int]:
    """The best first. One is all zero where a currency has only a count of ticks."""
    labels, wants_adjusted = sheet.labels, is_adjusted(sheet.labels[series.price])
    found = best(labels, series.others, "volume")
    found += [c for c in series.others if not role(labels[c]) and VOLUME.match(plain(labels[c]))]
    found = [column for column in found if column != series.price and _columns.sample(sheet, column)]
    if not wants_adjusted and best(labels, series.others, "adjusted"):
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


def _has_split(factors: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """For each row, whether its asset's factor ever jumps."""
    order = np.lexsort(keys)
    order = order[~np.isnan(factors[order])]
    assets = keys[1, order]
    jumps = (np.abs(np.diff(np.log(factors[order]))) > _SPLIT) & (np.diff(assets) == 0)
    return np.isin(keys[1], assets[1:][jumps])
