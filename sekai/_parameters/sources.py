"""Where the values of one varied parameter come from, as pure functions on the env's device."""

import zlib

import numpy as np
import torch
from torch import Tensor

from sekai._parameters.values import LogUniform, PerEnv, Varied
from sekai._tensors.portable import Portable, constant
from sekai._tensors.random import Draws, KeyedNoise, derive

# A parameter's key is derived from the episode's at an index below this, far from those that others use.
_FIRST_CHILD = -(2**40)


class Source(Portable):
    """Gives float64 values [M], or [M, k] for k values an env, to the envs with the indices `rows` [M]."""

    def from_keys(self, keys: Tensor, rows: Tensor) -> Tensor:
        """The values of the episodes with `keys` [M]."""
        raise NotImplementedError

    def from_generator(self, rng: np.random.Generator, rows: Tensor) -> Tensor:
        """The values, with any randomness drawn from `rng`."""
        raise NotImplementedError


class Table(Source):
    """The values of a `PerEnv`."""

    varying = ("values",)

    def __init__(self, varied: PerEnv) -> None:
        self.values = constant(varied.values)

    def from_keys(self, keys: Tensor, rows: Tensor) -> Tensor:
        return self.values[rows]

    def from_generator(self, rng: np.random.Generator, rows: Tensor) -> Tensor:
        return self.values[rows]


class Range(Source):
    """The draws of a `Uniform` or a `LogUniform`.

    They depend on the episode's key and on `name` alone, so neither the market's noise nor the draws of
    another parameter shift when this one is varied.
    """

    varying = ("child",)

    def __init__(self, name: str, varied: Varied) -> None:
        self.low, self.high = constant(varied.low), constant(varied.high)
        self.in_logs = isinstance(varied, LogUniform)
        self.child = _FIRST_CHILD - zlib.crc32(name.encode())
        self.noise = KeyedNoise(Draws(uniforms=varied.low.size))

    def from_keys(self, keys: Tensor, rows: Tensor) -> Tensor:
        return self._at(self.noise(derive(keys, self.child), None, torch.float64).uniforms)

    def from_generator(self, rng: np.random.Generator, rows: Tensor) -> Tensor:
        return self._at(torch.from_numpy(rng.random((len(rows), self.low.numel()))))

    def _at(self, uniforms: Tensor) -> Tensor:
        fractions = uniforms if self.low.ndim else uniforms[:, 0]
        if self.in_logs:
            values = self.low * torch.exp(fractions * (self.high.log() - self.low.log()))
        else:
            values = self.low + fractions * (self.high - self.low)
        return torch.minimum(values, self.high)  # rounding must not pass a bound that was validated


def source_of(name: str, varied: Varied) -> Source:
    """The source for the parameter that is called `name`."""
    return Table(varied) if isinstance(varied, PerEnv) else Range(name, varied)
