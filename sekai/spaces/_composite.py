"""Spaces made of other spaces."""

from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np

from sekai.spaces._space import Seed, Space
from sekai.utils import _checks


class Tuple(gymnasium.spaces.Tuple, Space):
    """Tuples with one element from each of `spaces`."""

    def __init__(self, spaces: Iterable[gymnasium.Space], seed: Seed = None) -> None:
        super().__init__(spaces, seed)

    def seed(self, seed: Any = None) -> Any:
        """Seed every part, from one integer or from a sequence of one seed each, and return the seed."""
        if not isinstance(seed, tuple | list):
            seed = root_seed(seed)
        super().seed(seed)
        return seed

    def sample(self, mask: Any = None, probability: Any = None) -> tuple[Any, ...]:
        """A random element. `mask` holds a mask, or None, for each part."""
        if mask is not None:
            if not isinstance(mask, tuple | list) or len(mask) != len(self.spaces):
                raise ValueError(f"mask must be a tuple of {len(self.spaces)} masks, got {mask!r:.80}")
            mask = tuple(mask)
        return super().sample(mask, probability)


class Dict(gymnasium.spaces.Dict, Space):
    """Dicts with one element from each named space. Keys keep the order in which they were given."""

    def __init__(self, spaces: Any = None, seed: Any = None, **named_spaces: gymnasium.Space) -> None:
        super().__init__(spaces, seed, sort_keys=False, **named_spaces)

    def seed(self, seed: Any = None) -> Any:
        """Seed every part, from one integer or from a dict of one seed each, and return the seed."""
        if not isinstance(seed, dict):
            seed = root_seed(seed)
        super().seed(seed)
        return seed

    def sample(self, mask: Any = None, probability: Any = None) -> dict[str, Any]:
        """A random element. `mask` maps some or all of the keys to their masks."""
        if mask is not None:
            if not isinstance(mask, Mapping) or not mask.keys() <= self.spaces.keys():
                raise ValueError(f"mask must be a dict with keys among {list(self.spaces)}, got {mask!r:.80}")
            mask = {key: mask.get(key) for key in self.spaces}
        return super().sample(mask, probability)


def root_seed(seed: Any) -> int:
    """One integer from which all the parts can be seeded again."""
    return _checks.seed(np.random.SeedSequence().entropy if seed is None else seed)
