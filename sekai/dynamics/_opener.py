"""What begins a market's episodes, and what it may ask about them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sekai._tensors.portable import DeclaresPurity, Portable
from sekai._tensors.random import integers
from sekai._tensors.trees import Tree


@dataclass(frozen=True)
class Restart:
    """M envs that begin an episode."""

    rows: Tensor  # [M] their indices in the batch
    wanted: Tensor  # [M] bool; on an accelerator every env is computed, and only these are kept
    # What works out the episodes' keys [M], as few openers need them; or a single env's generator.
    source: Callable[[], Tensor] | np.random.Generator
    options: list[Any] | None = None  # for each env, what `Opener.read_options` returned, or None

    def integers(self, n: int) -> Tensor:
        """One integer in [0, n) for each env."""
        if callable(self.source):
            return integers(self.source(), n)
        return torch.tensor([self.source.integers(n)], device="cpu")

    @cached_property
    def generators(self) -> list[np.random.Generator]:
        """One NumPy generator for each env. It reads from the device, so it is for host-side parts."""
        if callable(self.source):
            return [np.random.default_rng(key % 2**64) for key in self.source().tolist()]
        return [self.source]


class Opener(DeclaresPurity, Portable):
    """The impure side of beginning episodes: reset options, samplers and host-side simulation.

    An env keeps one. A subclass is called outside any kernel, unless it says `pure = True`.
    """

    pure = True
    option_names: tuple[str, ...] = ()
    on_host = False  # whether `open` loops over envs in Python, and so must be told exactly which
    _shown: Mapping[str, Any] = {}  # working copies of parameters, which the env shows in their place

    def read_options(self, options: Mapping[str, Any]) -> Any:
        """Validate one env's reset options, changing nothing. The result comes back in `Restart.options`."""
        if unknown := [name for name in options if name not in self.option_names]:
            known = ", ".join(map(repr, self.option_names)) or "none"
            raise ValueError(f"unknown reset option {unknown[0]!r}; this env takes {known}")
        return None

    def open(self, restart: Restart) -> Tree:
        """Tensors [M, ...] for `Dynamics.start`."""
        return None

    def _first_memory(self) -> dict[str, Tensor] | None:
        """Tensors [N] by name that outlive an episode. They are part of the env's state."""
        return None

    def _open(self, restart: Restart, memory: Tree) -> tuple[Tree, Tree]:
        """`open`, and the next memory of the restarted envs."""
        return self.open(restart), memory

    def _for_rehearsal(self) -> "Opener":
        """What opens an episode of an env that is no part of the batch. It is called on a new opener."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """The memory that outlives an episode."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
