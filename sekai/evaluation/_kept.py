"""Keeping a study's policies as they were before they played, so that it can be run again."""

import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import cloudpickle

from sekai.baselines._baseline import Baseline
from sekai.finance import MarketData

Train = Callable[[MarketData, int], Any]


class Kept:
    """A copy of a policy, with whatever its closure holds. One that cannot be copied is kept itself."""

    def __init__(self, policy: object) -> None:
        try:
            self._bytes = None if isinstance(policy, Baseline) else cloudpickle.dumps(policy)
        except Exception:  # it holds a lock, a file or the like
            self._bytes = None
        self.uncopied = policy if self._bytes is None else None

    def policy(self) -> Any:
        """A new copy."""
        return self.uncopied if self._bytes is None else pickle.loads(self._bytes)


def repeating(trained: Mapping[tuple[str, int], list[Kept]]) -> dict[str, Train]:
    """Functions that return again, fold by fold, what was `trained` under each name and seed."""
    left = {key: list(folds) for key, folds in trained.items()}
    for (name, _), folds in left.items():
        uncopied = [split_trained(one.uncopied)[0] for one in folds if one.uncopied is not None]
        changeable = [id(policy) for policy in uncopied if not isinstance(policy, Baseline)]
        if len(set(changeable)) < len(changeable):
            raise ValueError(
                f"{name!r} gave one object for several folds, and it could not be copied, so it may have "
                "learned from later rows; have train return a new policy each time"
            )

    def train(name: str, data: MarketData, seed: int) -> Any:
        if not left[name, seed]:
            raise ValueError(f"{name!r} was wiped out with seed {seed}, so later folds have no policy")
        return left[name, seed].pop(0).policy()

    return {name: partial(train, name) for name, _ in left}


def split_trained(trained: Any) -> tuple[Any, Any]:
    """(policy, statistics or None) of what `train` returned."""
    return trained if isinstance(trained, tuple) and len(trained) == 2 else (trained, None)
