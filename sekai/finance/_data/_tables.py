"""Arrays, tensors and pandas objects read as validated tables with time on axis 0."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from sekai.finance._data._timestamps import as_timestamps
from sekai.finance._labels import default_names, in_order, is_default_index

_NUMBER_KINDS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")


def as_numbers(name: str, values: Any) -> np.ndarray:
    """A read-only float64 copy of shape `(T,)` or `(T, K)`. Missing values become NaN."""
    if isinstance(values, torch.Tensor):
        values = values.detach().to("cpu", torch.float64).numpy()
    elif isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.float64), np.nan)
    try:
        shape = np.shape(values)
    except ValueError:
        raise ValueError(f"{name} must have rows of equal length") from None
    if len(shape) not in (1, 2):
        got = f"shape {shape}" if shape else f"{values!r:.80}"
        raise ValueError(f"{name} must be an array of shape (rows,) or (rows, columns), got {got}")
    frame = pd.DataFrame(values)
    for label, column in frame.items():
        if pd.api.types.infer_dtype(column) not in _NUMBER_KINDS:
            raise ValueError(f"{name} must hold numbers, but column {label!r} {_first_non_number(column)}")
    table = np.array(frame.astype(np.float64), order="C").reshape(shape)
    table.flags.writeable = False
    return table


def as_columns(table: np.ndarray) -> np.ndarray:
    """A `(T, K)` view of a `(T,)` or `(T, K)` table."""
    return table[:, None] if table.ndim == 1 else table


def as_series(name: str, values: object) -> np.ndarray:
    """Like `as_numbers`, but an infinite value is refused."""
    table = as_numbers(name, values)
    refuse_values(f"{name} must be finite or NaN", table, np.isinf(table))
    return table


def _first_non_number(column: pd.Series) -> str:
    unreadable = (pd.to_numeric(column, errors="coerce").isna() & column.notna()).to_numpy()
    row = int(unreadable.argmax())
    return f"has {column.iloc[row]!r:.40} in row {row}"


def as_names(assets: Any) -> tuple[str, ...]:
    """Unique asset names; a lone string is one name."""
    if not isinstance(assets, Iterable):
        raise ValueError(f"assets must be a list of names, got {assets!r}")
    names = tuple(map(str, [assets] if isinstance(assets, str) else assets))
    repeated = [name for name, times in Counter(names).items() if times > 1]
    if repeated:
        raise ValueError(f"assets must be unique, but {repeated[0]!r} is repeated")
    return names


def column_names(values: object) -> Sequence[Any] | None:
    """The column labels that a DataFrame or Series was given, if any."""
    if isinstance(values, pd.DataFrame) and not is_default_index(values.columns):
        return values.columns
    if isinstance(values, pd.Series) and isinstance(values.name, str):
        return [values.name]
    return None


def is_pandas(values: object) -> bool:
    return isinstance(values, pd.DataFrame | pd.Series)


def own_times(name: str, values: Any, timestamps: np.ndarray) -> np.ndarray | None:
    """The times of a pandas object's rows, unless they are the `timestamps` or are matched by position."""
    if not is_pandas(values) or (is_default_index(values.index) and timestamps.dtype.kind == "M"):
        return None
    stamps = as_timestamps(f"the index of {name}", values.index)
    return None if pd.Index(stamps).equals(pd.Index(timestamps)) else stamps


def align_field(name: str, values: object, n_rows: int, assets: tuple[str, ...]) -> Any:
    """`values` with the columns of the prices, wherever it has labels to match.

    A dict holds a column or a number for each asset, and a Series over the assets a number for each.
    """
    if isinstance(values, Mapping):
        if all(np.ndim(value) == 0 for value in values.values()):
            values = pd.Series(values)
        else:
            try:
                values = pd.DataFrame(dict(values))
            except ValueError as error:
                raise ValueError(f"{name} must have columns of one length: {error}") from None
    if isinstance(values, pd.Series) and _is_over_assets(values, assets):
        row = as_numbers(name, align_columns(name, values.to_frame().T, assets))
        return np.broadcast_to(row, (n_rows, row.shape[1]))
    return align_columns(name, values, assets)


def _is_over_assets(values: pd.Series, assets: tuple[str, ...]) -> bool:
    """Whether the index is of assets and not of times."""
    if len(assets) == 1:
        return values.index.inferred_type == "string" and assets[0] in values.index
    return values.index.dtype.kind != "M" and not (
        is_default_index(values.index) and len(values) != len(assets)
    )


def align_columns(name: str, values: object, assets: Sequence[str]) -> Any:
    """A labelled DataFrame with its columns in the order of `assets`, and anything else as it is."""
    is_labelled = isinstance(values, pd.DataFrame) and not is_default_index(values.columns)
    return in_order(name, values, assets) if is_labelled else values


def refuse_values(rule: str, table: np.ndarray, bad: np.ndarray) -> None:
    """`refuse_cells` for a `(T,)` or `(T, K)` table without labels."""
    table = as_columns(table)
    refuse_cells(rule, table, as_columns(bad), range(table.shape[1]), np.arange(len(table)))


def refuse_cells(
    rule: str, table: np.ndarray, bad: np.ndarray, columns: Sequence[Any], timestamps: np.ndarray
) -> None:
    """Raise a ValueError that names the first `bad` cell of a `(T, K)` table, if there is one."""
    if bad.any():
        row, column = divmod(int(bad.argmax()), bad.shape[1])
        date = f" ({timestamps[row]})" if timestamps.dtype.kind == "M" else ""
        raise ValueError(
            f"{rule}, but column {columns[column]!r} has {table[row, column]} in row {row}{date}"
        )


def by_name(what: str, tables: Any) -> dict[str, Any]:
    if tables is None:
        return {}
    if not isinstance(tables, Mapping | pd.DataFrame) or not all(isinstance(name, str) for name in tables):
        raise ValueError(f"{what} must be a dict from names to arrays, got {tables!r:.80}")
    return dict(tables)


def look_up(what: str, name: str, known: Mapping[str, Any]) -> Any:
    if name not in known:
        raise ValueError(f"the data has no {what} {name!r}; it has {list(known)!r:.200}")
    return known[name]


def timestamps_of(prices: Any, given: Any, n_rows: int) -> np.ndarray:
    if given is None and is_pandas(prices):
        return as_timestamps("timestamps (the index of prices)", prices.index)
    stamps = as_timestamps("timestamps", np.arange(n_rows) if given is None else given)
    if len(stamps) != n_rows:
        raise ValueError(f"timestamps has {len(stamps)} entries for {n_rows} rows of prices")
    return stamps


def assets_of(prices: Any, given: Iterable[str] | None, n_columns: int) -> tuple[str, ...]:
    columns = column_names(prices)
    own = default_names(n_columns) if columns is None else tuple(map(str, columns))
    names = as_names(own if given is None else given)
    if len(names) != n_columns:
        raise ValueError(f"assets has {len(names)} names for {n_columns} columns of prices")
    moved = {new for new, old in zip(names, own, strict=True) if new != old}.intersection(own)
    if moved and columns is not None:
        raise ValueError(
            f"assets= names the columns in order, and would give the name {min(moved)!r} to another column; "
            "reorder with MarketData(frame).select(names), or rename with frame.set_axis(names, axis=1)"
        )
    return names
