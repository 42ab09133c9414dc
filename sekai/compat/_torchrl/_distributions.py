"""Masked action distributions for TorchRL's `ProbabilisticActor`.

They check shapes, but read no value from the device unless `validate_args=True`. A masked entry may hold
anything, NaN included, and gets a gradient of zero.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Gamma, constraints, register_kl
from torch.nn.functional import pad

from sekai.utils import _checks as check

_LEAST_CONCENTRATION = 1e-12  # gradients grow as its inverse square, which must fit float32


class MaskedMultiCategorical(Distribution):
    """One independent choice for each entry of a MultiDiscrete, among those that `mask` allows.

    `logits` and `mask` are flat, [..., sum(nvec)], and a sample is int64 [..., *nvec.shape], counted from 0.
    An entry with nothing allowed always chooses 0. An average of choices is no action, so `mean` and
    `median` give the mode.
    """

    arg_constraints = {"logits": constraints.real_vector}

    def __init__(self, logits: Tensor, mask: Tensor, nvec: Any, *, validate_args: bool = False) -> None:
        counts = np.asarray(nvec.tolist() if isinstance(nvec, Tensor) else nvec)
        sizes = [check.count("each entry of nvec", size) for size in counts.ravel().tolist()]
        logits, self.mask = _paired("logits", logits, mask)
        if logits.shape[-1] != sum(sizes):
            raise ValueError(f"logits must be [..., sum(nvec) = {sum(sizes)}], got {list(logits.shape)}")
        self.logits = torch.where(self.mask, logits, 0.0)

        allowed = _by_entry(self.mask, sizes)
        first = torch.arange(max(sizes), device=allowed.device) == 0
        allowed = allowed | (first & ~allowed.any(-1, keepdim=True))
        self._log_probs = torch.where(allowed, _by_entry(self.logits, sizes), -math.inf).log_softmax(-1)
        super().__init__(logits.shape[:-1], torch.Size(counts.shape), validate_args)

    @property
    def mode(self) -> Tensor:
        return self._log_probs.argmax(-1).reshape(self._extended_shape())

    deterministic_sample = mean = median = mode

    def sample(self, sample_shape: Any = ()) -> Tensor:
        log_probs = self._log_probs.detach()
        # A race of exponential clocks, as torch.multinomial reads from the device to check its input.
        clocks = log_probs.new_empty((*sample_shape, *log_probs.shape)).exponential_()
        return (log_probs - _log(clocks)).argmax(-1).reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        """[...] summed over the entries, and -inf if a choice is masked."""
        choices = value.long().reshape(*_leading_shape(value, self.event_shape), self.event_shape.numel(), 1)
        choices, log_probs = torch.broadcast_tensors(choices, self._log_probs)
        return log_probs.gather(-1, choices[..., :1]).sum((-2, -1))

    def entropy(self) -> Tensor:
        surprise = torch.where(self._log_probs == -math.inf, 0.0, -self._log_probs)
        return (self._log_probs.exp() * surprise).sum((-2, -1))


class MaskedDirichlet(Distribution):
    """Weights [..., k] that sum to one over the slots that `mask` allows, and are exactly zero elsewhere.

    Density and entropy are those of a Dirichlet over the allowed slots alone, so both logs are 0 where one
    slot is allowed. Where none is, every weight is 0. A concentration below 1e-12 counts as 1e-12.
    `deterministic_sample` and `median` give the mean, as the slots' own medians do not sum to one.
    """

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True

    def __init__(self, concentration: Tensor, mask: Tensor, *, validate_args: bool = False) -> None:
        concentration, self.mask = _paired("concentration", concentration, mask)
        # At a concentration of 1, a slot adds nothing to the density's product or to its normaliser.
        self.concentration = torch.where(self.mask, concentration, 1.0)
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)
        self.concentration = self.concentration.clamp(min=_LEAST_CONCENTRATION)
        self._total = torch.where(self.mask.any(-1), (self.concentration * self.mask).sum(-1), 1.0)

    @property
    def mean(self) -> Tensor:
        return self.concentration * self.mask / self._total[..., None]

    deterministic_sample = median = mean

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self._total[..., None] + 1)

    @property
    def mode(self) -> Tensor:
        """With no concentration above 1, all the weight goes to the largest."""
        excess = (self.concentration - 1).clamp(min=0)
        largest = (self.concentration * self.mask).argmax(-1, keepdim=True)
        corner = self.mask & (torch.arange(self.event_shape[0], device=largest.device) == largest)
        peak = torch.where((excess > 0).any(-1, keepdim=True), excess, corner)
        return peak / peak.sum(-1, keepdim=True).clamp(min=torch.finfo(peak.dtype).tiny)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        concentration = self.concentration.expand(self._extended_shape(sample_shape))
        # Gamma(a) is Gamma(a + 1) * exp(-Exponential / a). Its log survives where it would underflow.
        boosted = Gamma(concentration + 1, torch.ones_like(concentration), validate_args=False).rsample()
        logs = boosted.log() - torch.empty_like(boosted).exponential_() / concentration
        return torch.where(self.mask, logs, torch.finfo(logs.dtype).min).softmax(-1) * self.mask

    def log_prob(self, value: Tensor) -> Tensor:
        """[...] of the portfolio that a market makes of the scores `value`, so their scale does not matter.

        Masked and negative scores count as 0, and all zeros as the last slot, which is cash. A weight of 0
        counts as the least float.
        """
        _leading_shape(value, self.event_shape)
        scores = torch.where(self.mask, value.to(self.concentration.dtype), 0.0).clamp(min=0)
        total = scores.sum(-1, keepdim=True)
        is_last = torch.arange(self.event_shape[0], device=total.device) == self.event_shape[0] - 1
        weights = torch.where(total > 0, scores / torch.where(total > 0, total, 1.0), is_last)
        return ((self.concentration - 1) * _log(weights)).sum(-1) - self._log_normalizer()

    def entropy(self) -> Tensor:
        expected_logs = self.concentration.digamma() - self._total.digamma()[..., None]
        entropy = self._log_normalizer() - ((self.concentration - 1) * expected_logs).sum(-1)
        return torch.where(self.mask.sum(-1) > 1, entropy, 0.0)

    def _log_normalizer(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self._total.lgamma()


@register_kl(MaskedMultiCategorical, MaskedMultiCategorical)
def _categorical_divergence(p: MaskedMultiCategorical, q: MaskedMultiCategorical) -> Tensor:
    """Infinite where `p` allows a choice that `q` forbids."""
    in_p, in_q = p._log_probs > -math.inf, q._log_probs > -math.inf
    log_ratio = torch.where(in_p & in_q, p._log_probs, 0.0) - torch.where(in_p & in_q, q._log_probs, 0.0)
    divergence = (p._log_probs.exp() * log_ratio).sum((-2, -1))
    return torch.where((in_p & ~in_q).flatten(-2).any(-1), math.inf, divergence)


@register_kl(MaskedDirichlet, MaskedDirichlet)
def _dirichlet_divergence(p: MaskedDirichlet, q: MaskedDirichlet) -> Tensor:
    """Infinite where the masks differ."""
    expected_logs = p.concentration.digamma() - p._total.digamma()[..., None]
    divergence = ((p.concentration - q.concentration) * expected_logs).sum(-1)
    divergence = divergence + q._log_normalizer() - p._log_normalizer()
    return torch.where((p.mask != q.mask).any(-1), math.inf, divergence)


def _paired(name: str, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """`values` in float32 or better, and `mask` as bool, broadcast over their leading axes."""
    if not isinstance(values, Tensor) or not values.is_floating_point():
        raise ValueError(f"{name} must be a tensor of floats, got {values!r:.80}")
    if not isinstance(mask, Tensor) or mask.is_floating_point():
        raise ValueError(f"mask must be a bool tensor, got {mask!r:.80}")
    axes = zip(values.shape[::-1], mask.shape[::-1], strict=False)
    clash = any(one != other and 1 not in (one, other) for one, other in axes)
    if clash or values.ndim == 0 or values.shape[-1] == 0 or values.shape[-1:] != mask.shape[-1:]:
        raise ValueError(
            f"{name} and mask must both be [..., k], got {list(values.shape)} and {list(mask.shape)}"
        )
    return torch.broadcast_tensors(values.to(torch.promote_types(values.dtype, torch.float32)), mask.bool())


def _by_entry(flat: Tensor, sizes: list[int]) -> Tensor:
    """[..., sum(sizes)] as [..., len(sizes), max(sizes)], padded with zeros."""
    return torch.stack([pad(part, (0, max(sizes) - part.shape[-1])) for part in flat.split(sizes, -1)], -2)


def _leading_shape(value: Tensor, event_shape: torch.Size) -> torch.Size:
    axes = value.ndim - len(event_shape)
    if axes < 0 or value.shape[axes:] != event_shape:
        raise ValueError(f"an action must end in the shape {list(event_shape)}, got {list(value.shape)}")
    return value.shape[:axes]


def _log(values: Tensor) -> Tensor:
    """Finite at zero."""
    return values.clamp(min=torch.finfo(values.dtype).tiny).log()
