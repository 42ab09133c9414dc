"""The accounts of a study: one for each strategy, on the same rows and with the same market."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tqdm.auto import tqdm

from sekai.evaluation._account import Account, Wrappers
from sekai.evaluation._backtest_result import Backtest
from sekai.evaluation._whole_history import History, whole_history
from sekai.finance._performance._metrics import checked_periods
from sekai.utils import _checks as check


class Setting:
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
        self.data, self.market, self.wrappers, self.first = data, market, tuple(wrappers), first
        self.periods_per_year = None if periods_per_year is None else checked_periods(periods_per_year)
        self.risk_free = None if risk_free is None else check.real("risk_free", risk_free)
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

    def played(self, name: str, policy: Any, tick: Callable[[], Any]) -> Backtest:
        """The result of one strategy over all the rows."""
        account = Account(self.history(name), self.wrappers, policy=policy)
        account.play(policy, account.history.steps, tick)
        return self.result(account)

    def result(self, account: Account) -> Backtest:
        """Of an account that has been played, and is to be compared with others."""
        account.require_not_cut_short()
        return account.result(self.periods_per_year, self.risk_free)


def progress_bar(rows: int, shown: bool) -> Any:
    """A bar on stderr over the rows of all accounts."""
    return tqdm(
        total=rows, desc="backtest", unit="step", disable=not check.flag("progress", shown), leave=False
    )
