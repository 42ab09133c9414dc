"""What the checker has found."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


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
