"""A price history with its dates, asset names and side data."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd

from sekai.finance._data import _alignment, _frequency, _gaps, _long_format, _tables, _timestamps
from sekai.utils import _checks


class MarketData:
    """An immutable history of `T` rows and `N` assets. Every array is a read-only copy.

    Args:
        prices: `(T, N)`, or `(T,)` for one asset; positive, or NaN while an asset is not listed.
            A DataFrame or Series also supplies the timestamps and asset names.
        fields: per-asset tables of the prices' shape, such as `"volume"`, by name.
        timestamps: `(T,)` timezone-naive dates or numbers, strictly increasing; `0..T-1` by default.
        assets: a unique name for each column, in order; `asset_0`, `asset_1`, ... by default.
        exogenous: market-wide series, `(T,)` or `(T, K)`, by name.
        price_field: the field that holds the price, which is read from `fields` without `prices`.
        warmup: leading rows that are only there to be looked back on.

    A field or series given as a labelled pandas object is matched by label, with NaN in rows it lacks.
    A row within a second of a bar belongs to that bar, and any other to the next. Where a bar gets several,
    payments such as `"funding"` and `"dividends"` add up, and of others the last counts, with a warning.
    A field may also be a dict with a column or a number for each asset, or a Series with a number for each.
    Gaps in the prices that look like weekends or holidays get a warning, which slices and copies do not
    repeat.
    """

    __slots__ = ("_assets", "_exogenous", "_fields", "_price_field", "_timestamps", "_warmup")

    def __init__(
        self,
        prices: Any = None,
        *,
        fields: Mapping[str, Any] | None = None,
        timestamps: Any = None,
        assets: Iterable[str] | None = None,
        exogenous: Mapping[str, Any] | None = None,
        price_field: str = "close",
        warmup: int = 0,
    ) -> None:
        fields = _tables.by_name("fields", fields)
        if prices is None:
            if price_field not in fields:
                raise ValueError(f"give prices, or a field named {price_field!r} (the price_field)")
            prices = fields.pop(price_field)
        table = _tables.as_columns(_tables.as_numbers("prices", prices))
        if table.shape[0] < 2 or table.shape[1] < 1:
            raise ValueError(f"prices must have at least 2 rows and 1 column, got shape {table.shape}")
        self._timestamps = _tables.timestamps_of(prices, timestamps, len(table))
        self._assets = _tables.assets_of(prices, assets, table.shape[1])
        self._warmup = _checks.count("warmup", warmup, at_least=0, at_most=len(table) - 1)
        bad = (table <= 0) | np.isinf(table)
        _tables.refuse_cells("prices must be positive and finite", table, bad, self.assets, self.timestamps)

        self._price_field = price_field
        self._fields = {price_field: table} | self._read_fields(fields)
        if not np.array_equal(self.prices, table, equal_nan=True):
            raise ValueError(f"prices and fields[{price_field!r}] differ; give only one of them")
        series = _tables.by_name("exogenous", exogenous)
        self._exogenous = {name: self._read_series(name, series[name]) for name in series}
        _gaps.warn_of_gaps(self.prices, self._timestamps, self._assets)

    @classmethod
    def from_pandas(
        cls,
        prices: pd.DataFrame | pd.Series,
        *,
        fields: Mapping[str, Any] | None = None,
        exogenous: Mapping[str, Any] | pd.DataFrame | None = None,
        price_field: str = "close",
    ) -> "MarketData":
        """Read a frame with a row for each time and a column for each asset. Text dates must be ISO."""
        if not _tables.is_pandas(prices):
            raise ValueError(f"prices must be a DataFrame or a Series, got {type(prices).__name__}")
        return cls(prices, fields=fields, exogenous=exogenous, price_field=price_field)

    @classmethod
    def from_long(
        cls,
        frame: pd.DataFrame,
        *,
        time: str = "date",
        asset: str = "symbol",
        price: str = "close",
        fields: Iterable[str] = (),
    ) -> "MarketData":
        """Read a frame with a row for each time and asset, in any order. The keywords name its columns.

        Times and assets come out sorted. A pair without a row is NaN, and a repeated pair is refused.
        A time that has a payment or is within a second of a bar, and has no price, is no bar of its own.
        """
        timestamps, assets, tables = _long_format.widen(frame, time, asset, price, fields)
        return cls(fields=tables, timestamps=timestamps, assets=assets, price_field=str(price))

    def _read_fields(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        fields = {}
        for name, values in given.items():
            what = f"field {name!r}"
            values = _tables.align_field(what, values, self.n_steps, self.assets)
            table, sums = self._on_bars(what, values, _alignment.is_payment(name))
            table, shape = _tables.as_columns(table), (self.n_steps, self.n_assets)
            if table.shape != shape:
                raise ValueError(f"{what} must have the prices' shape {shape}, got {np.shape(values)}")
            _tables.refuse_cells(
                f"{what} must be finite", table, np.isinf(table), self.assets, self.timestamps
            )
            fields[name] = table
            # Fractions may be payments under another name, which a market's funding= must pay in full.
            if sums is not None and not (np.abs(sums) >= 1).any():
                fields[_alignment.name_of_sum(name)] = _tables.as_numbers(what, sums)
        return fields

    def _on_bars(self, what: str, values: object, adds_up: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """`values` as numbers with a row for each bar, and each bar's sums if it cannot show all its rows."""
        table, stamps = _tables.as_numbers(what, values), _tables.own_times(what, values, self.timestamps)
        if stamps is None:
            return table, None
        aligned, sums = _alignment.on_bars(what, _tables.as_columns(table), stamps, self.timestamps, adds_up)
        return _tables.as_numbers(what, aligned.reshape(self.n_steps, *table.shape[1:])), sums

    def _read_series(self, name: str, values: object) -> np.ndarray:
        what = f"exogenous series {name!r}"
        series, _ = self._on_bars(what, values, _alignment.is_payment(name))
        if len(series) != self.n_steps or series.size == 0:
            raise ValueError(f"{what} must have {self.n_steps} rows of values, got shape {series.shape}")
        table = _tables.as_columns(series)
        columns = range(table.shape[1])
        _tables.refuse_cells(f"{what} must be finite", table, np.isinf(table), columns, self.timestamps)
        return series

    @property
    def prices(self) -> np.ndarray:
        """`(T, N)` float64."""
        return self._fields[self._price_field]

    @property
    def mask(self) -> np.ndarray:
        """`(T, N)` bool: where an asset has a price."""
        listed = ~np.isnan(self.prices)
        listed.flags.writeable = False
        return listed

    @property
    def timestamps(self) -> np.ndarray:
        """`(T,)` datetime64, or numbers."""
        return self._timestamps

    @property
    def assets(self) -> tuple[str, ...]:
        return self._assets

    @property
    def fields(self) -> Mapping[str, np.ndarray]:
        """The `(T, N)` tables by name. `"close"` is the price, unless a separate one was given."""
        return MappingProxyType({"close": self.prices} | self._fields)

    @property
    def exogenous(self) -> Mapping[str, np.ndarray]:
        """The market-wide series by name."""
        return MappingProxyType(self._exogenous)

    @property
    def n_assets(self) -> int:
        return len(self._assets)

    @property
    def n_steps(self) -> int:
        """The number of rows, `T`."""
        return len(self._timestamps)

    @property
    def is_datetime(self) -> bool:
        return self._timestamps.dtype.kind == "M"

    @property
    def warmup(self) -> int:
        """The number of leading rows on which no decision is made."""
        return self._warmup

    @property
    def periods_per_year(self) -> float | None:
        """Rows in a 365.25-day year, so about 261 for weekdays; None without dates.

        Intraday bars with gaps count as bars a day times days a year, so a week and a year of them agree.
        """
        return _frequency.periods_per_year(self._timestamps) if self.is_datetime else None

    def field(self, name: str) -> np.ndarray:
        """The `(T, N)` table called `name`."""
        return _tables.look_up("field", name, self.fields)

    def exogenous_series(self, name: str) -> np.ndarray:
        """The market-wide series called `name`: `(T,)` or `(T, K)`, as it was given."""
        return _tables.look_up("exogenous series", name, self._exogenous)

    def exogenous_width(self, name: str) -> int:
        """The number of columns in a market-wide series."""
        return _tables.as_columns(self.exogenous_series(name)).shape[1]

    def log_returns(self) -> np.ndarray:
        """`(T, N)`: the log return into each row. NaN in the first row and beside a missing price."""
        return np.diff(np.log(self.prices), axis=0, prepend=np.nan)

    def index_of(self, when: object, *, side: str = "left") -> int:
        """The first row at or after `when` (strictly after, with `side="right"`); `T` if there is none."""
        side = _checks.choice("side", side, ("left", "right"))
        return _timestamps.search(self._timestamps, "when", when, side)

    def between(self, start: Any = None, end: Any = None) -> "MarketData":
        """The rows from timestamp `start` up to, but without, `end`."""
        first = None if start is None else _timestamps.search(self._timestamps, "start", start)
        stop = None if end is None else _timestamps.search(self._timestamps, "end", end)
        return self[first:stop]

    def split(self, *boundaries: Any, embargo: int = 0, history: int = 0) -> list["MarketData"]:
        """Cut the history into consecutive parts, one more than there are boundaries.

        Args:
            boundaries: increasing; each is the first row that the earlier part lacks. An int is a row, a
                date rounds forward, and a float between 0 and 1 is a share of the rows after the warm-up.
            embargo: rows skipped after each boundary, before the later part starts.
            history: rows before a later part's start that it gets as `warmup`, as far as there are any.
        """
        embargo = _checks.count("embargo", embargo, at_least=0)
        history = _checks.count("history", history, at_least=0)
        if not boundaries:
            raise ValueError("split needs at least one boundary: a row, a date or a fraction")
        rows = [self._boundary_row(boundary) for boundary in boundaries]
        if rows != sorted(set(rows)):
            raise ValueError(f"boundaries must be strictly increasing, but they fall on rows {rows}")
        parts = [(self._warmup, rows[0], self._warmup)]
        parts += [(row + embargo, stop, history) for row, stop in pairwise([*rows, len(self)])]
        for number, (start, stop, warmup) in enumerate(parts):
            if stop <= start or stop - max(start - warmup, 0) < 2:
                raise ValueError(
                    f"boundaries at rows {rows} of {len(self)}, with embargo {embargo}, leave part "
                    f"{number} too short: it needs 2 rows, and one of them after its warm-up"
                )
        return [self._part(*part) for part in parts]

    def _boundary_row(self, boundary: Any) -> int:
        if _timestamps.is_date(boundary):
            return _timestamps.search(self._timestamps, "boundary", boundary)
        if isinstance(boundary, numbers.Integral):
            return _checks.count("boundary", boundary, at_most=len(self) - 1)
        if not isinstance(boundary, numbers.Real) or not 0 < float(boundary) < 1:
            kinds = "a row (an int), a date or a fraction between 0 and 1"
            raise ValueError(f"a boundary must be {kinds}, got {boundary!r:.80}")
        return self._warmup + round(float(boundary) * (len(self) - self._warmup))

    def walk_forward(
        self,
        train_size: int,
        test_size: int,
        *,
        step: int | None = None,
        embargo: int = 0,
        history: int = 0,
        expanding: bool = False,
    ) -> Iterator[tuple["MarketData", "MarketData"]]:
        """Yield `(train, test)` folds while a whole test part fits. Sizes are in rows, without warm-up.

        Args:
            step: rows from one fold to the next; `test_size` by default.
            embargo: rows skipped between a training part and its test part.
            history: rows before a test part that it gets as `warmup`, as far as there are any.
            expanding: whether every training part starts at the first row.
        """
        embargo = _checks.count("embargo", embargo, at_least=0)
        history = _checks.count("history", history, at_least=0)
        train_size = _checks.count("train_size", train_size, at_least=1 if self._warmup else 2)
        test_size = _checks.count("test_size", test_size, at_least=1 if history else 2)
        step = test_size if step is None else _checks.count("step", step)
        expanding = _checks.flag("expanding", expanding)
        needed, warmup = train_size + embargo + test_size, self._warmup
        if needed > len(self) - warmup:
            raise ValueError(
                f"one fold takes {needed} rows (train_size + embargo + test_size), but the data has "
                f"{len(self) - warmup} after its warm-up"
            )

        def fold(start: int) -> tuple[MarketData, MarketData]:
            train = self._part(warmup if expanding else start, start + train_size, warmup)
            return train, self._part(start + train_size + embargo, start + needed, history)

        return (fold(start) for start in range(warmup, len(self) - needed + 1, step))

    def select(self, assets: str | Iterable[str]) -> "MarketData":
        """The named assets, in the order given."""
        names = _tables.as_names(assets)
        column_of = {asset: column for column, asset in enumerate(self._assets)}
        columns = [_tables.look_up("asset", name, column_of) for name in names]
        fields = {name: table[:, columns] for name, table in self._fields.items()}
        return self._replace(assets=names, fields=fields)

    def with_fields(self, /, **arrays: Any) -> "MarketData":
        """A copy with `(T, N)` fields added or replaced."""
        added, outdated = self._read_fields(arrays), set(map(_alignment.name_of_sum, arrays))
        kept = {name: table for name, table in self._fields.items() if name not in outdated}
        changed = self._replace(fields=kept | added)
        if self._price_field in added and not np.array_equal(changed.mask, self.mask):
            _gaps.warn_of_gaps(changed.prices, self._timestamps, self._assets)
        return changed

    def with_exogenous(self, /, **arrays: Any) -> "MarketData":
        """A copy with market-wide series added or replaced."""
        return self._replace(exogenous=self._exogenous | arrays)

    def __len__(self) -> int:
        return self.n_steps

    def __getitem__(self, rows: slice) -> "MarketData":
        """A run of rows. Warm-up rows inside it remain warm-up."""
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError(f"MarketData takes a run of rows, as in data[10:20], got {rows!r}")
        kept = range(self.n_steps)[rows]
        if len(kept) < 2:
            raise ValueError(f"a history needs at least 2 rows, but the range has {len(kept)} of {self!r}")
        start = min(max(self._warmup, kept.start), kept.stop - 1)
        return self._part(start, kept.stop, start - kept.start)

    def _part(self, start: int, stop: int, history: int) -> "MarketData":
        """Rows `start` to `stop`, with up to `history` earlier ones as warm-up."""
        rows = slice(max(start - history, 0), stop)
        return self._replace(
            fields={name: table[rows] for name, table in self._fields.items()},
            exogenous={name: series[rows] for name, series in self._exogenous.items()},
            timestamps=self._timestamps[rows],
            warmup=start - rows.start,
        )

    def _identity(self) -> dict[str, Any]:
        """The constructor's arguments."""
        return {name.removeprefix("_"): getattr(self, name) for name in MarketData.__slots__}

    def _replace(self, **changes: Any) -> "MarketData":
        return _derived(type(self), self._identity() | changes)

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickled arrays are writeable, so they go through the constructor again.
        return _derived, (type(self), self._identity())

    def __deepcopy__(self, memo: dict[int, Any]) -> "MarketData":
        return self

    def __repr__(self) -> str:
        span = f"{self._timestamps[0]} to {self._timestamps[-1]}"
        return f"MarketData(n_steps={self.n_steps}, n_assets={self.n_assets}, {span})"


