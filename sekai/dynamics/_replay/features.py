"""A user's own columns by time, as of each decision in a recording."""

from typing import Any

import numpy as np
import pandas as pd

from sekai.finance._book.recorded.data import BookData
from sekai.utils import _checks as check

_LARGEST = float(np.finfo(np.float32).max)


def checked_features(features: Any, data: BookData | tuple[BookData, ...]) -> Any:
    """A float64 copy on the recording's clock. For several, a tuple with the same columns in each."""
    if isinstance(data, BookData):
        return _checked("features", features, data)
    if not isinstance(features, list | tuple) or len(features) != len(data):
        raise ValueError(
            f"data is a list of {len(data)} recordings, so features must be a list of as many tables"
        )
    frames = [
        _checked(f"features[{place}]", *pair) for place, pair in enumerate(zip(features, data, strict=True))
    ]
    names = list(frames[0].columns)
    for place, frame in enumerate(frames):
        if set(frame.columns) != set(names):
            raise ValueError(
                f"features[{place}] has the columns {list(frame.columns)}, and features[0] {names}"
            )
    return tuple(frame[names] for frame in frames)


def as_of(features: pd.DataFrame, data: BookData, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For R nanosecond `times`: ((R, F) the last row by then in that session, (R,) whether there is one).

    NaN shows as 0, and so does a row that is missing.
    """
    check.elements("the decisions x the columns of features", len(times), features.shape[1])
    stamps, opens = features.index.asi8, data._recording.sessions[:, 0]
    opens = opens // 10**9 * 10**9  # the first message comes a moment after a row that is stamped at the open
    latest = stamps.searchsorted(times, "right") - 1
    has_a_row = (latest >= 0) & (stamps[latest] >= opens[opens.searchsorted(times, "right") - 1])
    return np.nan_to_num(features.to_numpy()[latest]) * has_a_row[:, None], has_a_row


def _checked(name: str, features: Any, data: BookData) -> pd.DataFrame:
    frame = features.to_frame() if isinstance(features, pd.Series) else features
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(
            f"{name} must be a DataFrame with a time index, as from bars(1), got {type(features).__name__}"
        )
    index = _on_the_clock(name, frame.index, data)
    if frame.empty or frame.columns.has_duplicates:
        raise ValueError(f"{name} needs rows, and columns of distinct names; it has {list(frame.columns)}")
    for column, values in frame.items():
        if not pd.api.types.is_numeric_dtype(values) or pd.api.types.is_complex_dtype(values):
            raise ValueError(f"the column {column!r} of {name} must hold numbers, not {values.dtype}")
    table = frame.to_numpy(np.float64, copy=True, na_value=np.nan)
    for row, column in np.argwhere(abs(table) > _LARGEST)[:1]:
        raise ValueError(
            f"the column {frame.columns[column]!r} of {name} is {table[row, column]} at {index[row]}; "
            "it must be finite in float32, or NaN"
        )
    return pd.DataFrame(table, index, frame.columns)


def _on_the_clock(name: str, index: pd.Index, data: BookData) -> pd.DatetimeIndex:
    if not isinstance(index, pd.DatetimeIndex):
        raise ValueError(
            f"{name} has no time index: it needs a DatetimeIndex, as from set_index(pd.to_datetime(...)), "
            f"but its index holds {index.dtype}"
        )
    if index.hasnans:
        raise ValueError(f"the time index of {name} has no time at position {index.isna().argmax()}")
    if index.tz is not None:
        zone, local = data._description.zone, index.tz_localize(None)
        if not (zone and local.equals(index.tz_convert(zone).tz_localize(None))):
            own, remedy = (zone, f"tz_convert({zone!r})") if zone else ("no zone", "tz_localize(None)")
            raise ValueError(
                f"{name} is in the time zone {index.tz}, and {data._title} in {own}; use {remedy}"
            )
        index = local
    for row in np.flatnonzero(index[1:] < index[:-1])[:1]:
        raise ValueError(
            f"{name} is out of order: {index[row + 1]} follows {index[row]}; sort it with sort_index()"
        )
    return index.as_unit("ns")
