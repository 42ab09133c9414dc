"""Spaces made of other spaces."""

from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import utils as gym_vector

from sekai.spaces._space import Seed, Space, as_array
from sekai.utils import _checks


class _SeedsParts:
    def seed(self, seed: Any = None) -> Any:
        """Seed every part, from one integer or from a seed for each, and return what was used."""
        if not isinstance(seed, tuple | list | dict):
            seed = _checks.seed(np.random.SeedSequence().entropy if seed is None else seed)
        super().seed(seed)  # type: ignore[misc]
        return seed


class Tuple(_SeedsParts, gymnasium.spaces.Tuple, Space):
    """Tuples with one element from each of `spaces`."""

    def __init__(self, spaces: Iterable[gymnasium.Space], seed: Seed = None) -> None:
        super().__init__(spaces, seed)

    def sample(self, mask: Any = None, probability: Any = None) -> tuple[Any, ...]:
        """A random element. `mask` holds a mask, or None, for each part."""
        if mask is not None:
            if not isinstance(mask, tuple | list) or len(mask) != len(self.spaces):
                raise ValueError(f"mask must be a tuple of {len(self.spaces)} masks, got {mask!r:.80}")
            mask = tuple(mask)
        return super().sample(mask, probability)


class Dict(_SeedsParts, gymnasium.spaces.Dict, Space):
    """Dicts with one element from each named space. Keys keep the order in which they were given."""

    def __init__(self, spaces: Any = None, seed: Any = None, **named_spaces: gymnasium.Space) -> None:
        super().__init__(spaces, seed, sort_keys=False, **named_spaces)

    def sample(self, mask: Any = None, probability: Any = None) -> dict[str, Any]:
        """A random element. `mask` maps some or all of the keys to their masks."""
        if mask is not None:
            if not isinstance(mask, Mapping) or not mask.keys() <= self.spaces.keys():
                raise ValueError(f"mask must be a dict with keys among {list(self.spaces)}, got {mask!r:.80}")
            mask = {key: mask.get(key) for key in self.spaces}
        return super().sample(mask, probability)


class Sequence(_SeedsParts, gymnasium.spaces.Sequence, Space):
    """Up to `max_length` elements of `feature_space`: a tuple, or with `stack` one batch `(K, ...)`."""

    def __init__(
        self,
        feature_space: gymnasium.Space,
        *,
        max_length: int | None = None,
        stack: bool = False,
        seed: Seed = None,
    ) -> None:
        self.max_length = None if max_length is None else _checks.count("max_length", max_length)
        super().__init__(feature_space, seed, _checks.flag("stack", stack))

    def pack(self, items: Iterable[Any]) -> Any:
        """The member that holds `items`, whatever their bounds."""
        items = tuple(items)
        if not self._fits(len(items)):
            raise ValueError(f"{len(items)} items are too many for max_length={self.max_length}")
        if not self.stack:
            return items
        batch: Any = gym_vector.create_empty_array(self.feature_space, len(items))
        try:
            return gym_vector.concatenate(self.feature_space, items, batch) if items else batch
        except (TypeError, ValueError, LookupError) as error:
            raise ValueError(f"items must be elements of {self.feature_space}: {error}") from None

    def elements(self, x: Any) -> list[Any]:
        """The elements of a member, in order: the inverse of `pack`."""
        return list(gym_vector.iterate(self.stacked_feature_space, x) if self.stack else x)

    def sample(self, mask: Any = None, probability: object = None) -> Any:
        """A random member. `mask` is a pair: a length or some to choose from, and the elements' mask.

        Either may be None. By default the length is uniform up to `max_length`, or else has a mean of 3.
        """
        if mask is not None and probability is not None:
            raise ValueError("pass mask or probability, not both")
        name, pair = ("mask", mask) if probability is None else ("probability", probability)
        if pair is not None and not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise ValueError(f"{name} must be a pair of a length and the elements' {name}, got {pair!r:.80}")
        lengths, each = pair or (None, None)
        given = {} if each is None else {name: each}
        return self.pack(self.feature_space.sample(**given) for _ in range(self._sample_length(lengths)))

    def contains(self, x: Any) -> bool:
        shape = self.feature_space.shape
        if self.stack and shape is not None:
            x = as_array(x)
            if x is None or x.ndim == 0 or x.shape[1:] != shape:
                return False
        elif not self.stack and not isinstance(x, tuple | list):
            return False
        try:
            items = self.elements(x)
        except (TypeError, ValueError, LookupError):
            return False
        return self._fits(len(items)) and all(item in self.feature_space for item in items)

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and self.max_length == getattr(other, "max_length", None)

    def __repr__(self) -> str:
        return f"Sequence({self.feature_space}, max_length={self.max_length}, stack={self.stack})"

    def _fits(self, length: int) -> bool:
        return self.max_length is None or length <= self.max_length

    def _sample_length(self, lengths: Any) -> int:
        if lengths is not None:
            listed = np.ravel(lengths).tolist()
            if not listed:
                raise ValueError("mask allows no length")
            allowed = [_checks.count("length", one, at_least=0, at_most=self.max_length) for one in listed]
            return int(self.np_random.choice(allowed))
        if self.max_length is None:
            return int(self.np_random.geometric(0.25)) - 1
        return int(self.np_random.integers(self.max_length + 1))
