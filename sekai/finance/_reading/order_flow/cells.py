"""Checked columns from a block of rows. An error names the file and the row of the first bad cell."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd

from sekai.finance._book.recorded import clock
from sekai.utils._warnings import warn


class Origin(NamedTuple):
    """Where each of N rows came from."""

    title: str
    unit: str  # what the numbers count: "row", "record" or "position"
    numbers: np.ndarray  # (N,)

    def at(self, index: int) -> str:
        return f"{self.title}, {self.unit} {self.numbers[index]}"

    def take(self, chosen: np.ndarray) -> "Origin":
        return self._replace(numbers=self.numbers[chosen])

    def refuse(self, is_bad: np.ndarray, values: object, cause: str) -> None:
        """Raise if any of `(N, ...)` is bad. The first bad one of `values` takes the place of `{}`."""
        if is_bad.any():
            raise ValueError(self._first_fault(is_bad, values, cause))

    def warn(self, is_bad: np.ndarray, values: object, cause: str) -> None:
        """Like `refuse`, but one warning, which also counts the bad rows."""
        if is_bad.any():
            rows = is_bad.reshape(len(is_bad), -1).any(axis=1).sum()
            warn(f"{self._first_fault(is_bad, values, cause)} ({rows:,} in all)")

    def refuse_backward(self, times: np.ndarray) -> None:
        """Raise if `(N,)` nanoseconds ever fall."""
        falls = np.flatnonzero(times[1:] < times[:-1])
        if len(falls):
            before, after = map(clock.shown, times[falls[0] : falls[0] + 2])
            raise ValueError(f"{self.at(falls[0] + 1)}: time runs backwards, from {before} to {after}")

    def _first_fault(self, is_bad: np.ndarray, values: object, cause: str) -> str:
        place = np.unravel_index(is_bad.argmax(), is_bad.shape)
        return f"{self.at(int(place[0]))}: {cause.format(_shown(np.asarray(values)[place]))}"


class Cells(NamedTuple):
    """Some rows of a table, as pandas parsed them."""

    frame: pd.DataFrame
    origin: Origin

    def take(self, chosen: np.ndarray) -> "Cells":
        """The rows that an `(N,)` mask chooses."""
        return self if chosen.all() else Cells(self.frame[chosen], self.origin.take(chosen))

    def numbers(self, column: str, *, may_be_empty: bool = False) -> np.ndarray:
        """`(N,)` float64, with NaN for an empty cell."""
        cells = self._filled(column) if not may_be_empty else self.frame[column]
        if cells.dtype == np.float32:  # by way of its digits, or 0.1 would become 0.100000001
            cells = cells.astype(str).where(cells.notna())
        values = pd.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
        is_unread = ~np.isfinite(values) & cells.notna().to_numpy()
        self.origin.refuse(is_unread, cells, f"{column} is {{}}, which is not a number")
        return values

    def integers(self, column: str) -> np.ndarray:
        """`(N,)` int64. An unsigned id beyond that range wraps around, and so stays distinct."""
        cells = self.frame[column]
        if cells.dtype.kind in "iu" and not cells.hasnans:
            return cells.to_numpy().astype(np.int64, copy=False)
        values = self.numbers(column)
        self.origin.refuse(values % 1 != 0, values, f"{column} is {{}}, which is not a whole number")
        exact = pd.to_numeric(cells)
        if exact.dtype.kind in "iu":
            return exact.to_numpy().astype(np.int64)
        self.origin.refuse(abs(values) > 2**53, values, f"{column} is {{}}, which has lost its last digits")
        return values.astype(np.int64)

    def words(self, column: str) -> tuple[np.ndarray, list[str]]:
        """`(N,)` indices into a list of the distinct texts, in which an empty cell is ""."""
        indices, distinct = pd.factorize(self.frame[column], use_na_sentinel=False)
        return indices, ["" if pd.isna(word) else normalize("NFKC", str(word)).strip() for word in distinct]

    def coded(self, column: str, codes: Mapping[str, int]) -> np.ndarray:
        """`(N,)` int8: the code of each cell's word, in any case."""
        indices, words = self.words(column)
        lowered = {word.lower(): code for word, code in codes.items()}
        is_known = np.array([word.lower() in lowered for word in words], bool)
        cause = f"unknown {column} {{}}; it must be one of {', '.join(filter(None, codes))}"
        self.origin.refuse(~is_known[indices], self.frame[column], cause)
        return np.array([lowered[word.lower()] for word in words], np.int8)[indices]

    def times(self, column: str, of_integers: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`(N,)` nanoseconds in UTC, from datetimes, from ISO text, or from integers by `of_integers`."""
        cells = self._filled(column)
        if cells.dtype.kind != "M" and pd.to_numeric(cells.iloc[:1], errors="coerce").notna().all():
            return of_integers(self.integers(column))
        times = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True).dt.tz_localize(None)
        is_read = times.between(pd.Timestamp(0), pd.Timestamp("2262-01-01")).to_numpy()
        self.origin.refuse(~is_read, cells, f"{column} is {{}}, which is not an ISO time from 1970 on")
        return times.to_numpy("datetime64[ns]").view(np.int64)

    def _filled(self, column: str) -> pd.Series:
        cells = self.frame[column]
        self.origin.refuse(cells.isna().to_numpy(), cells, f"{column} is empty")
        return cells


class Columns(NamedTuple):
    """A whole table, as arrays with one entry for each row of `origin`."""

    arrays: dict[str, np.ndarray]
    origin: Origin


def gathered(blocks: Iterable[Cells], convert: Callable[[Cells], dict[str, np.ndarray]]) -> Columns | None:
    """Convert a table block by block, so that its text is never in memory at once. None if it has no rows."""
    converted = [Columns(convert(block), block.origin) for block in blocks if len(block.frame)]
    if not converted:
        return None
    first = converted[0]
    numbers = np.concatenate([block.origin.numbers for block in converted])
    arrays = {name: np.concatenate([block.arrays[name] for block in converted]) for name in first.arrays}
    return Columns(arrays, first.origin._replace(numbers=numbers))


def _shown(value: object) -> str:
    if isinstance(value, float | np.floating):
        return "(empty)" if np.isnan(value) else f"{value:.15g}"
    return f"{value!r:.60}" if isinstance(value, str) else str(value)
