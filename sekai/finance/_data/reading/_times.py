"""A column of times."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from sekai.finance._data.reading import _calendar, _vocabulary
from sekai.finance._data.reading._sheet import Sheet

_COMPACT = {4: "%Y", 6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_EPOCH_UNITS = ((1e17, "ns"), (1e14, "us"), (1e11, "ms"), (1e8, "s"))
_SERIAL_DAYS = (3_000, 80_000)  # a spreadsheet's count of days, from 1908 to 2119


class Times(NamedTuple):
    """Row `i` is at `local[codes[i]]`, which is NaT or NaN if it has no readable time."""

    codes: np.ndarray
    local: np.ndarray
    utc: np.ndarray | None  # where the times have a zone


def read(sheet: Sheet, columns: list[int], dayfirst: bool | None) -> Times:
    """From one column; or a date and a time of day; or a year, a month and a day."""
    cells = [sheet.cells[column] for column in columns]
    if len(cells) == 3:
        joined = _texts(cells[0]) + "-" + _texts(cells[1]) + "-" + _texts(cells[2])
    elif len(cells) == 2:
        joined = _texts(cells[0]).str.removesuffix(" 00:00:00") + " " + _clock_texts(cells[1])
    else:
        joined = cells[0].dt.to_timestamp() if isinstance(cells[0].dtype, pd.PeriodDtype) else cells[0]
    codes, distinct = pd.factorize(joined, use_na_sentinel=False)
    if distinct.dtype.kind == "M":
        utc = None if distinct.tz is None else distinct.tz_convert(None).to_numpy()
        return Times(codes, distinct.tz_localize(None).to_numpy(), utc)

    names_dates = _vocabulary.role(sheet.labels[columns[0]]) == "date"
    if distinct.dtype.kind in "iuf":
        return Times(codes, _from_numbers(pd.Series(distinct), names_dates), None)
    texts = pd.Series([str(cell).strip() for cell in distinct.to_numpy(object)], dtype=object)
    head = texts.head(50)
    if pd.to_numeric(head, errors="coerce").count() > head.map(_calendar.is_written_date).sum():
        numbers = pd.to_numeric(texts, errors="coerce", dtype_backend="numpy_nullable")
        return Times(codes, _from_numbers(numbers, names_dates), None)
    if _are_iso(texts):
        stamps = pd.to_datetime(texts, format="ISO8601", errors="coerce")
        if stamps.count() == distinct.notna().sum():
            return Times(codes, stamps.to_numpy(), None)
    try:
        return Times(codes, *_from_texts(texts, dayfirst))
    except _Doubt as doubt:
        raise sheet.fault(columns[0], int((codes == doubt.position).argmax()), doubt.what) from None


class _Doubt(Exception):
    def __init__(self, position: int, what: str) -> None:
        self.position, self.what = position, what


def _are_iso(texts: pd.Series) -> bool:
    pattern = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?|nan"
    return bool(texts.astype("string").str.fullmatch(pattern).all())


def _texts(cells: pd.Series) -> pd.Series:
    texts = cells.astype("string").fillna("").str.strip()
    return texts.str.replace(r"^(\d+)\.0$", r"\1", regex=True)


def _clock_texts(cells: pd.Series) -> pd.Series:
    """Times of day, with the leading zeros that a number such as 930 or 93000 has lost."""
    texts = _texts(cells).str.removeprefix("0 days ")
    bare = texts.str.isdecimal()
    longest = texts[bare].str.len().max() if bare.any() else 0
    if longest <= 2:
        return texts.mask(bare, texts + ":00")
    padded = texts.str.zfill(6) if longest > 4 else texts.str.zfill(4) + "00"
    return texts.mask(bare, padded.str[:2] + ":" + padded.str[2:4] + ":" + padded.str[4:])


def _from_numbers(numbers: pd.Series, names_dates: bool) -> np.ndarray:
    """Dates such as 20240328, epochs or spreadsheet days. Other numbers count steps, and stay numbers."""
    known = numbers[np.isfinite(numbers.to_numpy(np.float64, na_value=np.nan))]
    if known.empty:
        return np.full(len(numbers), np.nan)
    typical, whole = float(known.median()), bool((known % 1 == 0).all())
    known = known.astype(np.int64 if whole and known.abs().max() < 2**63 else np.float64)
    digits = len(str(int(typical)))
    stamps = None
    if whole and digits in _COMPACT and "18" <= str(typical)[:2] <= "20" and (digits >= 8 or names_dates):
        stamps = pd.to_datetime(known.astype(str), format=_COMPACT[digits], errors="coerce")
        stamps = stamps.where(known.between(10 ** (digits - 1), 10**digits))
        if digits > 8 and stamps.count() < 0.9 * len(known):
            stamps = None
    if stamps is None and typical >= _EPOCH_UNITS[-1][0]:
        # Unit by unit, since an exchange may change its unit within one history.
        sizes = np.digitize(known.abs(), [least for least, _ in _EPOCH_UNITS[:-1]])
        stamps = pd.concat(
            pd.to_datetime(group, unit=_EPOCH_UNITS[size][1], errors="coerce")
            for size, group in known.groupby(sizes)
        )
    if stamps is None and names_dates and known.between(*_SERIAL_DAYS).all():
        stamps = pd.to_datetime(known, unit="D", origin="1899-12-30").dt.round("s")
    if stamps is None and names_dates and typical >= 100_000:  # such as 240328, in an unknown order
        return np.full(len(numbers), np.nan)
    return (known if stamps is None else stamps).reindex(numbers.index).to_numpy()


def _from_texts(texts: pd.Series, dayfirst: bool | None) -> tuple[np.ndarray, np.ndarray | None]:
    halves = np.array([_calendar.split(text) for text in texts], object)
    day_of, day_texts = pd.factorize(halves[:, 0])
    clock_of, clock_texts = pd.factorize(halves[:, 1])
    try:
        days = _days(day_texts, dayfirst)
    except _Doubt as doubt:
        raise _Doubt(int((day_of == doubt.position).argmax()), doubt.what) from None
    clocks = [_calendar.clock(text) or (None, None) for text in clock_texts]
    since_midnight, offsets = np.array(clocks, "timedelta64[ns]")[clock_of].T
    local = days[day_of] + since_midnight.astype("timedelta64[us]")
    if (since_midnight[~np.isnat(local)].astype(np.int64) % 1000).any():
        local = days[day_of] + since_midnight
    if np.isnat(offsets[~np.isnat(local)]).all():
        return local, None
    zoneless = np.isnat(offsets) & ~np.isnat(local)
    if zoneless.any() and since_midnight[~np.isnat(local)].astype(np.int64).any():
        raise _Doubt(int(zoneless.argmax()), "which lacks the UTC offset that other rows have")
    return local, local - np.where(zoneless, np.timedelta64(0), offsets).astype("timedelta64[s]")


def _days(texts: np.ndarray, dayfirst: bool | None) -> np.ndarray:
    parts = np.array([_calendar.day(text) or (0, 0, 0, True, True) for text in texts], np.int64)
    year, first, second = parts[:, :3].T
    unordered, short = parts[:, 3] == 0, parts[:, 4] == 0
    month_first = _dates(year, first, second)
    day_first = np.where(unordered, _dates(year, second, first), month_first)
    if dayfirst is not None or not unordered.any():
        return day_first if dayfirst else month_first

    advice = "say which with dayfirst=True or dayfirst=False"
    only_day_first = np.isnat(month_first) & ~np.isnat(day_first)
    only_month_first = np.isnat(day_first) & ~np.isnat(month_first)
    if only_day_first.any() and only_month_first.any():
        odd = min(only_day_first, only_month_first, key=np.sum)
        raise _Doubt(int(odd.argmax()), f"but other rows order day and month the other way; {advice}")
    differ = (day_first != month_first) & ~np.isnat(day_first)
    if differ.any() and not (only_day_first | only_month_first).any():
        raise _Doubt(int(differ.argmax()), f"which is ambiguous: the day or the month may be first; {advice}")
    days = day_first if only_day_first.any() else month_first
    year_first = _dates(first + 2000, second, year % 100)[short]
    if short.any() and np.ptp(year_first) < np.ptp(days[short]):
        raise _Doubt(int(short.argmax()), "which may begin with the year; if it does not, give dayfirst=")
    return days


def _dates(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """datetime64[D], NaT where there is no such date."""
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months + (day - 1).astype("timedelta64[D]")
    exists = (year > 0) & (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    return np.where(exists, days, np.datetime64("NaT"))
