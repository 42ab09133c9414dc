"""Making a market whose one episode covers a whole history."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from sekai import registry
from sekai.dynamics import EpisodeWindows
from sekai.dynamics._episode_windows import checked_windows
from sekai.dynamics._market import Market
from sekai.dynamics._portfolio import Portfolio
from sekai.dynamics._trading import Trading
from sekai.finance import MarketData
from sekai.finance._data._market_data import as_market_data

_FIXED = (
    *("prices", "model", "episode_length", "sampler", "max_episode_steps"),
    *("num_envs", "dtype", "autoreset", "info"),
)


class History(NamedTuple):
    """A new float64 tensor env of one, whose episode runs from the row `first` to the last."""

    market: str  # its id
    env: Any
    windows: EpisodeWindows
    first: int

    @property
    def steps(self) -> int:
        """The number of decisions."""
        return self.windows.episode_length


def whole_history(
    market: str | None, data: Any, keywords: dict[str, Any], first: int | None = None
) -> History:
    """By default the first decision is on the first row that allows one."""
    if fixed := [name for name in _FIXED if name in keywords]:
        raise ValueError(f"backtest makes one pass over all of data, so it does not take {fixed[0]}")
    if market is None:
        data = as_market_data(data)
        market = _default_market(data, keywords)
    spec = registry.spec(market)
    parameters = inspect.signature(registry._load(spec.entry_point)).parameters
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())

    def parameter(*names: str) -> str:
        if not (taken := [name for name in names if name in parameters]) and not takes_any:
            raise ValueError(
                f"market must be one that trades a price history, but {market} takes no {' or '.join(names)}"
            )
        return (taken or names)[0]

    history, length = parameter("data", "prices"), parameter("episode_length", "n_steps")
    if length in keywords:
        raise ValueError(f"backtest makes one pass over all of data, so it does not take {length}")
    # A registered sampler might ask for a later window than the only one.
    given = {history: data} | ({"sampler": 0} if "sampler" in parameters or "sampler" in spec.kwargs else {})

    def make(steps: int) -> tuple[Any, EpisodeWindows]:
        kwargs = {**given, length: steps, **keywords}
        env = registry.make_tensor(market, 1, dtype=torch.float64, **kwargs)
        if (windows := checked_windows(getattr(env.unwrapped, "dynamics", None))) is None:
            raise ValueError(
                f"market must be one that trades a price history, but {market} declares no episode_windows, "
                "or is not a Dynamics registered without additional_wrappers"
            )
        if getattr(env, "max_episode_steps", None) is not None:
            raise ValueError(f"backtest makes one pass over all of data, but {market} has max_episode_steps")
        return env, windows

    # The lookback may come from the id's registration, so a one-step env is asked how many steps fit.
    starts = make(1)[1].starts
    first = starts[0] if first is None else first
    if first < starts[0]:
        raise ValueError(
            f"the first decision falls on row {first}, but the lookback and the warm-up allow none before "
            f"row {starts[0]}"
        )
    return History(spec.id, *make(len(starts) - (first - starts[0])), first)


def asset_names(windows: EpisodeWindows, count: int) -> list[str]:
    """Of `count` weights: the columns of the history, if it has that many."""
    if windows._columns is None or len(windows._columns) != count:
        return [f"asset_{index}" for index in range(count)]
    return [str(name) for name in windows._columns]


def _default_market(data: MarketData, keywords: Iterable[str]) -> str:
    trading, portfolio, market = (set(one.__dataclass_fields__) for one in (Trading, Portfolio, Market))
    given = set(keywords)
    # The other two take features and exogenous too, but lay them out differently. A policy that is
    # backtested with them and names no market expects the observation of Market-v0.
    of_market = (market - portfolio - trading) | {"features", "exogenous"}
    if not data.mask.all() or given & of_market:
        return "Market-v0"
    return "Trading-v0" if data.n_assets == 1 and not given & (portfolio - trading) else "Portfolio-v0"
