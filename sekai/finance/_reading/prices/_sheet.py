"""What the steps of reading share: the options, a table as it was found, and the limit on size."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from sekai.utils import _checks

MAX_CELLS = _checks.MAX_ELEMENT_SIZE


class NoTable(ValueError):
    """Nothing that looks like prices, as in a page of notes."""


class ReadOptions(NamedTuple):
    """The checked arguments of `read_prices`, and what is known of the table at hand."""

    price: tuple[str, ...]
    time: tuple[str, ...]
    asset: str | None
    names: tuple[str, ...]
    dayfirst: bool | None
    decimal: str | None
    encoding: str
    nonpositive: str
    fields: tuple[str, ...]  # beside the price and the volume
    notes: list[str]  # to warn of, once the whole source has been read
    name: str = ""  # for an asset that its table does not name
    is_joined: bool = False  # to other tables, for which it needs times


@dataclass
class Sheet:
    """The rows under a header. `cells` has columns `0..K-1`, and its index is the row that errors name."""

    cells: pd.DataFrame
    labels: list[str]
    tickers: list[str] | None  # one for each column, under a two-level header
    decimal: str | None  # None while nothing has settled it
    is_comma_separated: bool = False
    notes: list[str] = field(default_factory=list)  # to warn of

    @cached_property
    def is_numeric(self) -> list[bool]:
        """For each column, whether it is numbers already."""
        return [dtype.kind in "iuf" for dtype in self.cells.dtypes]

    @cached_property
    def largest(self) -> dict[int, float]:
        """For each numeric column, its largest value in the first rows."""
        return self.cells.head(100).select_dtypes(["integer", "floating"]).astype(float).max().to_dict()

    def title(self, column: int) -> str:
        ticker = self.tickers[column] if self.tickers else ""
        label = f"{self.labels[column]} {ticker}".strip()
        return f"column {label!r}" if label else f"column {column + 1}"

    def fault(self, column: int, row: int, what: str) -> ValueError:
        """An error about the cell at position `row`."""
        cell = self.cells[column].iloc[row]
        shown = "nothing" if pd.isna(cell) else f"{str(cell)!r:.60}"
        return ValueError(f"{self.title(column)} has {shown} in row {self.cells.index[row]}, {what}")

    def refuse(self, columns: list[int], bad: np.ndarray, what: str) -> None:
        """Raise for the first `bad` cell of `(rows, columns)`, if there is one."""
        if bad.any():
            row, position = divmod(int(bad.argmax()), len(columns))
            raise self.fault(columns[position], row, what)


def refuse_beyond_limit(rows: int, assets: int) -> None:
    if rows * assets > MAX_CELLS:
        raise ValueError(f"{rows:,} rows times {assets:,} assets is beyond the limit of {MAX_CELLS:,}")
