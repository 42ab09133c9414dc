"""Matching values that are given for each asset to the assets, by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd


def default_names(n_assets: int) -> tuple[str, ...]:
    """What assets are called when they were given no names."""
    return tuple(f"asset_{place}" for place in range(n_assets))


def are_named(assets: Sequence[str]) -> bool:
    """Whether the assets were given names."""
    return tuple(assets) != default_names(len(assets))


def is_default_index(index: object) -> bool:
    """Whether it is the index that pandas gives to rows or columns without labels."""
    return isinstance(index, pd.RangeIndex) and index.equals(pd.RangeIndex(len(index)))


def labels_of(values: object) -> list[str]:
    """The keys of a dict, the index of a Series or the columns of a DataFrame. A default index gives none."""
    if not isinstance(values, Mapping | pd.Series | pd.DataFrame) or is_default_index(keys := values.keys()):
        return []
    # An id turns into a float wherever a table of them had a gap.
    return [str(int(key) if isinstance(key, float) and key.is_integer() else key) for key in keys]


def unlabelled(values: object) -> Any:
    """`values` in a form that NumPy reads, in the order in which they were given."""
    return list(values.values()) if isinstance(values, Mapping) else values


def in_order(name: str, values: object, assets: Sequence[str]) -> Any:
    """The argument `name` with one entry, or one column, for each of `assets`. Other labels are left out.

    It stays in its own order if it has no labels, or if the assets have no names.
    """
    labels, numbers = labels_of(values), [str(place) for place in range(len(assets))]
    if not labels and hasattr(values, "keys") and set(assets) == set(numbers) and list(assets) != numbers:
        raise ValueError(
            f"{name} has the default index, and the assets have those numbers as names in another order; "
            "pass a dict to match them by name, or a list to match them by position"
        )
    if not labels or (not are_named(assets) and set(labels).isdisjoint(assets)):
        return unlabelled(values)
    order = _places(name, labels, assets, "column" if isinstance(values, pd.DataFrame) else "value")
    if isinstance(values, pd.DataFrame):
        return values.iloc[:, order]
    listed = list(unlabelled(values))
    return [listed[place] for place in order]


def _places(name: str, labels: list[str], assets: Sequence[str], entry: str) -> list[int]:
    """Where each asset is among `labels`. The ids 7 and 7.0 are the same."""
    if not set(assets) <= set(labels):
        labels, assets = ([one.removesuffix(".0") for one in names] for names in (labels, assets))
    place_of = {label: place for place, label in enumerate(labels)}
    if missing := [asset for asset in assets if asset not in place_of]:
        raise ValueError(f"{name} has no {entry} for {missing[0]!r}; labels are matched by name")
    if repeated := {label for place, label in enumerate(labels) if place_of[label] != place} & set(assets):
        raise ValueError(f"{name} has more than one {entry} for {min(repeated)!r}")
    return [place_of[asset] for asset in assets]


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
