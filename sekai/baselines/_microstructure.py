"""Baselines for market making, execution and the order book."""

from typing import Any

import torch
from torch import Tensor

from sekai._parameters.settings import solvable_markets
from sekai.baselines._baseline import Baseline, baseline
from sekai.dynamics._execution import Liquidation, OptimalExecution
from sekai.dynamics._hedging.market import Hedging
from sekai.dynamics._market_making.market import Dealer, MarketMaking
from sekai.dynamics._order_book.base import MakesMarkets
from sekai.dynamics._order_book.market import LimitOrderBook
from sekai.dynamics._replay.book_replay import BookReplay
from sekai.dynamics._replay.execution_replay import ExecutionReplay, Working
from sekai.dynamics._signal_trading.market import SignalTrading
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


def _needs_optimum(market: Any) -> None:
    if not isinstance(market, OptimalExecution):  # whose closed form always exists
        for plain in solvable_markets(market):
            plain.problem()


@baseline(MarketMaking, OptimalExecution, Hedging, SignalTrading, requires=_needs_optimum)
def optimal(market: Any, state: Any) -> Tensor:
    """The env's `optimal_action()`."""
    return market.optimal_action(state)


@baseline(OptimalExecution)
def almgren_chriss(market: OptimalExecution, state: Liquidation) -> Tensor:
    """The closed-form schedule, which is optimal."""
    return market.optimal_action(state)


@baseline(OptimalExecution, ExecutionReplay)
def twap(market: Any, state: Any) -> Tensor:
    """Trade the same amount in every period. In a book, that is by market orders, in whole slices."""
    if isinstance(market, ExecutionReplay):
        return _level_and_slices(_NO_QUOTE, _slices_behind(market, state))
    return 1 / market.periods_left(state).to(state.remaining.dtype)


@baseline(OptimalExecution, ExecutionReplay)
def sell_at_once(market: Any, state: Any) -> Tensor:
    """Trade everything in the first period. In a book, that is as many slices as each step allows."""
    if isinstance(market, ExecutionReplay):
        return _level_and_slices(_NO_QUOTE, _slices_for(market, state.left))
    return torch.ones_like(state.remaining)[:, None]


@baseline(ExecutionReplay)
def passive_twap(market: ExecutionReplay, state: Working) -> Tensor:
    """Rest at the best price, and send a market order only for slices that are behind an even schedule."""
    missed = market.lots_behind(state._replace(elapsed=state.elapsed - 1))
    return _level_and_slices(_JOIN, _slices_for(market, missed - market.order_size + 1))


def _slices_behind(market: ExecutionReplay, state: Working) -> Tensor:
    """Rounded to the nearest, so that the schedule is neither early nor late on average."""
    return _slices_for(market, market.lots_behind(state) - market.order_size // 2)


def _slices_for(market: ExecutionReplay, lots: Tensor) -> Tensor:
    """[N] the fewest slices that cover `lots`, as far as an action can."""
    return (-(-lots // market.order_size)).clamp(0, market.max_slices)


def _level_and_slices(level: int, slices: Tensor) -> Tensor:
    return torch.stack([torch.full_like(slices, level), slices], 1)


def _inventory(market: MakesMarkets, state: Any) -> Tensor:
    """[N], right in its sign. The exact book gives this in place of a state."""
    return state if isinstance(state, Tensor) else market.inventory(state)


def _orders(bid: Tensor, ask: Tensor) -> Tensor:
    return torch.stack([bid, ask, torch.full_like(bid, _NO_MARKET_ORDER)], -1)


@baseline(LimitOrderBook, BookReplay)
def inventory_skew(market: MakesMarkets, state: Any) -> Tensor:
    """Join the best price on the side that sheds inventory, and quote two ticks back on the other."""
    held, most = _inventory(market, state), market.max_quote_offset
    behind = min(_BEHIND, most) if most > _JOIN else _NO_QUOTE
    return _orders(torch.where(held <= 0, _JOIN, behind), torch.where(held >= 0, _JOIN, behind))


@baseline(LimitOrderBook, BookReplay)
def join_both_quotes(market: MakesMarkets, state: Any) -> Tensor:
    """Join the best bid and the best ask."""
    level = torch.full_like(_inventory(market, state), _JOIN, dtype=torch.int64)
    return _orders(level, level)


@baseline(LimitOrderBook, BookReplay)
def no_quotes(market: MakesMarkets, state: Any) -> Tensor:
    """Stay out of the book."""
    level = torch.full_like(_inventory(market, state), _NO_QUOTE, dtype=torch.int64)
    return _orders(level, level)
