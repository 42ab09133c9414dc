"""A test for look-ahead: rewrite the future, and see whether the past moves."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from sekai.errors import LookAheadError
from sekai.finance._data._tables import as_columns, as_series
from sekai.utils import _checks


def check_causal(
    fn: Callable[[Any], Any],
    x: Any,
    *,
    n_checks: int = 5,
    rng: np.random.Generator | int | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> None:
    """Raise a LookAheadError if changing the rows of `x` after some row changes `fn(x)` up to that row.

    A pass is evidence and no proof: a leak that touches few rows may need more checks.

    Args:
        fn: a deterministic function that returns a row for each row of its input. It is given float64
            copies: pandas objects with the labels of `x` if `x` is one, and arrays otherwise.
        x: `(T,)` or `(T, N)`.
        n_checks: how many random rows to cut after. The first row and the end of a gap are tried as well.
        rng: a generator or a seed. The default is a fixed seed, so the verdict is repeatable.
        rtol, atol: the change that is tolerated, as in `numpy.isclose`.
    """
    if not callable(fn):
        raise ValueError(f"fn must be a function, got {fn!r:.80}")
    n_checks = _checks.count("n_checks", n_checks)
    rtol, atol = _checks.real("rtol", rtol, at_least=0), _checks.real("atol", atol, at_least=0)
    if not isinstance(rng, np.random.Generator):
        rng = np.random.default_rng(0 if rng is None else _checks.count("rng", rng, at_least=0))
    table = as_columns(as_series("x", x))
    if len(table) < 2 or np.isnan(table).all():
        raise ValueError(f"x must have at least 2 rows and a value that is not NaN, got shape {np.shape(x)}")

    expected = _evaluate(fn, x, table)

    def changed_rows(altered: np.ndarray) -> np.ndarray:
        result = _evaluate(fn, x, altered)
        if result.shape != expected.shape:
            raise LookAheadError(f"later rows change the output's shape, {expected.shape} to {result.shape}")
        return np.nonzero(~np.isclose(result, expected, rtol=rtol, atol=atol, equal_nan=True))[0]

    if changed_rows(table).size:
        raise ValueError("fn must be deterministic, but two calls on the same input differ")
    for cut in _cuts(table, n_checks, rng):
        for future in _futures(table, rng):
            rows = changed_rows(np.concatenate([table[: cut + 1], future[cut + 1 :]]))
            if rows.size and rows[0] <= cut:
                raise LookAheadError(
                    f"{getattr(fn, '__name__', 'fn')} looks ahead: row {rows[0]} of its output changed "
                    f"when only the rows after {cut} of its input did"
                )


def _evaluate(fn: Callable[[Any], Any], x: Any, table: np.ndarray) -> np.ndarray:
    """`fn` of `table`, which is dressed as `x` is."""
    argument: Any = table.reshape(np.shape(x)).copy()
    if isinstance(x, pd.DataFrame):
        argument = pd.DataFrame(argument, index=x.index, columns=x.columns)
    elif isinstance(x, pd.Series):
        argument = pd.Series(argument, index=x.index, name=x.name)
    result = np.asarray(fn(argument), dtype=np.float64).copy()
    if result.shape[:1] != (len(table),):
        raise ValueError(
            f"fn must return one row for each of the {len(table)} in x, got shape {result.shape}"
        )
    return result


def _cuts(table: np.ndarray, n_checks: int, rng: np.random.Generator) -> list[int]:
    """Rows from all over the table, and those at which a backward fill would show."""
    rows = np.arange(len(table) - 1)
    pools = np.array_split(rows, min(n_checks, len(rows)))
    missing = np.isnan(table)
    gap_ends = rows[(missing[:-1] & ~missing[1:]).any(axis=1)]
    return sorted({0, *(int(rng.choice(pool)) for pool in (*pools, gap_ends) if pool.size)})


def _futures(table: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Other tables of this shape. A positive column stays positive, and one without gaps gets none.

    Going both above and below every value exposes a leak of a mere sign or extreme.
    """
    frame = pd.DataFrame(table)
    top = np.nanmax(table)
    bottoms = frame.min().fillna(top).to_numpy()
    jitter = rng.uniform(0.01, 0.1, table.shape)
    yield top + (abs(top) or 1) * jitter
    yield bottoms - np.abs(bottoms) * jitter
    yield rng.permuted(table, axis=0) * (1 - jitter)
    has_gap = np.isnan(table).any(axis=0)
    if has_gap.any():
        yield np.where(has_gap, np.nan, table)
