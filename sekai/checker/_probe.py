"""What checking any kind of env has in common: the report, and the checks of one value."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces as gym


class Unusable(Exception):
    """The env is too broken to go on with; the report already says why."""


class Report:
    """Findings in order of appearance, with repeats merged."""

    def __init__(self) -> None:
        self.step = 0  # of the rollout under way; 0 outside one
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def error(self, fault: str, example: str = "") -> None:
        self._add(f"ERROR: {fault}", example)

    def warning(self, fault: str, example: str = "") -> None:
        self._add(f"WARNING: {fault}", example)

    def require(self, holds: bool, fault: str, example: str = "") -> None:
        """Unless `holds`, report an error that ends the check."""
        if not holds:
            self.error(fault, example)
            raise Unusable

    @contextmanager
    def calling(self, what: str) -> Iterator[None]:
        """Turn an exception into an error that ends the check."""
        try:
            yield
        except Unusable:
            raise
        except Exception as error:
            self.require(False, f"{what} raised {type(error).__name__}", str(error))

    @contextmanager
    def only_new_faults(self) -> Iterator[None]:
        """Leave the counts of known faults as they are, while steps are replayed."""
        known = dict(self._counts)
        try:
            yield
        finally:
            self._counts = Counter({**self._counts, **known})

    def lines(self) -> list[str]:
        return [
            self._first[fault] + (f" ({count} times)" if count > 1 else "")
            for fault, count in self._counts.items()
        ]

    def _add(self, fault: str, example: str) -> None:
        self._counts[fault] += 1
        when = f", at step {self.step}" if self.step else ""
        detail = f": {' '.join(example.split()):.300}" if example else ""
        self._first.setdefault(fault, fault + when + detail)


class Checks(NamedTuple):
    """The checks that can be turned off."""

    anomalies: bool
    observations: bool
    actions: bool


class Probe(ABC):
    """Drives one kind of env. `reset` and `step` check a result and return its parts by name."""

    def __init__(self, env: Any, report: Report, options: Checks) -> None:
        self.env, self.report, self.options = env, report, options
        self.finished = False  # whether the env needs a reset before its next step
        for name in ("observation_space", "action_space"):
            space = getattr(env, name, None)
            report.require(isinstance(space, gym.Space), f"{name} must be a space", f"got {space!r}")

    @abstractmethod
    def reset(self, seed: int | None) -> dict[str, Any]: ...

    @abstractmethod
    def step(self) -> dict[str, Any]: ...

    def report_overwritten(self, name: str) -> None:
        self.report.warning(f"a returned {name} was changed by a later call", "return a copy")

    def check_observation(self, name: str, space: gym.Space, value: object) -> None:
        if self.options.observations:
            for path, part, item in _misfits(name, space, value):
                self.report.warning(f"{path} is not in its space", f"{item!r:.120} is outside {part}")
        self.check_finite(name, value)

    def check_finite(self, name: str, value: object) -> None:
        if self.options.anomalies:
            floats = [array for array in _arrays(value) if array.dtype.kind == "f"]
            if any(np.isnan(array).any() for array in floats):
                self.report.warning(f"{name} holds NaN")
            if any(np.isinf(array).any() for array in floats):
                self.report.warning(f"{name} holds an infinite value")


def digest(value: object) -> bytes:
    """Stands for the contents of nested arrays or tensors, so that no copy of a large batch is kept."""
    hashed = hashlib.sha256()
    for array in _arrays(value):
        hashed.update(f"{array.dtype}{array.shape}".encode())
        hashed.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return hashed.digest()


def _arrays(value: object) -> Iterator[np.ndarray]:
    if isinstance(value, Mapping | tuple | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(part)
    else:
        yield value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)


def _misfits(path: str, space: gym.Space, value: object) -> Iterator[tuple[str, gym.Space, Any]]:
    """The innermost named parts of `value` that are outside their spaces."""
    if value in space:
        return
    inner = []
    if isinstance(space, gym.Dict) and isinstance(value, Mapping) and value.keys() == space.keys():
        inner = [one for key, part in space.items() for one in _misfits(f"{path}[{key!r}]", part, value[key])]
    yield from inner or [(path, space, value)]
