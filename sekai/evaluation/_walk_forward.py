"""Training on the past again and again, while one account trades through all that follows."""

import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from sekai import baselines as built_in
from sekai.compat._policies import require_policy
from sekai.evaluation._backtest import StudySetup
from sekai.evaluation._inside import frozen, observation_normalisers
from sekai.evaluation._intervals import checked_confidence
from sekai.evaluation._kept import Kept, Train, repeating, split_trained
from sekai.evaluation._pass import HistoryPass, Wrappers
from sekai.evaluation._policies import named_policies
from sekai.evaluation._study import Study, account_names, checked_trials
from sekai.evaluation._tables import progress_bar
from sekai.evaluation._whole_history import as_history
from sekai.finance._data._market_data import MarketData
from sekai.utils import _checks as check
from sekai.utils._text import printable

MAX_SEEDS = 10_000
_OF_TRAINING = ("train_size", "test_size", "seeds", "expanding")


class Folds(NamedTuple):
    """How `data` is cut. Sizes are in rows, without the data's warm-up."""

    data: MarketData
    train_size: int
    test_size: int
    expanding: bool

    @property
    def first_decision(self) -> int:
        """The last row of the first training part."""
        return self.data.warmup + self.train_size - 1

    def decision_rows(self) -> range:
        """The row on which each fold's policy takes over, which is the last that it was trained on."""
        return range(self.first_decision, len(self.data) - 1, self.test_size)

    def training_parts(self) -> Iterator[MarketData]:
        """Copies of the rows, with the warm-up before them."""
        for last in self.decision_rows():
            start = self.data.warmup if self.expanding else last + 1 - self.train_size
            yield self.data._part(start, last + 1, self.data.warmup)


def walk_forward(
    train: Train | Mapping[str, Train],
    data: Any,
    *,
    train_size: int,
    test_size: int,
    seeds: int | Iterable[int] = 1,
    baselines: Any = None,
    expanding: bool = False,
    market: str | None = None,
    wrappers: Wrappers = (),
    periods_per_year: float | None = None,
    progress: bool = True,
    risk_free: float | None = None,
    baseline: str | None = None,
    confidence: float = 0.95,
    trials: int | None = None,
    **env_kwargs: Any,
) -> Study:
    """Train on `train_size` rows, trade the next `test_size`, move on, and compare with the baselines.

    One account runs through all the folds, from the last row of the first training part to the last row of
    `data`. The other arguments are those of `backtest`.

    Args:
        train: `train(data, seed)` gets a `MarketData` with no later row, and returns a policy. If `wrappers`
            hold a `NormalizeObservation`, it returns `(policy, statistics)`, with the `statistics()` of its
            own. A dict by name compares several such functions.
        seeds: how many, counted from 0, or the seeds themselves. Each has an account of its own.
        baselines: policies that need no training, as a dict by name, a list or one. By default the market's
            main baseline.
        expanding: whether every training part starts at the first row.
        baseline: the name of the strategy that differences are taken from; by default the first baseline.
    """
    trainers, seeds = _checked_trainers(train), _checked_seeds(seeds)
    folds = _checked_folds(as_history(data), train_size, test_size, expanding)
    setting = StudySetup(
        folds.data, market, wrappers, periods_per_year, risk_free, env_kwargs, folds.first_decision
    )
    history = setting.history()
    fixed = _checked_baselines(baselines, history.env, trainers)
    names = [*trainers, *fixed]
    baseline = check.choice("baseline", [*fixed, *trainers][0] if baseline is None else baseline, names)
    confidence, trials = checked_confidence(confidence), checked_trials(trials, len(names))
    setting.check_names(names)
    account_names(dict.fromkeys(trainers, seeds) | {name: [None] for name in fixed})

    trained: dict[tuple[str, int], list[Kept]] = {}
    kept = {name: Kept(policy) for name, policy in fixed.items()}
    options = {**setting.options, "progress": progress, "baseline": baseline, "confidence": confidence}
    options |= dict(zip(_OF_TRAINING, (train_size, test_size, seeds, expanding), strict=True), trials=trials)

    def again(**parameters: Any) -> Study:
        if changed := [name for name in _OF_TRAINING if name in parameters]:
            raise ValueError(f"another {changed[0]} needs new training, so call walk_forward again")
        copies = {name: one.policy() for name, one in kept.items()}
        return walk_forward(repeating(trained), folds.data, **{**options, "baselines": copies, **parameters})

    results: dict[str, dict[Any, Any]] = {name: {} for name in names}
    with progress_bar(history.steps * (len(trainers) * len(seeds) + len(fixed)), progress) as bar:
        for name, policy in fixed.items():  # first, so that a fault in one shows before any training
            results[name][None] = setting.played(name, policy, bar)
        for name, seed in itertools.product(trainers, seeds):
            account = HistoryPass(setting.history(name), setting.wrappers, seed)
            trained[name, seed] = _walk(account, name, trainers[name], seed, folds, bar)
            results[name][seed] = setting.result(account)
    retrained = folds.data.timestamps[folds.decision_rows()]
    return Study(results, baseline, confidence, retrained, trials, _again=again)


