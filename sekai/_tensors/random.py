"""Counter-based random numbers: every draw is a hash of a per-env key and its place in the episode.

The hash is SplitMix64 on wrapping int64 tensors. It needs no generator, so it compiles, and a draw
depends on nothing but its key and place. Stored snapshots continue on these exact numbers.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.portable import Portable

_GOLDEN = 0x9E3779B97F4A7C15
BITS = 31
LARGEST_NORMAL = math.sqrt(2 * (BITS + 1) * math.log(2))


class Draws(NamedTuple):
    """How many random numbers one env needs."""

    uniforms: int = 0
    normals: int = 0


class Noise(NamedTuple):
    """The numbers that a `Draws` asked for."""

    uniforms: Tensor  # [N, Draws.uniforms], in [0, 1)
    normals: Tensor  # [N, Draws.normals]
    key: Any = None  # int64 [N] in a batch, for a market that cannot tell how much it will need


def wrapped(value: int) -> int:
    """The int64 with the same low 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


_STRIDE = wrapped(_GOLDEN)
_STEP_STRIDE = wrapped(_GOLDEN << 32)
_FIRST_FACTOR = wrapped(0xBF58476D1CE4E5B9)
_SECOND_FACTOR = wrapped(0x94D049BB133111EB)
HASH_FACTORS = (_STRIDE, _FIRST_FACTOR, _SECOND_FACTOR)  # for the order book's native loop


def _shifted(bits: Tensor, places: int) -> Tensor:
    """A logical right shift; torch's own copies the sign."""
    return (bits >> places) & ((1 << (64 - places)) - 1)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shifted(bits, 30)) * _FIRST_FACTOR
    bits = (bits ^ _shifted(bits, 27)) * _SECOND_FACTOR
    return bits ^ _shifted(bits, 31)


def derive(key: Tensor, index: Tensor | int) -> Tensor:
    """The `index`-th child of each int64 `key`, unrelated to its siblings and to other keys' children."""
    offset = wrapped(index * _GOLDEN) if isinstance(index, int) else index * _STRIDE
    return _mix(_mix(key) + offset)


def seed_keys(seeds: list[int]) -> Tensor:
    """One key for each seed, of any size."""
    words = [
        s if s < 2**64 else int(np.random.SeedSequence(s).generate_state(1, np.uint64)[0]) for s in seeds
    ]
    return torch.tensor([wrapped(word + _GOLDEN) for word in words], device="cpu")


def integers(key: Tensor, n: int) -> Tensor:
    """One integer in [0, n) for each key."""
    return _shifted(derive(key, -1), 1) % n


def integer_pairs(key: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
    """Two int32 draws of `BITS` bits at each `place` [..., N] of the keys [N] of a step or a start."""
    return _halves(_mix(key + (place + 1) * _STRIDE))


def as_integers(uniforms: Tensor) -> Tensor:
    """Uniforms, or the integers that they stand for, as int32 draws of `BITS` bits."""
    return (uniforms * 2.0**BITS).to(torch.int32) if uniforms.is_floating_point() else uniforms


def as_fractions(uniforms: Tensor, dtype: torch.dtype) -> Tensor:
    """The same as numbers in [0, 1). Without the bound, rounding to float32 could reach 1."""
    if uniforms.is_floating_point():
        return uniforms
    return (uniforms.to(dtype) * 2.0**-BITS).clamp(max=1 - 2.0**-24)


class KeyedNoise(Portable):
    """Makes the noise of one `Draws` from keys. With `integer_uniforms`, those are int32 of `BITS` bits."""

    def __init__(self, draws: Draws, integer_uniforms: bool = False) -> None:
        self.draws, self.integer_uniforms = draws, integer_uniforms
        places = torch.arange(1, 1 + sum(draws), device="cpu") * _STRIDE
        self.uniform_places, self.normal_places = (part.clone() for part in places.split(list(draws)))

    def __call__(self, key: Tensor, step: Tensor | None, dtype: torch.dtype) -> Noise:
        """Noise for the step numbered `step` [N] of the episodes `key` [N], or for their start if None."""
        if step is not None:
            key = key + (step + 1) * _STEP_STRIDE
        uniforms = normals = key.new_empty((key.shape[0], 0), dtype=dtype)
        if self.draws.uniforms:
            uniforms = _halves(_mix(key[:, None] + self.uniform_places))[0]
            uniforms = uniforms if self.integer_uniforms else as_fractions(uniforms, dtype)
        if self.draws.normals:  # Box-Muller
            low, high = _halves(_mix(key[:, None] + self.normal_places))
            radius = torch.sqrt(-2 * torch.log(high.to(dtype) * 2.0**-BITS + 2.0 ** -(BITS + 1)))
            normals = radius * torch.cos(low.to(dtype) * (2 * math.pi * 2.0**-BITS))
        return Noise(uniforms, normals, key)


def _halves(bits: Tensor) -> tuple[Tensor, Tensor]:
    """Two int32 draws of `BITS` bits, from the low and from the high half of each hash."""
    return (bits & (2**BITS - 1)).to(torch.int32), ((bits >> 32) & (2**BITS - 1)).to(torch.int32)


def generator_noise(rng: np.random.Generator, draws: Draws, *leading: int) -> Noise:
    """Float64 noise of shape [*leading, count] from a NumPy generator: the uniforms, then the normals."""
    uniforms = rng.random((*leading, draws.uniforms))
    normals = rng.standard_normal((*leading, draws.normals))
    return Noise(torch.from_numpy(uniforms), torch.from_numpy(normals))
