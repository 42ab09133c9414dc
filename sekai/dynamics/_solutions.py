"""Keeping a market's solved optimum beside the market, so that copies and snapshots carry no table."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from sekai._tensors.trees import tree_map
from sekai.dynamics._base import Dynamics

Solution = TypeVar("Solution")
_KEPT: WeakKeyDictionary[Dynamics, dict[Any, Any]] = WeakKeyDictionary()


def solution_of(
    market: Dynamics,
    solve: Callable[[Any], Solution],
    problem: Hashable,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
) -> Solution:
    """`solve(problem)`, a tree of tensors, on `device` and in `dtype`. It is kept while `market` lives."""
    kept, key = _KEPT.setdefault(market, {}), (problem, torch.device(device), dtype)
    if key not in kept:
        kept[key] = tree_map(lambda table: table.to(device, dtype, non_blocking=True), solved(solve, problem))
    return kept[key]


@functools.lru_cache(maxsize=4)
def solved(solve: Callable[[Any], Any], problem: Hashable) -> Any:
    """`solve(problem)` on the CPU. The last few are remembered, so that copies of a market solve it once."""
    with torch.device("cpu"), torch.inference_mode(False):
        return solve(problem)
