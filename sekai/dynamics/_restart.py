"""What a market may ask about the episodes that are about to begin."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.random import integers


@dataclass(frozen=True)
class Restart:
    """M envs that begin an episode."""

    rows: Tensor  # [M] their indices in the batch
    wanted: Tensor  # [M] bool; on an accelerator every row is computed, and only these are kept
    # What works out the episodes' keys [M], as few openers need them; or a single env's generator.
    source: Callable[[], Tensor] | np.random.Generator
    options: list[Any] | None = None  # for each row, what `Opener.read_options` returned, or None

    def integers(self, n: int) -> Tensor:
        """One integer in [0, n) for each row."""
        if callable(self.source):
            return integers(self.source(), n)
        return torch.tensor([self.source.integers(n)], device="cpu")

    @cached_property
    def generators(self) -> list[np.random.Generator]:
        """One NumPy generator for each row. It reads from the device, so it is for host-side parts."""
        if callable(self.source):
            return [np.random.default_rng(key % 2**64) for key in self.source().tolist()]
        return [self.source]
