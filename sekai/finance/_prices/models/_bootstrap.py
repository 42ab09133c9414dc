"""New paths made of pieces of a history."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from sekai._parameters.building import takes_varied
from sekai._tensors.portable import constant
from sekai._tensors.random import BITS, Draws, Noise, as_integers
from sekai._tensors.trees import Tree
from sekai.finance._labels import aligned
from sekai.finance._prices.models._base import TensorModel, asset_count, checked_prices
from sekai.utils import _checks as check

# One draw is too coarse to pick evenly from a long history, so two give their first 20 bits each.
_DIGIT = 2**20


class BlockBootstrap(TensorModel):
    """Replays blocks of `block_size` consecutive rows of `returns`, log returns of shape (T,) or (T, N).

    Each block starts at a row drawn evenly, and wraps from the last row to the first.
    """

    pure = True
    varying = ("block_size", "_table")
    step_draws = Draws(uniforms=2)
    _integer_uniforms = True

    @takes_varied
    def __init__(
        self, returns: ArrayLike, *, block_size: int = 20, s0: ArrayLike = 100.0, dt: float = 1 / 252
    ) -> None:
        if isinstance(returns, pd.DataFrame):  # the index of a Series holds dates, not assets
            self._assets, returns, s0 = aligned((), returns=returns, s0=s0)
        given = check.reals("returns", returns, max_ndim=2)
        if given.ndim == 0:
            raise ValueError("returns must have shape (T,) or (T, N), got one number")
        self.returns = given.reshape(len(given), -1)
        self.block_size = check.count("block_size", block_size, at_most=check.MAX_STEPS)
        self.s0 = checked_prices("s0", s0)
        self.dt = check.real("dt", dt, above=0)
        self.n_assets = asset_count(None, None, returns=self.returns[0], s0=self.s0)

        self._table = constant(self.returns)
        self._assign_constants()
        self.largest_move = float(np.abs(self.returns).max())

    def _derive_constants(self, s0: Tensor) -> dict[str, Tensor]:
        return {"initial_prices": s0}

    def start(self, noise: Noise) -> Tree:
        """The memory is the row last replayed and the place of the next one in its block, both [N]."""
        row = noise.normals.new_zeros(noise.normals.shape[0], dtype=torch.int64)
        return row, torch.zeros_like(row)

    def step(self, memory: Tree, log_prices: Tensor, noise: Noise) -> tuple[Tree, Tensor]:
        row, place = memory
        digits = (as_integers(noise.uniforms) >> (BITS - 20)).to(torch.int64)
        row = torch.where(place == 0, digits[:, 0] * _DIGIT + digits[:, 1], row + 1) % self._table.shape[0]
        return (row, (place + 1) % self.block_size), self._table[row]
