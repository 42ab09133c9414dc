"""Snapshots of earlier formats, brought to the present one a format at a time."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.trees import named_leaves
from sekai.dynamics import Dynamics
from sekai.dynamics._allocation.base import Allocation
from sekai.dynamics._hedging.underlying import OnUnderlying
from sekai.dynamics._order_book.market import BookState, LimitOrderBook
from sekai.dynamics._replay.base import Replaying
from sekai.finance._book.accounts import TraderAccount
from sekai.finance._book.batched import traders
from sekai.finance._book.batched.matcher import Orders
from sekai.finance._book.batched.state import Books
from sekai.finance._book.rules import Decision
from sekai.finance._data._frequency import periods_per_year
from sekai.finance._data._timestamps import periods_over_span
from sekai.utils._fingerprint import fingerprint
from sekai.utils._warnings import warn

_MARKET = "rows/market/"
_VOLUME = re.compile(r"(?<=, volume=array)\([\d, ]+\)#\w+")  # its digest, in the fingerprint of a history
_OWNER_BITS = 7  # of a packed order in format 1


def migrated(snapshot: Mapping[str, Any], market: Dynamics) -> Mapping[str, Any]:
    """The `snapshot` of an env of `market`, with the tensors and fingerprints of the present format."""
    try:
        for migrate in (_from_format_1, _from_format_2)[snapshot["format"] - 1 :]:
            snapshot = migrate(snapshot, market)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"the snapshot is damaged: its tensors cannot be read ({error!r})") from error
    return snapshot


def _from_format_1(snapshot: Mapping[str, Any], market: Dynamics) -> dict[str, Any]:
    """Format 2 keeps sums in float64 and corrects some fingerprints."""
    tensors, of_market = {}, {}
    for name, leaf in snapshot["tensors"].items():
        if name.startswith(_MARKET):
            of_market[name.removeprefix(_MARKET)] = leaf
        else:
            tensors[name] = leaf.double() if re.fullmatch(r"rows/layers/\d+/episode_return", name) else leaf
    own, earlier = market._fingerprints(), {}
    if isinstance(market, Allocation):
        of_market |= {
            path: of_market[path].double() for path in of_market.keys() & {"account/equity", "feed/climb"}
        }
        earlier = _format_1_fingerprints(market)
    elif isinstance(market, LimitOrderBook):
        of_market = dict(named_leaves(_unpacked_book(of_market, market)))
    tensors |= {_MARKET + path: leaf for path, leaf in of_market.items()}
    parameters = {
        name: own[name] if name in earlier and saved == earlier[name] else saved
        for name, saved in snapshot["parameters"].items()
    }
    return {**snapshot, "tensors": tensors, "parameters": parameters}


def _format_1_fingerprints(market: Allocation) -> dict[str, str]:
    """Other fingerprints that format 1 may have for the same arguments."""
    # It took a Series by its values in the order given, not in the assets' order.
    earlier = {name: fingerprint(given) for name, given in market._as_given}
    periods = None if market.data is None else market.data.periods_per_year
    # Its default dt was the data's span in years, divided by its steps.
    if periods and market.dt == 1 / periods:
        earlier["dt"] = fingerprint(1 / periods_over_span(market.data.timestamps))
    return earlier


def _unpacked_book(tensors: Mapping[str, Tensor], market: LimitOrderBook) -> BookState:
    """The state from the tensors of format 1, which packed each order into two numbers."""
    keys, claims = tensors["book/keys"].long(), tensors["book/claims"].long()
    owners = torch.where(keys != 0, claims % 2**_OWNER_BITS - 1, 0)
    orders = Orders(keys >> keys.shape[1].bit_length(), claims >> _OWNER_BITS, owners)

    # Trades had their empty entries first, and the taker's side as the sign of the price.
    signed, sizes = tensors["book/trade_prices"].long(), tensors["book/trade_sizes"].long()
    empty_last = (signed == 0).long().argsort(dim=1, stable=True)
    trades = torch.stack([signed.abs(), sizes, signed.sign()], 2).take_along_dim(empty_last[:, :, None], 1)

    touch = torch.stack([tensors["touch/0"], tensors["touch/1"]], 1).long()
    inventory, cash = (tensors[f"book/{name}"].long()[:, None] for name in ("inventory", "cash"))
    return BookState(
        elapsed=tensors["elapsed"],
        books=Books(orders, tensors["book/last_price"].long(), touch, trades),
        view=traders.view(orders, 1, market.levels),
        account=TraderAccount(inventory, cash, torch.zeros_like(cash).double()),
        decision=inventory.new_zeros(*inventory.shape, len(Decision._fields)),
        arrival=torch.full_like(cash.double(), math.inf),
        clock=market._clock_after(tensors["elapsed"]),
        time_left=tensors["time_left"],
    )


def _from_format_2(snapshot: Mapping[str, Any], market: Dynamics) -> dict[str, Any]:
    """In a recorded book, format 3 keeps taken lots and cash in float64, and reports on each order."""
    tensors, parameters = dict(snapshot["tensors"]), dict(snapshot["parameters"])
    if isinstance(market, Replaying):
        widened = re.compile(_MARKET + r"(\w*taken|account/cash)")
        tensors |= {name: leaf.double() for name, leaf in tensors.items() if widened.fullmatch(name)}
        report = market._no_report(torch.zeros_like(tensors[_MARKET + "row"]).double())
        tensors |= dict(named_leaves(report, _MARKET + "report"))
    if snapshot["env"]["market"] == "BookReplay":  # the episode may go on to either kind of end
        parameters["close_out"] = market._fingerprints()["close_out"]
    if isinstance(market, OnUnderlying) and market._step_of_prices() is not None:
        # An option could age by another clock than its prices. It goes on by theirs.
        own = {name: market._fingerprints()[name] for name in ("maturity", "n_steps")}
        if any(parameters[name] == saved for name, saved in own.items()):
            parameters |= own
    if isinstance(market, Allocation) and parameters.get("dt") in _dt_with_holes(market):
        parameters["dt"] = fingerprint(market.dt)
    # Volumes were not scaled for dividends, so the same file may now give others. A digest cannot tell that
    # from a change of the data.
    for name, today in market._fingerprints().items():
        saved = parameters.get(name, today)
        if saved != today and _VOLUME.sub("", saved) == _VOLUME.sub("", today):
            warn(
                "the snapshot was taken with other volumes, and goes on with these. That is right if they "
                "are read from the same file, whose volumes are now scaled for dividends"
            )
            parameters[name] = today
    return {**snapshot, "tensors": tensors, "parameters": parameters}


def _dt_with_holes(market: Allocation) -> list[str]:
    """If `market` has the default dt, the fingerprint of format 2's, which a hole in the dates made long."""
    if market.data is None or not (periods := market.data.periods_per_year) or market.dt != 1 / periods:
        return []
    no_holes = np.zeros(len(market.data) - 1, bool)
    return [fingerprint(1 / periods_per_year(market.data.timestamps, no_holes))]
