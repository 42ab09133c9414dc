"""Actions that a policy gives by asset name: a Series, a dict, or a DataFrame with a row for each env."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from gymnasium import spaces as gym
from torch import Tensor

from sekai._engine.front import Front
from sekai.dynamics._market import Market
from sekai.dynamics._portfolio import Portfolio
from sekai.evaluation._inside import in_sub_envs, market_of


class _Layout(NamedTuple):
    """What the entries of N envs' actions stand for."""

    assets: tuple[str, ...]
    has_names: bool  # whether the data named the assets
    slots: np.ndarray  # [N, S] each entry's asset, or -1 for an empty slot
    has_cash: bool  # whether one more entry follows, for cash


def by_name(env: Any, action: Any) -> Any:
    """A labelled action of Portfolio-v0 or Market-v0 as an array in the env's order; any other as it is."""
    if not isinstance(action, dict | pd.Series | pd.DataFrame) or not isinstance(env.action_space, gym.Box):
        return action
    layouts = in_sub_envs(env, _layout) or [_layout(env)]
    width = (layouts[0].slots.shape[1] + layouts[0].has_cash,) if layouts[0] else None
    if None in layouts or env.action_space.shape != width:  # a wrapper may have actions of its own
        return action
    labels, table = _table(action, getattr(env, "num_envs", 1))
    # Sub-envs may list their assets in different orders, so each reads its own row.
    parts = np.split(table, len(layouts))
    could_be_in_order = not isinstance(action, dict) and table.shape[1:] == width
    entries = np.concatenate(
        [_entries(*pair, labels, could_be_in_order) for pair in zip(layouts, parts, strict=True)]
    )
    return entries[0] if env._kind == "single" else entries


def _layout(env: Any) -> _Layout | None:
    market = market_of(env)
    if not (isinstance(market, Portfolio | Market) and isinstance(env.unwrapped, Front)):
        return None
    count = market.feed.n_assets
    unnamed = tuple(f"asset_{index}" for index in range(count))
    assets = unnamed if market.data is None else market.data.assets
    on_device, state = env.unwrapped._current()
    if isinstance(market, Market):
        slots = on_device.slot_assets(state).cpu().numpy()
    else:
        slots = np.broadcast_to(np.arange(count), (len(state.elapsed), count))
    return _Layout(assets, assets != unnamed, slots, not market.allow_short)


def _table(action: Any, rows: int) -> tuple[list[str] | None, np.ndarray]:
    """(the labels, or None for a default index; float64 [rows, labels])."""
    keys = action.columns if isinstance(action, pd.DataFrame) else action.keys()
    try:
        if isinstance(action, dict):
            columns = [one.cpu() if isinstance(one, Tensor) else one for one in action.values()]
            table = np.array([np.broadcast_to(np.asarray(one, np.float64), rows) for one in columns]).T
        else:
            table = np.broadcast_to(action.to_numpy(np.float64), (rows, len(keys)))
    except (TypeError, ValueError):
        raise ValueError(
            f"an action by name must hold a number for each name, or one for each of {rows} envs, "
            f"got {action!r:.120}"
        ) from None
    if isinstance(keys, pd.RangeIndex) and keys.equals(pd.RangeIndex(len(keys))):
        return None, table
    labels = [str(key) for key in keys]
    if len(set(labels)) < len(labels):
        raise ValueError(f"the action names {max(labels, key=labels.count)!r} twice")
    return labels, table.reshape(rows, len(labels))


def _entries(layout: Any, table: np.ndarray, labels: list[str] | None, could_be_in_order: bool) -> np.ndarray:
    """[N, S], or [N, S + 1] with cash, from `table` [N, labels]."""
    if labels is None:
        return table
    columns = {label: index for index, label in enumerate(labels)}
    of_assets = np.array([columns.pop(asset, -1) for asset in layout.assets])
    if could_be_in_order and (of_assets < 0).all():
        if layout.has_names:
            warnings.warn(
                "the policy's action names none of the assets, so it is read in order", stacklevel=2
            )
        return table

    occupied = layout.slots >= 0
    if len(lacking := layout.slots[occupied & (of_assets[layout.slots] < 0)]):
        raise ValueError(f"the policy's action has no value for the asset {layout.assets[lacking[0]]!r}")
    cash = next((columns.pop(label) for label in list(columns) if label.lower() == "cash"), None)
    if cash is None and layout.has_cash and could_be_in_order and list(columns) == labels[-1:]:
        warnings.warn(f"{labels[-1]!r} is no asset, and is taken for the action's cash", stacklevel=2)
        cash = columns.pop(labels[-1])
    if columns:
        raise ValueError(f"the policy's action names {next(iter(columns))!r}, which is not one of the assets")

    padded = np.pad(table, ((0, 0), (0, 1)))  # column -1 is for an asset that has no value
    entries = np.take_along_axis(padded, np.where(occupied, of_assets[layout.slots], -1), 1)
    if not layout.has_cash:
        return entries
    rest = (1 - entries.clip(min=0).sum(1)).clip(min=0)
    return np.column_stack([entries, rest if cash is None else table[:, cash]])
