"""Assets that list and delist at random."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from sekai._parameters.building import takes_varied_fields
from sekai._parameters.fields import parameter
from sekai._tensors.random import Draws, Noise, as_fractions
from sekai._tensors.trees import Tree
from sekai.finance._prices.models._base import MarketModel, PerAsset, TensorModel, asset_count, checked_model
from sekai.finance._prices.models._composite import Composite, noise_for
from sekai.utils import _checks as check

# Each asset gets a score. From 0 up it is listed, and a leaver's lies evenly in [-1, 0). The best
# `min_listed` are listed whatever their scores, so a leaver's column has no say in its rescue.
_OUTSIDER = -3.0
_BARRED = -5.0  # not listed by the inner model
# Up to here repeated maxima beat a sort.
_FEW_RANKS = 4


@dataclass(eq=False, repr=False)
class ListingProcess(Composite):
    """Lists and delists the assets of `model`, whose prices keep moving unseen and whose state is passed on.

    Each asset starts listed with probability `initial_listed`; the rates are annual. All three are one number
    or one an asset. A delisting that would leave fewer than `min_listed` assets does not happen.
    """

    model: Any
    _: KW_ONLY
    initial_listed: PerAsset = parameter(0.8, check.reals, at_least=0, at_most=1)
    listing_rate: PerAsset = parameter(1.0, check.reals, at_least=0)
    delisting_rate: PerAsset = parameter(0.25, check.reals, at_least=0)
    min_listed: int = parameter(1, check.count, at_least=0)

    pure = True
    lists_assets = True
    _integer_uniforms = True
    # The chances of listing and delisting in a step and of not being listed at first, and two reciprocals.
    _joining: ClassVar[Tensor]
    _leaving: ClassVar[Tensor]
    _over_leaving: ClassVar[Tensor]
    _absent: ClassVar[Tensor]
    _over_absent: ClassVar[Tensor]

    @takes_varied_fields
    def __post_init__(self) -> None:
        model = checked_model("model", self.model)
        rates = ("initial_listed", "listing_rate", "delisting_rate")
        self._take_fields(*rates, assets=model._assets)
        self.dt = float(model.dt)
        self.n_assets = asset_count(model.n_assets, None, **{name: getattr(self, name) for name in rates})
        if self.min_listed > self.n_assets:
            raise ValueError(f"min_listed is {self.min_listed}, but model has only {self.n_assets} assets")
        self._assign_constants()
        self._assemble_if_steppable()

    def _derive_constants(
        self, initial_listed: Tensor, listing_rate: Tensor, delisting_rate: Tensor, dt: Tensor
    ) -> dict[str, Tensor]:
        leaving, absent = -torch.expm1(-delisting_rate * dt), 1 - initial_listed
        return {
            "_joining": -torch.expm1(-listing_rate * dt),
            "_leaving": leaving,
            "_over_leaving": 1 / leaving.clamp(min=1e-30),
            "_absent": absent,
            "_over_absent": 1 / absent.clamp(min=1e-30),
        }

    def _parts(self) -> tuple[MarketModel, ...]:
        return (self.model,)

    def _assemble(self, *parts: TensorModel) -> None:
        vars(self)["model"] = model = parts[0]
        self.largest_move = model.largest_move
        self.start_draws = Draws(self.n_assets + model.start_draws.uniforms, model.start_draws.normals)
        self.step_draws = Draws(self.n_assets + model.step_draws.uniforms, model.step_draws.normals)

    def state_spec(self) -> dict[str, tuple[int, ...]]:
        return self.model.state_spec()

    def start(self, noise: Noise) -> Tree:
        """The memory is this process's listings [N, A] and the inner model's memory."""
        inner = self.model.start(noise_for(noise, self.model, self.model.start_draws, skip=self.n_assets))
        uniforms = as_fractions(noise.uniforms[:, : self.n_assets], noise.normals.dtype)
        return self._admit(_score(uniforms, self._absent, self._over_absent), uniforms, inner), inner

    def step(self, memory: Tree, log_prices: Tensor, noise: Noise) -> tuple[Tree, Tensor]:
        listed, inner = memory
        inner, moves = self.model.step(
            inner, log_prices, noise_for(noise, self.model, self.model.step_draws, skip=self.n_assets)
        )
        uniforms = as_fractions(noise.uniforms[:, : self.n_assets], noise.normals.dtype)
        joiners = torch.where(uniforms < self._joining, uniforms, _OUTSIDER)
        scores = torch.where(listed > 0, _score(uniforms, self._leaving, self._over_leaving), joiners)
        return (self._admit(scores, uniforms, inner), inner), moves

    def listed(self, memory: Tree) -> Tensor:
        return memory[0] * self.model.listed(memory[1]) if self.model.lists_assets else memory[0]

    def latent(self, memory: Tree) -> dict[str, Tensor]:
        return self.model.latent(memory[1])

    def _admit(self, scores: Tensor, uniforms: Tensor, inner: Tree) -> Tensor:
        """[N, A] 1.0 for each score of 0 or more, and for as many of the next best as `min_listed` needs."""
        if self.min_listed == 0:
            return _reaches(scores, 0.0)
        if not self.model.lists_assets:
            return _reaches(scores, _ranked(scores, self.min_listed).clamp(_OUTSIDER + 1, 0))
        # The inner model's delistings cannot be undone, so outsiders may have to stand in.
        ranks = torch.where(scores > _OUTSIDER, scores, _OUTSIDER + uniforms)
        ranks = torch.where(self.model.listed(inner) > 0, ranks, _BARRED)
        needed = _reaches(ranks, _ranked(ranks, self.min_listed).clamp(_BARRED + 1, 0))
        return torch.maximum(_reaches(scores, 0.0), needed)


def _score(uniforms: Tensor, chance: Tensor, reciprocal: Tensor) -> Tensor:
    return (uniforms - chance) * reciprocal


def _ranked(scores: Tensor, rank: int) -> Tensor:
    """[N, 1] the `rank`-th largest of each row. A tie may give a smaller one, never a larger."""
    if rank > _FEW_RANKS:
        return scores.sort(1, descending=True).values[:, rank - 1 : rank]
    best = scores.amax(1, keepdim=True)
    for _ in range(rank - 1):
        best = torch.where(scores < best, scores, _BARRED).amax(1, keepdim=True)
    return best


def _reaches(values: Tensor, level: Tensor | float) -> Tensor:
    """1.0 where `values` is at least `level` and 0.0 elsewhere, in the dtype of `values`."""
    return (values >= level).to(values.dtype)
