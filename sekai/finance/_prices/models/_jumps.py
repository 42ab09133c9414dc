"""Merton's jump diffusion."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.fields import parameter
from sekai._parameters.values import highest
from sekai._tensors.portable import Portable
from sekai._tensors.random import BITS, Draws, Noise, as_integers
from sekai.finance._prices.models._base import LARGEST_MOVE, PerAsset, outcome, thresholds
from sekai.finance._prices.models._correlation import CorrelatedModel
from sekai.utils import _checks as check

_MAX_JUMPS_A_STEP = 1e6
_MAX_TABLE = 2**24
# Up to here comparing with a whole table beats searching it.
_SHORT_TABLE = 32
_MAX_VARIED_JUMPS = 5  # in a step, on average; up to here a short table from a count of 0 will do


@dataclass(eq=False, repr=False)
class MertonJumpDiffusion(CorrelatedModel):
    """GBM with `jump_intensity` jumps a year, each a normal change of the log price.

    The drift makes up for the jumps, so the mean price grows at `mu`. Assets jump independently; `corr`
    ties their diffusions. The state "jumps" counts each asset's jumps in the step into a row.
    """

    mu: PerAsset = parameter(0.05, check.moderate)
    sigma: PerAsset = parameter(0.2, check.moderate, at_least=0)
    jump_intensity: PerAsset = parameter(1.0, check.reals, at_least=0)
    jump_mean: PerAsset = parameter(-0.05, check.reals, at_most=LARGEST_MOVE)
    jump_std: PerAsset = parameter(0.1, check.reals, at_least=0, at_most=LARGEST_MOVE)

    pure = True
    _integer_uniforms = True
    _drift: ClassVar[Tensor]
    _scale: ClassVar[Tensor]
    _jump_mean: ClassVar[Tensor]
    _jump_std: ClassVar[Tensor]

    def _prepare(self) -> None:
        check.reals("jump_intensity", self.jump_intensity, at_most=_MAX_JUMPS_A_STEP / self.dt)
        super()._prepare()
        self._count = _Poisson(self.jump_intensity * self.dt)
        self.step_draws = Draws(uniforms=self.n_assets, normals=2 * self.n_assets)

    def _step_constants(
        self,
        mu: Tensor,
        sigma: Tensor,
        jump_intensity: Tensor,
        jump_mean: Tensor,
        jump_std: Tensor,
        dt: Tensor,
    ) -> dict[str, Tensor]:
        compensation = jump_intensity * torch.expm1(jump_mean + jump_std**2 / 2)
        constants = {
            "_drift": (mu - sigma**2 / 2 - compensation) * dt,
            "_scale": sigma * dt.sqrt(),
            "_jump_mean": jump_mean,
            "_jump_std": jump_std,
        }
        if "jump_intensity" in self._varied_names:
            constants["_count.levels"] = self._count.levels_for(jump_intensity * dt)
        return constants

    def _widen_bounds(self, corners: list[Self]) -> None:
        super()._widen_bounds(corners)
        if "jump_intensity" in self._varied_names:
            most = highest(self.jump_intensity) * self.dt
            check.size("jump_intensity * dt, where it differs between envs,", np.max(most), _MAX_VARIED_JUMPS)
            self._count = _Poisson(most)  # whose table is wide enough for every env

    def state_spec(self) -> dict[str, tuple[int, ...]]:
        return {"jumps": (self.n_assets,)}

    def start(self, noise: Noise) -> Tensor:
        return noise.normals.new_zeros(noise.normals.shape[0], self.n_assets)

    def step(self, memory: Tensor, log_prices: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        count = self._count(noise.uniforms, memory.dtype)
        jump = count * self._jump_mean + count.sqrt() * self._jump_std * noise.normals[:, self.n_assets :]
        return count, self._drift + self._scale * self._correlate(noise.normals[:, : self.n_assets]) + jump

    def latent(self, memory: Tensor) -> dict[str, Tensor]:
        return {"jumps": memory}


class _Poisson(Portable):
    """Turns uniforms [N, A] into Poisson counts, of one mean or one for each column, by a CDF table."""

    def __init__(self, means: np.ndarray | float) -> None:
        mean = torch.tensor(means, dtype=torch.float64, device="cpu").reshape(-1, 1)
        reach = 9 * mean.sqrt() + 12  # beyond it lies less than a uniform can resolve
        least = (mean - reach).floor().clamp(min=0)
        width = int((mean + reach - least).max()) + 2
        check.elements("the table for a jump_intensity for each asset", len(mean), width, at_most=_MAX_TABLE)
        counts = least + torch.arange(width, device="cpu")
        cdf = (torch.xlogy(counts, mean) - torch.lgamma(counts + 1)).softmax(1).cumsum(1)
        cdf = cdf / cdf[:, -1:]
        self.least = least[:, 0]
        # Only a few widths occur, as each is compiled anew. A level of 1 is never passed.
        needed, width = int((cdf <= 1 - 2.0**-BITS).sum(1).max()), 8
        while width < needed:
            width *= 4
        self.levels = thresholds(np.pad(cdf[:, :needed], ((0, 0), (0, width - needed)), constant_values=1))

    def levels_for(self, means: Tensor) -> Tensor:
        """A table for each env [N, k, width] from float64 `means` [N, k], which are at most its own."""
        counts = torch.arange(self.levels.shape[-1], dtype=means.dtype, device=means.device)
        chances = (torch.xlogy(counts, means[..., None]) - means[..., None] - torch.lgamma(counts + 1)).exp()
        return (chances.cumsum(-1).clamp(max=1) * 2.0**BITS).ceil().sub(1).to(torch.int32)

    def __call__(self, uniforms: Tensor, dtype: torch.dtype) -> Tensor:
        if self.levels.shape[-1] <= _SHORT_TABLE:
            return self.least + outcome(uniforms[..., None], self.levels, dtype)[..., 0]
        # A binary search in each column's table, whose width is a power of two.
        draws, passed = as_integers(uniforms), torch.zeros_like(uniforms, dtype=torch.int64)
        tables = torch.arange(len(self.levels), device=uniforms.device)
        for power in reversed(range(self.levels.shape[-1].bit_length() - 1)):
            further = passed + 2**power
            passed = torch.where(draws > self.levels[tables, further - 1], further, passed)
        return self.least + (passed + (draws > self.levels[tables, passed])).to(dtype)
