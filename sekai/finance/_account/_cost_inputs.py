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
        # Nothing is traded on these rows, so any finite value will do.
        idle = np.ones(len(data), dtype=bool)
        idle[decisions] = ~data.mask[decisions].any(1)
        table[idle[:, None] & np.isnan(table)] = 1.0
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
        # A wiped-out env that waits for its reset is priced too.
        in_currency = capital * torch.where(equity > 0, equity, 1.0)
        # The product can leave the range of the dtype, and a cost that divides by it would be NaN.
        limits = torch.finfo(equity.dtype)
        inputs["equity"] = in_currency.clamp(limits.tiny, limits.max)
    if "volatility" in requires:
        inputs["volatility"] = _volatility(feed, state)
    return inputs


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
