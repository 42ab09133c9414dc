"""Baselines for market making, execution and the order book."""

from typing import Any

import torch
from torch import Tensor

from sekai.baselines._baseline import Baseline, baseline
from sekai.dynamics._book_trading import MakesMarkets
from sekai.dynamics._execution import Liquidation, OptimalExecution
from sekai.dynamics._market_making import Dealer, MarketMaking
from sekai.dynamics._order_book import LimitOrderBook
from sekai.utils import _checks as check

_NO_QUOTE, _JOIN, _BEHIND, _NO_MARKET_ORDER = 0, 1, 3, 1


@baseline(MarketMaking)
def avellaneda_stoikov(market: MarketMaking, state: Dealer) -> Tensor:
    """The closed-form quotes around the reservation price."""
    return market.avellaneda_stoikov_action(state)


def fixed_quotes(bid: float = 1.0, ask: float | None = None) -> Baseline:
    """A baseline that quotes these distances from the mid, up to `max_offset`. `ask` defaults to `bid`."""
    bid = check.real("bid", bid, at_least=0)
    offsets = (bid, bid if ask is None else check.real("ask", ask, at_least=0))

    def quote(market: MarketMaking, state: Dealer) -> Tensor:
        return torch.stack([torch.full_like(state.drift, min(d, market.max_offset)) for d in offsets], 1)

    quote.__name__ = "fixed_" + "_".join(map(str, dict.fromkeys(offsets)))
    return Baseline(quote, (MarketMaking,))


@baseline(MarketMaking, OptimalExecution, requires=lambda m: isinstance(m, MarketMaking) and m.problem())
def optimal(market: Any, state: Any) -> Tensor:
    """The env's `optimal_action()`."""
    return market.optimal_action(state)


@baseline(OptimalExecution)
def almgren_chriss(market: OptimalExecution, state: Liquidation) -> Tensor:
    """The closed-form schedule, which is optimal."""
    return market.optimal_action(state)


@baseline(OptimalExecution)
def twap(market: OptimalExecution, state: Liquidation) -> Tensor:
    """Sell the same number of shares in every period."""
    return 1 / market.periods_left(state).to(state.remaining.dtype)


@baseline(OptimalExecution)
def sell_at_once(market: OptimalExecution, state: Liquidation) -> Tensor:
    """Sell everything in the first period."""
    return torch.ones_like(state.remaining)[:, None]


def _inventory(market: MakesMarkets, state: Any) -> Tensor:
    """[N], right in its sign. The exact book gives this in place of a state."""
    return state if isinstance(state, Tensor) else market.inventory(state)


def _orders(bid: Tensor, ask: Tensor) -> Tensor:
    return torch.stack([bid, ask, torch.full_like(bid, _NO_MARKET_ORDER)], -1)


@baseline(LimitOrderBook)
def inventory_skew(market: MakesMarkets, state: Any) -> Tensor:
    """Join the best price on the side that sheds inventory, and quote two ticks back on the other."""
    held, most = _inventory(market, state), market.max_quote_offset
    behind = min(_BEHIND, most) if most > _JOIN else _NO_QUOTE
    return _orders(torch.where(held <= 0, _JOIN, behind), torch.where(held >= 0, _JOIN, behind))


@baseline(LimitOrderBook)
def join_both_quotes(market: MakesMarkets, state: Any) -> Tensor:
    """Join the best bid and the best ask."""
    level = torch.full_like(_inventory(market, state), _JOIN, dtype=torch.int64)
    return _orders(level, level)


@baseline(LimitOrderBook)
def no_quotes(market: MakesMarkets, state: Any) -> Tensor:
    """Stay out of the book."""
    level = torch.full_like(_inventory(market, state), _NO_QUOTE, dtype=torch.int64)
    return _orders(level, level)
