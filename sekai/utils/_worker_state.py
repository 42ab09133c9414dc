"""What a worker process is told of its parent. It imports no torch, as the registry adds to it."""

from collections.abc import Callable
from typing import Any

# Each returns calls that rebuild some of this process's state in a worker that is not forked from it.
state_sources: list[Callable[[], list[Callable[[], Any]]]] = []
