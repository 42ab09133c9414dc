"""Noticing that a user's market holds a history, although it declares no windows of one."""

import numbers
from typing import Any

import pandas as pd

from sekai._tensors.portable import is_built_in
from sekai.dynamics import Dynamics
from sekai.finance import MarketData

_NAMES = ("data", "prices", "history")
_FEWEST_ROWS = 50  # a shorter table under any other name more likely holds parameters


def undeclared_history(market: Any, horizon: int | None) -> str | None:
    """The attribute that looks like a history, unless the market has an `episode_windows` of its own."""
    method = getattr(type(market), "episode_windows", Dynamics.episode_windows)
    if is_built_in(type(market)) or method is not Dynamics.episode_windows:
        return None
    # A table with a row for each env, or for each entry of an action or an observation, is no history.
    spaces = (getattr(market, name, None) for name in ("action_space", "observation_space"))
    sizes = {size for space in spaces for size in getattr(space, "shape", None) or ()}
    sizes |= {size - 1 for size in sizes} | {getattr(market, "num_envs", 0)}
    held = dict(vars(market))
    for name, tables in vars(market).items():
        held |= {f"{name}[{key!r}]": one for key, one in tables.items()} if isinstance(tables, dict) else {}
    for name, value in held.items():
        rows = _rows_of_numbers(value)
        # Nor is one with a row for each step of an episode, which is a schedule.
        is_long = rows > max(_FEWEST_ROWS, (horizon or 0) + 1) and rows not in sizes
        if _is_dated(value) or is_long or (rows > 1 and name.lstrip("_") in _NAMES):
            return f"{type(market).__name__}.{name}"
    return None


def _is_dated(value: Any) -> bool:
    is_pandas = isinstance(value, pd.DataFrame | pd.Series)
    return isinstance(value, MarketData) or (is_pandas and isinstance(value.index, pd.DatetimeIndex))


def _rows_of_numbers(value: Any) -> int:
    """The length of an array, a tensor, a pandas object or a list of numbers; 0 for anything else."""
    if isinstance(value, list | tuple):
        return (
            len(value) if value and (isinstance(value[0], numbers.Real) or _rows_of_numbers(value[0])) else 0
        )
    return len(value) if hasattr(type(value), "ndim") and hasattr(value, "__len__") and value.ndim else 0
