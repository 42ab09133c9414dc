"""One date or time of day, as text."""

import datetime
import re
from functools import lru_cache
from typing import Any, NamedTuple

from sekai.finance._data.reading._vocabulary import plain

_MONTH_NAMES = (
    "january janvier januar janner enero gennaio janeiro januari",
    "february fevrier februar febrero febbraio fevereiro februari",
    "march mars marz mrz marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juin juni junio giugno junho",
    "july juillet juli julio luglio julho",
    "august aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october octobre oktober octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december decembre dezember diciembre dicembre dezembro",
)
_MONTHS = {
    name[:length]: month
    for month, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in range(3, len(name) + 1)
    if name[:length] != "jui"
}
_FILLER = re.compile(
    r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?|st|nd|rd|th|de|of|at|[年月日]"
)
_ZONE_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_ZONE_HOURS |= {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_CLOCK_START = re.compile(r"[ Tt_,]+(?=\d\d?:\d\d)|(?<=\d{8})[ T]+(?=\d{4})|(?<=-\d\d-\d\d)(?=Z|[-+]\d\d:)")
_CLOCK = re.compile(
    r"(?:(\d\d?(?=:)|\d\d):?(\d\d)(?::?(\d\d)(?:[.,:](\d{1,9}))?)?)? ?(?:([AP])\.?M\.?)?"
    r" ?([A-Z]{1,4})? ?(?:([-+])(\d\d?):?(\d\d)?)?"
)
SECOND = 10**9


class Day(NamedTuple):
    year: int
    month: int
    day: int
    is_ordered: bool  # False for 01/02/2024, whose month and day may be the other way round
    has_century: bool


def split(text: str) -> tuple[str, str]:
    """The date and the time of day."""
    cut = _CLOCK_START.search(text)
    return (text[: cut.start()], text[cut.end() :]) if cut else (text, "")


@lru_cache(maxsize=4096)
def day(text: str) -> Day | None:
    """The parts of a date, which may be out of range, or None if `text` has another shape."""
    if re.fullmatch(r"\d{8}", text):
        return Day(int(text[:4]), int(text[4:6]), int(text[6:]), True, True)
    if len(text) > 40 or re.search(r"[:;|\t]", text):
        return None
    numbers = re.findall(r"\d+", text)
    words = [word for word in map(plain, re.findall(r"[^\W\d_]+", text)) if not _FILLER.fullmatch(word)]
    sizes = "".join("n" if len(number) <= 2 else "Y" if len(number) == 4 else "?" for number in numbers)
    parts = [int(number) for number in numbers]
    if len(words) == 1 and words[0] in _MONTHS and sizes in ("nY", "nn", "Yn", "Y"):
        year, of_month = (parts + [1])[:2] if sizes[0] == "Y" else parts[::-1]
        return Day(full_year(year), _MONTHS[words[0]], of_month, True, True)
    if words or "," in text.partition(" ")[2] or re.search(r"\d,", text):
        return None
    if sizes == "Ynn" or re.fullmatch(r"\d{4}[-/]\d\d", text):
        return Day(parts[0], parts[1], (parts + [1])[2], True, True)
    if sizes in ("nnY", "nnn"):
        return Day(full_year(parts[2]), parts[0], parts[1], False, sizes == "nnY")
    return None


def full_year(year: int) -> int:
    """Two digits mean the latest such year that has begun, as a history is never in the future."""
    if year >= 100:
        return year
    latest = (datetime.date.today() + datetime.timedelta(days=1)).year  # other time zones may be a day ahead
    return latest - (latest - year) % 100


def clock(text: str) -> tuple[int, int | None] | None:
    """Nanoseconds after midnight and ahead of UTC (None without a zone), or None if `text` is no time."""
    found = _CLOCK.fullmatch(text.strip().upper())
    if not found:
        return None
    hours, minutes, seconds = (int(part or 0) for part in found.groups()[:3])
    fraction, half, zone, sign, zone_hours, zone_minutes = found.groups()[3:]
    if hours > (12 if half else 24) or minutes > 59 or seconds > 59 or (zone and zone not in _ZONE_HOURS):
        return None
    if half:
        hours = hours % 12 + 12 * (half == "P")
    since_midnight = (hours * 3600 + minutes * 60 + seconds) * SECOND + int((fraction or "").ljust(9, "0"))
    if sign:
        return since_midnight, int(f"{sign}60") * (int(zone_hours) * 60 + int(zone_minutes or 0)) * SECOND
    return since_midnight, _ZONE_HOURS[zone] * 3600 * SECOND if zone else None


def is_written_date(cell: Any) -> bool:
    """Whether `cell` is a date that cannot be taken for a number."""
    text = str(cell).strip()
    return not text.replace(".", "", 1).isdecimal() and day(split(text)[0]) is not None


def is_numeric_date(cell: Any) -> bool:
    """Whether `cell` could be a date such as 20240328, or an epoch from 1998 to 2036."""
    compact = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{4}|\d{6})?"
    epoch = r"(?:9|1\d|20)\d{8}(?:\d{3}){0,3}"
    text = f"{cell:f}" if isinstance(cell, float) else str(cell).strip()
    return re.fullmatch(rf"(?:{compact}|{epoch})(?:\.0+)?", text) is not None
