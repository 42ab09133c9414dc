"""A history in which a gap that ends is a trading halt."""

import numpy as np
import pandas as pd

from sekai.finance._data._gaps import halted_rows
from sekai.finance._data._market_data import MarketData


def with_halts_bridged(data: MarketData) -> MarketData:
    """`data` as a holder is marked: during a halt, the close and any open are the last close before it."""
    halted = halted_rows(data.mask)
    last_close = pd.DataFrame(data.prices).ffill().to_numpy()
    bridged = {
        name: np.where(halted, last_close, data.field(name))
        for name in (data._price_field, "open")
        if name in data.fields
    }
    return data._replace(fields=data._fields | bridged)


def halt_tables(data: MarketData, bridged: MarketData) -> dict[str, np.ndarray]:
    """[T, A] tables for a feed: "halted", and returns in which the row after a halt has the whole jump."""
    halted, log_returns = halted_rows(data.mask), bridged.log_returns()
    simple = np.zeros(halted.shape)
    simple[1:] = np.nan_to_num(bridged.prices[1:] / bridged.prices[:-1] - 1)
    tables = {"halted": halted, "simple": simple, "log": np.where(halted, np.nan, log_returns)}
    return {name: np.ascontiguousarray(table) for name, table in tables.items()}
