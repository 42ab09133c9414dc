"""Turning a model's share of the noise into outcomes."""

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.portable import constant
from sekai._tensors.random import BITS, Draws, Noise, as_fractions, as_integers
from sekai.finance._prices.models._base import TensorModel, takes_integers


def share(noise: Noise, model: TensorModel, draws: Draws, *, skip: int) -> Noise:
    """The noise for the `draws` of an inner model, whose uniforms come after the first `skip`."""
    normals = noise.normals if noise.normals.shape[1] == draws.normals else noise.normals[:, : draws.normals]
    uniforms = noise.uniforms[:, skip : skip + draws.uniforms]
    return Noise(uniforms if takes_integers(model) else as_fractions(uniforms, normals.dtype), normals)


def reaches(values: Tensor, level: Tensor | float) -> Tensor:
    """1.0 where `values` is at least `level` and 0.0 elsewhere, in the dtype of `values`."""
    return (values >= level).to(values.dtype)


def thresholds(cdf: np.ndarray) -> Tensor:
    """For each level of `cdf`, the largest integer draw that stays below it.

    In float32 a level near 1 is only known to 6e-8, which is the whole chance of a jump in a second.
    """
    return constant((np.ceil(cdf.clip(0, 1) * 2.0**BITS) - 1).astype(np.int32))


def outcome(uniforms: Tensor, levels: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., 1] floats from 0 to K, for `uniforms` [..., 1] and `thresholds` [..., K] without the last."""
    passed = (as_integers(uniforms) > levels).to(dtype)
    return passed if levels.shape[-1] == 1 else passed.sum(-1, keepdim=True)
