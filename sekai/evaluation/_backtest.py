"""One pass of a policy, or of several, over a whole history."""

from collections.abc import Iterable, Mapping
from typing import Any, overload

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from sekai.evaluation._backtest_result import Backtest
from sekai.evaluation._intervals import checked_confidence
from sekai.evaluation._kept import Kept
from sekai.evaluation._pass import HistoryPass, Wrappers
from sekai.evaluation._policies import named_policies
from sekai.evaluation._study import Study, checked_trials
from sekai.evaluation._tables import progress_bar
from sekai.evaluation._whole_history import History, whole_history
from sekai.finance._metric_arithmetic import checked_periods
from sekai.utils import _checks as check
from sekai.utils._text import printable


class StudySetup:
    """What `backtest` and `walk_forward` are told about the market and the summary, once it is checked."""

    def __init__(
        self,
        data: Any,
        market: str | None,
        wrappers: Wrappers,
        periods_per_year: float | None,
        risk_free: float | None,
        keywords: Mapping[str, Any],
        first: int | None = None,
    ) -> None:
        data = data.copy() if isinstance(data, pd.DataFrame | pd.Series | np.ndarray) else data  # for a rerun
        self.data, self.market, self.wrappers, self.first = data, market, tuple(wrappers), first
        self.periods_per_year = None if periods_per_year is None else checked_periods(periods_per_year)
        self.risk_free = None if risk_free is None else check.real("risk_free", risk_free)
        # The same, as the keywords that would repeat it.
        self.options = dict(keywords, market=market, wrappers=self.wrappers)
        self.options |= {"periods_per_year": periods_per_year, "risk_free": risk_free}
        self.keywords, self._rebalance_every = dict(keywords), {}
        if isinstance(keywords.get("rebalance_every"), Mapping):
            self._rebalance_every = self.keywords.pop("rebalance_every")

    def check_names(self, strategies: Iterable[str]) -> None:
        """Refuse a `rebalance_every` by name that is wrong for any of the strategies, before one is run."""
        for name, every in self._rebalance_every.items():
            check.choice("a key of rebalance_every", name, list(strategies))
            check.count("rebalance_every", every)

    def history(self, name: str | None = None) -> History:
        """A new env for the strategy of that name."""
        own = {"rebalance_every": self._rebalance_every[name]} if name in self._rebalance_every else {}
        return whole_history(self.market, self.data, self.keywords | own, self.first)

    def played(self, name: str, policy: object, bar: tqdm) -> Backtest:
        """The result of one strategy over all the rows."""
        bar.set_description(printable(name))
        account = HistoryPass(self.history(name), self.wrappers, policy=policy)
        account.play(policy, account.history.steps, bar.update)
        return self.result(account)

    def result(self, account: HistoryPass) -> Backtest:
        """Of an account that has been played, and is to be compared with others."""
        account.require_not_cut_short()
        return account.result(self.periods_per_year, self.risk_free)


@overload
def backtest(policy: Mapping[str, Any], data: Any, **options: Any) -> Study: ...
@overload
def backtest(policy: object, data: Any, **options: Any) -> Backtest: ...
def backtest(
    policy: object,
    data: Any,
    *,
    market: str | None = None,
    wrappers: Wrappers = (),
    periods_per_year: float | None = None,
    progress: bool = False,
    risk_free: float | None = None,
    baseline: str | None = None,
    confidence: float = 0.95,
    trials: int | None = None,
    **env_kwargs: Any,
) -> Backtest | Study:
    """Run `policy` from the first possible decision in `data` to its last row.

    Args:
        policy: a function, module or actor, as `evaluate` takes for a tensor env. It sees a float64 batch
            of one. A dict of them by name, or a list, gives a `Study` that compares them.
        data: a `MarketData`, a DataFrame or an array of prices.
        market: an id. By default Market-v0 if the data has gaps, a keyword needs it, or `features` or
            `exogenous` is given; else Trading-v0 for one asset, and Portfolio-v0 for more. A market of your
            own must declare its `episode_windows`.
        wrappers: functions that each wrap the tensor env, innermost first. Normalisers are frozen.
        periods_per_year: for the summary. By default one over the market's `dt`, which is the data's own
            unless it is given, or 252 without dates.
        risk_free: the annual rate that the summary's ratios are above. By default the market's `cash_rate`.
        baseline: of several policies, the name of the one that differences are taken from; the first by
            default.
        confidence: of a study's intervals.
        trials: how many strategies were tried in all, for a study's deflated Sharpe ratios.
        env_kwargs: the market's parameters. With several policies, `rebalance_every` may be a dict by name.
            `gaps` is "halt" by default, and `episode_length` is that of the policy's training: the equity
            that Market-v0 shows starts again after so many rows.
    """
    setting = StudySetup(data, market, wrappers, periods_per_year, risk_free, env_kwargs)
    is_one = callable(policy) or not isinstance(policy, Mapping | list | tuple)
    policies = named_policies({"policy": policy} if is_one else policy)
    baseline = check.choice("baseline", next(iter(policies)) if baseline is None else baseline, policies)
    confidence, trials = checked_confidence(confidence), checked_trials(trials, len(policies))
    setting.check_names(policies)
    if is_one:
        account = HistoryPass(setting.history("policy"), setting.wrappers, policy=policy)
        with progress_bar(account.history.steps, progress) as bar:
            account.play(policy, account.history.steps, bar.update)
        return account.result(setting.periods_per_year, setting.risk_free)

    kept = {name: Kept(one) for name, one in policies.items()}
    options = {**setting.options, "progress": progress, "baseline": baseline, "confidence": confidence}

    def again(**parameters: Any) -> Study:
        copies = {name: one.policy() for name, one in kept.items()}
        return backtest(copies, setting.data, **{**options, "trials": trials, **parameters})

    with progress_bar(setting.history().steps * len(policies), progress) as bar:
        results = {name: {None: setting.played(name, one, bar)} for name, one in policies.items()}
    return Study(results, baseline, confidence, trials=trials, _again=again)
