"""One pass of a policy over a whole history."""

import csv
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from sekai import plots, registry
from sekai._engine.batch import Batch
from sekai.dynamics._allocation import Allocation
from sekai.dynamics._market import Market
from sekai.dynamics._portfolio import Portfolio
from sekai.dynamics._trading import Trading
from sekai.evaluation._policies import Policy, acting
from sekai.evaluation._rounds import TensorRounds
from sekai.finance import MarketData, performance_summary
from sekai.finance._data._market_data import as_market_data
from sekai.finance._performance._metrics import checked_periods
from sekai.plots._backtest import WEIGHT_PREFIX
from sekai.utils import _checks as check

_LEDGER = ["equity", "return", "turnover", "cost"]
_FIXED = (
    "prices",
    "model",
    "episode_length",
    "sampler",
    "num_envs",
    "dtype",
    "autoreset",
    "info",
    "max_episode_steps",
)


class Backtest:
    """It prints as a summary, and `frame` has a row for each date.

    Attributes:
        frame: "equity" on arriving at the date and the "return" that led to it; then the "turnover", the
            "cost" (a fraction of equity) and a "weight:NAME" for each asset, of the decision made there.
            Nothing is traded on the last row, whose weights are those left by the last price move.
        summary: the `PerformanceSummary` of the returns.
        wiped_out: whether the pass ended because all equity was lost.
    """

    def __init__(self, frame: pd.DataFrame, periods_per_year: float, wiped_out: bool) -> None:
        self.frame, self.periods_per_year, self.wiped_out = frame, periods_per_year, wiped_out
        returns, decided = frame["return"].to_numpy()[1:], frame.iloc[:-1]
        self.summary = performance_summary(
            returns,
            periods_per_year,
            turnover=decided["turnover"].to_numpy(),
            costs=decided["cost"].to_numpy(),
        )

    @property
    def equity(self) -> pd.Series:
        """1 on the first date."""
        return self.frame["equity"]

    @property
    def weights(self) -> pd.DataFrame:
        """A column for each asset, under its own name. The rest of the equity is cash."""
        return self.frame.drop(columns=_LEDGER).rename(columns=lambda name: name.removeprefix(WEIGHT_PREFIX))

    def to_frame(self) -> pd.DataFrame:
        """A copy of `frame`."""
        return self.frame.copy()

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `frame`. No cell begins with an asset's name, so a spreadsheet takes none for a formula."""
        self.frame.to_csv(path, quoting=csv.QUOTE_NONNUMERIC)

    def plot(self) -> Any:
        """A matplotlib figure of equity, drawdown and weights."""
        return plots.backtest(self.frame)

    def __repr__(self) -> str:
        summary, (first, last) = self.summary, self.frame.index[[0, -1]].astype(str)
        rows = {
            "total return": f"{summary.total_return:+.2%}",
            "annual return": f"{summary.annualized_return:+.2%}",
            "annual volatility": f"{summary.annualized_volatility:.2%}",
            "Sharpe ratio": f"{summary.sharpe_ratio:.2f}",
            "max drawdown": f"{summary.max_drawdown:.2%}",
            "mean turnover": f"{summary.mean_turnover:.2%}",
            "total cost": f"{summary.total_cost:.2%}",
        }
        lines = [f"Backtest from {first} to {last}, {summary.n_periods:,} periods"]
        lines += [f"  {name:<18}{value:>12}" for name, value in rows.items()]
        if self.wiped_out:
            lines.append(f"The account was wiped out at {last}, which ended the pass.")
        return "\n".join(lines)


