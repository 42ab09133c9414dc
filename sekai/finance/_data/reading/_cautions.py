"""What is allowed in a history, but worth a warning."""

from collections.abc import Iterator

import numpy as np

from sekai.finance._data.reading._panels import Panel, shown

_JUMP = 50  # a hundredfold, with room for the price's own move
_NAMED = 10


def about(panel: Panel, found: list[str]) -> Iterator[str]:
    """At most one message of each kind. `found` includes the assets that had no price at all."""
    if empty := sorted(set(found) - set(panel.assets)):
        yield f"left out assets that have no price at all: {_some(list(map(repr, empty)))}"
    gaps, jumps = [], []
    is_calm = panel.prices.max(axis=0) / _JUMP < panel.prices.min(axis=0)  # never where there is a NaN
    for column in np.flatnonzero(~is_calm):
        name, prices = panel.assets[column], panel.prices[:, column]
        rows = np.flatnonzero(~np.isnan(prices))
        if missing := rows[-1] - rows[0] + 1 - len(rows):
            first = rows[(np.diff(rows) > 1).argmax()] + 1
            gaps.append(f"{name!r} ({missing} missing, first at {shown(panel.times[first])})")
        known = prices[rows]
        jumped = (known[1:] / _JUMP >= known[:-1]) | (known[:-1] / _JUMP >= known[1:])
        if jumped.any():
            at = jumped.argmax()
            jumps.append(
                f"{name!r} ({known[at]:g} to {known[at + 1]:g} at {shown(panel.times[rows[at + 1]])})"
            )
    if gaps:
        yield (
            f"there is a gap in the prices of {_some(gaps)}. An asset without a price counts as delisted; "
            "sekai.finance.features.forward_fill carries its last price over a gap"
        )
    if jumps:
        yield f"there is a jump of about a hundredfold or more in {_some(jumps)}; look for a change of unit"


def about_text(title: str, labels: tuple[str, ...]) -> Iterator[str]:
    if labels:
        yield f"{title}: left out columns that hold text instead of prices: {_some(list(map(repr, labels)))}"


def _some(items: list[str]) -> str:
    more = f" and {len(items) - _NAMED} more" if len(items) > _NAMED else ""
    return ", ".join(items[:_NAMED]) + more
