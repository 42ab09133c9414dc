"""A universe whose assets list and delist, with features, leverage and financing."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.fields import parameter
from sekai._parameters.values import highest
from sekai._tensors.portable import as_column, constant, filled, filled_column, is_number
from sekai._tensors.random import Noise
from sekai.dynamics._allocation.base import Allocation, Holdings, Rebalance
from sekai.dynamics._allocation.setup import series_space
from sekai.dynamics._base import Outcome
from sekai.dynamics._on_prices import MAX_WINDOW
from sekai.finance._account._ledger import (
    GROWTH_FLOOR,
    Account,
    Growth,
    Rates,
    shrinking,
    weights_from_exposures,
    weights_from_scores,
)
from sekai.finance._account._rate_tables import funding_table, rate_table
from sekai.finance._account._slots import OwnSlots, SharedSlots
from sekai.finance._data._gaps import halted_rows
from sekai.finance._data._market_data import MarketData
from sekai.finance._labels import default_names, in_order, labels_of
from sekai.finance._prices._table_feeds import halt_tables, with_halts_bridged
from sekai.finance._prices.models._base import MAX_ASSETS, MarketModel
from sekai.finance._prices.models._default import default_market
from sekai.spaces import Box, Dict, MaskedBox
from sekai.utils import _checks as check
from sekai.utils._planned import check_planned_batch

_RATES = ("cash_rate", "margin_rate", "borrow_rate")


def _checked_rate(name: str, rate: Any, **bounds: float) -> float | str:
    """A number, or a name that is looked up once the data is known."""
    return rate if isinstance(rate, str) else check.real(name, rate, **bounds)


@dataclass(frozen=True, eq=False)
class Market(Allocation):
    """Each step rebalances: to scores over the slots and cash, or to signed weights with `allow_short`."""

    data: Any = None
    _: KW_ONLY
    lookback: int = 20
    max_assets: int | None = parameter(None, check.count, at_most=MAX_ASSETS)
    allow_short: bool = parameter(False, check.flag)
    max_leverage: float = parameter(1.0, check.real, above=0, at_most=1e6)
    cash_rate: float | str = parameter(0.0, _checked_rate)
    margin_rate: float | str | None = parameter(None, _checked_rate)
    borrow_rate: float | str = parameter(0.0, _checked_rate, at_least=0)
    delisting_return: Any = 0.0
    privileged_state: bool = parameter(False, check.flag)
    funding: str | None = None
    gaps: str = parameter("delist", check.choice, choices=("delist", "halt"))
    constraints: Any = ()
    max_position: float = parameter(1.0, check.real, above=0, at_most=1e6)
    universe: str = parameter("ordered", check.choice, choices=("ordered", "random"))

    feed: ClassVar[Any]
    assets: ClassVar[tuple[str, ...]]
    seating: ClassVar[OwnSlots]
    _delisting: ClassVar[Tensor]  # [A]
    _from_data: ClassVar[frozenset[str]]  # those of the rates and `funding` that are tables of the feed
    _same_for_all = {**Allocation._same_for_all, "max_position": "it bounds the action space"}
    takes_gaps = True
    masks_actions = True
    read_only = (
        *Allocation.read_only,
        *("max_assets", "allow_short", "privileged_state", "gaps", "max_position", "universe"),
    )
    exposed = ("assets", "n_assets")
    pure = True
    varying = (*Allocation.varying, "max_leverage", "max_position", *_RATES)
    _unused_in_graphs = (*Allocation._unused_in_graphs, "assets", "funding")

    def __post_init__(self) -> None:
        self.assign_parameters()
        if not isinstance(self.funding, str | None):
            raise ValueError(f"funding must be the name of a field of the data, got {self.funding!r:.80}")
        named = (name for name in (*_RATES, "funding") if isinstance(getattr(self, name), str))
        self.assign(_from_data=frozenset(named))
        if self.data is None and self.model is None:
            self.assign(model=self.default_model())
            self.assign(read_only=(*self.read_only, "dt"))  # the model was built from it
        if self.gaps == "halt":
            if self.data is None:
                raise ValueError('gaps="halt" needs a price history: the gaps of a model are delistings')
            self.assign(_has_halts=bool(halted_rows(self.data.mask).any()))
        n = (self.model if self.data is None else self.data).n_assets
        self.assign_parts(n)

        slots, given = self.max_assets or n, self.delisting_return
        assets = default_names(n) if self.data is None else self.data.assets
        names = assets if set(assets) <= set(labels_of(given)) else self._asset_names(n)
        delisting = in_order("delisting_return", given, names)
        delisting = check.reals("delisting_return", delisting, at_least=-1, at_most=1e6)
        check.per_asset("delisting_return", delisting, n)
        bound = self.max_position
        self.assign(
            assets=assets,
            max_assets=slots,
            seating=SharedSlots(n, slots) if slots < n or self.universe == "random" else OwnSlots(n, slots),
            delisting_return=delisting if delisting.ndim else float(delisting),
            _delisting=constant(np.broadcast_to(delisting, n)),
            observation_space=self._observation_space(slots),
            action_space=Box(-bound, bound, (slots,)) if self.allow_short else Box(0.0, 1.0, (slots + 1,)),
        )
        if self.universe == "random":
            self.assign(start_draws=self.start_draws._replace(normals=self.start_draws.normals + n))
        long, short = self.max_leverage, self.max_leverage * self.allow_short
        worst = np.abs(delisting).max() if short else -delisting.min()
        drag = self._largest_drag(long, short)
        self.assign_exposure(long, short, float(worst), drag, overdraws=self.funding is not None)

    def _ledger_tables(self, data: Any, decisions: slice) -> dict[str, np.ndarray]:
        # Interest and funding go on during a halt.
        marked: MarketData | None = with_halts_bridged(data) if self._has_halts else data
        tables = super()._ledger_tables(marked, decisions)
        for name in filter(self._from_data.__contains__, _RATES):
            tables[name] = rate_table(name, getattr(self, name), marked, decisions)
        if self.funding is not None:
            tables["funding"] = funding_table(self.funding, marked)
        return tables if marked is data or marked is None else tables | halt_tables(data, marked)

    def _largest_drag(self, long: float, short: float) -> float:
        """The most that one step's financing can take, holding at most `long` or `short` times equity."""

        def extremes(name: str) -> tuple[float, float]:
            return self.feed.range_of(name) if name in self._from_data else (getattr(self, name),) * 2

        dt, margin = self.dt, extremes("cash_rate" if self.margin_rate is None else "margin_rate")
        worst = Rates(extremes("cash_rate")[0] * dt, margin[1] * dt, extremes("borrow_rate")[1] * dt)
        funding = 0.0 if self.funding is None else max(map(abs, extremes("funding")))
        return worst.largest_drag(long, short) + funding * max(long, short)

    def _derive_constants(self, delisting_return: Tensor) -> dict[str, Tensor]:
        return {"_delisting": delisting_return}

    @property
    def n_assets(self) -> int:
        """How many assets there are, listed or not."""
        return self.feed.n_assets

    def default_model(self) -> MarketModel:
        return default_market(dt=self.dt)

    def _without_effect(self) -> dict[str, str]:
        reasons = super()._without_effect()
        if not self.allow_short:
            reasons["borrow_rate"] = "it is paid on short positions, and allow_short is False"
            reasons["max_position"] = "it bounds signed weights, and allow_short is False; use MaxWeight"
        # Funding is paid from cash, which stays overdrawn until the next trade.
        if highest(self.max_leverage) <= 1 and not (self.funding is not None and self._skips_steps):
            reasons["margin_rate"] = "it is paid on borrowed cash, and max_leverage is at most 1"
        if self.data is not None:
            reasons["privileged_state"] = "it shows a model's hidden state, and a price history has none"
        return reasons

    def _column_names(self) -> dict[str, list[str]]:
        return {"features": list(self.features), "exogenous": list(self.exogenous)}

    def _observation_space(self, slots: int) -> Dict:
        window, inf = (self.lookback, 2 + self.feed.feature_columns), math.inf
        check.elements("max_assets x lookback x (2 + features)", slots, *window, at_most=MAX_WINDOW)
        check_planned_batch("the size of an observation", slots, *window)
        parts = {
            "assets": MaskedBox(-inf, inf, window, max_size=slots),
            "portfolio": Box(-inf, inf, (slots + 1,)),
            "account": Box(-inf, inf, (2,)),
        }
        if self._has_stops:
            parts["entry_returns"] = Box(-inf, inf, (slots,))
        if self.exogenous:
            parts["market"] = series_space(self.feed)
        return Dict(parts)

    def start(self, noise: Noise, opening: Any) -> Holdings:
        order = None
        if self.universe == "random":  # the last draws, so that the prices are those of any other universe
            own = self.feed.start_draws.normals
            queue = noise.normals[:, own:].argsort(1)
            order = torch.stack([queue, queue.argsort(1)], 1)
            noise = noise._replace(normals=noise.normals[:, :own])
        state = super().start(noise, opening)
        return state._replace(
            slots=self.seating.update(None, self.feed.listed(state.feed), order), order=order
        )

    def step(self, state: Holdings, action: Tensor, noise: Noise) -> tuple[Holdings, Outcome]:
        target = self._asset_targets(state, action)
        feed, returns = self.feed.step(state.feed, noise)
        in_market = self._in_market(feed)
        after, outcome = self.hold(state, target, feed, torch.where(in_market, returns, self._delisting))
        account = after.account._replace(weights=torch.where(in_market, after.account.weights, 0.0))
        if not self.feed.has_gaps:
            return after, outcome
        seated = self.feed.listed(feed)
        if self._has_halts and state.slots is not None:  # a halted asset keeps its slot, but gets no new one
            has_slot = self.seating.by_asset(state.slots, (state.slots >= 0).long()) > 0
            seated = seated | (in_market & has_slot)
        slots = self.seating.update(state.slots, seated, state.order)
        return after._replace(account=account, slots=slots), outcome

    def _asset_targets(self, state: Holdings, action: Tensor) -> Tensor:
        slots = self.seating.n_slots
        wanted = torch.where(self.tradable(state), action[:, :slots], 0.0)
        if self.allow_short:
            weights = weights_from_exposures(wanted, as_column(self.max_leverage), self.max_position)
        else:
            weights = weights_from_scores(torch.cat([wanted, action[:, slots:]], 1))
            if self._has_halts or not is_number(self.max_leverage, 1):
                weights = weights * self.room(state)
        target = self.seating.by_asset(state.slots, weights)
        if not self._has_halts:
            return target
        return self._with_frozen(target, state.account.weights, self._halted(state.feed))

    def _at_the_open(
        self, state: Holdings, target: Tensor, feed: Any, returns: Tensor
    ) -> tuple[Account, Growth, Tensor]:
        """Orders lapse for an asset that does not open. If it has delisted, its holders get its `returns`."""
        in_market = self._in_market(feed)
        gap = torch.where(in_market, self.feed.current(feed, "gap"), returns)
        account, growth = self._held_over(state.account, gap)
        held, target = torch.where(in_market, account.weights, 0.0), torch.where(in_market, target, 0.0)
        if self._has_halts:
            target = self._with_frozen(target, held, self._halted(state.feed) | self._halted(feed))
        return account._replace(weights=held), growth, target

    def _halted(self, feed: Any) -> Tensor:
        """[N, A] bool, in a market that has halts."""
        return self.feed.current(feed, "halted")

    def _tradable_assets(self, state: Holdings) -> Tensor:
        return self.seating.by_asset(state.slots, self.tradable(state).long()) > 0

    def _with_frozen(self, target: Tensor, held: Tensor, frozen: Tensor) -> Tensor:
        """[N, A] `held` where `frozen`, and as much of the rest of `target` as `max_leverage` then allows."""
        kept, free = torch.where(frozen, held, 0.0), torch.where(frozen, 0.0, target)
        return kept + free * shrinking(free.abs().sum(-1, keepdim=True), self._room_beside(kept))

    def _room_beside(self, kept: Tensor) -> Tensor:
        return (as_column(self.max_leverage) - kept.abs().sum(-1, keepdim=True)).clamp(min=0)

    def room(self, state: Holdings) -> Tensor:
        weights = state.account.weights
        if not self._has_halts:
            return filled_column(weights, self.max_leverage)
        return self._room_beside(torch.where(self._halted(state.feed), weights, 0.0))

    def held(self, state: Holdings) -> Tensor:
        return self.seating.by_slot(state.slots, state.account.weights)

    def tradable(self, state: Holdings) -> Tensor:
        listed = self.feed.listed(state.feed)
        if self._has_halts:
            return self.seating.by_slot(state.slots, listed.long()) > 0
        return self.seating.occupied(state.slots, listed)

    def _financing(self, state: Holdings, feed: Any, weights: Tensor) -> Tensor | None:
        cash, borrow = self._annual("cash_rate", state), self._annual("borrow_rate", state)
        margin = cash if self.margin_rate is None else self._annual("margin_rate", state)
        interest = Rates(cash * self.dt, margin * self.dt, borrow * self.dt).financing(weights)
        if "funding" not in self._from_data:
            return interest
        paid = (weights * self.feed.current(feed, "funding")).sum(-1)
        return -paid if interest is None else interest - paid

    def _annual(self, rate: str, state: Holdings) -> Any:
        """The rate of that name for the step from `state`: a number, or a tensor [N] or [N, A]."""
        return self.feed.current(state.feed, rate) if rate in self._from_data else getattr(self, rate)

    def _last_cash_rate(self, state: Holdings) -> Tensor:
        """[N] the annual rate of the step that led to `state`; at a start, that of the first step."""
        if "cash_rate" not in self._from_data:
            return filled(state.account.weights[:, 0], self.cash_rate)
        decision_row = self.feed.row(state.feed, state.elapsed) - state.elapsed.clamp(max=1)
        return self.feed.current(decision_row, "cash_rate")

    def slot_assets(self, state: Holdings) -> Tensor:
        """[N, S] each slot's asset, or -1."""
        return self.seating.assets(state.slots, self._in_market(state.feed))

    def mask(self, state: Holdings) -> Tensor:
        tradable = self.tradable(state)
        return tradable if self.allow_short else torch.cat([tradable, torch.ones_like(tradable[:, :1])], 1)

    def observe(self, state: Holdings) -> dict[str, Any]:
        tradable, account = self.tradable(state), state.account
        observation = {
            "assets": {"values": self._asset_windows(state, tradable), "mask": tradable},
            "portfolio": self.with_cash(self.held(state)),
            "account": torch.stack(
                [account.shown_equity().clamp(min=GROWTH_FLOOR).log(), account.weights.abs().sum(-1)], 1
            ),
        }
        if self._has_stops:
            observation["entry_returns"] = self.seating.by_slot(state.slots, self.entry_returns(state))
        if self.exogenous:
            observation["market"] = self.feed.series(state.feed)
        return observation

    def own_info(self, state: Holdings, details: Rebalance) -> dict[str, Any]:
        info: dict[str, Any] = {
            "financing": torch.zeros_like(details.cost) if details.financing is None else details.financing,
            "gross_exposure": state.account.weights.abs().sum(-1),
            "n_assets": self.tradable(state).sum(-1),
            "weights": self.with_cash(self.held(state)),
        }
        if "cash_rate" in self._from_data or "cash_rate" in self._varied_names:
            info["cash_rate"] = self._last_cash_rate(state)
        if details.stopped is not None:
            info["stopped"] = self.seating.by_slot(state.slots, details.stopped.long()) > 0
        if self.privileged_state:
            info["state"] = self.feed.latent(state.feed)
        return info

    def _asset_windows(self, state: Holdings, tradable: Tensor) -> Tensor:
        """[N, S, lookback, F]: the return, whether it is defined, the features and any flags of theirs."""
        assets, widened = self.seating.columns(state.slots), self.seating.widened
        returns = widened(self.feed.window(state.feed, assets).transpose(1, 2))[..., None]
        shown = tradable[:, :, None, None]
        defined = ~returns.isnan() & shown
        parts = [torch.where(defined, returns, 0.0), defined.to(returns.dtype)]
        if self.features:
            features = widened(self.feed.features(state.feed, assets).transpose(1, 2))
            parts.append(torch.where(shown, features.to(returns.dtype), 0.0))
        return torch.cat(parts, 3)
