"""What an env tells its cost model about the market, with the gaps filled from the past and the present."""

import math

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sekai._tensors.trees import Tree
from sekai.finance._account._costs import filled_with_median
from sekai.finance._data._market_data import MarketData
from sekai.finance._prices._feeds import Feed

_FIELDS = ("spread", "volume")


def field_tables(
    data: MarketData | None, requires: frozenset[str], decisions: slice
) -> dict[str, np.ndarray]:
    """The [T, A] tables that a cost model `requires`. NaN is left only in rows where no asset has a value."""
    tables = {}
    for name in filter(requires.__contains__, _FIELDS):
        if data is None or name not in data.fields:
            source = "a simulated market" if data is None else "the data"
            raise ValueError(f"transaction_cost needs the field {name!r}, which {source} does not have")
        values = data.field(name)
        if (negative := np.argwhere((values < 0) & data.mask)).size:
            row, column = negative[0]
            raise ValueError(f"the {name} of {data.assets[column]!r} is negative at row {row}")
        if name == "volume":
            values = pd.DataFrame(np.where(values > 0, values, np.nan)).ffill().to_numpy() * data.prices
        table = filled_with_median(torch.from_numpy(np.where(data.mask, values, np.nan))).contiguous().numpy()
        # No order is placed on these rows. Only a stop after a halt is priced on one, by the last values.
        idle = np.ones(len(data), dtype=bool)
        idle[decisions] = ~data.mask[decisions].any(1)
        table = np.where(idle[:, None], pd.DataFrame(table).ffill().fillna(1.0).to_numpy(), table)
        table = np.ascontiguousarray(table)
        if name == "volume" and np.isnan(table).any():
            row = np.isnan(table).any(1).argmax()
            raise ValueError(f"transaction_cost needs a volume, but no listed asset has had one by row {row}")
        tables[name] = table
    return tables


def cost_inputs(
    feed: Feed, state: Tree, requires: frozenset[str], equity: Tensor, capital: float
) -> dict[str, Tensor]:
    """The inputs in `requires`, at the decision row."""
    inputs = {name: feed.current(state, name) for name in _FIELDS if name in requires}
    if "equity" in requires:
        inputs["equity"] = in_currency(equity, capital)
    if "volatility" in requires:
        inputs["volatility"] = _volatility(feed, state)
    return inputs


def in_currency(equity: Tensor, capital: float) -> Tensor:
    """[N] `capital` times `equity`, as a number that a formula can divide by.

    A wiped-out env that waits for its reset is computed too, and the product can leave the dtype's range.
    """
    limits = torch.finfo(equity.dtype)
    return (capital * torch.where(equity > 0, equity, 1.0)).clamp(limits.tiny, limits.max)


def _volatility(feed: Feed, state: Tree) -> Tensor:
    """[N, A] the deviation of the returns that each window holds, which takes at least two."""
    window = feed.window(state)
    known = ~window.isnan()
    count = known.sum(1)
    divisor = count.clamp(min=1)  # an asset with no returns gets the others' median below
    mean = torch.where(known, window, 0.0).sum(1) / divisor
    volatility = (torch.where(known, window - mean[:, None], 0.0).square().sum(1) / divisor).sqrt()
    if not feed.has_gaps:
        return volatility
    return filled_with_median(torch.where((count >= 2) & feed.listed(state), volatility, math.nan))
