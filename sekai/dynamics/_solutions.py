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
    market: Dynamics, solve: Callable[[Any], Solution], problem: Hashable, device: torch.device | str = "cpu"
) -> Solution:
    """`solve(problem)`, a tree of tensors, on `device`. It is kept for as long as `market` lives."""
    kept, key = _KEPT.setdefault(market, {}), (problem, torch.device(device))
    if key not in kept:
        kept[key] = tree_map(lambda table: table.to(device), _solved(solve, problem))
    return kept[key]


@functools.lru_cache(maxsize=2)
def _solved(solve: Callable[[Any], Any], problem: Hashable) -> Any:
    """An env holds two copies of its market, and a batch of single envs many; they share one solution."""
    with torch.device("cpu"), torch.inference_mode(False):
        return solve(problem)
