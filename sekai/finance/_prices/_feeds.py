"""Where an episode's prices come from, and the feed of a model that steps along with the env."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sekai._tensors.portable import Portable
from sekai._tensors.random import Draws, Noise
from sekai._tensors.trees import Tree, slide
from sekai.finance._prices.models._base import LARGEST_MOVE, MarketModel, TensorModel, takes_integers


class Feed(Portable):
    """Prices of A assets for N envs. Nothing it returns depends on a row after the current one.

    Where a method takes `assets` [N, S], it returns those columns of each env, and all of them for None.
    A feed that is made with `flags` has twice the columns in `features` and `series`: the values, with 0 for
    those that are undefined, and then for each value 1 if it is defined and 0 if not.
    By default, what a feed shows is read from its tables, through `current` and `recent`.
    """

    n_assets: int
    lookback: int
    has_gaps: bool  # whether an asset can be unlisted
    return_range: tuple[float, float]  # bounds on one step's simple return
    feature_columns = 0  # F
    series_columns = 0  # E
    start_draws = Draws()
    step_draws = Draws()
    integer_uniforms = False

    def start(self, noise: Noise, opening: Tree) -> Tree:
        """The state at the first decision, a whole lookback into the prices."""
        raise NotImplementedError

    def step(self, state: Tree, noise: Noise) -> tuple[Tree, Tensor]:
        """The state one row on, and the simple returns [N, A] into it, which mean nothing at a gap."""
        raise NotImplementedError

    def current(self, state: Tree, table: str) -> Tensor:
        """[N, ...] the current row of a table. A model that steps on the device has none."""
        raise NotImplementedError

    def recent(self, state: Tree, table: str, assets: Tensor | None = None) -> Tensor:
        """[N, lookback, ...] the rows of a table up to the current one."""
        raise NotImplementedError

    def window(self, state: Tree, assets: Tensor | None = None) -> Tensor:
        """[N, lookback, A] log returns, oldest first; NaN beside a gap."""
        return self.recent(state, "log", assets)

    def listed(self, state: Tree) -> Tensor:
        """[N, A] bool, at the current row."""
        return self.current(state, "listed")

    def prices(self, state: Tree) -> Tensor:
        """[N, A] at the current row."""
        return self.current(state, "prices")

    def features(self, state: Tree, assets: Tensor | None = None) -> Tensor:
        """[N, lookback, A, F] the fields that were asked for. Only a history has any."""
        return self.recent(state, "features", assets)

    def series(self, state: Tree) -> Tensor:
        """[N, lookback, E] the market-wide series that were asked for, side by side."""
        return self.recent(state, "series")

    def latent(self, state: Tree) -> dict[str, Tensor]:
        """A model's hidden state at the current row."""
        return {}

    def row(self, state: Tree, elapsed: Tensor) -> Tensor:
        """[N] the row of a history, or the step of a simulation."""
        return elapsed


class RecentPath(NamedTuple):
    """What an env keeps of its simulated prices."""

    window: Tensor  # [N, lookback, A] log returns
    climb: Tensor  # [N, A] log of the price over the initial one; float64, or small moves would be lost
    memory: Tree  # the model's
    series: Tensor | None  # [N, lookback, E]


class ModelFeed(Feed):
    """A model that steps on the device. Only the lookback is kept, however long the episode."""

    def __init__(self, model: TensorModel, lookback: int, exogenous: tuple[str, ...], flags: bool) -> None:
        self.model, self.n_assets, self.lookback = model, model.n_assets, lookback
        self.exogenous, self.has_gaps = exogenous, model.lists_assets
        self.flags, self.series_columns = flags, state_columns(model, exogenous, flags)
        self.step_draws, self.integer_uniforms = model.step_draws, takes_integers(model)
        first, each = model.start_draws, model.step_draws
        self.start_draws = Draws(
            first.uniforms + lookback * each.uniforms, first.normals + lookback * each.normals
        )
        largest = min(model.largest_move, LARGEST_MOVE)
        self.return_range = (math.expm1(-largest), math.expm1(largest))

    def start(self, noise: Noise, opening: None) -> RecentPath:
        model, (uniforms, normals) = self.model, self.model.start_draws
        first = model.start(Noise(noise.uniforms[:, :uniforms], noise.normals[:, :normals]))
        by_step = Noise(
            noise.uniforms[:, uniforms:].unflatten(1, (self.lookback, self.step_draws.uniforms)),
            noise.normals[:, normals:].unflatten(1, (self.lookback, self.step_draws.normals)),
        )
        memory, rows = model._run(first, by_step, self.exogenous)
        window = moves = rows.moves
        if rows.listed is not None:
            before = torch.cat([self._listing(first)[:, None], rows.listed[:, :-1]], 1)
            window = torch.where(before * rows.listed > 0, moves, math.nan)
        series = self._side_by_side(rows.latent, 2, moves) if self.exogenous else None
        return RecentPath(window, moves.sum(1).double(), memory, series)

    def step(self, state: RecentPath, noise: Noise) -> tuple[RecentPath, Tensor]:
        memory, moves = self.model._advance(state.memory, state.climb, noise)
        seen = moves
        if self.has_gaps:
            seen = torch.where(self._listing(state.memory) * self._listing(memory) > 0, moves, math.nan)
        series = state.series
        if series is not None:
            series = slide(series, self._side_by_side(self.model.latent(memory), 1, moves))
        window = slide(state.window, seen)
        return RecentPath(window, state.climb + moves, memory, series), torch.expm1(moves)

    def window(self, state: RecentPath, assets: Tensor | None = None) -> Tensor:
        if assets is None:
            return state.window
        return state.window.gather(2, assets[:, None].expand(-1, self.lookback, -1))

    def listed(self, state: RecentPath) -> Tensor:
        return self._listing(state.memory) > 0 if self.has_gaps else torch.ones_like(state.climb) > 0

    def prices(self, state: RecentPath) -> Tensor:
        return self.model.initial_prices * state.climb.to(self.model.initial_prices.dtype).exp()

    def series(self, state: RecentPath) -> Any:
        values = state.series
        if values is None or not self.flags:
            return values
        defined = ~values.isnan()
        return torch.cat([torch.where(defined, values, 0.0), defined.to(values.dtype)], 2)

    def latent(self, state: RecentPath) -> dict[str, Tensor]:
        return self.model.latent(state.memory)

    def _listing(self, memory: Tree) -> Any:
        return self.model.listed(memory)

    def _side_by_side(self, latent: dict[str, Tensor], leading: int, like: Tensor) -> Tensor:
        """The series that were asked for, flattened after `leading` axes and joined there."""
        parts = [latent[name].to(like.dtype)[..., None].flatten(leading) for name in self.exogenous]
        return torch.cat(parts, leading)


def state_columns(model: MarketModel, names: tuple[str, ...], flags: bool) -> int:
    """How many columns those parts of the model's state take in `Feed.series`."""
    values = sum(math.prod(model.state_spec()[name]) for name in names)
    return 2 * values if flags else values
