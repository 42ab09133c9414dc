"""One date or time of day, as text."""

import datetime
import re
import unicodedata
from functools import lru_cache

import pandas as pd

from sekai.finance._reading.prices._vocabulary import plain

_MONTH_NAMES = """january janvier januar janner enero gennaio janeiro januari, february fevrier februar
    febrero febbraio fevereiro februari, march mars marz mrz marzo marco maart mrt, april avril abril aprile,
    may mai mayo maggio maio mei, june juin juni junio giugno junho, july juillet juli julio luglio julho,
    august aout agosto augustus, september septembre septiembre settembre setembro, october octobre oktober
    octubre ottobre outubro, november novembre noviembre novembro, december decembre dezember diciembre
    dicembre dezembro"""
_MONTHS = {
    name[:length]: month
    for month, names in enumerate(_MONTH_NAMES.split(","), 1)
    for name in names.split()
    for length in range(3, len(name) + 1)
    if name[:length] != "jui"
}
_FILLER = re.compile(
    r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?|st|nd|rd|th|de|of|at|[年月日]"
)
_ZONE_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_ZONE_HOURS |= {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONE_HOURS |= {"MSK": 3, "HKT": 8, "SGT": 8, "KST": 9, "AEST": 10, "AEDT": 11}
_ZONES = {name: f"{hours:+03}:00" for name, hours in _ZONE_HOURS.items()} | {"ET": "America/New_York"}
_CLOCK_START = re.compile(
    r"(?i)[ T_,]+(?=\d\d?(?:[:H]\d\d|[- ]?[AP]M))|(?<=\d{8})[ T]+(?=\d{4})|(?<=-\d\d-\d\d)(?=Z|[-+]\d\d:)"
)
_CLOCK = re.compile(
    r"(?i)(?:(\d\d?(?=[:H]|[- ]?[AP]M)|\d\d(?=\d))[:H]?(\d\d)?(?::?(\d\d)(?:[.,:](\d{1,9}))?)?)?"
    r"(?:[- ]?([AP])\.?M\.?(?!\w+/))?"
    r" ?([A-Z]+/[\w/+-]+|[A-Z]{1,4})? ?(?:([-+])(\d\d?):?(\d\d)?(?: [A-Z]+| ?[(\[].*)?)?"
)
# The spellings that pandas reads, each with its format.
_OTHER_DAYS = {r"\d{4}M\d\d": "%YM%m", r"\d{4}-W\d\d-\d": "%G-W%V-%u"}


def split(text: str) -> tuple[str, str]:
    """The date and the time of day."""
    text = unicodedata.normalize("NFKC", text)  # for spaces that do not break
    if text[-5:-4] == " ":  # Unix writes the year last
        text = re.sub(r"( \d\d:\d\d:\d\d(?: \S+)?)( \d{4})$", r"\2\1", text)
    cut = _CLOCK_START.search(text)
    return (text[: cut.start()], text[cut.end() :]) if cut else (text, "")


@lru_cache(maxsize=4096)
def day(text: str) -> tuple[int, int, int, bool, bool] | None:
    """Year, month, day (unchecked), whether the last two may be swapped, and whether the year is short."""
    for pattern, form in _OTHER_DAYS.items():
        if re.fullmatch(pattern, text.upper()):
            start = pd.to_datetime(text.upper(), format=form, errors="coerce")
            return None if start is pd.NaT else (start.year, start.month, start.day, False, False)
    if quarter := re.fullmatch(r"(?i)([12]\d{3})-?Q([1-4])", text):
        return int(quarter[1]), 3 * int(quarter[2]) - 2, 1, False, False
    if re.fullmatch(r"\d{8}", text):
        return int(text[:4]), int(text[4:6]), int(text[6:]), False, False
    if len(text) > 40 or re.search(r"[:;|\t]", text):
        return None
    numbers = re.findall(r"\d+", text)
    words = [word for word in map(plain, re.findall(r"[^\W\d_]+", text)) if not _FILLER.fullmatch(word)]
    sizes = "".join("n" if len(number) <= 2 else "Y" if len(number) == 4 else "?" for number in numbers)
    parts = [int(number) for number in numbers]
    if len(words) == 1 and words[0] in _MONTHS and sizes in ("nY", "nn", "Yn", "Y"):
        year, of_month = (parts + [1])[:2] if sizes[0] == "Y" else parts[::-1]
        return _full_year(year), _MONTHS[words[0]], of_month, False, False
    if words or "," in text.partition(" ")[2] or re.search(r"\d,", text):
        return None
    if sizes == "Ynn" or re.fullmatch(r"\d{4}[-/]\d\d", text):
        return parts[0], parts[1], (parts + [1])[2], False, False
    is_unordered = sizes in ("nnY", "nnn")
    return (_full_year(parts[2]), parts[0], parts[1], True, sizes == "nnn") if is_unordered else None


def _full_year(year: int) -> int:
    """Two digits mean the latest such year that has begun, as a history is never in the future."""
    latest = (datetime.date.today() + datetime.timedelta(days=1)).year  # other time zones may be a day ahead
    return year if year >= 100 else latest - (latest - year) % 100


def clock(text: str) -> tuple[int, str] | None:
    """Nanoseconds after midnight and the zone as pandas names it (or ""), or None if `text` is no time."""
    if not (found := _CLOCK.fullmatch(text.strip())):
        return None
    hours, minutes, seconds = (int(part or 0) for part in found.groups()[:3])
    fraction, half, name, sign, zone_hours, zone_minutes = found.groups("")[3:]
    zone = name if "/" in name or not name else _ZONES.get(name.upper())
    if hours > (12 if half else 24) or minutes > 59 or seconds > 59 or zone is None:
        return None
    if half:
        hours = hours % 12 + 12 * (half in "Pp")
    since_midnight = (hours * 3600 + minutes * 60 + seconds) * 10**9 + int(fraction.ljust(9, "0"))
    return since_midnight, f"{sign}{zone_hours:0>2}:{zone_minutes:0>2}" if sign else zone


def is_written_date(cell: object) -> bool:
    """Whether `cell` is a date that cannot be taken for a number."""
    text = str(cell).strip()
    return not text.replace(".", "", 1).isdecimal() and day(split(text)[0]) is not None


def is_numeric_date(cell: object) -> bool:
    """Whether `cell` could be a date such as 20240328, or an epoch from 1998 to 2036."""
    compact = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{4}|\d{6})?"
    epoch = r"(?:9|1\d|20)\d{8}(?:\d{3}){0,3}"
    text = f"{cell:f}" if isinstance(cell, float) else str(cell).strip()
    return re.fullmatch(rf"(?:{compact}|{epoch})(?:\.0+)?", text) is not None
