"""Models of several assets whose shocks are correlated, by one matrix for all envs or by one for each."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.building import argument_names, takes_varied_fields
from sekai._parameters.fields import parameter
from sekai._tensors.portable import Portable, constant
from sekai._tensors.random import Draws
from sekai.finance._prices.models._base import PerAsset, TensorModel, asset_count, checked_prices
from sekai.utils import _checks as check

# Up to here a sum over columns beats a matrix product, and fuses with its neighbours when compiled.
_FEW_ASSETS = 16
MAX_ASSETS_WITH_OWN_MATRIX = 64  # each env stores its factor, and a restart takes a step for each column


@dataclass(eq=False, repr=False, kw_only=True)
class CorrelatedModel(TensorModel):
    """A subclass adds `PerAsset` fields, derives constants from them in `_step_constants`, and has `step`."""

    s0: PerAsset = parameter(100.0, checked_prices)
    corr: Any = parameter(None, check.reals, max_ndim=2)  # one number for every pair, or a matrix
    dt: float = parameter(1 / 252, check.real, above=0)
    n_assets: Any = None  # by default, as many as the other fields have values for

    @takes_varied_fields
    def __post_init__(self) -> None:
        names = [name for name in self._constant_parameters() if name != "dt"]
        self._take_fields(*names)
        per_asset = {name: getattr(self, name) for name in names if name != "corr"}
        vars(self)["n_assets"] = asset_count(self.n_assets, self.corr, **per_asset)
        self._correlate = Correlator(self.corr, self.n_assets)
        self.step_draws = Draws(normals=self.n_assets)
        self._prepare()

    def _prepare(self) -> None:
        """Set the constants from the validated fields. A subclass adds its own checks and attributes."""
        self._assign_constants()

    def _step_constants(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """As `_derive_constants`, from `dt` and the subclass's fields, which it names in their order."""
        raise NotImplementedError

    def _constant_parameters(self) -> tuple[str, ...]:
        return (*argument_names(type(self)._step_constants), "s0", "corr")

    def _derive_constants(self, s0: Tensor, corr: Tensor, **own: Tensor) -> dict[str, Tensor]:
        constants = {"initial_prices": s0, **self._step_constants(**own)}
        if (matrices := self._correlation_of_each_env(corr, own)) is not None:
            constants["_correlate.factor"] = _factor_for_each_env(matrices)
        return constants

    def _correlation_of_each_env(self, corr: Tensor, own: dict[str, Tensor]) -> Tensor | None:
        """[N, A, A], or None if all envs have the same."""
        return as_matrices(corr, self.n_assets) if "corr" in self._varied_names else None

    def _widen_bounds(self, corners: list[Self]) -> None:
        super()._widen_bounds(corners)
        if "corr" in self._varied_names:  # shocks can add up to more between its ends than at either
            self.largest_move = math.inf


class Correlator(Portable):
    """Turns independent normals [..., A] into correlated ones."""

    def __init__(self, corr: np.ndarray | None, n_assets: int) -> None:
        self.factor = None if corr is None else constant(_factor(corr, n_assets))

    def __call__(self, normals: Tensor) -> Tensor:
        if self.factor is None:
            return normals
        factor, n_assets = self.factor, self.factor.shape[-1]  # [A, A], or [N, A, A]
        if n_assets > _FEW_ASSETS and factor.ndim == 2:
            # In float64, as torch may be set to round the factors of a float32 product to a few bits.
            return (normals.double() @ factor.double().T).to(normals.dtype)
        total = normals[..., :1] * factor[..., 0]
        for column in range(1, n_assets):
            total = total + normals[..., column : column + 1] * factor[..., column]
        return total

    def gain(self) -> np.ndarray | float:
        """How many times the largest input each output can be."""
        return 1.0 if self.factor is None else self.factor.abs().sum(1).numpy()


def _factor(corr: np.ndarray, n_assets: int) -> np.ndarray:
    """A matrix whose product with its transpose is `corr`: Cholesky's wherever that exists."""
    matrix = check.reals("corr", corr, at_least=-1 - 1e-6, at_most=1 + 1e-6, max_ndim=2)
    if matrix.ndim == 0:
        matrix = np.where(np.eye(n_assets, dtype=bool), 1.0, matrix)
    if matrix.shape != (n_assets, n_assets):
        raise ValueError(
            f"corr must be a number or a {n_assets} x {n_assets} matrix, got shape {matrix.shape}"
        )
    if not (np.allclose(matrix, matrix.T, atol=1e-6) and np.allclose(matrix.diagonal(), 1)):
        raise ValueError("corr must be symmetric, with ones on its diagonal")
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(matrix)
    if values[0] < -1e-8:
        raise ValueError(f"corr must be positive semi-definite; its smallest eigenvalue is {values[0]:.3g}")
    return vectors * np.sqrt(values.clip(min=0))


def as_matrices(corr: Tensor, n_assets: int) -> Tensor:
    """[..., A, A] from one pairwise correlation [..., 1]."""
    diagonal = torch.eye(n_assets, dtype=torch.bool, device=corr.device)
    return torch.where(diagonal, 1.0, corr[..., None])


def _factor_for_each_env(matrices: Tensor) -> Tensor:
    """Cholesky's factors [N, A, A], written out as torch's neither takes a singular matrix nor compiles."""
    what = "n_assets, for a correlation that differs between envs,"
    check.size(what, matrices.shape[1], MAX_ASSETS_WITH_OWN_MATRIX)
    rest, columns = matrices, []
    for asset in range(matrices.shape[1]):
        variance = rest[:, asset, asset, None]  # what the assets before it leave unexplained
        column = torch.where(variance > 1e-12, rest[:, :, asset] / variance.clamp(min=1e-12).sqrt(), 0.0)
        rest = rest - column[:, :, None] * column[:, None, :]
        columns.append(column)
    return torch.stack(columns, 2)


def decayed_time(rate: Tensor, dt: Tensor) -> Tensor:
    """The integral of exp(-rate t) from 0 to `dt`, also for a rate of 0."""
    exponent = (rate * dt).clamp(min=1e-300)
    return -torch.expm1(-exponent) / exponent * dt


def kept_correlation(theta: Tensor, dt: Tensor) -> Tensor:
    """[..., A, A] from `theta` [..., A]: shocks that fade at different speeds end a step less correlated."""
    deviation = decayed_time(2 * theta, dt).sqrt()
    overlap = decayed_time(theta[..., :, None] + theta[..., None, :], dt)
    return overlap / (deviation[..., :, None] * deviation[..., None, :])
