"""Weights that are given by asset name: a Series, a dict, or a DataFrame with a row for each env."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from sekai._engine.front import Front
from sekai.finance._labels import are_named
from sekai.vector._batches import named_actions_by_env

LABELLED = (dict, pd.Series, pd.DataFrame)


class ActionLayout(NamedTuple):
    """What the entries of N envs' actions stand for."""

    assets: tuple[str, ...]
    slots: np.ndarray  # [N, S] each entry's asset, or -1 where nothing can be traded
    room: np.ndarray  # [N, 1] the gross exposure that those assets may have together
    has_cash: bool  # whether the entries are scores, with one more for cash


class TakesNamedActions(Front):
    """For the envs of a market whose action holds a weight for each asset."""

    dynamics: Any

    def _layout(self, rows: int) -> ActionLayout:
        raise NotImplementedError

    def _action_in_order(self, action: Any, rows: int | None) -> Any:
        if rows and isinstance(action, list | tuple) and (named := named_actions_by_env(action, rows)):
            layout = self._layout(rows)
            each = [
                layout._replace(slots=layout.slots[[env]], room=layout.room[[env]]) for env in range(rows)
            ]
            return np.concatenate([_entries(row, own, 1) for row, own in zip(named, each, strict=True)])
        if not isinstance(action, LABELLED):
            return action
        entries = _entries(action, self._layout(rows or 1), rows or 1)
        return entries[0] if rows is None else entries


def _table(action: Any, rows: int) -> tuple[list[str] | None, np.ndarray]:
    """(the labels, or None for a default index; float64 [rows, labels])."""
    keys = action.columns if isinstance(action, pd.DataFrame) else action.keys()
    try:
        if isinstance(action, dict) and all(isinstance(one, int | float) for one in action.values()):
            table = np.full((rows, len(keys)), list(action.values()), np.float64)
        elif isinstance(action, dict):
            columns = [one.cpu() if isinstance(one, Tensor) else one for one in action.values()]
            table = np.array([np.broadcast_to(np.asarray(one, np.float64), rows) for one in columns]).T
        else:
            table = np.full((rows, len(keys)), action.to_numpy(np.float64))
    except (TypeError, ValueError):
        raise ValueError(
            f"an action by name must hold a number for each name, or one for each of {rows} envs, "
            f"got {action!r:.120}"
        ) from None
    if isinstance(keys, pd.RangeIndex) and keys.equals(pd.RangeIndex(len(keys))):
        return None, table
    labels = list(map(str, keys.tolist() if isinstance(keys, pd.Index) else keys))
    if len(set(labels)) < len(labels):
        raise ValueError(f"the action names {max(labels, key=labels.count)!r} twice")
    return labels, table.reshape(rows, len(labels))


def _entries(action: Any, layout: ActionLayout, rows: int) -> np.ndarray:
    """[rows, S], or [rows, S + 1] with cash, from a labelled action."""
    labels, table = _table(action, rows)
    if labels is None:
        return table
    columns = {label: index for index, label in enumerate(labels)}
    of_assets = np.array([columns.pop(asset, -1) for asset in layout.assets])
    if not (isinstance(action, dict) or are_named(layout.assets) or (of_assets >= 0).any()):
        return table  # the assets have no names that the labels could match

    occupied = layout.slots >= 0
    if len(lacking := layout.slots[occupied & (of_assets[layout.slots] < 0)]):
        raise ValueError(f"the action has no value for the asset {layout.assets[lacking[0]]!r}")
    cash = next((columns.pop(label) for label in list(columns) if label.lower() == "cash"), None)
    if columns:
        raise ValueError(f"the action names {next(iter(columns))!r}, which is not one of the assets")

    padded = np.concatenate([table, np.zeros((rows, 1))], 1)  # column -1 is for an asset that has no value
    weights = padded[np.arange(rows)[:, None], np.where(occupied, of_assets[layout.slots], -1)]
    if not np.isfinite(weights).all():
        return np.pad(weights, ((0, 0), (0, layout.has_cash)))  # which the env refuses
    if not layout.has_cash:
        return weights * _shrinking(np.abs(weights).sum(1, keepdims=True), layout.room)
    return _scores(np.maximum(weights, 0), padded[:, [-1 if cash is None else cash]], layout.room)


def _scores(weights: np.ndarray, cash: np.ndarray, room: np.ndarray) -> np.ndarray:
    """[N, S + 1] the scores that come to the long `weights` [N, S], as far as `room` [N, 1] allows.

    The named `cash` [N, 1] counts only where it takes the total beyond the account's limit.
    """
    total = weights.sum(1, keepdims=True)
    weights = weights * _shrinking(total + np.maximum(cash, 0), np.maximum(room, 1))
    weights = weights * _shrinking(weights.sum(1, keepdims=True), room)
    scores = weights / np.where(room > 0, room, 1)
    return np.concatenate([scores, np.maximum(1 - scores.sum(1, keepdims=True), 0)], 1)


def _shrinking(total: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """The factor, at most 1, that brings `total` within `limit`."""
    return np.divide(limit, total, out=np.ones_like(total), where=total > limit)
