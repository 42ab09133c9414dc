"""A trader's account, from fills to rewards. Amounts are in ticks times lots, as Python numbers or tensors.

Cash is a whole number and the mid is kept doubled, so that rewards are exact at any price.
"""

import operator
from typing import Any, NamedTuple

import numpy as np

from sekai.finance._book.rules import choose


class Traded(NamedTuple):
    """Whole numbers that add up over a trader's fills."""

    lots: Any = 0  # bought, less sold
    cash: Any = 0
    made: Any = 0  # the value that resting orders traded
    taken: Any = 0  # the value that market orders traded
    fills: Any = 0


class TraderAccount(NamedTuple):
    """What a trader holds."""

    inventory: Any = 0
    cash: Any = 0  # before fees
    fees: Any = 0.0  # paid so far, in float64


def of_fill(bought: Any, price: Any, is_maker: Any) -> Traded:
    """One party's side of a fill. `bought` is negative for a sale, and 0 for no fill."""
    value = abs(bought) * price
    return Traded(
        bought,
        -bought * price,
        choose(is_maker, value, 0),
        choose(is_maker, 0, value),
        choose(bought != 0, 1, 0),
    )


def together(first: Traded, second: Traded) -> Traded:
    """The sum of both."""
    return Traded(*map(operator.add, first, second))


def settled(account: TraderAccount, traded: Traded, maker_fee: Any, taker_fee: Any) -> TraderAccount:
    """`account` after `traded`. A fee is a share of the value."""
    fees = maker_fee * as_float(traded.made) + taker_fee * as_float(traded.taken)
    return TraderAccount(account.inventory + traded.lots, account.cash + traded.cash, account.fees + fees)


def reward(
    before: TraderAccount, after: TraderAccount, doubled_mids: tuple[Any, Any], penalty: Any, dt: Any
) -> Any:
    """The change in wealth between the two mids, less `penalty` for each squared lot and unit of time."""
    gain = as_float(_doubled_wealth(after, doubled_mids[1]) - _doubled_wealth(before, doubled_mids[0])) / 2
    inventory = as_float(after.inventory)
    return gain - (after.fees - before.fees) - penalty * (inventory * inventory) * dt


def statement(account: TraderAccount, bid: Any, ask: Any) -> dict[str, Any]:
    """The entries of an info that value `account` at the best prices `bid` and `ask`."""
    return {
        "mid_price": as_float(bid + ask) / 2,
        "spread": ask - bid,
        "inventory": account.inventory,
        "cash": as_float(account.cash) - account.fees,
        "wealth": as_float(_doubled_wealth(account, bid + ask)) / 2 - account.fees,
    }


def as_float(whole: Any) -> Any:
    """In double precision; torch would turn whole numbers into float32."""
    return float(whole) if isinstance(whole, (int, float, np.number)) else whole.double()


def _doubled_wealth(account: TraderAccount, doubled_mid: Any) -> Any:
    return 2 * account.cash + account.inventory * doubled_mid
