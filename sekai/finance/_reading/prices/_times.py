"""A column of times."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from sekai.finance._reading.prices import _calendar, _vocabulary
from sekai.finance._reading.prices._sheet import Sheet

_COMPACT = {4: "%Y", 6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_EPOCH_UNITS, _EPOCH_SIZES = ("s", "ms", "us", "ns"), (-1, 1e11, 1e14, 1e17, np.inf)
_GROUPED = re.compile(r"^\d{1,3}(?:[,.'\s]\d{3}){2,}$")  # an epoch that a spreadsheet has formatted
_ISO = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?|nan"
_SERIAL_DAYS = (3_000, 80_000)  # a spreadsheet's count of days, from 1908 to 2119
_MIDNIGHTS = (*range(24), 13.5, 14.5, 17.5, 18.5, 19.5, 20.5)  # the hours in UTC at which a zone's day starts
_UNCLEAR_HOURS = (11, 13)  # in UTC: midnight in New Zealand, and the close of weeks that start on Sunday
_ODD_SHARE = 0.25  # of the rows; with no more than that off midnight, the bars are daily

Refuse = Callable[[np.ndarray, str], None]  # raises for the first text that a mask marks


class Times(NamedTuple):
    """Row `i` is at `local[codes[i]]`, which is NaT or NaN if it has no readable time."""

    codes: np.ndarray
    local: np.ndarray
    utc: np.ndarray | None = None  # where the times have a zone
    are_numbers: bool = False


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

    head = pd.Series([str(cell).strip() for cell in distinct[:50]], dtype=object)
    if _as_numbers(head).count() > head.map(_calendar.is_written_date).sum():
        return Times(codes, from_numbers(pd.Series(distinct), sheet.labels[columns[0]]), are_numbers=True)
    texts = pd.Series([str(cell).strip() for cell in distinct.to_numpy(object)], dtype=object)
    if texts.astype("string").str.fullmatch(_ISO).all():
        stamps = pd.to_datetime(texts, format="ISO8601", errors="coerce")
        if stamps.count() == distinct.notna().sum():
            return Times(codes, stamps.to_numpy())
    found = _from_texts(texts, dayfirst, lambda bad, what: sheet.refuse(columns[:1], bad[codes], what))
    return Times(codes, *found)


def axis(sheet: Sheet, times: Times, assets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sorted times, and each row's position among them. `assets` numbers each row's asset.

    Times with a zone become local dates if no asset has two on one day, and otherwise UTC.
    """
    codes, stamps = times.codes, times.local if times.utc is None else _on_midnight(times.local, times.utc)
    # An epoch keeps its time, unless it marks the start of a day that UTC calls the day before.
    is_epoch = times.are_numbers and stamps.dtype.kind == "M"
    if times.utc is not None or (is_epoch and _may_start_next_day(stamps, stamps).mean() > 0.1):
        local, utc = stamps[codes], (stamps if times.utc is None else times.utc)[codes]
        days = local.astype("M8[D]")
        rows = pd.DataFrame({"day": days, "at": local, "asset": assets}).drop_duplicates()
        earlier = days < days.max()  # the last row may be live
        if (local == days).all() or (earlier.any() and not rows.duplicated(["day", "asset"]).any()):
            moved = _fell_a_day_early(sheet, local, utc, assets, is_epoch)
            local = days + moved.astype("m8[D]") if moved.any() or not is_epoch else local
        elif np.unique(days[earlier]).size < 2 or (local != days)[earlier].mean() > _ODD_SHARE:
            local = utc
        codes, stamps = pd.factorize(local)
    found = np.unique(stamps[np.bincount(codes, minlength=len(stamps)) > 0])
    return found, np.searchsorted(found, stamps)[codes]


def _on_midnight(local: np.ndarray, utc: np.ndarray) -> np.ndarray:
    """`local`, less the hour by which a change of the clocks has put some daily bars off their midnight."""
    hour = np.timedelta64(1, "h")
    nearest = (local + 12 * hour).astype("M8[D]")
    is_odd = (abs(local - nearest) == hour) & (local != utc)
    is_other = (abs(local - nearest) > 0 * hour) & ~is_odd  # which a live last row may be
    is_daily = (local == nearest).any() and is_other.sum() <= 1 and len(pd.unique(nearest)) > 2
    return np.where(is_odd & is_daily, nearest, local)


def _hours(stamps: np.ndarray) -> np.ndarray:
    return (stamps - stamps.astype("M8[D]")) / np.timedelta64(1, "h")


def _may_start_next_day(local: np.ndarray, utc: np.ndarray) -> np.ndarray:
    """Which stamps, in UTC or west of it, are the midnight after their date somewhere to the east."""
    there = (utc + np.timedelta64(13, "h")).astype("M8[D]")  # no market is further ahead of UTC
    return (local <= utc) & (local < there) & np.isin(_hours(utc), _MIDNIGHTS)


def _fell_a_day_early(
    sheet: Sheet, local: np.ndarray, utc: np.ndarray, assets: np.ndarray, is_epoch: bool
) -> np.ndarray:
    """Which daily bars are at an eastern midnight: they have Sundays, and no Fridays."""
    late, day = _may_start_next_day(local, utc), pd.DatetimeIndex(local).day_of_week
    marks = (day > 4, day == 4, pd.Series(_hours(utc)).between(*_UNCLEAR_HOURS))
    weekends, fridays, unclear = (np.bincount(assets, late & marked)[assets] for marked in marks)
    early = late & (weekends > 4 * fridays)
    advice = "to choose the dates, give a DataFrame whose times are in the exchange's zone"
    if (moved := early & (unclear == 0)).any():
        sheet.notes.append(
            f"moved daily bars such as {pd.Timestamp(local[moved][0])} to the next day; {advice}"
        )
    undecided = late & (local == utc) & (fridays <= 4 * weekends) & (not is_epoch)
    if (unsure := (early | undecided) & ~moved).any():
        example = pd.Timestamp(utc[unsure][0])
        sheet.notes.append(f"daily bars such as {example} UTC may be the next day's; {advice}")
    return moved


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


