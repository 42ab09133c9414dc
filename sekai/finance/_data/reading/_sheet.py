"""What the steps of reading share: the options, a table as it was found, and the limit on size."""

import codecs
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from sekai.utils import _checks

MAX_CELLS = _checks.MAX_ELEMENT_SIZE


class NoTable(ValueError):
    """Nothing that looks like prices, as in a page of notes."""


@dataclass(frozen=True)
class ReadOptions:
    price: tuple[str, ...]
    time: tuple[str, ...]
    asset: str | None
    names: tuple[str, ...]
    dayfirst: bool | None
    decimal: str | None
    encoding: str

    @classmethod
    def checked(
        cls, price: Any, time: Any, asset: Any, names: Any, dayfirst: Any, decimal: Any, encoding: Any
    ) -> "ReadOptions":
        if not isinstance(asset, str | None):
            raise ValueError(f"asset must be the name of a column, got {asset!r}")
        if len(times := _checks.names("time", time)) > 2:
            raise ValueError(f"time must name one column, or a date and a time of day, got {time!r}")
        try:
            codecs.lookup(encoding)
        except (LookupError, TypeError):
            raise ValueError(f"encoding= must name an encoding such as 'cp1252', got {encoding!r}") from None
        return cls(
            _checks.names("price", price),
            times,
            asset,
            _checks.names("names", names),
            None if dayfirst is None else _checks.flag("dayfirst", dayfirst),
            None if decimal is None else _checks.choice("decimal", decimal, (".", ",")),
            encoding,
        )


@dataclass
class Sheet:
    """The rows under a header. `cells` has columns `0..K-1`, and its index is the row that errors name."""

    cells: pd.DataFrame
    labels: list[str]
    tickers: list[str] | None  # one for each column, under a two-level header
    decimal: str | None  # None while nothing has settled it
    is_comma_separated: bool = False

    @cached_property
    def is_numeric(self) -> list[bool]:
        """For each column, whether it is numbers already."""
        return [dtype.kind in "iuf" for dtype in self.cells.dtypes]

    def title(self, column: int) -> str:
        ticker = self.tickers[column] if self.tickers else ""
        label = f"{self.labels[column]} {ticker}".strip()
        return f"column {label!r}" if label else f"column {column + 1}"

    def fault(self, column: int, row: int, what: str) -> ValueError:
        """An error about the cell at position `row`."""
        cell = self.cells[column].iloc[row]
        shown = "nothing" if pd.isna(cell) else f"{str(cell)!r:.60}"
        return ValueError(f"{self.title(column)} has {shown} in row {self.cells.index[row]}, {what}")


def refuse_beyond_limit(rows: int, assets: int) -> None:
    if rows * assets > MAX_CELLS:
        raise ValueError(f"{rows:,} rows times {assets:,} assets is beyond the limit of {MAX_CELLS:,}")