def backtest(
    policy: Any,
    data: Any,
    *,
    market: str | None = None,
    wrappers: Iterable[Callable[[Any], Any]] = (),
    periods_per_year: float | None = None,
    progress: bool = False,
    **env_kwargs: Any,
) -> Backtest:
    """Run `policy` from the first possible decision in `data` to its last row.

    Args:
        policy: a function, module or actor, as `evaluate` takes for a tensor env. It sees a float64 batch
            of one.
        data: a `MarketData`, a DataFrame or an array of prices.
        market: an id. By default Market-v0 if the data has gaps or a keyword needs it, Trading-v0 for one
            asset, and otherwise Portfolio-v0.
        wrappers: functions that each wrap the tensor env, innermost first. Normalisers are frozen.
        periods_per_year: for the summary. By default the data's own, or 252 without dates.
        env_kwargs: the market's parameters.
    """
    if not callable(policy):
        raise ValueError(f"policy must be a function, a module or an actor, got {policy!r:.80}")
    if fixed := [name for name in _FIXED if name in env_kwargs]:
        raise ValueError(f"backtest makes one pass over all of data, so it does not take {fixed[0]}")
    data, progress = as_market_data(data), check.flag("progress", progress)
    periods = checked_periods(
        (data.periods_per_year or 252) if periods_per_year is None else periods_per_year
    )
    market = _default_market(data, env_kwargs) if market is None else market

    def make(steps: int) -> Any:
        kwargs = {"data": data, "episode_length": steps, "sampler": 0, **env_kwargs}
        return registry.make_tensor(market, 1, dtype=torch.float64, **kwargs)

    # The lookback may come from the id's registration, so a one-step env is asked for it.
    probe = getattr(make(1), "dynamics", None)
    if not isinstance(probe, Allocation):
        raise ValueError(f"market must be one that trades a price history, got {market!r}")
    first = max(probe.lookback, data.warmup)
    steps = len(data) - 1 - first
    env = make(steps)
    for wrap in wrappers:
        env = wrap(env)
    rounds = TensorRounds(env, 1, 0)
    with rounds.borrowed(), acting(policy, env) as act:
        table, wiped_out = _play(rounds, act, steps, progress)
    index = pd.Index(data.timestamps[first : first + len(table)], name="date" if data.is_datetime else "step")
    columns = [*_LEDGER, *(WEIGHT_PREFIX + asset for asset in data.assets)]
    return Backtest(pd.DataFrame(table, index, columns), periods, wiped_out)


def _default_market(data: MarketData, keywords: Iterable[str]) -> str:
    trading, portfolio, market = (set(one.__dataclass_fields__) for one in (Trading, Portfolio, Market))
    given = set(keywords)
    if not data.mask.all() or given & (market - portfolio - trading):
        return "Market-v0"
    return "Trading-v0" if data.n_assets == 1 and not given & (portfolio - trading) else "Portfolio-v0"


def _play(rounds: TensorRounds, policy: Policy, steps: int, progress: bool) -> tuple[np.ndarray, bool]:
    """The rows of the frame, and whether the account was wiped out."""
    env, batch, ledger = rounds.env, rounds.batch, len(_LEDGER)
    observation = env.reset(0)["observation"]
    table = np.zeros((steps + 1, ledger + env.unwrapped.dynamics.feed.n_assets))
    table[0, 0] = 1.0
    with tqdm(total=steps, desc="backtest", unit="step", disable=not progress, leave=False) as bar:
        for row in range(steps):
            action = batch.actions.read(policy(env, observation))
            batch.actions.refuse_invalid(action)
            table[row, ledger:] = _chosen_weights(batch, action)[0].cpu().numpy()
            frame, _ = batch.step(action)
            table[row, 2:ledger] = frame.info["turnover"].item(), frame.info["cost"].item()
            equity = batch.state.market.account.equity.item()
            table[row + 1, :2] = equity, equity / table[row, 0] - 1
            bar.update()
            if frame.done.item():
                break
            observation = rounds.observation(frame)
    table[row + 1, ledger:] = batch.state.market.account.weights[0].cpu().numpy()
    return table[: row + 2], bool(frame.terminated.item())


def _chosen_weights(batch: Batch, action: Tensor) -> Tensor:
    """[1, A] by asset, before prices move. The infos only hold them afterwards, and by slot."""
    market: Any = batch.market
    state, action = batch.state.market, batch.programs.stack.market_action(action)
    if isinstance(market, Market):
        return market.seating.by_asset(state.slots, market.slot_targets(state, action))
    return market.targets(action)
