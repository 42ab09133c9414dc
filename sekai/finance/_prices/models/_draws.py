"""Turning a model's share of the noise into outcomes, with operations that compile well."""

import torch
from torch import Tensor

from sekai._tensors.random import Draws, Noise


def share(noise: Noise, draws: Draws, *, skip: int) -> Noise:
    """The noise of an inner model, whose uniforms come after the first `skip`."""
    normals = noise.normals if noise.normals.shape[1] == draws.normals else noise.normals[:, : draws.normals]
    return Noise(noise.uniforms[:, skip : skip + draws.uniforms], normals)


def reaches(values: Tensor, level: Tensor | float) -> Tensor:
    """1.0 where `values` is at least `level` and 0.0 elsewhere, in the dtype of `values`."""
    return torch.where(values >= level, 1.0, 0.0).to(values.dtype)


def outcome(uniforms: Tensor, cdf: Tensor) -> Tensor:
    """[..., 1] floats from 0 to K, for `uniforms` [..., 1] and `cdf` [..., K], which omits its final 1."""
    passed = reaches(uniforms, cdf)
    return passed if cdf.shape[-1] == 1 else passed.sum(-1, keepdim=True)
