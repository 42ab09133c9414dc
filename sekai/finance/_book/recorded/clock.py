"""Moments as a user names them, and as the nanoseconds since 1970 that a recording holds."""

import numbers

import numpy as np
import pandas as pd

from sekai.finance._data._timestamps import is_date
from sekai.utils import _checks as check

SECOND = 10**9
DAY = 86_400 * SECOND
_FARTHEST_SECONDS = 1e9  # 31 years; a larger number is more likely a Unix time


def nanoseconds(name: str, when: object, midnight: int, zone: str) -> int:
    """`when` on a clock that keeps the time of `zone`, which is "" if there is none.

    A number counts seconds from the nanosecond `midnight`. Errors call the argument `name`.
    """
    if is_date(when):
        return _of_date(name, when, zone)
    is_number = isinstance(when, numbers.Real) or getattr(when, "ndim", None) == 0
    if not is_number or isinstance(when, np.timedelta64):
        raise ValueError(_not_a_time(name, when))
    seconds = check.real(name, when, at_least=None, at_most=None)
    if abs(seconds) > _FARTHEST_SECONDS:
        raise ValueError(
            f"{name} counts seconds from the first day's midnight, and {when!r} is decades from it; "
            "pass a Unix time as pandas.Timestamp(value, unit=...)"
        )
    whole, fraction = divmod(seconds, 1)
    return midnight + int(whole) * SECOND + round(fraction * SECOND)


def shown(time: int) -> str:
    """Nanoseconds as a date and time, for a message."""
    return np.datetime_as_string(np.datetime64(int(time), "ns")).rstrip("0").rstrip(".").replace("T", " ")


def _of_date(name: str, when: object, zone: str) -> int:
    # Only ISO text is read, since 01/02/2020 is January in one country and February in another.
    moment = pd.to_datetime(when, format="ISO8601", errors="coerce")
    if moment is pd.NaT:
        raise ValueError(_not_a_time(name, when))
    if moment.tz is not None:
        if not zone:
            raise ValueError(f"{name} must be timezone-naive, as a simulation has no zone, got {when!r}")
        moment = moment.tz_convert(zone).tz_localize(None)
    if not pd.Timestamp.min <= moment <= pd.Timestamp.max:
        raise ValueError(f"{name} must lie between the years 1678 and 2261, got {when!r}")
    return int(moment.as_unit("ns").value)


def _not_a_time(name: str, when: object) -> str:
    return (
        f"{name} must be a date and time such as '2020-01-31 10:00:00', or a number of seconds after the "
        f"first day's midnight, got {when!r:.80}"
    )
