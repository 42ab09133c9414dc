"""One pass of a policy, or of several, over a whole history."""

from collections.abc import Mapping
from typing import Any, overload

from sekai.evaluation._account import Account, Wrappers
from sekai.evaluation._backtest_result import Backtest
from sekai.evaluation._policies import named_policies
from sekai.evaluation._strategies import Setting, progress_bar
from sekai.evaluation._study import Study, checked_confidence
from sekai.utils import _checks as check


@overload
def backtest(policy: Mapping[str, Any], data: Any, **options: Any) -> Study: ...
@overload
def backtest(policy: Any, data: Any, **options: Any) -> Backtest: ...
def backtest(
    policy: Any,
    data: Any,
    *,
    market: str | None = None,
    wrappers: Wrappers = (),
    periods_per_year: float | None = None,
    progress: bool = False,
    risk_free: float | None = None,
    baseline: str | None = None,
    confidence: float = 0.95,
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
        env_kwargs: the market's parameters. With several policies, `rebalance_every` may be a dict by name.
            `gaps` is "halt" by default, and `episode_length` is that of the policy's training: the equity
            that Market-v0 shows starts again after so many rows.
    """
    setting = Setting(data, market, wrappers, periods_per_year, risk_free, env_kwargs)
    is_one = callable(policy) or not isinstance(policy, Mapping | list | tuple)
    policies = named_policies({"policy": policy} if is_one else policy)
    baseline = check.choice("baseline", next(iter(policies)) if baseline is None else baseline, policies)
    confidence = checked_confidence(confidence)
    setting.check_names(policies)
    if is_one:
        account = Account(setting.history("policy"), setting.wrappers, policy=policy)
        with progress_bar(account.history.steps, progress) as bar:
            account.play(policy, account.history.steps, bar.update)
        return account.result(setting.periods_per_year, setting.risk_free)

    results = {}
    with progress_bar(setting.history().steps * len(policies), progress) as bar:
        for name, one in policies.items():
            bar.set_description(name)
            results[name] = {None: setting.played(name, one, bar.update)}
    return Study(results, baseline, confidence)