def _as_numbers(cells: pd.Series) -> pd.Series:
    texts = cells.astype(str).str.replace(_GROUPED, lambda found: re.sub(r"\D", "", found[0]), regex=True)
    return pd.to_numeric(texts, errors="coerce", dtype_backend="numpy_nullable")


def from_numbers(numbers: pd.Series, label: str) -> np.ndarray:
    """Dates such as 20240328, epochs or spreadsheet days. Other numbers count steps, and stay numbers."""
    numbers = numbers if numbers.dtype.kind in "iuf" else _as_numbers(numbers)
    known = numbers[np.isfinite(numbers.to_numpy(np.float64, na_value=np.nan))]
    if known.empty:
        return np.full(len(numbers), np.nan)
    typical, whole = float(known.median()), bool((known % 1 == 0).all())
    known = known.astype(np.int64 if whole and known.abs().max() < 2**63 else np.float64)
    digits, stamps = len(str(int(typical))), None
    names_dates = _vocabulary.role(label) == "date" or _vocabulary.NAMES_DATES.search(label)
    if whole and digits in _COMPACT and "18" <= str(typical)[:2] <= "20" and (digits >= 8 or names_dates):
        dates = pd.to_datetime(known.astype(str), format=_COMPACT[digits], errors="coerce")
        dates = dates.where(known.between(10 ** (digits - 1), 10**digits))
        stamps = dates if digits <= 8 or dates.count() >= 0.9 * len(known) else None
    if stamps is None and typical >= 1e8:
        # Unit by unit, since an exchange may change its unit within one history.
        units = known.groupby(pd.cut(known.abs(), _EPOCH_SIZES, labels=_EPOCH_UNITS), observed=True)
        stamps = pd.concat(pd.to_datetime(group, unit=unit, errors="coerce") for unit, group in units)
        stamps = stamps.where(stamps < "2200")  # such as the sum in a row of totals
    if stamps is None and names_dates and known.between(*_SERIAL_DAYS).all():
        stamps = pd.to_datetime(known, unit="D", origin="1899-12-30").dt.round("s")
    if stamps is None and names_dates and typical >= 100_000:  # such as 240328, in an unknown order
        return np.full(len(numbers), np.nan)
    return (known if stamps is None else stamps).reindex(numbers.index).to_numpy()


def _from_texts(
    texts: pd.Series, dayfirst: bool | None, refuse: Refuse
) -> tuple[np.ndarray, np.ndarray | None]:
    halves = np.array([_calendar.split(text) for text in texts], object)
    (day_of, day_texts), (clock_of, clock_texts) = map(pd.factorize, halves.T)
    days = _days(day_texts, dayfirst, lambda bad, what: refuse(bad[day_of], what))[day_of]
    clocks, zones = np.array([_calendar.clock(text) or (None, "") for text in clock_texts], object).T
    since_midnight, zones = clocks.astype("m8[ns]")[clock_of], zones[clock_of]
    local = days + since_midnight.astype("m8[us]")
    known = ~np.isnat(local)
    if (since_midnight[known].astype(np.int64) % 1000).any():
        local = days + since_midnight
    if not (zoned := known & (zones != "")).any():
        return local, None
    # Plain dates may come before a live row that has a time and a zone.
    timed = known & (local != days)
    refuse(known & ~zoned & (timed | (timed & (days < days[known].max())).any()), "which lacks a UTC offset")
    utc = local.copy()
    for zone in set(zones[zoned]):
        rows = zoned & (zones == zone)
        try:
            utc[rows] = pd.DatetimeIndex(local[rows]).tz_localize(zone, "NaT", "NaT").tz_convert(None)
        except (KeyError, ValueError):
            refuse(rows, "whose time zone is unknown")
    refuse(known & np.isnat(utc), "which a change of the clocks skips or repeats; give UTC offsets")
    return local, utc


def _days(texts: np.ndarray, dayfirst: bool | None, refuse: Refuse) -> np.ndarray:
    parts = np.array([_calendar.day(text) or (0, 0, 0, False, False) for text in texts], np.int64)
    year, first, second = parts[:, :3].T
    unordered, short = parts[:, 3:].T == 1
    month_first = _dates(year, first, second)
    day_first = np.where(unordered, _dates(year, second, first), month_first)
    if dayfirst is not None or not unordered.any():
        return day_first if dayfirst else month_first

    advice = "say which with dayfirst=True or dayfirst=False"
    only_day_first = np.isnat(month_first) & ~np.isnat(day_first)
    only_month_first = np.isnat(day_first) & ~np.isnat(month_first)
    if only_day_first.any() and only_month_first.any():
        odd = min(only_day_first, only_month_first, key=np.sum)
        refuse(odd, f"but other rows order day and month the other way; {advice}")
    if not (only_day_first | only_month_first).any():
        differ = (day_first != month_first) & ~np.isnat(day_first)
        refuse(differ, f"which is ambiguous: the day or the month may be first; {advice}")
    days = day_first if only_day_first.any() else month_first
    year_first = _dates(first + 2000, second, year % 100)[short]
    if short.any() and np.ptp(year_first) < np.ptp(days[short]):
        refuse(short, "which may begin with the year; if it does not, give dayfirst=")
    return days


def _dates(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """datetime64[D], NaT where there is no such date."""
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months + (day - 1).astype("timedelta64[D]")
    exists = (year > 0) & (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    return np.where(exists, days, np.datetime64("NaT"))
