"""Wrappers that give ragged observations a fixed shape."""

from typing import Any

import numpy as np
from gymnasium import spaces as gym

from sekai.core import ObservationWrapper
from sekai.spaces import MaskedBox, space_utils
from sekai.spaces._parts import map_parts, part_at, parts_of, with_part
from sekai.utils import _checks as check
from sekai.vector import VecObservationWrapper


class _Pads:
    observation_space: Any
    max_length: int | None
    truncate: str

    def _plan(self, space: gym.Space, max_length: int | None, truncate: str) -> None:
        self.max_length = None if max_length is None else check.count("max_length", max_length)
        self.truncate = check.choice("truncate", truncate, ("tail", "head", "error"))
        self._paths = [path for path, part in parts_of(space) if _is_paddable(part)]
        if not self._paths:
            raise ValueError(f"{type(self).__name__} needs a Sequence of Box elements, got {space}")
        self.observation_space = map_parts(self._padded_space, space, sets=True)

    def observation(self, obs: Any) -> Any:
        for path in self._paths:
            packed = self._packed(part_at(self.observation_space, path), part_at(obs, path))
            obs = with_part(obs, path, packed)
        return obs

    def _padded_space(self, part: Any) -> gym.Space:
        if not _is_paddable(part):
            return part
        size, box = self.max_length or getattr(part, "max_length", None), part.feature_space
        if size is None:
            raise ValueError(f"{part} has no max_length, so PadSequenceObservation needs to be given one")
        return MaskedBox(box.low, box.high, box.shape, max_size=size, dtype=box.dtype)

    def _packed(self, space: MaskedBox, sequence: Any) -> dict[str, Any]:
        elements = np.asarray(sequence, space.value_dtype).reshape(-1, *space.element_shape)
        size = space.max_size
        if len(elements) > size and self.truncate == "error":
            raise ValueError(f"a sequence of {len(elements)} elements is longer than max_length={size}")
        return space.pack(elements[:size] if self.truncate == "head" else elements[-size:])


class PadSequenceObservation(_Pads, ObservationWrapper):
    """Turns every Sequence of Box elements into a MaskedBox, filled from the first slot.

    Of more than `max_length` elements (by default the Sequence's own limit), `truncate` keeps the last
    ("tail") or the first ("head"), or raises ("error").
    """

    def __init__(self, env: Any, max_length: int | None = None, *, truncate: str = "tail") -> None:
        super().__init__(env)
        self._plan(env.observation_space, max_length, truncate)


class VecPadSequenceObservation(_Pads, VecObservationWrapper):
    """`PadSequenceObservation` for a vector env."""

    def __init__(self, venv: Any, max_length: int | None = None, *, truncate: str = "tail") -> None:
        super().__init__(venv)
        self._plan(venv.observation_space, max_length, truncate)

    def _packed(self, space: MaskedBox, sequence: Any) -> dict[str, Any]:
        """Of a batch, which holds one sequence for each sub-env."""
        return space_utils.concatenate(space, [_Pads._packed(self, space, one) for one in sequence])


def _is_paddable(space: gym.Space) -> bool:
    return isinstance(space, gym.Sequence) and isinstance(space.feature_space, gym.Box)
