"""Where the prices of an option's one asset come from: a GBM, any model, or a history."""

import copy
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.portable import filled_column
from sekai._tensors.random import Draws, Noise
from sekai._tensors.trees import slide
from sekai.dynamics._allocation.setup import MAX_LOOKBACK
from sekai.dynamics._base import Dynamics
from sekai.dynamics._opener import Opener
from sekai.dynamics._simulated import SimulationOpener, check_host_batch, ignored_sampler, model_feed
from sekai.dynamics._windows import EpisodeWindows
from sekai.finance._data._market_data import as_market_data
from sekai.finance._prices._feeds import Feed
from sekai.finance._prices._samplers import as_sampler
from sekai.finance._prices._table_feeds import HistoryFeed, HostModelFeed
from sekai.finance._prices.models._base import (
    LARGEST_MOVE,
    checked_model,
)
from sekai.finance._prices.models._gbm import GBM
from sekai.utils import _checks as check

_MATURITY, _N_STEPS = 0.25, 50


@dataclass(frozen=True, eq=False, kw_only=True)
class OnUnderlying(Dynamics):
    """A market that follows one asset for `maturity` years, in `n_steps` steps.

    A model or dated data fixes the length of a step, so one of the two then follows from the other.
    Its state keeps the `source` that `start_source` returns and `step_source` moves on.
    """

    maturity: float = None  # type: ignore[assignment]
    n_steps: int = None  # type: ignore[assignment]
    sigma: float = 0.2
    model: Any = None
    data: Any = None
    sampler: Any = "random"
    lookback: int = 0

    feed: ClassVar[Feed | None]  # None for the default GBM, whose `sigma` may differ between envs
    ends_early = False
    exposed = ("dt",)
    read_only: ClassVar[tuple[str, ...]] = ("model", "data", "lookback")
    varying: ClassVar[tuple[str, ...]] = ("maturity", "n_steps", "sigma")
    _unused_in_graphs = (*Dynamics._unused_in_graphs, "model", "read_only")

    def __post_init__(self) -> None:
        if self.data is not None and self.model is not None:
            raise ValueError("give a price history (data) or a model, not both")
        self.assign(data=None if self.data is None else as_market_data(self.data))
        self._assign_clock()
        self.assign(
            sigma=check.real("sigma", self.sigma, at_least=0),
            sampler=as_sampler(self.sampler),
            lookback=check.count("lookback", self.lookback, at_least=0, at_most=MAX_LOOKBACK),
        )
        check.scale("sigma**2 * maturity", self.sigma**2 * self.maturity)
        self.assign(horizon=self.n_steps)
        if self.data is None and self.model is None:
            self.assign(feed=None, start_draws=Draws(normals=self.lookback), step_draws=Draws(normals=1))
            return
        feed = self._model_feed() if self.data is None else self._history_feed()
        self.assign(feed=feed, start_draws=feed.start_draws, step_draws=feed.step_draws)
        self.assign(_integer_uniforms=feed.integer_uniforms and self._is_built_in())

    def _step_of_prices(self) -> tuple[float, float] | None:
        """The years that a step of the prices takes, and the relative error of that; None if it is free."""
        if self.model is not None:
            return checked_model("model", self.model).dt, 1e-3
        periods = None if self.data is None else self.data.periods_per_year
        return (1 / periods, 0.05) if periods else None  # holidays make the count of rows in a year vary

    def _assign_clock(self) -> None:
        """Settle `maturity` and `n_steps`, so that the option ages as its prices move."""
        maturity, steps = self.maturity, self.n_steps
        maturity = None if maturity is None else check.real("maturity", maturity, above=0)
        steps = None if steps is None else check.count("n_steps", steps, at_most=check.MAX_STEPS)
        if (clock := self._step_of_prices()) is None:
            self.assign(maturity=maturity or _MATURITY, n_steps=steps or _N_STEPS)
            return
        (dt, tolerance), count = clock, steps or _N_STEPS
        if maturity is not None and steps is None:
            what = f"n_steps, which is maturity over a step of {dt:g} years,"
            count = check.count(what, round(min(maturity / dt, 2.0**62)), at_most=check.MAX_STEPS)
        agrees = maturity is not None and math.isclose(maturity, count * dt, rel_tol=tolerance)
        if maturity is not None and steps is not None and not agrees:
            raise ValueError(
                f"a step of the prices takes {dt:g} years, but maturity / n_steps is {maturity / steps:g}; "
                "give only one of the two, and the other follows"
            )
        self.assign(maturity=maturity if agrees else count * dt, n_steps=count)

    def _widen_bounds(self, corners: list[Any]) -> None:
        if "maturity" in self._varied_names and self._step_of_prices() is not None:
            raise ValueError("maturity cannot differ between envs, as the model or the data sets the clock")

    def replace(self, name: str, value: object) -> Self:
        follows = {"maturity": "n_steps", "n_steps": "maturity"}.get(name)
        if follows is None or self._step_of_prices() is None or "n_steps" in self.read_only:
            return super().replace(name, value)
        unsettled = copy.copy(self)
        unsettled.assign(**{follows: None})
        return super(OnUnderlying, unsettled).replace(name, value)

    def _history_feed(self) -> Feed:
        data = self.data
        if data.n_assets != 1:
            raise ValueError(f"data must hold one asset, got {data.n_assets}; use data.select([name])")
        if not data.mask.all():
            raise ValueError(f"data must be finite, but is NaN at row {data.mask.argmin()}; fill the gaps")
        needed = max(self.lookback, data.warmup) + self.n_steps + 1
        if len(data) < needed:
            raise ValueError(f"data has {len(data)} rows, but the lookback and n_steps need {needed}")
        self.episode_windows()  # refuses a sampler whose start lies beyond the last window
        return HistoryFeed(data, self.lookback)

    def _model_feed(self) -> Feed:
        model = checked_model("model", self.model)
        if model.n_assets != 1:
            raise ValueError(f"model must have one asset, got {model.n_assets}")
        feed = model_feed(model, self.lookback, self.n_steps, "n_steps")
        if isinstance(feed, HostModelFeed):
            self.assign(read_only=(*self.read_only, "n_steps"))  # the state holds the whole path
        return feed

    @property
    def dt(self) -> float:
        """The length of a step, in years."""
        return self.maturity / self.n_steps

    def start_source(self, noise: Noise, opening: Any) -> Any:
        """The feed's state. Without a feed it is the lookback's log returns [N, lookback], or None."""
        if self.feed is not None:
            return self.feed.start(noise, opening)
        return self._log_returns(noise.normals) if self.lookback else None

    def step_source(self, source: Any, noise: Noise) -> tuple[Any, Tensor]:
        """`source` a step later, and the simple return [N] of that step."""
        if self.feed is not None:
            source, returns = self.feed.step(source, noise)
            return source, returns[:, 0]
        move = self._log_returns(noise.normals)[:, 0]
        return slide(source, move) if self.lookback else None, torch.expm1(move)

    def recent_returns(self, source: Any) -> Tensor:
        """[N, lookback] log returns, oldest first, for a lookback of at least 1."""
        return source if self.feed is None else self.feed.window(source)[:, :, 0]

    def timestamp(self, source: Any, elapsed: Tensor, dtype: torch.dtype) -> Tensor:
        """[N] the row of a history, or the years since the start of a simulation."""
        return source if isinstance(self.feed, HistoryFeed) else elapsed.to(dtype) * self.dt

    def _log_returns(self, normals: Tensor) -> Tensor:
        deviation = filled_column(normals, self.sigma * self.dt**0.5)
        return (deviation * (normals - deviation / 2)).clamp(-LARGEST_MOVE, LARGEST_MOVE)

    def lognormal_step(self) -> tuple[float, float]:
        """The mean and the deviation of a step's log return. Only a GBM has them, and an exact optimum."""
        if self.feed is None:
            mu, sigma, dt = 0.0, self.sigma, self.dt
        elif type(self.model) is GBM:
            mu, sigma, dt = self.model.mu.item(), self.model.sigma.item(), self.model.dt
        else:
            source = "data" if self.model is None else f"a {type(self.model).__name__} model"
            raise ValueError(f"the optimum is known only under GBM, and these prices come from {source}")
        return (mu - sigma**2 / 2) * dt, sigma * math.sqrt(dt)

    def check_batch(self, num_envs: int) -> None:
        if isinstance(self.feed, HostModelFeed):
            check_host_batch(self.feed, num_envs, "(lookback + n_steps)")
        super().check_batch(num_envs)

    def opener(self, num_envs: int | None, device: torch.device) -> Opener:
        if self.data is None:
            return SimulationOpener(self.feed)
        return super().opener(num_envs, device)

    def episode_windows(self) -> EpisodeWindows | None:
        if self.data is None:
            return None
        return EpisodeWindows(self.data, self.n_steps, lookback=self.lookback, sampler=self.sampler)

    def labels(self) -> dict[str, np.ndarray]:
        return {} if self.data is None else {"timestamp": self.data.timestamps}

    def _without_effect(self) -> dict[str, str]:
        reasons = {}
        if self.feed is not None:
            reasons["sigma"] = f"the prices come from the {'model' if self.data is None else 'price history'}"
        if self.data is None:
            reasons |= ignored_sampler(self.sampler)
        return reasons
