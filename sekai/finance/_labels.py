"""Matching values that are given for each asset to the assets, by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from sekai.utils._warnings import warn

Labels = list[str]  # empty where there are none


def labels_of(values: Any) -> Labels:
    """The keys of a dict, the index of a Series or the columns of a DataFrame. A default index gives none."""
    if not isinstance(values, Mapping | pd.Series | pd.DataFrame):
        return []
    if _has_default_index(values):
        return []
    # An id turns into a float wherever a table of them had a gap.
    return [
        str(int(key) if isinstance(key, float) and key.is_integer() else key) for key in list(values.keys())
    ]


def _has_default_index(values: Any) -> bool:
    keys = values.keys() if isinstance(values, pd.Series | pd.DataFrame) else None
    return isinstance(keys, pd.RangeIndex) and keys.equals(pd.RangeIndex(len(keys)))


def _counting(count: int) -> Labels:
    return [str(place) for place in range(count)]


def unlabelled(values: Any) -> Any:
    """`values` in a form that NumPy reads, in the order in which they were given."""
    return list(values.values()) if isinstance(values, Mapping) else values


def are_named(assets: Sequence[str]) -> bool:
    """Whether these are anything but the names that assets get when they are given none."""
    return any(name != f"asset_{place}" for place, name in enumerate(assets))


def places(name: str, labels: Labels, assets: Sequence[str]) -> list[int] | None:
    """Where each asset is among the `labels` of the argument `name`. None if it is to be read by position."""
    if not labels or not assets:
        return None
    place_of = {label: place for place, label in enumerate(labels)}
    missing = [asset for asset in assets if asset not in place_of]
    if len(missing) == len(assets):
        if labels == _counting(len(labels)) or not are_named(assets):
            return None
        are_row_numbers = all(map(str.isdigit, labels)) and not any(map(str.isdigit, assets))
        if len(labels) == len(assets) and (are_row_numbers or len(assets) == 1):
            warn(f"{name} names none of the assets, so it is read by position")
            return None
    if missing:
        raise ValueError(f"{name} is given by name, but has no value for {missing[0]!r}")
    if len(place_of) < len(labels):
        repeated = next(label for place, label in enumerate(labels) if place_of[label] != place)
        raise ValueError(f"{name} is given by name, but has several values for {repeated!r}")
    return [place_of[asset] for asset in assets]


def in_order(name: str, values: Any, assets: Sequence[str]) -> Any:
    """`values` with one entry, or one column, for each of `assets`. Other names in it are left out."""
    order = places(name, labels_of(values), assets)
    if order is None:
        counting = _counting(len(assets))
        if _has_default_index(values) and set(assets) == set(counting) and list(assets) != counting:
            warn(
                f"{name} has the default index, so it is read by position although the assets have those "
                "numbers as names in another order; to match them by name, pass a dict"
            )
        return unlabelled(values)
    if isinstance(values, pd.DataFrame):
        return values.iloc[:, order]
    listed = list(unlabelled(values))
    return [listed[place] for place in order]


def aligned(assets: Sequence[str], **arguments: Any) -> tuple[Any, ...]:
    """(the assets' names, then each argument in their order). "corr" is a matrix with labels on both axes.

    Without `assets`, the first argument that has labels names them.
    """
    labelled = (labels for labels in map(labels_of, arguments.values()) if labels)
    names = list(assets) or next(labelled, [])
    for name, values in arguments.items():
        if names and not assets and len(labels_of(values)) > len(names):
            raise ValueError(
                f"{name} has values for more assets than {names!r:.80}, which another argument has"
            )
    ordered = {name: in_order(name, values, names) for name, values in arguments.items()}
    if isinstance(ordered.get("corr"), pd.DataFrame):
        ordered["corr"] = in_order("corr", ordered["corr"].T, names).T
    return names, *ordered.values()
