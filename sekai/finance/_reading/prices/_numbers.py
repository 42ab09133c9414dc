"""Numbers as people write them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pandas as pd

from sekai.finance._reading.prices._sheet import Sheet

MISSING = ["", "null", "NULL", "NaN", "nan", "NA", "N/A", "n/a", "#N/A", "None", "-", "--", ".", "ND"]
_MISSING = {word.lower() for word in MISSING} | {"–", "—", "<na>", "nat", "n.a.", "#n/a n/a", "\\n"}
_SIGN = r"[$¢£¤¥\u20a0-\u20bf]"
CODES = "USD|EUR|GBP|GBX|JPY|CHF|CAD|AUD|NZD|CNY|HKD|SGD|INR|KRW|SEK|NOK|DKK|PLN|BRL|MXN|ZAR|RUB|TRY|USDT"
CURRENCY = rf"(?:[A-Z]{{0,2}}{_SIGN}|{CODES}|kr\.?|zł|Kč|Rs\.?|Fr\.|円|元|원)"
_NUMBER = re.compile(
    rf"(?P<before>[-+(]?) ?(?:{CURRENCY} ?)?(?P<sign>[-+(]?)(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)"
    rf"(?:(?P<exponent>[eE][-+]?\d+)| ?(?P<scale>[kKmMbBT]|Mio\.?|Mrd\.?|Md|bn))?"
    rf"(?: ?{CURRENCY})?(?P<end>\)?)"
)
_POWERS = {"k": 3, "m": 6, "mio": 6, "b": 9, "bn": 9, "md": 9, "mrd": 9, "t": 12}
# Groups of two before the last one are India's.
_DIGITS = {
    mark: re.compile(rf"(?:\d*|[1-9]\d{{0,2}}(?:[{group}' ]\d{{2,3}})*[{group}' ]\d{{3}})(?:[{mark}]\d*)?")
    for mark, group in (".,", ",.")
}
_PLAIN = {".": str.maketrans("", "", ",' "), ",": str.maketrans(",", ".", ".' ")}
_ENOUGH_VOTES = 200
_NOT_A_PRICE = (
    "but a price must be positive and finite, and a return is no price. price= chooses another column, "
    "nonpositive='abs' drops a minus sign, and nonpositive='missing' takes what is not positive for a gap"
)


def is_missing(cell: object) -> bool:
    return cell.strip().lower() in _MISSING if isinstance(cell, str) else bool(pd.isna(cell))


def is_number(cell: object) -> bool:
    found = _match(str(cell))
    return found is not None and bool(_marks(found))


def _match(text: str) -> re.Match[str] | None:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("’", "'")
    return _NUMBER.fullmatch(text.strip().strip('"'))


def _marks(number: re.Match[str]) -> list[str]:
    """The decimal marks under which the digits make sense."""
    return [mark for mark, pattern in _DIGITS.items() if pattern.fullmatch(number["digits"])]


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """The decimal mark that the text among `cells` shows, or None if every number allows both."""
    allowed = (_marks(number) for cell in cells if isinstance(cell, str) and (number := _match(cell)))
    votes = Counter(islice((marks[0] for marks in allowed if len(marks) == 1), _ENOUGH_VOTES))
    return max(votes, key=votes.__getitem__, default=None)


def shows_thousands(cells: pd.Series) -> bool:
    """Whether a number such as 1,010 is next to one such as 998, and within a factor of two of it."""
    numbers = (_match(str(cell)) for cell in cells.dropna())
    digits = (number["digits"] for number in numbers if number and not number["scale"])
    for pair in pairwise(digits):
        plain, grouped = sorted(pair, key=len)
        is_mixed = plain.isdecimal() and re.fullmatch(r"\d{1,3},\d{3}", grouped)
        if is_mixed and 0.5 <= float(plain) / max(float(grouped.replace(",", "")), 1) <= 2:
            return True
    return False


def read(sheet: Sheet, column: int) -> np.ndarray:
    """`(rows,)` float64, NaN where a value is missing. Other text is refused."""
    cells = sheet.cells[column]
    if cells.dtype.kind in "iuf":
        return cells.to_numpy(np.float64, na_value=np.nan)
    codes, distinct = pd.factorize(cells.to_numpy(object))
    values = np.full(len(distinct) + 1, np.nan, object)  # the last is for the code of a missing cell
    for code, cell in enumerate(distinct):
        try:
            values[code] = _plain(cell, sheet.decimal)
        except ValueError as error:
            raise sheet.fault(column, int((codes == code).argmax()), str(error)) from None
    # The parser of clean files, so that a number has the same bits however it was written.
    return pd.to_numeric(values).astype(np.float64)[codes]


def positive_or_nan(sheet: Sheet, column: int) -> np.ndarray:
    """The positive numbers of a column that is only compared with, so that a fault in it is no error."""
    try:
        return np.where(((values := read(sheet, column)) > 0) & (values < np.inf), values, np.nan)
    except ValueError:
        return np.full(len(sheet.cells), np.nan)


def table(sheet: Sheet, columns: list[int]) -> np.ndarray:
    """`(rows, columns)`, as `read` gives each."""
    if all(sheet.is_numeric[column] for column in columns):
        return sheet.cells[columns].to_numpy(np.float64, na_value=np.nan)
    return np.array([read(sheet, column) for column in columns]).T


def as_prices(sheet: Sheet, columns: list[int], values: np.ndarray, nonpositive: str) -> np.ndarray:
    """The `values` of `columns`, positive or NaN, with the others treated as `nonpositive` says."""
    if nonpositive != "raise":
        values = np.abs(values) if nonpositive == "abs" else values
        values = np.where(values > 0, values, np.nan)
    sheet.refuse(columns, (values <= 0) | (values == np.inf), _NOT_A_PRICE)
    return values


def _plain(cell: Any, decimal: str | None) -> str | float:
    if is_missing(text := str(cell)):
        return np.nan
    if isinstance(cell, float) or text.strip().lower().lstrip("+-") in ("inf", "infinity"):
        return float(cell)
    number = _match(text)
    marks = _marks(number) if number else []
    if not number or not marks or ("(" in number["before"] + number["sign"]) != bool(number["end"]):
        raise ValueError("which is text among numbers")
    if not isinstance(cell, str):
        return float(cell)
    digits = number["digits"]
    if decimal is None and len(marks) == 2 and ("." in digits or "," in digits):
        raise ValueError("which is ambiguous; give the decimal mark with decimal='.' or decimal=','")
    if decimal is not None and decimal not in marks:
        raise ValueError(f"which is not a number under decimal={decimal!r}")
    sign = "-" if {"-", "("} & {number["before"], number["sign"]} else ""
    power = f"e{_POWERS[number['scale'].lower().rstrip('.')]}" if number["scale"] else ""
    return sign + digits.translate(_PLAIN[decimal or marks[0]]) + (number["exponent"] or power)
