"""The command `backtest`."""

from argparse import Namespace
from typing import Any

import sekai
from sekai.baselines._classic import DEFAULT_WINDOW, classic_strategies
from sekai.cli._arguments import UsageError, env_settings
from sekai.cli._comparing import check_plot, chosen_baseline, load_policies, report, with_own_policies
from sekai.dynamics._allocation.base import Allocation
from sekai.errors import EnvNotFound
from sekai.evaluation import Study
from sekai.evaluation._whole_history import whole_history
from sekai.finance import MarketData, MaxWeight
from sekai.finance._data._gaps import already_reported
from sekai.utils import _checks as check
from sekai.utils._warnings import warn

_FEWEST_PERIODS = 2  # that give a Sharpe ratio
_SHORTEST_WINDOW = 2  # that gives a variance


def backtest(args: Namespace) -> int:
    check_plot(args.plot)
    own = load_policies(args.policies)
    args.settings = _with_flags(args).items()
    with already_reported():  # a backtest holds through gaps
        settings = env_settings(args)
    data = settings.pop("data")
    strategies: dict[str, Any]
    if data.n_assets == 1:
        # The classic strategies would all hold just that asset.
        if args.window is not None:
            _set(settings, "lookback", args.window, "--window, for one asset,")
        strategies = sekai.baselines.for_env(_checked_env(args.market, data, settings))
        for name in ("random", "inverse_volatility", "momentum_tilt"):  # the last two need several assets
            strategies.pop(name, None)
        if "momentum" in strategies:
            strategies["momentum"] = sekai.baselines.momentum(window=args.window)
    else:
        window = _window(args.window, len(data))
        _, data = data.split(window, history=window)  # the first window becomes a warm-up
        if not own and window < Allocation.lookback:  # which nothing reads, so it should not delay the start
            settings.setdefault("lookback", window)
        _checked_env(args.market, data, settings)
        strategies = classic_strategies(window)
    policies = with_own_policies(strategies, own)
    result = sekai.backtest(
        policies,
        data,
        market=args.market,
        baseline=chosen_baseline(args.baseline, strategies, policies),
        risk_free=args.risk_free,
        trials=_trials(args.trials, len(policies)),
        progress=True,
        **settings,
    )
    if args.costs is None:
        report(result, args)
        return 0
    studies = [result, *(result.rerun(transaction_cost=rate) for rate in args.costs[1:])]
    report(_AtEachCost(list(zip(args.costs, studies, strict=True))), args)
    return 0


class _AtEachCost:
    """One study at several levels of cost. The picture and the top of the JSON are those of the first."""

    def __init__(self, studies: list[tuple[float, Study]]) -> None:
        self._studies, self.plot = studies, studies[0][1].plot

    def to_dict(self) -> dict[str, Any]:
        levels = [
            {"transaction_cost": rate, "strategies": one.to_dict()["strategies"]}
            for rate, one in self._studies
        ]
        return self._studies[0][1].to_dict() | {"costs": levels}

    def __str__(self) -> str:
        return "\n\n".join(f"At a transaction cost of {rate:g}\n{study}" for rate, study in self._studies)


def _with_flags(args: Namespace) -> dict[str, Any]:
    """The parameters of `--set`, and those that have flags of their own."""
    settings = dict(args.settings)
    try:
        cap = None if args.max_weight is None else [MaxWeight(args.max_weight)]
        costs = [check.real("each of --costs", rate, at_least=0) for rate in args.costs or ()]
    except ValueError as error:
        raise UsageError(str(error)) from error
    flags = (
        ("rebalance_every", args.rebalance_every, "--rebalance-every"),
        ("constraints", cap, "--max-weight"),
        ("stop_loss", args.stop_loss, "--stop-loss"),
        ("transaction_cost", costs[0] if costs else None, "--costs"),
    )
    for name, value, option in flags:
        if value is not None:
            _set(settings, name, value, option)
    return settings


def _trials(asked: int | None, strategies: int) -> int | None:
    if asked is not None and asked < strategies:
        raise UsageError(f"--trials must be at least the {strategies} strategies of this study, got {asked}")
    return asked


def _window(asked: int | None, rows: int) -> int:
    """The window asked for, or else the default, cut to half of a short file."""
    window = asked or max(min(DEFAULT_WINDOW, (rows - 1) // 2), _SHORTEST_WINDOW)
    if rows < (needed := window + 1 + _FEWEST_PERIODS):
        advice = "; give a shorter --window" if window > _SHORTEST_WINDOW else ""
        raise UsageError(f"the prices have {rows} rows, but a window of {window} needs {needed}{advice}")
    if asked is None and window < DEFAULT_WINDOW:
        warn(f"the prices have only {rows} rows, so the window is {window}; --window sets another")
    return window


def _set(settings: dict[str, Any], name: str, value: object, option: str) -> None:
    if settings.setdefault(name, value) != value:
        raise UsageError(f"{option} takes the place of --set {name}; give only one")


def _checked_env(market: str | None, data: MarketData, settings: dict[str, Any]) -> Any:
    """The env that `backtest` will make. An error here is the command line's, and no policy's."""
    try:
        return whole_history(market, data, settings).env
    except (EnvNotFound, TypeError, ValueError) as error:
        raise UsageError(str(error)) from error
