"""Keeping a study's policies as they were before they played, so that it can be run again."""

import pickle
from collections.abc import Callable, Mapping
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


class TrainingLog:
    """What each function of a walk-forward study returned, for each seed and fold."""

    def __init__(self) -> None:
        self._folds: dict[tuple[str, int], list[Kept]] = {}

    def recording(self, trainers: Mapping[str, Train]) -> dict[str, Train]:
        """`trainers`, whose results are now kept here."""

        def recorded(name: str) -> Train:
            def train(data: MarketData, seed: int) -> Any:
                trained = trainers[name](data, seed)
                self._folds.setdefault((name, seed), []).append(Kept(trained))
                return trained

            return train

        return {name: recorded(name) for name in trainers}

    def repeating(self) -> dict[str, Train]:
        """Functions that return those results again, in their order."""
        left = {key: list(folds) for key, folds in self._folds.items()}
        for (name, _), folds in left.items():
            uncopied = [_policy_in(one.uncopied) for one in folds if one.uncopied is not None]
            changeable = [id(policy) for policy in uncopied if not isinstance(policy, Baseline)]
            if len(set(changeable)) < len(changeable):
                raise ValueError(
                    f"{name!r} gave one object for several folds, and it could not be copied, so it may have "
                    "learned from later rows; have train return a new policy each time"
                )

        def repeated(name: str) -> Train:
            def train(data: MarketData, seed: int) -> Any:
                if not left[name, seed]:
                    raise ValueError(
                        f"{name!r} was wiped out with seed {seed}, so later folds have no policy"
                    )
                return left[name, seed].pop(0).policy()

            return train

        return {name: repeated(name) for name, _ in left}


def _policy_in(trained: Any) -> Any:
    """`train` may return statistics beside it."""
    return trained[0] if isinstance(trained, tuple) else trained
