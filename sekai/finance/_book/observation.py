"""What a trader sees of a book, for NumPy arrays and for tensors with any leading axes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai.finance._book.accounts import as_float
from sekai.finance._book.rules import ASK, BID, choose
from sekai.spaces import Box, Dict, MaskedBox

NO_QUOTE = -1  # in place of the lots ahead of a quote


def observation_space(levels: int, max_trades: int) -> Dict:
    """The space of `observation`."""
    inf = math.inf
    return Dict(
        book=Box(np.array([-inf, 0, -inf, 0]), inf, (levels, 4)),
        trades=MaskedBox([-inf, 0, -1], [inf, inf, 1], max_size=max_trades),
        agent=Box([-1, 0, 0, 0, 0, 0], [1, 1, 1, 1, inf, inf]),
    )


def observation(depth: Any, trades: Any, mid: Any, agent: Any) -> dict[str, Any]:
    """Prices in ticks from the `mid`, a float64 that broadcasts over both tables. Arrays are changed.

    Args:
        depth: [..., levels, 4] bid price, bid size, ask price and ask size, with zeros past the last level.
        trades: [..., max_trades, 3] price, size and the taker's side, oldest first, and then zeros.
        agent: [..., 6] the `own_state`.
    """
    return {
        "book": _from_mid(depth, mid, 2),
        "trades": {"values": _from_mid(trades, mid, 3), "mask": trades[..., 1] > 0},
        "agent": agent,
    }


def own_state(
    inventory: Any, max_inventory: Any, time_left: Any, bid_ahead: Any, ask_ahead: Any
) -> list[Any]:
    """The six numbers that describe the trader itself. `time_left` is a fraction of the session."""
    queues = (bid_ahead, ask_ahead)
    return [
        as_float(inventory) / max_inventory,
        time_left,
        *[as_float(ahead != NO_QUOTE) for ahead in queues],
        *[as_float(choose(ahead == NO_QUOTE, 0, ahead)) for ahead in queues],
    ]


def sides_of_choices(max_quote_offset: int) -> np.ndarray:
    """For each entry of the flat action mask, the side of the order that it sends, or 0 for none."""
    return np.array([0, *[BID] * max_quote_offset, 0, *[ASK] * max_quote_offset, ASK, 0, BID])


def _from_mid(table: Any, mid: Any, period: int) -> Any:
    """`table` has a price in every `period`-th column."""
    if isinstance(table, Tensor):
        is_price = torch.arange(table.shape[-1], device=table.device) % period == 0
        return table - mid * (is_price & (table > 0))
    prices = table[..., ::period]
    np.subtract(prices, mid, out=prices, where=prices > 0)  # in place, as one env's step is short
    return table
