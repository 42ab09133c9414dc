"""Telling a market that is being made about its batch: how large it will be, and which env it is."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import TypeVar

from sekai.utils import _checks as check

Value = TypeVar("Value")
_planned = contextvars.ContextVar("the number of envs, and their limit", default=(1, check.MAX_ELEMENTS))
_place = contextvars.ContextVar("the index of the sub-env that is being made", default=0)
_sharing = contextvars.ContextVar("the number of sub-envs that were given the same arguments", default=1)


@contextlib.contextmanager
def _set(variable: contextvars.ContextVar[Value], value: Value) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def planning_batch(
    num_envs: int, at_most: int = check.MAX_ELEMENTS
) -> contextlib.AbstractContextManager[None]:
    """Markets that are made meanwhile are for `num_envs` envs, which may hold `at_most` numbers in all."""
    return _set(_planned, (num_envs, at_most))


def check_planned_batch(what: str, *sizes: int) -> None:
    """Refuse an array with `sizes` for each env, if the planned batch of them would be absurd."""
    num_envs, at_most = _planned.get()
    check.elements(f"num_envs x {what}", num_envs, *sizes, at_most=at_most)


def making_sub_env(index: int) -> contextlib.AbstractContextManager[None]:
    """Meanwhile a vector env makes its sub-env of that index."""
    return _set(_place, index)


def sharing_arguments(num_envs: int) -> contextlib.AbstractContextManager[None]:
    """A single env that is made meanwhile is one of `num_envs`, and takes its own entry of a `PerEnv`."""
    return _set(_sharing, num_envs)


def planned_place() -> tuple[int, int]:
    """(index, num_envs) of the single env that is being made, among those that share its arguments."""
    return (_place.get(), _sharing.get()) if _sharing.get() > 1 else (0, 1)