def _walk(account: HistoryPass, name: str, train: Train, seed: int, folds: Folds, bar: tqdm) -> list[Kept]:
    """Play `account` through the folds. Returns what `train` gave for each, as it was before it played."""
    kept = []
    for number, part in enumerate(folds.training_parts(), 1):
        if account.is_over:
            break
        bar.set_description(f"{printable(name)}, seed {seed}, fold {number} of {len(folds.decision_rows())}")
        trained = train(part, seed)
        kept.append(Kept(trained))
        policy, statistics = split_trained(trained)
        require_policy(f"{name}, as train returned it", policy)
        if statistics is not None:
            if not (normalisers := observation_normalisers(account.env)):
                raise ValueError(
                    "train returned statistics, but wrappers hold no NormalizeObservation for them"
                )
            normalisers[0].load_statistics(statistics)
            with frozen(account.env):
                account.look_again()
        account.play(policy, folds.test_size, bar.update)
    return kept


def _checked_trainers(train: Any) -> dict[str, Train]:
    named = train if isinstance(train, Mapping) else {"policy": train}
    trainers = {str(name): one for name, one in named.items()}
    if not trainers or not all(map(callable, trainers.values())):
        raise ValueError(f"train must be a function of (data, seed), or a dict of them, got {train!r:.80}")
    if len(trainers) < len(named):
        raise ValueError(f"two of the names in train read the same as text: {list(train)!r:.200}")
    return trainers


def _checked_seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, numbers.Number) or not isinstance(seeds, Iterable):
        return list(range(check.count("seeds", seeds, at_most=MAX_SEEDS)))
    check.length("seeds", seeds, MAX_SEEDS)
    seeds = list(itertools.islice(seeds, MAX_SEEDS + 1))  # an iterator has no length, and may have no end
    if len(seeds) > MAX_SEEDS:
        raise ValueError(f"seeds goes on beyond the limit of {MAX_SEEDS:,}")
    listed = [check.seed(seed) for seed in seeds]
    if not listed or len(set(listed)) < len(listed):
        raise ValueError(f"seeds must be a number of seeds, or distinct seeds, got {listed!r:.80}")
    return listed


def _checked_folds(data: MarketData, train_size: int, test_size: int, expanding: bool) -> Folds:
    train_size = check.count("train_size", train_size, at_least=2)
    test_size = check.count("test_size", test_size)
    if train_size >= len(data) - data.warmup:
        raise ValueError(
            f"train_size is {train_size}, which leaves no row to test on: the data has "
            f"{len(data) - data.warmup} after its warm-up"
        )
    return Folds(data, train_size, test_size, check.flag("expanding", expanding))


def _checked_baselines(baselines: Any, env: Any, trainers: Mapping[str, Train]) -> dict[str, Any]:
    if baselines is None:
        name, main = next(iter(built_in.for_env(env).items()))
        baselines = {} if name in trainers or main is built_in.random else {name: main}
    is_empty = isinstance(baselines, Mapping | list | tuple) and not baselines
    fixed = {} if is_empty else named_policies(baselines)
    if shared := [name for name in fixed if name in trainers]:
        raise ValueError(f"{shared[0]!r} names both a baseline and a trained policy; rename the baseline")
    return fixed