def as_market_data(prices: Any) -> MarketData:
    """`prices` as a MarketData, from one of those, a DataFrame, a Series, an array, a list or a tensor."""
    return prices if isinstance(prices, MarketData) else MarketData(prices)


def first_rows(history: Any, count: int) -> Any:
    """The first `count` rows of a MarketData or another table, with no copy and no new checks."""
    if not isinstance(history, MarketData):
        return history.iloc[:count] if _tables.is_pandas(history) else history[:count]
    view = object.__new__(type(history))
    getattr(view, "__dict__", {}).update(getattr(history, "__dict__", {}))  # of a subclass
    view._assets, view._price_field = history._assets, history._price_field
    view._timestamps, view._warmup = history._timestamps[:count], min(history._warmup, count - 1)
    view._fields = {name: table[:count] for name, table in history._fields.items()}
    view._exogenous = {name: series[:count] for name, series in history._exogenous.items()}
    return view


def with_last_row_repeated(data: MarketData) -> MarketData:
    """`data` and one more row, as far after the last as that is after the one before."""
    times, rows = data.timestamps, np.append(np.arange(len(data)), len(data) - 1)
    return data._replace(
        fields={name: table[rows] for name, table in data._fields.items()},
        exogenous={name: series[rows] for name, series in data.exogenous.items()},
        timestamps=np.append(times, times[-1] + (times[-1] - times[-2])),
    )


def start_row(data: MarketData, when: object) -> int:
    """The row that the `start` option names: an int is a row, and a timestamp rounds forward to the next."""
    is_time = data.timestamps.dtype.kind == "f" and isinstance(when, float | np.floating)
    if not (is_time or _timestamps.is_date(when)):
        return _checks.count("start", when, at_least=0, at_most=len(data) - 1)
    row = _timestamps.search(data.timestamps, "start", when)
    if row == len(data):
        raise ValueError(f"start {when} is after the last row, {data.timestamps[-1]}")
    return row


def _derived(kind: type[MarketData], arguments: dict[str, Any]) -> MarketData:
    """A part or a copy of a history, whose gaps were reported when that was made."""
    with _gaps.already_reported():
        return kind(**arguments)
