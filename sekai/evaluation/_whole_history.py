"""Making a market whose one episode covers a whole history."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai import registry
from sekai._engine.layer import Layer
from sekai._engine.state import Frame
from sekai.core import EnvSpec
from sekai.dynamics import EpisodeWindows
from sekai.dynamics._allocation.base import Allocation
from sekai.dynamics._allocation.market import Market
from sekai.dynamics._allocation.portfolio import Portfolio
from sekai.dynamics._allocation.trading import Trading
from sekai.dynamics._windows import checked_windows
from sekai.finance import MarketData
from sekai.finance._data._gaps import already_reported
from sekai.finance._data._market_data import as_market_data
from sekai.registry._entries import load_entry_point
from sekai.utils import _checks as check

_FIXED = ("prices", "model", "sampler", "max_episode_steps", "num_envs", "dtype", "autoreset", "info")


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


def as_history(data: Any) -> MarketData:
    """`data` as a MarketData. Its gaps get no warning, as a pass over a history holds through them."""
    with already_reported():
        return as_market_data(data)


def whole_history(
    market: str | None, data: Any, keywords: dict[str, Any], first: int | None = None
) -> History:
    """By default the first decision is on the first row that allows one."""
    if fixed := [name for name in _FIXED if name in keywords]:
        raise _not_taken(fixed[0])
    if market is None:
        data = as_history(data)
        market, keywords = _default_market(data, keywords)
    spec = registry.spec(market)
    parameters = inspect.signature(load_entry_point(spec.entry_point)).parameters
    history = _parameter(market, parameters, "data", "prices")
    length = _parameter(market, parameters, "episode_length", "n_steps")
    settings = {history: data}
    if "sampler" in parameters or "sampler" in spec.kwargs:  # a registered one might ask for a later window
        settings["sampler"] = 0
    if "gaps" in parameters and parameters["gaps"].default == Market.gaps and "gaps" not in spec.kwargs:
        settings |= {history: as_history(data), "gaps": "halt"}
    settings |= keywords

    # The lookback may come from the id's registration, so a one-step env is asked how many steps fit.
    env, windows = _made(spec, settings | {length: 1})
    rules, starts = env.unwrapped.dynamics, windows.starts
    if length in keywords and not isinstance(rules, Allocation):
        raise _not_taken(length)
    if first is None:
        # Market-v0 has a shorter default lookback than the other two, and still starts where they do.
        waits = isinstance(rules, Market) and "lookback" not in {**spec.kwargs, **keywords}
        first = Allocation.lookback if waits and Allocation.lookback in starts else starts[0]
    if first < starts[0]:
        raise ValueError(
            f"the first decision falls on row {first}, but the lookback and the warm-up allow none before "
            f"row {starts[0]}"
        )
    env, windows = _made(spec, settings | {length: len(starts) - (first - starts[0])})
    if isinstance(rules, Allocation):
        in_training = {**spec.kwargs, **keywords}.get(length, type(rules).episode_length)
        in_training = check.count(length, in_training, at_most=check.MAX_STEPS)
        if isinstance(rules, Market):
            env._runner = env._runner.under(RestartedEquity(in_training))
    return History(spec.id, env, windows, first)


def _not_taken(name: str) -> ValueError:
    return ValueError(f"backtest makes one pass over all of data, so it does not take {name}")


def _parameter(market: str, parameters: Mapping[str, inspect.Parameter], *names: str) -> str:
    """The first of `names` that the market takes."""
    taken = [name for name in names if name in parameters]
    if not taken and not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        raise ValueError(
            f"market must be one that trades a price history, but {market} takes no {' or '.join(names)}"
        )
    return (taken or names)[0]


def _made(spec: EnvSpec, settings: dict[str, Any]) -> tuple[Any, EpisodeWindows]:
    env = registry.make_tensor(spec.id, 1, dtype=torch.float64, autoreset=False, **settings)
    if (windows := checked_windows(getattr(env.unwrapped, "dynamics", None))) is None:
        raise ValueError(
            f"market must be one that trades a price history, but {spec.id} declares no episode_windows, "
            "or is not a Dynamics registered without additional_wrappers"
        )
    if getattr(env, "max_episode_steps", None) is not None:
        raise ValueError(f"backtest makes one pass over all of data, but {spec.id} has max_episode_steps")
    return env, windows


def asset_names(windows: EpisodeWindows, count: int) -> list[str]:
    """Of `count` weights: the columns of the history, if it has that many."""
    if windows._columns is None or len(windows._columns) != count:
        return [f"asset_{index}" for index in range(count)]
    return [str(name) for name in windows._columns]


def _default_market(data: MarketData, keywords: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The simplest market that takes `data` and `keywords`, and the keywords to make it with."""
    trading, portfolio, market = (set(one.__dataclass_fields__) for one in (Trading, Portfolio, Market))
    # The other two take features and exogenous too, but lay them out differently. A policy that is
    # backtested with them and names no market expects the observation of Market-v0.
    if keywords.keys() & ((market - portfolio - trading) | {"features", "exogenous"}):
        return "Market-v0", keywords
    if not data.mask.all():
        # A gap in later rows must not change what earlier trades cost.
        reads_lookback = "volatility" in getattr(keywords.get("transaction_cost"), "requires", ())
        return "Market-v0", {"lookback": Allocation.lookback, **keywords} if reads_lookback else keywords
    is_one_position = data.n_assets == 1 and not keywords.keys() & (portfolio - trading)
    return "Trading-v0" if is_one_position else "Portfolio-v0", keywords


class ShownEpisode(NamedTuple):
    """The part of a pass that stands for one episode; each [N]."""

    steps: Tensor  # taken in it
    first_log_equity: Tensor


class RestartedEquity(Layer):
    """Shows the log equity of Market-v0 as starting from 0 again every `episode_length` steps."""

    varying = ("episode_length",)

    def __init__(self, episode_length: int) -> None:
        self.episode_length = episode_length

    def start(self, shared: None, frame: Frame, counted: Tensor) -> tuple[ShownEpisode, None, Frame]:
        log_equity = frame.observation["account"][:, 0]
        return ShownEpisode(torch.zeros_like(log_equity, dtype=torch.int64), log_equity), None, frame

    def step(
        self, own: ShownEpisode, shared: None, frame: Frame, counted: Tensor
    ) -> tuple[ShownEpisode, None, Frame]:
        is_over, log_equity = own.steps + 1 >= self.episode_length, frame.observation["account"][:, 0]
        steps = torch.where(is_over, 0, own.steps + 1)
        return ShownEpisode(steps, torch.where(is_over, log_equity, own.first_log_equity)), None, frame

    def view(self, own: ShownEpisode, shared: None, frame: Frame) -> Frame:
        account = frame.observation["account"]
        account = torch.cat([account[:, :1] - own.first_log_equity[:, None], account[:, 1:]], 1)
        return frame._replace(observation={**frame.observation, "account": account})
