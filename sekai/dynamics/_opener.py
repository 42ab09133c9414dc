"""The base class of what begins a market's episodes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sekai._tensors.portable import DeclaresPurity, Portable
from sekai._tensors.trees import Tree
from sekai.dynamics._restart import Restart


class Opener(DeclaresPurity, Portable):
    """The impure side of beginning episodes: reset options, samplers and host-side simulation.

    An env keeps one. A subclass is called outside any kernel, unless it says `pure = True`.
    """

    pure = True
    option_names: tuple[str, ...] = ()
    on_host = False  # whether `open` loops over rows in Python, and so must be told exactly which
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
        """`open`, and the next memory of the restarted rows."""
        return self.open(restart), memory

    def _for_rehearsal(self) -> "Opener":
        """What opens an episode of an env that is no part of the batch. It is called on a new opener."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """The memory that outlives an episode."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
