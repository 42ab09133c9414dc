"""One pass of a policy over a whole history."""

import csv
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from sekai import plots
from sekai.evaluation._inside import frozen
from sekai.evaluation._policies import Policy, acting
from sekai.evaluation._rounds import TensorRounds
from sekai.evaluation._whole_history import asset_names, whole_history
from sekai.finance._performance._metrics import checked_periods
from sekai.finance._performance._summaries import as_risk_free, cash_rate_of, summary_above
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
        market: the id of the market that it ran on.
        risk_free: the annual rate that the summary's Sharpe, Sortino and Calmar ratios are above.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        periods_per_year: float,
        wiped_out: bool,
        *,
        market: str | None = None,
        risk_free: float = 0.0,
    ) -> None:
        self.frame, self.periods_per_year, self.wiped_out = frame, periods_per_year, wiped_out
        self.market, self.risk_free = market, risk_free
        turnover, costs = (frame[name].to_numpy()[:-1] for name in ("turnover", "cost"))
        self.summary = summary_above(
            risk_free,
            frame["return"].to_numpy()[1:],
            periods_per_year,
            turnover=None if np.isnan(turnover).all() else turnover,
            costs=None if np.isnan(costs).all() else costs,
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
        on = "" if self.market is None else f", on {self.market}"
        lines = [f"Backtest from {first} to {last}, {summary.n_periods:,} periods{on}"]
        lines += [f"  {name:<18}{value:>12}" for name, value in rows.items() if value != "nan%"]
        if self.risk_free:
            lines.append(f"The Sharpe ratio is of returns above {self.risk_free:.2%} a year.")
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
    risk_free: float | None = None,
    **env_kwargs: Any,
) -> Backtest:
    """Run `policy` from the first possible decision in `data` to its last row.

    Args:
        policy: a function, module or actor, as `evaluate` takes for a tensor env. It sees a float64 batch
            of one.
        data: a `MarketData`, a DataFrame or an array of prices.
        market: an id. By default Market-v0 if the data has gaps, a keyword needs it, or `features` or
            `exogenous` is given; else Trading-v0 for one asset, and Portfolio-v0 for more. A market of your
            own must declare its `episode_windows`.
        wrappers: functions that each wrap the tensor env, innermost first. Normalisers are frozen.
        periods_per_year: for the summary. By default one over the market's `dt`, which is the data's own
            unless it is given, or 252 without dates.
        risk_free: the annual rate that the summary's ratios are above. By default the market's `cash_rate`.
        env_kwargs: the market's parameters.
    """
    if not callable(policy):
        raise ValueError(f"policy must be a function, a module or an actor, got {policy!r:.80}")
    if fixed := [name for name in _FIXED if name in env_kwargs]:
        raise ValueError(f"backtest makes one pass over all of data, so it does not take {fixed[0]}")
    progress = check.flag("progress", progress)
    periods = None if periods_per_year is None else checked_periods(periods_per_year)
    risk_free = None if risk_free is None else check.real("risk_free", risk_free)

    market, env, windows = whole_history(market, data, env_kwargs)
    for wrap in wrappers:
        env = wrap(env)
    rounds, first, calendar = TensorRounds(env, 1, 0), windows.starts[0], windows._calendar
    with frozen(env), acting(policy, env) as act:
        table, wiped_out = _play(rounds, act, first, windows.episode_length, progress)

    own_periods = calendar.periods_per_year or 252
    if (dt := rounds.batch.market_info().get("dt")) is not None and not math.isclose(
        dt.item() * own_periods, 1
    ):
        own_periods = 1 / dt.item()
    periods = periods or checked_periods(own_periods)
    if risk_free is None:
        # Interest accrues by the market's own clock, whatever length of year the summary was told to assume.
        risk_free = as_risk_free(cash_rate_of(env)) * (periods / own_periods)
    times = calendar.timestamps[first : first + len(table)]
    index = pd.Index(times, name="date" if calendar.is_datetime else "step")
    assets = asset_names(windows, table.shape[1] - len(_LEDGER))
    frame = pd.DataFrame(table, index, [*_LEDGER, *(WEIGHT_PREFIX + asset for asset in assets)])
    return Backtest(frame, periods, wiped_out, market=market, risk_free=risk_free)


def _play(
    rounds: TensorRounds, policy: Policy, first: int, steps: int, progress: bool
) -> tuple[np.ndarray, bool]:
    """The rows of the frame, from row `first` of the history, and whether the account was wiped out."""
    env, batch, ledger = rounds.env, rounds.batch, len(_LEDGER)
    observation = env.reset(0, {"start": first})["observation"]
    initial, held = _initial_equity(batch.market, batch.market_info()), batch.weights_by_asset()
    table = np.zeros((steps + 1, ledger + (0 if held is None else held.shape[1])))
    table[0, 0] = 1.0

    def note_weights(row: int, action: Any) -> None:
        if held is not None and (weights := batch.weights_by_asset(action)) is not None:
            table[row, ledger:] = weights[0].cpu().numpy()

    with tqdm(total=steps, desc="backtest", unit="step", disable=not progress, leave=False) as bar:
        for row in range(steps):
            action = batch.actions.read(policy(env, observation))
            batch.actions.refuse_invalid(action)
            note_weights(row, action)
            frame, _ = batch.step(action)
            table[row, 2:ledger] = [float(frame.info.get(key, math.nan)) for key in ("turnover", "cost")]
            equity = max(frame.info["equity"].item() / initial, 0.0)  # an account in debt has lost everything
            table[row + 1, :2] = equity, equity / table[row, 0] - 1
            bar.update()
            if frame.done.item() or equity == 0:
                break
            observation = rounds.observation(frame)
    note_weights(row + 1, None)
    return table[: row + 2], equity == 0


def _initial_equity(market: Any, info: dict[str, Any]) -> float:
    name = type(market).__name__
    if "equity" not in info:
        raise ValueError(f'backtest follows info["equity"], but the info of {name} has only {list(info)}')
    return check.real(f"the first equity of {name}", info["equity"].item(), above=0, at_most=None)
