"""How evaluations and studies show their figures and their progress."""

import math
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from sekai._tensors.trees import Tree, tree_map
from sekai.utils import _checks as check
from sekai.utils._text import printable


def with_interval(name: str, centre: float, margin: float) -> dict[str, float]:
    """A table's columns for a figure and the two ends of its interval."""
    return {name: centre, f"{name}_low": centre - margin, f"{name}_high": centre + margin}


def plus_minus(table: pd.DataFrame, name: str, form: str, high: str | None = None) -> list[str]:
    """The column `name` as text with the margin of its interval, in the format `form`."""
    pairs = zip(table[name], table[high or f"{name}_high"], strict=True)
    return [f"{centre:{form}} ± {top - centre:{form.lstrip('+')}}" for centre, top in pairs]


def as_text(table: pd.DataFrame, **options: Any) -> str:
    """For printing, with the users' names of its rows made harmless."""
    return table.rename(index=printable).rename_axis(None).to_string(**options)


def for_json(numbers: Tree) -> Tree:
    """With None for each number that is not finite."""
    return tree_map(lambda value: value if math.isfinite(value) else None, numbers)


def progress_bar(steps: int | None, shown: bool, description: str | None = "backtest") -> tqdm:
    """A bar over that many steps, if stderr is a terminal."""
    disable = None if check.flag("progress", shown) else True
    return tqdm(total=steps, desc=description, unit="step", disable=disable, leave=False)
