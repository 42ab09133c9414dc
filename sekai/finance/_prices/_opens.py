"""A history's returns, split at each row's open."""

import numpy as np

from sekai.finance._data._gaps import some
from sekai.finance._data._market_data import MarketData
from sekai.finance._data._tables import refuse_cells
from sekai.finance._data._timestamps import shown
from sekai.utils._warnings import warn

# Rows in a run, and the log size that each of their gaps passes. Dividends leave an unadjusted open slightly
# off, which takes many rows to tell from chance. A split leaves it far off.
_TELLING_RUNS = ((20, 0.005), (8, 0.03), (4, 0.2))


def open_tables(data: MarketData | None, decisions: slice) -> dict[str, np.ndarray]:
    """[T, A] simple returns: "gap" from the close before a row to its open, and "rest" on to its close.

    Both are 0 unless the asset has both closes. Where it has no open, its close stands in: that is the first
    price that is known to come after the decision.
    """
    if data is None:
        raise ValueError(
            'fill="next_open" needs a price history with opens, and a simulated market has only closes'
        )
    if "open" not in data.fields:
        raise ValueError(
            f'fill="next_open" needs the field "open", but the data has only {list(data.fields)!r:.200}; '
            'read it with read_prices(..., fields=["open"]), or add it with data.with_fields(open=...)'
        )
    closes, opens = data.prices, data.field("open")
    fills = np.zeros(closes.shape, bool)  # where an order from the row before can be filled
    fills[1:] = data.mask[1:] & data.mask[:-1]
    fills[: decisions.start + 1] = False
    what = 'the field "open" must be positive, or NaN where there is no open'
    refuse_cells(what, opens, fills & (opens <= 0), data.assets, data.timestamps)
    _report_missing(data, fills, fills & np.isnan(opens))

    opens = np.where(opens > 0, opens, closes)
    gap, rest = np.zeros(closes.shape), np.zeros(closes.shape)
    gap[1:], rest[1:] = opens[1:] / closes[:-1] - 1, closes[1:] / opens[1:] - 1
    is_undefined = np.isnan(gap) | np.isnan(rest)
    gap[is_undefined] = rest[is_undefined] = 0.0
    _warn_if_unadjusted(data, np.log1p(gap), np.log1p(rest))
    return {"gap": gap, "rest": rest}


def _report_missing(data: MarketData, fills: np.ndarray, missing: np.ndarray) -> None:
    if not missing.any():
        return
    if np.isnan(data.field("open")[data.mask]).all():
        raise ValueError(
            'fill="next_open" needs opens, but the field "open" is NaN wherever there is a price'
        )
    found = [
        f"{asset!r} ({rows.sum()} of {needed} rows, first at {shown(data.timestamps[rows.argmax()])})"
        for asset, rows, needed in zip(data.assets, missing.T, fills.sum(0), strict=True)
        if rows.any()
    ]
    warn(f"there is a close but no open for {some(found)}; orders are filled at the close of such a row")


def _warn_if_unadjusted(data: MarketData, gap: np.ndarray, rest: np.ndarray) -> None:
    """An open on another scale than the close jumps the same way on row after row, and the bar undoes it.

    `gap` and `rest` are log returns [T, A].
    """
    first_rows: dict[int, int] = {}
    for length, size in _TELLING_RUNS:
        one_way = np.abs(_sums(np.sign(gap) * (np.abs(gap) > size), length)) == length
        if one_way.any():
            jumps = _sums(gap, length)
            telling = one_way & (np.abs(jumps + _sums(rest, length)) < np.abs(jumps) / 2)
            first_rows |= {
                int(column): telling[:, column].argmax() for column in np.flatnonzero(telling.any(0))
            }
    found = [
        f"{data.assets[column]!r} (opens {np.expm1(gap[row, column]):+.1%} from the last close at "
        f"{shown(data.timestamps[row])})"
        for column, row in sorted(first_rows.items())
    ]
    if found:
        warn(
            f"the open seems not to be adjusted as the close is for {some(found)}, so fills at it gain or "
            "lose the difference. Multiply it by the adjusted close over the raw close, as "
            'read_prices(..., fields=["open"]) does for a file that has both'
        )


def _sums(table: np.ndarray, length: int) -> np.ndarray:
    """[T - length + 1, A] the sum of the `length` rows from each row on."""
    totals = np.vstack([np.zeros(table.shape[1]), table.cumsum(0)])
    return totals[length:] - totals[:-length]
