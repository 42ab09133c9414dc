"""Baselines for market making, execution and the order book."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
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
from sekai.finance._book.recorded import bars
from sekai.finance._book.recorded.data import BookData
from sekai.utils import _checks as check
from sekai.utils._warnings import warn

_NO_QUOTE, _JOIN, _BEHIND, _NO_MARKET_ORDER = 0, 1, 3, 1
_ROUNDING = 1e-6  # lots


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

    return Baseline(quote, (MarketMaking,), name="fixed_" + "_".join(map(str, dict.fromkeys(offsets))))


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
        return _catching_up(market, market.lots_behind(state))
    return 1 / market.periods_left(state).to(state.remaining.dtype)


@baseline(OptimalExecution, ExecutionReplay)
def sell_at_once(market: Any, state: Any) -> Tensor:
    """Trade everything in the first period. In a book, that is as many slices as each step allows."""
    if isinstance(market, ExecutionReplay):
        return _level_and_slices(market, _NO_QUOTE, _slices_for(market, state.left))
    return torch.ones_like(state.remaining)[:, None]


@baseline(ExecutionReplay)
def passive_twap(market: ExecutionReplay, state: Working) -> Tensor:
    """Rest at the best price, and send a market order only for slices that are behind an even schedule."""
    missed = market.lots_behind(state._replace(elapsed=state.elapsed - 1))
    return _level_and_slices(market, _JOIN, _slices_for(market, missed - market.order_size + 1))


def vwap(profile: BookData | Sequence[BookData]) -> Baseline:
    """A baseline whose market orders follow the mean volume by time of day in `profile`.

    That is a recording of other days, or a list with one for each of the env's recordings. An episode in
    whose times of day it has no volume trades evenly.
    """
    profiles: list[Any] = list(profile) if isinstance(profile, list | tuple) else [profile]
    if not (profiles and all(isinstance(one, BookData) for one in profiles)):
        raise ValueError(f"profile must be a BookData, or a list of them, got {profile!r:.80}")
    curves = [bars.VolumeCurve(one._recording) for one in profiles]

    def fits(market: ExecutionReplay) -> None:
        books = market._books()
        if len(profiles) not in (1, len(books)):
            raise ValueError(f"vwap has {len(profiles)} profiles, but the env has {len(books)} recordings")
        for book, own, curve in zip(books, cycle(profiles), cycle(curves), strict=False):
            zones = own._description.zone, book._description.zone
            if all(zones) and zones[0] != zones[1]:
                raise ValueError(
                    f"vwap's profile keeps the time of {zones[0]}, and {book._title} of {zones[1]}"
                )
            if not curve.between(*book._recording.sessions.T).any():
                warn(
                    f"vwap's profile has no volume at the times of day of {book._title}, so it trades evenly"
                )

    def vwap(market: ExecutionReplay, state: Working) -> Tensor:
        first_row = state.row - state.elapsed
        rows = torch.stack([first_row, state.row + 1, first_row + market.n_steps]).cpu().numpy()
        first, after_this_step, end = market._tables.decisions.time.take(rows, mode="clip")
        recording, share_left = market._tables.recording(first_row).cpu().numpy(), np.zeros(len(first))
        for place, curve in enumerate(curves):
            own = recording % len(curves) == place
            share_left[own] = curve.share_after(after_this_step[own], first[own], end[own])
        planned = (torch.from_numpy(share_left).to(first_row.device) * market._lots - _ROUNDING).ceil().long()
        return _catching_up(market, state.left - planned)

    return Baseline(vwap, (ExecutionReplay,), fits)


def participation(rate: float) -> Baseline:
    """A baseline whose market orders keep its lots at `rate` times the volume recorded since the start."""
    rate = check.real("rate", rate, above=0, at_most=1)

    def participation(market: ExecutionReplay, state: Working) -> Tensor:
        volume = market._tables.volume[state.row] - market._tables.volume[state.row - state.elapsed]
        behind = (rate * volume.double()).round().long() - (market._lots - state.left)
        enough_to_finish = state.left + market.order_size // 2
        return _catching_up(market, torch.minimum(behind, enough_to_finish))

    return Baseline(participation, (ExecutionReplay,))


def _catching_up(market: ExecutionReplay, lots: Tensor) -> Tensor:
    """A market order for `lots`, to the nearest slice, so that it is neither early nor late on average."""
    return _level_and_slices(market, _NO_QUOTE, _slices_for(market, lots - market.order_size // 2))


def _slices_for(market: ExecutionReplay, lots: Tensor) -> Tensor:
    """[N] the fewest slices that cover `lots`, as far as an action can."""
    return (-(-lots // market.order_size)).clamp(0, market.max_slices)


def _level_and_slices(market: ExecutionReplay, level: int, slices: Tensor) -> Tensor:
    return _action(market, torch.full_like(slices, level), slices)


def _action(market: Any, *entries: Tensor) -> Tensor:
    """With the smallest size, where quotes have a choice."""
    if sizes := getattr(market, "quote_sizes", None):
        entries += (torch.full_like(entries[0], sizes.index(min(sizes))),)
    return torch.stack(entries, -1)


def _inventory(market: MakesMarkets, state: Any) -> Tensor:
    """[N], right in its sign. The exact book gives this in place of a state."""
    return state if isinstance(state, Tensor) else market.inventory(state)


def _orders(market: MakesMarkets, bid: Tensor, ask: Tensor) -> Tensor:
    return _action(market, bid, ask, torch.full_like(bid, _NO_MARKET_ORDER))


@baseline(LimitOrderBook, BookReplay)
def inventory_skew(market: MakesMarkets, state: Any) -> Tensor:
    """Join the best price on the side that sheds inventory, and quote two ticks back on the other."""
    held, most = _inventory(market, state), market.max_quote_offset
    behind = min(_BEHIND, most) if most > _JOIN else _NO_QUOTE
    return _orders(market, torch.where(held <= 0, _JOIN, behind), torch.where(held >= 0, _JOIN, behind))


@baseline(LimitOrderBook, BookReplay)
def join_both_quotes(market: MakesMarkets, state: Any) -> Tensor:
    """Join the best bid and the best ask."""
    level = torch.full_like(_inventory(market, state), _JOIN, dtype=torch.int64)
    return _orders(market, level, level)


@baseline(LimitOrderBook, BookReplay)
def no_quotes(market: MakesMarkets, state: Any) -> Tensor:
    """Stay out of the book."""
    level = torch.full_like(_inventory(market, state), _NO_QUOTE, dtype=torch.int64)
    return _orders(market, level, level)
