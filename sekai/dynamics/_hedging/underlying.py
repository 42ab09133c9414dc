"""Where the prices of an option's one asset come from: a GBM, any model, or a history."""

import copy
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from sekai._parameters.fields import parameter, validate_fields
from sekai._tensors.portable import filled_column
from sekai._tensors.random import Draws, Noise
from sekai._tensors.trees import slide
from sekai.dynamics._on_prices import MAX_LOOKBACK, OnPrices
from sekai.finance._prices._feeds import Feed
from sekai.finance._prices._table_feeds import HistoryFeed, HostModelFeed
from sekai.finance._prices.models._base import LARGEST_MOVE
from sekai.finance._prices.models._gbm import GBM
from sekai.utils import _checks as check

_MATURITY, _N_STEPS = 0.25, 50


@dataclass(frozen=True, eq=False, kw_only=True)
class OnUnderlying(OnPrices):
    """A market that follows one asset for `maturity` years, in `n_steps` steps.

    A model or dated data fixes the length of a step, so one of the two then follows from the other.
    Its state keeps the `source` that `start_source` returns and `step_source` moves on.
    """

    maturity: float = parameter(None, check.real, above=0)
    n_steps: int = parameter(None, check.count, at_most=check.MAX_STEPS)
    sigma: float = parameter(0.2, check.real, at_least=0)
    lookback: int = parameter(0, check.count, at_least=0, at_most=MAX_LOOKBACK)

    feed: ClassVar[Feed | None]  # None for the default GBM, whose `sigma` may differ between envs
    _length_name = "n_steps"
    _default_model_takes = ("sigma",)
    ends_early = False
    exposed = ("dt",)
    read_only: ClassVar[tuple[str, ...]] = ("model", "data", "lookback")
    varying: ClassVar[tuple[str, ...]] = ("maturity", "n_steps", "sigma")
    _unused_in_graphs = (*OnPrices._unused_in_graphs, "model", "read_only")

    def __post_init__(self) -> None:
        validate_fields(self)
        self.assign_source(one_asset=True)
        self._assign_clock()
        check.scale("sigma**2 * maturity", self.sigma**2 * self.maturity)
        self.assign(horizon=self.n_steps)
        if self.data is not None:
            self.assign_feed(self._history_feed())
        elif self.model is not None:
            self.assign_feed(self.model_feed(self.model))
        else:
            self.assign(feed=None, start_draws=Draws(normals=self.lookback), step_draws=Draws(normals=1))
        if isinstance(self.feed, HostModelFeed):
            self.assign(read_only=(*self.read_only, "n_steps"))  # the state holds the whole path

    def _step_of_prices(self) -> tuple[float, float] | None:
        """The years that a step of the prices takes, and the relative error of that; None if it is free."""
        if self.model is not None:
            return self.model.dt, 1e-3
        periods = None if self.data is None else self.data.periods_per_year
        return (1 / periods, 0.05) if periods else None  # holidays make the count of rows in a year vary

    def _assign_clock(self) -> None:
        """Settle `maturity` and `n_steps`, so that the option ages as its prices move."""
        maturity, steps = self.maturity, self.n_steps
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
        needed = max(self.lookback, data.warmup) + self.n_steps + 1
        if len(data) < needed:
            raise ValueError(f"data has {len(data)} rows, but the lookback and n_steps need {needed}")
        self.episode_windows()  # refuses a sampler whose start lies beyond the last window
        return HistoryFeed(data, self.lookback)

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
