"""What a trader sees of a book. Tensors may have any leading axes."""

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


def observation(depth: Tensor, trades: Tensor, mid: Tensor, agent: Tensor) -> dict[str, Any]:
    """Prices in ticks from the `mid`, a float64 that broadcasts over both tables.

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
    """The six numbers or tensors about the trader itself. `time_left` is a fraction of the session."""
    has_bid, has_ask = bid_ahead != NO_QUOTE, ask_ahead != NO_QUOTE
    held = as_float(inventory) / max_inventory
    return [held, time_left, has_bid, has_ask, choose(has_bid, bid_ahead, 0), choose(has_ask, ask_ahead, 0)]


def sides_of_choices(max_quote_offset: int) -> np.ndarray:
    """For each entry of the flat action mask, the side of the order that it sends, or 0 for none."""
    return np.array([0, *[BID] * max_quote_offset, 0, *[ASK] * max_quote_offset, ASK, 0, BID])


def _from_mid(table: Tensor, mid: Tensor, period: int) -> Tensor:
    """`table` has a price in every `period`-th column."""
    is_price = torch.arange(table.shape[-1], device=table.device) % period == 0
    return table - mid * (is_price & (table > 0))
