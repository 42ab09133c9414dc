"""Telling a market that is being made how large its batch will be, so that it can refuse before it builds."""

import contextlib
import contextvars
from collections.abc import Iterator

from sekai.utils import _checks as check

_planned = contextvars.ContextVar("the number of envs, and their limit", default=(1, check.MAX_ELEMENTS))


@contextlib.contextmanager
def planning_batch(num_envs: int, at_most: int = check.MAX_ELEMENTS) -> Iterator[None]:
    """Markets that are made meanwhile are for `num_envs` envs, which may hold `at_most` numbers in all."""
    token = _planned.set((num_envs, at_most))
    try:
        yield
    finally:
        _planned.reset(token)


def check_planned_batch(what: str, *sizes: int) -> None:
    """Refuse an array with `sizes` for each env, if the planned batch of them would be absurd."""
    num_envs, at_most = _planned.get()
    check.elements(f"num_envs x {what}", num_envs, *sizes, at_most=at_most)


_place = contextvars.ContextVar("which single env of how many is being made", default=(0, 1))


@contextlib.contextmanager
def making_sub_env(place: int, num_envs: int) -> Iterator[None]:
    """Single envs that are made meanwhile are the one at `place` among the `num_envs` of a vector env."""
    token = _place.set((place, num_envs))
    try:
        yield
    finally:
        _place.reset(token)


def planned_place() -> tuple[int, int]:
    """(place, num_envs) of the single env that is being made."""
    return _place.get()
