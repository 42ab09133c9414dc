"""What the markets share whose prices come from a history or a model: the feed, its limits and the opener."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from sekai.dynamics._base import Dynamics
from sekai.dynamics._opener import Opener, Restart
from sekai.dynamics._windows import MAX_HOST_ENVS, EpisodeWindows
from sekai.finance._data._market_data import as_market_data
from sekai.finance._prices._feeds import Feed, ModelFeed
from sekai.finance._prices._samplers import RandomStart, as_sampler
from sekai.finance._prices._table_feeds import HostModelFeed
from sekai.finance._prices.models._base import (
    MarketModel,
    check_path,
    checked_model,
    refuse_varied_on_host,
    stays_on_device,
)
from sekai.utils import _checks as check

MAX_LOOKBACK = 10**6
MAX_WINDOW = 10**8  # numbers in the lookback of one env


@dataclass(frozen=True, eq=False, kw_only=True)
class OnPrices(Dynamics):
    """A market on the history `data`, on a `model`, or with neither on a simulation of its own."""

    data: Any = None
    model: Any = None
    sampler: Any = "random"
    lookback: int = 0

    feed: ClassVar[Any]
    horizon: ClassVar[int]
    takes_gaps: ClassVar[bool] = False
    _length_name: ClassVar[str]  # what the market calls its number of steps, for errors
    _default_model_takes: ClassVar[tuple[str, ...]] = ()  # the parameters of its own simulation

    def assign_source(self, name: str = "data", *, one_asset: bool = False) -> None:
        """Validate the sampler, and the model or the history, which is the parameter `name`."""
        history = getattr(self, name)
        self.assign(sampler=as_sampler(self.sampler))
        if self.model is not None:
            if history is not None:
                raise ValueError(f"give a price history ({name}) or a model, not both")
            if checked_model("model", self.model).n_assets != 1 and one_asset:
                raise ValueError(f"model must have one asset, got {self.model.n_assets}")
        if history is None:
            return
        data = as_market_data(history)
        if one_asset and data.n_assets != 1:
            raise ValueError(f"{name} must hold one asset, got {data.n_assets}; use data.select([name])")
        if not self.takes_gaps and not data.mask.all():
            row, column = np.argwhere(~data.mask)[0]
            raise ValueError(
                f"{name} must be finite, but {data.assets[column]!r} is NaN at row {row}; "
                "fill or drop the gaps. Only Market-v0 takes assets that list and delist"
            )
        self.assign(data=data)

    def assign_feed(self, feed: Feed) -> None:
        """Take the prices from `feed`, and draw the random numbers that it needs."""
        self.assign(feed=feed, start_draws=feed.start_draws, step_draws=feed.step_draws)
        # A user's subclass may read the uniforms too, and expects fractions.
        self.assign(_integer_uniforms=feed.integer_uniforms and self._is_built_in())

    def model_feed(self, model: MarketModel, exogenous: tuple[str, ...] = (), flags: bool = False) -> Feed:
        """A feed that steps `model` in torch if it can, or else simulates whole episodes on the host."""
        if unknown := [name for name in exogenous if name not in model.state_spec()]:
            raise ValueError(f"exogenous names {unknown[0]!r}, but the model has {list(model.state_spec())}")
        if getattr(model, "lists_assets", False) and not self.takes_gaps:
            raise ValueError("the model lists and delists assets; only Market-v0 takes such a model")
        if stays_on_device(model):
            return ModelFeed(model, max(self.lookback, 1), exogenous, flags)  # it always keeps the latest row
        refuse_varied_on_host(model)
        check_path(f"(lookback + {self._length_name})", self.lookback + self.horizon, model.n_assets)
        return HostModelFeed(model, self.lookback, self.horizon, exogenous, self.takes_gaps, flags)

    def check_batch(self, num_envs: int) -> None:
        if isinstance(self.feed, HostModelFeed):
            check.size("num_envs, with a model that runs on the host,", num_envs, MAX_HOST_ENVS)
            what = f"num_envs x (lookback + {self._length_name}) x assets"
            check.elements(what, num_envs, self.lookback + self.horizon, self.feed.n_assets)
        super().check_batch(num_envs)

    def opener(self, num_envs: int | None, device: torch.device) -> Opener:
        if self.data is not None:
            return super().opener(num_envs, device)
        return _PathOpener(self.feed) if isinstance(self.feed, HostModelFeed) else _SimulationOpener()

    def episode_windows(self) -> EpisodeWindows | None:
        if self.data is None:
            return None
        return EpisodeWindows(self.data, self.horizon, lookback=self.lookback, sampler=self.sampler)

    def labels(self) -> dict[str, np.ndarray]:
        return {} if self.data is None else {"timestamp": self.data.timestamps}

    def _without_effect(self) -> dict[str, str]:
        reasons = {}
        if self.data is not None or self.model is not None:
            source = "model" if self.data is None else "price history"
            reasons = dict.fromkeys(self._default_model_takes, f"the prices come from the {source}")
        if self.data is None and type(self.sampler) is not RandomStart:
            reasons["sampler"] = "it picks windows of a price history, and this market is simulated"
        return reasons


class _SimulationOpener(Opener):
    """A simulated market has no rows to choose from."""

    pure = True

    def read_options(self, options: Mapping[str, Any]) -> None:
        if options.get("start") is not None:
            raise ValueError("the reset option 'start' needs a price history; this market is simulated")
        super().read_options({name: value for name, value in options.items() if name != "start"})


class _PathOpener(_SimulationOpener):
    """Simulates the whole path of each new episode on the host."""

    on_host = True

    def __init__(self, feed: HostModelFeed) -> None:
        self.feed = feed

    def open(self, restart: Restart) -> dict[str, Tensor]:
        return self.feed.simulate(restart.generators)

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.feed.host.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.feed.host.load_state_dict(state["model"])
